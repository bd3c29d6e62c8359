"""What benchfile.py decides, without milabench."""

import asyncio
import os
import re
import runpy
import shlex
import signal
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from ppo_atari.commands.train import read_flags
from ppo_atari.config import Config
from ppo_atari.config.config import VoirOptions
from ppo_atari.host.cpus import find_budget
from ppo_atari.launch.expressions import resolve_expressions
from ppo_atari.runtime.launcher_variables import read_launcher
from ppo_atari.util.folders import PACK
from support import TESTS


def load(tool):
    return SimpleNamespace(**runpy.run_path(str(PACK / "tools" / f"{tool}.py")))


entries, monitor = load("milabench_entry"), load("process_monitor")


ENTRY = {
    "name": "ppo",
    "tag": ["ppo"],
    "definition": str(PACK),
    "plan": {"method": "per_gpu"},
    "install_group": PACK.name,
    "install_variant": "unpinned",
    "dirs": {"venv": f"/base/venv/{PACK.name}"},
}


def options(**given):
    """As milabench's `option`, with underscores for the dot after the section."""
    return lambda name, _kind, default=None: given.get(name.replace(".", "__"), default)


def test_the_package_reads_what_the_benchfile_tells_it(monkeypatch, tmp_path):
    monkeypatch.setenv("PPO_ATARI_ARGS", "--output-dir 'my {out}'")
    entry, gpus = ENTRY | {"tag": ["ppo", "R1", "D2"], "device": 2}, [{"device": 1}, {"device": 2}]
    option = options(cpu__total_count=12, cpu__reserved_cores=2)
    variables = entries.launch_variables(entry, option, ["--probe"], gpus, Path("run"))
    told = read_launcher(variables)
    assert (told.gpu_assigned, told.local_index, told.warnings) == (True, 1, [])
    assert (told.typed_flags, told.output_dir) == (
        ["--output-dir", "my {out}"],
        f"{tmp_path}/run/ppo.R1",
    )
    assert Path(told.meeting).parent == Path(told.output_dir)
    assert find_budget(None, told.devices, mask=range(64), environ=variables).count == 5

    preparing = read_launcher(entries.launch_variables(entry, options(), [], [], None))
    assert (preparing.gpu_assigned, preparing.output_dir, preparing.meeting) == (False, None, None)


@pytest.mark.parametrize(
    ("changes", "is_own"),
    [
        ({}, True),
        ({"install_group": "torch", "dirs": {"venv": "/base/venv/torch"}}, False),
        ({"install_variant": "cuda"}, False),
        ({"dirs": {"venv": "/the/current/env"}}, False),
    ],
    ids=["dev.yaml", "the suite's group", "pinned", "--use-current-env"],
)
def test_only_the_packs_own_environment_is_installed_by_the_pack(changes, is_own):
    assert entries.has_own_environment(ENTRY | changes) == is_own


@pytest.mark.parametrize(
    ("changes", "given", "named"),
    [
        ({}, {"cpu__enabled": True}, "cpu.enabled"),
        ({}, {"cpu__n_workers": 4}, "cpu.n_workers"),
        ({}, {"sizer__auto": 1}, "the sizer"),
        ({"voir": {"options": {"interval": "5s"}}}, {}, "voir's interval"),
        ({"num_machines": 2}, {}, "num_machines"),
        ({"plan": {"method": "njobs"}}, {"torchrun__backend": "etcd"}, "torchrun.backend"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_named(run, monkeypatch, changes, given, named):
    variables = entries.launch_variables(ENTRY | changes, options(**given), [], [], Path("run"))
    monkeypatch.setenv(*variables.popitem())
    assert run("train", "--seed=-1", status=2).err.startswith(f"warning: {named}")


def test_the_typed_flags_replace_the_entrys_and_cross_milabench_unchanged(monkeypatch):
    typed = ["--no-probe", "--total_timesteps=9", "--exp-name", "auto {run}", "--resume=expr"]
    monkeypatch.setenv("PPO_ATARI_ARGS", shlex.join(typed))
    words = ["--num-iterations", "33", "--seed", "2", "--probe"]
    variables = entries.launch_variables(ENTRY, options(), words, [], None)
    crossed = {name: resolve_expressions(text, "") for name, text in variables.items()}
    words += [resolve_expressions(word, "") for word in entries.typed_words()]
    flags = read_flags(words, read_launcher(crossed), VoirOptions())
    assert flags == Config(
        seed=2, probe=False, total_timesteps=9, exp_name="auto {run}", resume="expr"
    )


def test_it_loads_where_nothing_is_installed(spawn):
    tools = sorted(PACK.glob("tools/[im]*.py"))
    script = "import runpy, sys; print([runpy.run_path(tool)['__doc__'] for tool in sys.argv[1:]])"
    assert "milabench entry" in spawn(sys.executable, "-I", "-S", "-c", script, *tools).succeeds()


def test_torchrun_meets_in_a_file_or_at_the_first_node():
    alone = entries.torchrun(ENTRY | {"devices": [0, 1, 2]}, options(), ["first"], 0)
    assert {"--nproc-per-node=3", "--rdzv-conf=store_type=file"} <= set(alone)
    second = entries.torchrun(ENTRY, options(torchrun__port=1234), ["first", "second"], 1)
    assert {"--nnodes=2", "--node-rank=1", "--master-addr=first", "--master-port=1234"} <= set(
        second
    )


@pytest.mark.parametrize("ssh", [[TESTS / "stand_ins/ssh", "me@node"], []], ids=["ssh", "local"])
def test_a_nodes_command_carries_its_directory_and_variables(spawn, monkeypatch, tmp_path, ssh):
    monkeypatch.setenv("NCCL_IB_HCA", "=mlx5_0 {a}")
    (folder := tmp_path / "it's my pack").mkdir()
    entry = ENTRY | {"definition": str(folder), "env": {"MINE": "auto 'secret' $(id)"}}
    command = ["sh", "-c", 'echo "$PWD|$NCCL_IB_HCA|$MINE|$TOLD|$0"', "a  b"]
    words = entries.self_contained(command, entry, {"TOLD": "1"}, is_over_ssh=bool(ssh))
    as_milabench_runs_them = [resolve_expressions(word, "") for word in words]
    assert not re.search("secret|mlx5", " ".join(words))
    with os.fdopen(entries.standard_input(entry)) as variables:
        said = spawn(*ssh, *as_milabench_runs_them, stdin=variables).succeeds()
    assert said == f"{folder}|=mlx5_0 {{a}}|auto 'secret' $(id)|1|a  b\n"


@pytest.mark.parametrize(
    ("typed", "keeps_its_name"),
    [
        ("", True),
        ("--env-id breakout --seed 2", True),
        ("--env-id Pong-v5", False),
        ("--device cpu", False),
        ("--x", False),
    ],
)
def test_a_changed_workload_has_another_name_and_no_weight(monkeypatch, typed, keeps_its_name):
    monkeypatch.setenv("PPO_ATARI_ARGS", typed)
    entry = ENTRY | {"weight": 1, "dirs": {"venv": sys.prefix}}
    named = entries.named_for_its_flags(entry, ["--env-id", "Breakout-v5"], has_gpus=True)
    assert (named["name"] == "ppo", named["weight"]) == (keeps_its_name, keeps_its_name)


@pytest.mark.parametrize(
    ("is_ours", "by_make", "kills"),
    [(True, False, False), (False, True, False), (False, False, True)],
)
def test_milabench_is_told_to_kill_no_process_on_a_gpu(monkeypatch, is_ours, by_make, kills):
    commands = SimpleNamespace(execute_command=lambda _, with_gpu_warden=True: with_gpu_warden)
    for _entry in range(2):  # milabench runs the benchfile once for each.
        entries.spare_other_processes(commands)
    if by_make:
        monkeypatch.setenv(entries.STARTED_BY_MAKE, "1")
    pack = SimpleNamespace(spares_other_processes=True) if is_ours else object()
    assert commands.execute_command(SimpleNamespace(packs=lambda: [pack])) == kills


def test_the_sites_pip_settings_become_arguments():
    entry = {"pip": {"args": ["--index-url file:///wheels"], "constraints": ["a==1", "b<2"]}}
    arguments = entries.site_pip_arguments(
        entry, options(pip__args="--pre,-q"), Path("notes/site.txt")
    )
    assert arguments == ["--pre", "-q", "--index-url", "file:///wheels", "-c", "notes/site.txt"]
    assert Path("notes/site.txt").read_text() == "a==1\nb<2"


def test_the_monitor_passes_a_signal_on_and_ends_with_the_processes(spawn):
    child, received = spawn("sleep", "600"), []

    def note(number, _frame):
        received.append(number)

    async def poll_as_milabench_does():
        pack = SimpleNamespace(processes=[child.popen])
        monitor.ProcessMonitor.watch(pack, asyncio.get_running_loop())
        signal.raise_signal(signal.SIGTERM)
        child.wait()
        while monitor.ProcessMonitor.current:
            await asyncio.sleep(0)

    before = signal.signal(signal.SIGTERM, note)
    try:
        asyncio.run(poll_as_milabench_does())
    finally:
        assert signal.signal(signal.SIGTERM, before) is note
    assert (child.wait(), received) == (-signal.SIGTERM, [signal.SIGTERM])
