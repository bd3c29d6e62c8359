"""The manual's batch scripts under a real Slurm."""

import re
import shlex
import socket
from pathlib import Path

import pytest

import cluster
from support import PPO_ATARI, SMALL, has_iterations, lines_in, result_in, words

pytestmark = [*cluster.MARKS, pytest.mark.toy_atari]


def submit(slurm, phrase, *options, flags):
    """The manual's script as it stands, with this machine's resources and a small run's flags."""
    Path(".venv/bin").mkdir(parents=True)
    Path(".venv/bin/ppo-atari").write_text(
        f'#!/bin/sh\nexec {shlex.join(PPO_ATARI)} "$@" {shlex.join(flags)}'
    )
    Path(".venv/bin/ppo-atari").chmod(0o755)
    Path("job.sh").write_text(re.sub(r" --gpus(-per-node)?=\d+", "", cluster.in_the_manual(phrase)))
    return slurm("sbatch", "--parsable", "--cpus-per-task=1", *options, "job.sh")


def test_the_requeue_script_saves_the_run_and_goes_on(slurm):
    flags = words(SMALL, total_timesteps=10**9, checkpoint_every=10**6)
    job, folder = submit(slurm, "--auto-resume &", "--array=1", flags=flags), Path("runs/pong-1")
    slurm.until(lambda: has_iterations(folder, 3))
    slurm("scancel", "--batch", "--signal=USR1", job)
    slurm.until(lambda: result_in(folder)["status"] == "interrupted")
    done = len(lines_in(folder))
    slurm.until(lambda: has_iterations(folder, done + 3))
    slurm.clear()
    assert result_in(folder)["status"] == "interrupted"
    numbers = [line["iteration"] for line in lines_in(folder)]
    assert numbers == list(range(1, len(numbers) + 1))


def test_the_multi_node_script_trains_one_policy(slurm):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = f"--export=ALL,MASTER_PORT={probe.getsockname()[1]}"
    flags = words(SMALL, num_iterations=2, output_dir="out")
    job = submit(slurm, "MASTER_ADDR", "--ntasks-per-node=1", port, flags=flags)
    slurm.until(lambda: slurm.jobs()[job] in ("COMPLETED", "FAILED"))
    assert slurm.jobs()[job] == "COMPLETED", Path(f"slurm-{job}.out").read_text()
    result = result_in("out")
    assert (result["resources"]["world_size"], result["steps"]) == (2, 64)
    assert result["machine"]["hostname"] in cluster.NODES
