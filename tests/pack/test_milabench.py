"""The pack under the real milabench that MILABENCH names."""

import os
import re
import shlex
import signal
import socket
from pathlib import Path

import pytest

from folders import data_file, gpu_reading, steady
from ppo_atari.util.folders import PACK
from support import (
    ENDLESS,
    MILABENCH,
    POD,
    ROOT,
    SECRETS,
    SHORT,
    SMALL,
    STAND_INS,
    events_in,
    has_iterations,
    result_in,
    strict,
    words,
)

pytestmark = [
    pytest.mark.milabench,
    pytest.mark.xdist_group("milabench"),
    pytest.mark.usefixtures("through_milabench"),
]

NAME = "torch_ppo_atari_envpool"
QUICK = [*words(SHORT), "--no-probe"]
COLUMNS = ("fail", "n", "perf", "sem%", "std%", "peak_memory", "score")


@pytest.fixture
def folder(base, request):
    return base / "runs" / re.sub(r"\W", "_", request.node.name)


@pytest.fixture
def milabench_run(spawn, folder, monkeypatch):
    def milabench_run(config, flags, *more):
        monkeypatch.setenv("PPO_ATARI_ARGS", shlex.join(flags))
        selection = ["--config", config, "--select", NAME, "--run-name", folder.name]
        return spawn(MILABENCH, "run", *selection, *more)

    return milabench_run


@pytest.fixture
def row(spawn, run):
    """The run's row of milabench's report, which ours must equal."""

    def row(folder, config=ROOT / "dev.yaml"):
        table = spawn(MILABENCH, "report", "--runs", folder, "--config", config).succeeds()
        header, *rows = (re.split(r"\s*\|\s*", x) for x in table.splitlines() if " | " in x)
        ours = strict(run("report", folder, "--json").out)
        (cells,) = (cells for cells in rows if cells[0].strip() == ours["name"])
        theirs = {name: cells[header.index(name)].rstrip("%") for name in COLUMNS}
        for name, text in theirs.items():
            expected = 0 if text == "nan" else float(text)
            assert (ours[name] or 0) == pytest.approx(expected, abs=0.06), (name, table)
        return ours

    return row


@pytest.mark.parametrize("where", ["root", "pack", "copy"])
def test_make_single(spawn, base, where, tmp_path):
    place = {"root": ROOT, "pack": PACK, "copy": base / "benchmarks" / NAME}[where]
    flags = shlex.join([*QUICK, "--output-dir", str(tmp_path / "my out"), "--run-name", where])
    said = spawn("make", "single", f"ARGS={flags}", cwd=place).succeeds()
    assert f"Running through {MILABENCH}" in said
    assert said.splitlines()[-1].startswith("Quote the steps/s of this last report.")
    command = events_in(base / f"runs/{where}/{NAME}.D0.data", "start")[0]["command"]
    assert command.index("--no-probe") > command.index("--probe")
    result = result_in(tmp_path / "my out" / "D0")
    assert (result["status"], result["config"]["probe"]) == ("ok", False)


def test_the_suites_entries_run_after_they_have_been_resolved(
    milabench_run, spawn, run, base, folder, monkeypatch
):
    neighbour = spawn("sleep", "600")
    monkeypatch.setenv("STAND_IN_GPU_USER", str(neighbour.popen.pid))
    (base / "config").mkdir()
    (base / "venv/torch").symlink_to(base / "venv" / NAME)
    defaults = "_defaults: {enabled: false, voir: {options: {stop: 20, interval: 1s}}}\n"
    (base / "config/all.yaml").write_text(defaults + (PACK / "suite.yaml").read_text())
    tender = base / "config/tender.yaml"
    has_tools = re.search(r"\btools\b", spawn(MILABENCH, "--help").succeeds())  # Not in v1.3.2.
    resolve = ["tools", "resolve"] if has_tools else ["resolve"]
    tender.write_text(spawn(MILABENCH, *resolve, "--config", base / "config/all.yaml").succeeds())
    milabench_run(
        tender,
        [*words(SMALL), "--no-probe"],
        "--select",
        f"{NAME}-single",
    ).succeeds()
    assert strict(run("report", folder, "--json").out)["rates"] == 20
    assert neighbour.popen.poll() is not None  # In a suite, milabench clears the GPUs.


def test_make_ends_no_other_process_that_uses_a_gpu(spawn, monkeypatch):
    neighbour = spawn("sleep", "600")
    monkeypatch.setenv("STAND_IN_GPU_USER", str(neighbour.popen.pid))
    for target in ("install", "single"):
        said = spawn("make", target, f"ARGS={shlex.join(QUICK)}", cwd=ROOT).succeeds(1800)
    assert f"Running through {MILABENCH}" in said
    assert neighbour.popen.poll() is None


@pytest.mark.parametrize(
    ("target", "flags"),
    [
        ("prepare", ["--env-id=Ant-v5"]),
        ("single", [*QUICK, "--learning-rate=1e9", "--update-epochs=4"]),
    ],
)
def test_a_failed_phase_fails_the_make_target(spawn, target, flags):
    child = spawn("make", target, f"ARGS={shlex.join(flags)}", cwd=ROOT)
    assert child.wait() != 0
    assert re.search("not an Atari game|no longer finite", child.output)


def test_the_report_has_one_row_with_fail_0(milabench_run, row, folder):
    milabench_run(ROOT / "dev.yaml", words(SMALL)).succeeds()
    found = row(folder)
    assert (found["fail"], found["n"], found["rates"]) == (0, 1, 30)
    assert found["name"].startswith(f"{NAME}-changed-")


def test_repeats(milabench_run, row, run, folder):
    milabench_run(ROOT / "dev.yaml", QUICK, "--repeat=2").succeeds()
    row(folder)
    assert len(strict(run("report", folder, "--json").out)["repeats"]["rates"]) == 2
    (node,) = strict(run("fleet", folder, "--json", status=1).out)["nodes"]
    assert node["devices"][0]["runs"] == 2


def test_a_loss_that_is_not_finite_is_a_failure(milabench_run, row, folder):
    milabench_run(ROOT / "dev.yaml", [*QUICK, "--learning-rate=1e9", "--update-epochs=4"]).wait()
    assert row(folder)["fail"] == 1


@pytest.mark.parametrize(
    ("whom", "number"),
    [("trainer", signal.SIGTERM), ("trainer", signal.SIGKILL), ("milabench", signal.SIGINT)],
)
def test_a_signal_is_a_failure(milabench_run, row, folder, whom, number):
    child = milabench_run(ROOT / "dev.yaml", [*words(ENDLESS), "--no-probe"])
    child.until(lambda: has_iterations(folder / NAME / "D0", 8))
    (child.trainers()[0] if whom == "trainer" else child.popen).send_signal(number)
    child.wait()
    assert not child.survivors()
    assert row(folder)["fail"] == 1


@pytest.mark.parametrize("place", [ROOT, PACK], ids=["root", "pack"])
def test_the_line_that_ends_make_install_makes_the_readmes_commands_work(spawn, monkeypatch, place):
    export = spawn("make", "install", cwd=place).succeeds(1800).splitlines()[-1]
    monkeypatch.delenv("MILABENCH_BASE")
    monkeypatch.setenv("PATH", f"{Path(MILABENCH).parent}:/usr/bin:/bin")
    monkeypatch.setenv("PPO_ATARI_ARGS", shlex.join(QUICK))
    (command,) = re.findall(r"(?m)^milabench run [^#\n]*", (ROOT / "README.md").read_text())
    said = spawn("sh", "-c", f"{export} && {command}", cwd=place).succeeds()
    run_folder = re.search(r"Reports directory: (.*)", said)[1]
    assert "steps/s" in spawn("sh", "-c", f"{export} && ppo-atari report {run_folder}").succeeds()
    assert not (PACK / "base").exists()


def test_a_base_in_which_nothing_is_installed_gets_one_line(milabench_run, monkeypatch, tmp_path):
    monkeypatch.setenv("MILABENCH_BASE", str(tmp_path / "empty"))
    child = milabench_run(PACK / "dev.yaml", [])
    assert child.wait() != 0
    assert child.output.count(f"error: {NAME} is not installed in {tmp_path}/empty") == 1
    assert "Traceback" not in child.output


def test_contention_is_warned_of_in_milabenchs_own_output(milabench_run, spawn, monkeypatch):
    for cpu in os.sched_getaffinity(0):
        spawn("taskset", "--cpu-list", cpu, "sh", "-c", "while :; do :; done")
    monkeypatch.setenv("STAND_IN_TICK", "1e-3")  # So that the run lasts over a second.
    said = milabench_run(ROOT / "dev.yaml", [*QUICK, "--num-iterations=60"]).succeeds()
    assert "warning: this rate may not be the machine's: the CPUs were contended" in said


@pytest.mark.parametrize(
    "name", ["fixed", "resnet", "impala", "compiled", "gpus", "score", "pong", "breakout"]
)
def test_each_workload_runs(milabench_run, row, folder, name):
    config = PACK / "configs" / f"{name}.yaml"
    milabench_run(config, QUICK).succeeds(600)
    assert row(folder, config)["fail"] == 0


def test_two_nodes(spawn, row, milabench_run, folder, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    monkeypatch.setenv("PATH", f"{STAND_INS}:{os.environ['PATH']}")
    Path("system.yaml").write_text(
        "system:\n  arch: cpu\n"
        f"  options: {{torchrun: {{port: {port}}}, cpu: {{total_count: 3, reserved_cores: 2}}}}\n"
        "  nodes:\n"
        "    - {name: worker, ip: 127.0.0.1, main: false, user: me}\n"
        # milabench takes the last local node for the one that it runs on.
        "    - {name: manager, ip: 127.0.0.1, main: true, user: me}\n"
    )
    monkeypatch.setenv("MILABENCH_SYSTEM", str(Path("system.yaml").absolute()))
    flags = shlex.join([*QUICK, "--output-dir", str(Path("my {out}").absolute())])
    said = spawn("make", "nodes", f"ARGS={flags}", cwd=ROOT).succeeds()
    assert "CPU budget 1 (MILABENCH_CPU_TOTAL_COUNT=3, less 2 reserved)" in said
    assert f"--master-port={port}" in said
    assert result_in("my {out}")["status"] == "ok"
    found = row(re.search(r"(?m)^Folder +(.*)", said)[1], PACK / "configs" / "nodes.yaml")
    assert (found["fail"], found["workload"]["world_size"]) == (0, 2)

    Path("a.yaml").write_text(
        f"include: [{PACK / 'configs/nodes.yaml'}]\n"
        f"{NAME}-nodes:\n  definition: {PACK}\n"
        "  env: {MILABENCH_CPU_RESERVED_CORES: '1', KEY: hunter2}"
    )
    said = milabench_run(Path("a.yaml").absolute(), QUICK, "--system", "system.yaml").succeeds()
    assert "less 1 reserved" in said
    starts = [events_in(log, "start") for log in folder.glob("*.data")]
    assert (len(starts), "hunter2" in repr(starts)) == (2, False)


def test_milabench_reads_a_folder_of_bench(run, row):
    run("bench", "--base=.", "--run-name=run", *QUICK, "--num-iterations=8")
    assert row(Path("runs/run").absolute())["rates"] == 7


def test_the_columns_are_milabenchs_with_several_gpus_and_a_failure(row):
    for device in range(3):
        readings = [gpu_reading(device, 100 * n + device, n % 3 / 3) for n in range(12)]
        data_file("old", device, steady(100 + 9 * device), NAME, int(device == 2), readings)
    assert row(Path("old").absolute())["fail"] == 1


def test_dev_yaml_ends_no_other_process_that_uses_a_gpu(milabench_run, spawn, monkeypatch):
    neighbour = spawn("sleep", "600")
    monkeypatch.setenv("STAND_IN_GPU_USER", str(neighbour.popen.pid))
    milabench_run(ROOT / "dev.yaml", QUICK).succeeds()
    assert neighbour.popen.poll() is None


@pytest.mark.parametrize("config", ["dev.yaml", "configs/gpus.yaml"])
def test_a_pod_measures_itself_and_stores_no_secret(
    milabench_run, run, folder, monkeypatch, config
):
    for name, value in (POD | SECRETS).items():
        monkeypatch.setenv(name, value)
    milabench_run(PACK / config, QUICK).succeeds()
    report = strict(run("report", folder, "--json").out)
    assert (report["fail"], report["workload"]["world_size"]) == (0, 1)
    assert not any(b"hunter2" in file.read_bytes() for file in folder.rglob("*") if file.is_file())
