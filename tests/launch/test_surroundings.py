"""What a shell, a module or a pod sets is ignored, or stored and compared, or refused by name."""

import os
from pathlib import Path

import pytest

from fleets import kinds, node, nodes
from folders import output_folder, steady
from ppo_atari.host.contention import LoadMeter
from ppo_atari.host.cpus import CpuBudget
from ppo_atari.launch.workloads import read_workload
from ppo_atari.util.validation import to_json
from support import POD, PPO_ATARI, SECRETS, SHORT, result_in, strict, words

pytestmark = [pytest.mark.toy_atari, pytest.mark.slow]


def test_a_tuning_variable_is_stored_and_compared_and_no_secret_is(run, monkeypatch):
    monkeypatch.delenv("OMP_WAIT_POLICY", raising=False)
    run("train", *words(SHORT, output_dir="clean"))
    for name, value in (SECRETS | {"CUDA_LAUNCH_BLOCKING": "1", "OMP_NUM_THREADS": "1"}).items():
        monkeypatch.setenv(name, value)
    run("train", *words(SHORT, output_dir="tuned"))
    compared = strict(run("compare", "clean", "tuned", "--json").out)
    assert compared["differences"] == {"env": ["none", "CUDA_LAUNCH_BLOCKING=1"]}
    assert not any(b"hunter2" in file.read_bytes() for file in Path("tuned").iterdir())


@pytest.mark.parametrize("config", ["fixed", "gpus"])
def test_a_pod_measures_itself(run, monkeypatch, config):
    for name, value in (POD | SECRETS).items():
        monkeypatch.setenv(name, value)
    run("bench", f"--config={config}", "--base=.", *words(SHORT, probe=False, self_check=False))
    (result,) = Path("runs").rglob("result.json")
    assert result_in(result.parent)["resources"]["world_size"] == 1
    files = [file for file in Path("runs").rglob("*") if file.is_file()]
    assert not any(b"hunter2" in file.read_bytes() for file in files)


def test_prepare_is_no_rank(run, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert run("prepare", *words(SHORT)).out.startswith("Ready")


def test_containers_with_random_names_are_told_to_take_the_nodes(fleet):
    nodes(2, gpus=1)
    for host in ("3f9a1c", "b07e44"):
        node(host, gpus=1, gpu={"uuid": "GPU-one"})
    judged = fleet()
    assert kinds(judged) == {"3f9a1c": {"same_gpu_twice"}, "b07e44": {"same_gpu_twice"}}
    assert "fixed host name" in judged["3f9a1c"]["reasons"][0]["text"]


@pytest.mark.parametrize(
    ("stat", "is_unread"),
    [("cpu40 5 0 5 9 0 0 0 0", False), ("cpu0 5 0 5 9 0 0 0 0", True), ("cpu40" + " 0" * 8, True)],
    ids=["real", "other CPUs", "zeros"],
)
def test_a_virtual_proc_stat_is_noted(run, tmp_path, stat, is_unread):
    Path("proc").mkdir()
    Path("proc/stat").write_text(f"cpu 5 0 5 9 0 0 0 0\n{stat}\n")
    contention = LoadMeter(CpuBudget(1, "affinity", "", [40], False), tmp_path).read()
    folder = output_folder("out", steady(100), status="ok", contention=to_json(contention))
    assert ("contention could not be read" in run("report", folder).out) == is_unread


@pytest.mark.parametrize(
    "command",
    [
        ["train", "--output-dir", "s3://bucket/run"],
        ["bench", "--base=gs://bucket"],
        ["bench"],
        ["sweep", "--output-dir=s3://bucket"],
        ["fleet", ".", "--csv=az://bucket/fleet.csv"],
    ],
    ids=" ".join,
)
def test_a_url_is_no_folder(refused, monkeypatch, command):
    monkeypatch.setenv("MILABENCH_BASE", "gs://bucket")
    assert "://bucket" in refused(*command)
    assert not list(Path().glob("*:"))


@pytest.mark.parametrize(
    ("library", "command"), [("pydantic", ["--help"]), ("torch", ["train"]), ("torch", ["prepare"])]
)
def test_an_import_that_fails_names_pythonpath(spawn, monkeypatch, library, command):
    Path("module").mkdir()
    Path(f"module/{library}.py").write_text("raise ValueError('built for another Python')")
    monkeypatch.setenv("PYTHONPATH", f"module:{os.environ['PYTHONPATH']}")
    child = spawn(*PPO_ATARI, *command)
    assert child.wait() == 1
    assert "PYTHONPATH puts module:" in child.output.splitlines()[-1]


def test_a_file_may_be_included_twice_but_not_in_a_circle(refused):
    Path("defaults.yaml").write_text("_base: {argv: {--seed: 7}}")
    Path("a.yaml").write_text("include: [defaults.yaml]\nmine: {inherits: _base}")
    Path("all.yaml").write_text("include: [a.yaml, defaults.yaml]")
    assert read_workload(Path("all.yaml")).flags == {"seed": 7}
    Path("defaults.yaml").write_text("include: [all.yaml]")
    assert "includes itself" in refused("bench", "--config=all.yaml")


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        ('env: {X: "${oc.env:HOME}/x"}', "only milabench can fill in the ${...} of X"),
        ("argv:\n    # --seed: 2", "'argv' is empty"),
        ("voir:\n    options:", "'options' is empty"),
    ],
)
def test_what_milabench_would_read_otherwise_is_refused(refused, lines, cause):
    base = "_base: {argv: {--seed: 7}, voir: {options: {skip: 1}}}"
    Path("a.yaml").write_text(f"{base}\nmine:\n  inherits: _base\n  {lines}\n")
    assert cause in refused("bench", "--config=a.yaml")
