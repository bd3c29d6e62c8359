"""`accept` and the manual's scripts under a real Slurm."""

import json
import re
import shlex
import signal
import socket
import sys
from pathlib import Path

import pytest

import cluster
from support import PPO_ATARI, ROOT, SMALL, has_iterations, lines_in, result_in, strict, words

pytestmark = [
    pytest.mark.skipif(
        not cluster.IS_INSTALLED, reason="needs slurmctld, slurmd, sbatch and munged"
    ),
    pytest.mark.toy_atari,
    pytest.mark.xdist_group("slurm"),
]

QUICK = [*words(SMALL, num_iterations=11, warmup_iterations=1), "--no-probe", "--no-self-check"]


@pytest.fixture(scope="module")
def running():
    with cluster.running() as found:
        yield found


@pytest.fixture
def slurm(running, monkeypatch):
    for name, value in running.variables.items():
        monkeypatch.setenv(name, value)
    yield running
    running.clear()


def in_the_manual(phrase):
    pages = "".join(page.read_text() for page in ROOT.glob("docs/*.md"))
    (block,) = (x for x in re.findall(r"```sh\n(.*?)```", pages, re.S) if phrase in x)
    return block


def test_the_manuals_command_accepts_a_node_and_names_one_that_slurm_does_not_know(slurm, run):
    _, *command = shlex.split(in_the_manual("--sbatch").replace("\\\n", " "))
    smaller = [
        "--hosts=NODE01.cluster,node99",
        "--workloads=fixed",
        "--repeat=1",
        "--min-rate=1e-3",
    ]
    found = strict(run(*command, *smaller, *QUICK, "--json", status=1).out)
    good, unknown = found["nodes"]
    assert (good["verdict"], good["devices"][0]["rate"] > 0) == ("pass", True), good
    assert "no such node" in unknown["reasons"][0]["text"]
    assert found["failing_hosts"] == "node99"
    assert "node01" in Path("acceptance/fleet.html").read_text()
    assert "node01" in Path("acceptance/fleet.csv").read_text()


@pytest.fixture
def accept(slurm, monkeypatch):
    """`accept`'s words, where a job makes up its node's run as `plan` says for that job."""
    script = Path("python").absolute()
    script.write_text(f'#!/bin/sh\nexec {sys.executable} {Path(__file__).with_name("job.py")} "$@"')
    script.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(script))

    def accept(hosts, *more, **plan):
        Path("plan.json").write_text(json.dumps(plan))
        return ["accept", f"--hosts={hosts}", "--workloads=fixed", "--min-rate=1", "--json", *more]

    return accept


def kinds(said):
    return {
        x["host"]: {y["kind"] for y in x["reasons"]} for x in strict(said)["nodes"] if x["reasons"]
    }


def test_faults_are_named_an_inconclusive_host_runs_once_more_and_nothing_twice(slurm, accept, run):
    slurm("scontrol", "update", "NodeName=node04", "State=drain", "Reason=a broken fan")
    plan = {"node02.1": "contended", "node03.1": "crash"}
    before, command = (
        len(slurm.jobs()),
        accept("node[01-04]", "--exp-name=$(touch ran) 'a'", **plan),
    )
    try:
        said = run(*command, status=1).out
        assert kinds(said) == {"node03": {"failed"}, "node04": {"missing_node"}}
        assert ("a broken fan" in said, "the driver is gone" in said) == (True, True)
        assert (len(slurm.jobs()) - before, Path("ran").exists()) == (4, False)
        again = run(*command, status=1).out
        assert (kinds(again), "No job was submitted" in again) == (kinds(said), True)
    finally:
        slurm.resume("node04")
    assert kinds(run(*command, status=1).out) == {"node03": {"failed"}}
    assert len(slurm.jobs()) - before == 5


def start(fork, slurm, command):
    """In a process of its own, until its one job runs."""
    child = fork(*command, first=_WithPython(sys.executable))
    child.until(Path("started").exists)
    (job,) = slurm.jobs("running")
    return child, job


class _WithPython:
    def __init__(self, path):
        self.path = path

    def __call__(self):
        sys.executable = self.path


@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGKILL], ids=lambda n: n.name)
def test_after_a_lost_terminal_the_same_command_picks_up(slurm, accept, fork, run, refused, number):
    command = accept("node01", **{"node01.1": "wait"})
    child, job = start(fork, slurm, command)
    assert "in use" in refused(*command)
    child.signal(number)
    child.wait()
    known = slurm.jobs()
    assert known[job] == "RUNNING"
    Path("go").touch()
    run(*command)
    assert slurm.jobs().keys() == known.keys()
    assert "other runs" in refused(*command, "--repeat=2")


def test_ctrl_c_cancels_its_own_jobs_and_no_other(slurm, accept, fork, run):
    other = slurm("sbatch", "--parsable", "--hold", "--output=/dev/null", "--wrap=true")
    command = accept("node01", **{"node01.1": "wait"})
    child, job = start(fork, slurm, command)
    child.signal(signal.SIGINT)
    assert child.wait() == 130
    slurm.until(lambda: slurm.jobs()[job] == "CANCELLED")
    assert slurm.jobs()[other] == "PENDING"
    run(*command)


def test_a_job_that_slurm_ends_fails_its_node_and_a_drained_one_is_not_waited_for(
    slurm, accept, fork
):
    slurm("sbatch", "--nodelist=node02", "--exclusive", "--output=/dev/null", "--wrap=sleep 999")
    child = fork(*accept("node0[1-2]", **{"node01.1": "wait"}), first=_WithPython(sys.executable))
    child.until(lambda: Path("started").exists() and slurm.jobs("pending"))
    slurm("scontrol", "update", "NodeName=node02", "State=drain", "Reason=later")
    slurm("scancel", slurm("squeue", "--noheader", "--nodelist=node01", "--format=%i"))
    try:
        assert child.wait() == 1
    finally:
        slurm.resume("node02")
    said = child.output[child.output.index("{") :]
    assert kinds(said) == {"node01": {"failed"}, "node02": {"missing_node"}}
    assert ("ended as CANCELLED" in said, "(later)" in said) == (True, True)


def test_a_job_that_is_cancelled_before_it_starts_fails_no_node(slurm, accept, fork, run):
    child = fork(*accept("node01", "--sbatch=--hold"), first=_WithPython(sys.executable))
    child.until(lambda: slurm.jobs("pending"))
    slurm("scancel", *slurm.jobs("pending"))
    assert child.wait() == 1
    assert kinds(child.output[child.output.index("{") :]) == {"node01": {"interrupted"}}
    run(*accept("node01"))


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        (["--sbatch", "--partition=absent"], "nvalid partition"),
        (["--sbatch", "--array=1-9"], "drop it"),
        (["--sbatch", "--arr=1-9"], "drop it"),
        (["--sbatch", "--test"], "drop it"),
        (["--sbatch", "--usage"], "drop it"),
        (["--base=a\\b"], "backslash"),
        (["--sbatch", "'"], "cannot be split"),
        (["--sbatch", "; touch ran"], "sbatch failed"),
        (["--hosts=$(touch ran)"], "not a host's name"),
        (["--workloads=nodes"], "one node"),
        (["--workloads=absent"], "one of"),
        (["--num-env=3"], "try --num-envs"),
        (["--baseline=absent.json"], "cannot be read"),
    ],
    ids=str,
)
def test_bad_input_is_refused_before_any_job(slurm, refused, more, cause):
    before = slurm.jobs().keys()
    assert cause in refused("accept", "--hosts=node01", *more)
    assert (slurm.jobs().keys(), Path("ran").exists()) == (before, False)


def test_without_slurm_it_says_what_to_use(refused, monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert "`ppo-atari bench` on each node" in refused("accept", "--hosts=node01")


def submit(slurm, phrase, *options, flags):
    """The manual's script as it stands, with this machine's resources and a small run's flags."""
    Path(".venv/bin").mkdir(parents=True)
    Path(".venv/bin/ppo-atari").write_text(
        f'#!/bin/sh\nexec {shlex.join(PPO_ATARI)} "$@" {shlex.join(flags)}'
    )
    Path(".venv/bin/ppo-atari").chmod(0o755)
    Path("job.sh").write_text(re.sub(r" --gpus(-per-node)?=\d+", "", in_the_manual(phrase)))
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
