import json
import os
import platform
import re
import shlex
import signal
import sys
from contextlib import ExitStack
from datetime import timedelta
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

import ppo_atari
import pretend_node
from ppo_atari.config import Config, command_line
from ppo_atari.config.launch_protocol import VARIABLE, LauncherInfo
from ppo_atari.errors import RunFailed
from ppo_atari.launch.changes import workload_changes
from ppo_atari.launch.workloads import find_workload, read_workload
from ppo_atari.runtime.siblings import join_siblings
from ppo_atari.runtime.stopping import StopRequest
from ppo_atari.training.storage.checkpoint import load_checkpoint
from ppo_atari.util.folders import PACK
from support import (
    ENDLESS,
    FORMAT_1,
    PPO_ATARI,
    ROOT,
    SHORT,
    SMALL,
    at_a_call,
    events_in,
    has_iterations,
    lines_in,
    rates_in,
    result_in,
    strict,
    words,
)

pytestmark = [pytest.mark.toy_atari, pytest.mark.slow]

NAME = "torch_ppo_atari_envpool"
RUN = Path("base/runs/run")
BENCH = ["bench", "--run-name", "run", "--no-probe", "--no-self-check"]


def log_of(device):
    return RUN / f"{NAME}.D{device}.data"


@pytest.mark.toy_atari(False)
@pytest.mark.skipif(Path(sys.prefix) != ROOT / ".venv", reason="it would install into .venv")
def test_make_single_without_milabench_emits_what_milabench_needs(run, spawn):
    flags = shlex.join([*words(SMALL), "--run-name=run"])
    settings = ["MILABENCH=", "MILABENCH_BASE=base", f"PYTHON={sys.executable}", f"ARGS={flags}"]
    said = spawn("make", "-f", PACK / "Makefile", "single", *settings).succeeds()
    measured = [line for line in lines_in(RUN / NAME / "D0") if not line["warmup"]]
    emitted = rates_in(log_of(0))
    assert [data["rate"] for data in emitted] == [x["steps"] / x["seconds"] for x in measured]
    assert len(emitted) == 30
    last, loss = measured[-1], [data["loss"] for data in events_in(log_of(0)) if "loss" in data][-1]
    assert loss == pytest.approx(
        last["policy_loss"] - last["entropy"] / 100 + last["value_loss"] / 2, abs=1e-6
    )
    for reading in (data["cpudata"] for data in events_in(log_of(0)) if "cpudata" in data):
        assert 0 <= reading["load"] <= 100  # Of the whole machine, as in voir.
    keys = {key for data in events_in(log_of(0)) for key in data}
    assert {"loss", "progress", "gpudata", "cpudata"} <= keys
    assert events_in(log_of(0), "stop") == events_in(log_of(0), "error") == []
    assert "Running without milabench" in said
    least = 33 * 16 / result_in(RUN / NAME / "D0")["limit"]["steps_per_second"]
    assert f"the run would take {timedelta(seconds=round(least))}" in said
    assert "The run is valid" in said
    assert re.search(r"Self-check +passed before and after", run("report", RUN).out)
    assert "over 1 game" in run("eval", RUN, "--episodes=1", "--max-episode-steps=5").out
    assert not list((RUN / NAME / "D0").glob("checkpoint*"))


def test_an_entrys_voir_options_and_variables_apply_and_the_log_holds_the_flags_that_ran(run):
    Path("a.yaml").write_text(
        f"include: [{ROOT / 'dev.yaml'}]\n{NAME}:\n"
        "  argv: {--num-envs: 128}\n  env: {MILABENCH_CPU_TOTAL_COUNT: 1, WANDB_API_KEY: hunter2}\n"
        "  voir: {options: {skip: 2, stop: 4, interval: 1s, gpu_poll: 1}}"
    )
    run(*BENCH, "--config", "a.yaml", *words(SMALL, output_dir="my out"))
    assert [line["warmup"] for line in lines_in("my out/D0")] == [True] * 2 + [False] * 4
    assert result_in("my out/D0")["resources"]["cpu_source"] == "MILABENCH_CPU_TOTAL_COUNT"
    stored = lines_in("my out/D0", "parts.jsonl")[-1]["variables"]
    stored.pop("OMP_WAIT_POLICY", None)  # `make test` exports it.
    assert stored == {"MILABENCH_CPU_TOTAL_COUNT": "1", "WANDB_API_KEY": None}
    assert not any(
        b"hunter2" in file.read_bytes() for file in Path().glob("*/**/*.*") if file.is_file()
    )
    command = events_in(log_of(0), "start")[0]["command"]
    assert [word for word in command if word.startswith("--num-envs")][-1] == "--num-envs=2"
    (entry,) = events_in(log_of(0), "config")
    assert (entry["name"].startswith(f"{NAME}-changed-"), entry["weight"]) == (True, 0)
    for select in (NAME, entry["name"]):
        assert strict(run("report", RUN, "--json", "--select", select).out)["name"] == entry["name"]
    assert "single was changed: --num-envs from 128 to 2, --num-steps" in run("report", RUN).out


@pytest.mark.parametrize(
    ("typed", "changes"),
    [
        ("--num-iterations 5 --output-dir a --no-probe --num_envs=128", {}),
        ("--env-id breakout --update-epochs 4", {}),
        ("--env-id pong", {"env_id": ["Breakout-v5", "Pong-v5"]}),
        ("--precision fp32", {"precision": ["tf32", "fp32"]}),
        ("--envs-per-cpu 2", {"num_envs": [128, None], "envs_per_cpu": [None, 2]}),
        ("--minibatch-size 64", {"num_minibatches": [16, None], "minibatch_size": [256, 64]}),
        ("--no-compile", {"compile": [True, False]}),
        ("--engine reference", {"engine": ["fast", "reference"]}),
        ("--cudagraphs --cpus 2", {"cpus": [None, 2], "cudagraphs": [None, True]}),
        ("--device cpu", {}),
    ],
)
def test_what_counts_as_a_change_of_a_named_workload(typed, changes):
    own = find_workload(Path("compiled"), None).argv
    assert workload_changes(LauncherInfo(typed_flags=typed.split(), workload_flags=own)) == changes


@pytest.mark.parametrize(
    ("typed", "is_changed"), [("--device cpu", True), ("--no-cuda", True), ("--device cuda", False)]
)
def test_the_cpu_in_place_of_a_nodes_gpu_is_a_change(typed, is_changed):
    launcher = LauncherInfo(gpu_assigned=True, typed_flags=typed.split(), workload_flags=[])
    assert workload_changes(launcher) == ({"device": ["gpu", "cpu"]} if is_changed else {})


@pytest.mark.parametrize(
    ("workload", "typed", "changed"),
    [
        ("breakout", "--target-return 0", ["target_return"]),
        ("breakout", "--learning-rate 0.002 --seed 2", ["learning_rate"]),
        ("breakout", "--total-timesteps 99999 --max-seconds 9 --target-return 94.683", []),
        ("score", "--max-episode-steps 100", ["max_episode_steps"]),
        ("fixed", "--learning-rate 0.002 --target-return 0", []),
    ],
)
def test_how_it_learns_is_part_of_a_workload_that_is_timed_to_a_score(workload, typed, changed):
    own = find_workload(Path(workload), None).argv
    launcher = LauncherInfo(typed_flags=typed.split(), workload_flags=own)
    assert list(workload_changes(launcher)) == changed


def test_so_is_the_length_if_the_learning_rate_anneals_over_it():
    own = ["--target-return=6", "--total-timesteps=9000"]
    launcher = LauncherInfo(typed_flags=["--total-timesteps=8000"], workload_flags=own)
    assert workload_changes(launcher) == {"total_timesteps": [9000, 8000]}


def test_a_stored_runs_workload_is_repeated_in_fresh_processes(run):
    flags = SHORT | {"gamma": 0.5, "engine": "reference", "env_id": "Pong-v5", "device": None}
    stored = ppo_atari.train(Config(**flags)).output_dir
    version = result_in(stored)["versions"]["torch"]
    for file in (stored / "result.json", stored / "parts.jsonl"):
        file.write_text(file.read_text().replace(version, "2.1.0"))
    said = run("bench", "--like", stored, "--repeat", 2).out
    (folder,) = Path("base/runs").iterdir()
    assert platform.node() in folder.name
    assert len(strict(run("report", folder, "--json").out)["repeats"]["rates"]) == 2
    table = said.partition("\nwhat differs")[2].partition("\n\n")[0]
    differing = [line.split()[0] for line in table.splitlines()[1:]]
    assert differing == ["torch", "launcher"]
    assert "DIFFERENT WORKLOADS" not in said
    assert len(list(folder.glob(f"{NAME}-like.R[01]/D0/model.pt"))) == 2


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (["--like", FORMAT_1 / "train"], "need the Python API"),
        (["--like", FORMAT_1 / "run", "--config", "fixed"], "drop one of them"),
        (["--repeat", 2, "--output-dir", "out"], "a folder of its own"),
    ],
)
def test_what_cannot_be_repeated_is_refused(refused, given, cause):
    assert cause in refused("bench", *given)


def test_a_failed_process_fails_the_run(run):
    run(*BENCH, *words(SHORT, learning_rate=1e9, update_epochs=4), status=1)
    report = strict(run("report", RUN, "--json").out)
    assert report["fail"] == 1
    assert "no longer finite" in report["warnings"][0]["message"]


def test_a_run_folder_is_never_reused(refused):
    RUN.mkdir(parents=True)
    log_of(0).touch()
    assert "holds a run already" in refused(*BENCH)


@pytest.mark.parametrize(
    "path", [PACK / "dev.yaml", *sorted(PACK.glob("configs/*"))], ids=lambda p: p.stem
)
def test_each_workload_probes_checks_itself_and_has_checkpoints_only_if_it_trains(path):
    config = Config(**command_line.read(Config, read_workload(path).argv))
    assert (config.probe, config.self_check, config.torch_deterministic) == (True, True, False)
    assert config.checkpoint_every == (None if config.target_return else 0)
    assert path.stem == "dev" or path.stem in (PACK / "Makefile").read_text().split()


@pytest.mark.parametrize("name", ["fixed", "compiled", "gpus", "nodes", "resnet", "impala"])
def test_a_named_workload_keeps_its_minibatches(name):
    config = Config(**find_workload(Path(name), None).flags).resolved(2, False, 1)
    assert config.num_minibatches == (4 if name == "impala" else 16)


def start_stopped(start, multiplexer, argv, **options):
    return start(multiplexer, ["sh", "-c", 'kill -STOP $$; exec "$@"', "sh", *argv], **options)


def hold_the_first_sibling(cpus):
    os.sched_setaffinity(0, cpus)
    at_a_call("voir.proc.Multiplexer.start", 1, start_stopped)


@pytest.mark.two_cpus
def test_siblings_are_pinned_seeded_and_measured_together(fork):
    two = sorted(os.sched_getaffinity(0))[:2]
    flags = words(SHORT, num_iterations=6, processes=2)
    child = fork(*BENCH, *flags, first=partial(hold_the_first_sibling, two))
    child.until(lambda: any('"stage": 1' in x.read_text() for x in RUN.glob(".meeting*/1.json")))
    child.until(lambda: psutil.STATUS_STOPPED in [one.status() for one in child.family()])
    (warm,) = child.trainers()
    (late,) = set(child.family()) - {warm}
    assert {frozenset(os.sched_getaffinity(t.id)) for t in warm.threads()} == {frozenset(two[1:])}

    warm.suspend()
    late.resume()
    child.until((RUN / NAME / "D0/model.pt").exists)
    assert len(lines_in(RUN / NAME / "D1")) == 1  # It was waiting when it was suspended.
    worked = late.cpu_times().user
    child.until(lambda: late.cpu_times().user > worked + 0.5)  # It keeps its load up.
    warm.resume()

    child.succeeds()
    assert [result_in(RUN / NAME / f"D{n}")["resources"]["cpus"] for n in "01"] == [
        two[:1],
        two[1:],
    ]
    first, second = (lines_in(RUN / NAME / f"D{device}") for device in "01")
    assert len(first) == len(second) == 6
    assert first[0]["value_loss"] != second[0]["value_loss"]


def test_a_sibling_that_dies_ends_the_other(fork):
    child = fork(*BENCH, *words(ENDLESS, processes=2))
    child.until(lambda: has_iterations(RUN / NAME / "D0", 3))
    child.trainers()[1].kill()
    assert child.wait() == 1
    assert "device 1 has ended early" in result_in(RUN / NAME / "D0")["error"]
    assert re.findall(r"Warning: (D.): the process did not succeed", child.output) == ["D0", "D1"]


def test_a_sibling_that_never_arrives_ends_the_wait(run, monkeypatch):
    told = LauncherInfo("0", ["0", "1"], meeting="meeting")
    monkeypatch.setenv(VARIABLE, told.as_variables()[VARIABLE])
    said = run("train", *words(SHORT, peer_timeout=1), status=1).err
    assert "device 1 never arrived (--peer-timeout 1)" in said


def test_the_wait_for_siblings_counts_from_the_last_arrival(monkeypatch):
    now, devices = [0.0], list("01234567")
    monkeypatch.setattr(
        "ppo_atari.runtime.siblings.time", SimpleNamespace(monotonic=lambda: now[0])
    )
    stops = []
    with ExitStack() as stack:
        for device in devices[:-1]:
            now[0] += 40
            stops.append(StopRequest())
            stack.enter_context(
                join_siblings(LauncherInfo(device, devices, "meeting"), stops[-1], 60)
            )
            for stop in stops:
                for path in Path("meeting").iterdir():  # The clock of the files is too coarse.
                    os.utime(path, (now[0], now[0]))
                stop.watchers[0]()
        now[0] += 61
        with pytest.raises(RunFailed, match=r"never arrived|has stalled"):
            stops[0].watchers[0]()


def test_a_sibling_that_computes_before_it_is_warm_has_not_stalled(spawn, monkeypatch):
    now = [0.0]
    monkeypatch.setattr(
        "ppo_atari.runtime.siblings.time", SimpleNamespace(monotonic=lambda: now[0])
    )
    searching = spawn("sh", "-c", "while :; do :; done")
    sibling = psutil.Process(searching.popen.pid)
    stop = StopRequest()
    with join_siblings(LauncherInfo("0", ["0", "1"], "meeting"), stop, 60):
        Path("meeting/1.json").write_text(json.dumps({"pid": sibling.pid, "stage": 0}))
        (watch,) = stop.watchers
        watch()
        searching.until(lambda: sum(sibling.cpu_times()[:2]) > 1)
        sibling.suspend()
        now[0] += 600
        watch()
        now[0] += 61
        with pytest.raises(RunFailed, match="has stalled"):
            watch()


def test_an_empty_list_of_visible_gpus_means_none(spawn, monkeypatch):
    pretend_node.describe(monkeypatch, {pretend_node.ANY_HOST: [{"uuid": "GPU-a"}]})
    script = "from ppo_atari.host.gpus import list_gpus; print(len(list_gpus()[1]))"
    for visible, count in (("", "0"), ("0", "1")):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        assert spawn(sys.executable, "-c", script).succeeds().strip() == count


def test_gpus_that_are_not_numbered_from_zero(run, spawn, monkeypatch):
    gpus = [{"uuid": f"GPU-{letter}"} for letter in "abcd"]
    pretend_node.describe(monkeypatch, {pretend_node.ANY_HOST: gpus})
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1,3")
    spawn(*PPO_ATARI, *BENCH, *words(SHORT, device=None)).succeeds()
    processes = strict(run("report", RUN, "--json").out)["processes"]
    assert [process["label"] for process in processes] == ["D1", "D3"]
    assert [process["gpus"][0]["uuid"] for process in processes] == ["c", "a"]  # CUDA's 1 and 3.


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=lambda n: n.name)
def test_a_signal_to_bench_ends_everything(run, fork, number):
    child = fork(*BENCH, *words(ENDLESS, checkpoint_every=1000))
    child.until(lambda: has_iterations(RUN / NAME / "D0", 3))
    family = child.family()
    child.signal(number)
    if number == signal.SIGKILL:
        child.wait_for_family()
    else:
        assert child.wait() == 128 + number
    assert result_in(RUN / NAME / "D0")["status"] == "interrupted"
    assert load_checkpoint(RUN / NAME / "D0/checkpoint.pt").counters.iterations >= 3
    assert family
    assert not child.survivors()
    assert strict(run("report", RUN, "--json").out)["fail"] == 1


def test_a_run_that_was_interrupted_and_resumed_or_had_finished_is_no_failure(fork, run):
    flags = words(ENDLESS, cpus=1, checkpoint_every=1000)
    folder = RUN / NAME / "D0"
    child = fork(*BENCH, *flags)
    child.until(lambda: has_iterations(folder, 2))
    child.signal(signal.SIGTERM)
    assert child.wait() == 143
    assert f"give --resume {folder.absolute()}" in child.output
    run("train", "--resume", folder, "--max-seconds=1e-9")
    assert strict(run("report", RUN, "--check", "--json").out)["verdict"] != "fail"

    flags = [*words(SHORT, cpus=1, checkpoint_every=9), "--auto-resume"]
    run("train", *flags, "--output-dir=out/D0")
    said = run(*BENCH, *flags, "--output-dir=out", "--run-name=again").out
    assert "Nothing is left to train" in said
