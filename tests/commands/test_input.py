import re
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from folders import output_folder, steady
from ppo_atari import Config, Refused
from ppo_atari.commands.report import ReportOptions
from ppo_atari.commands.sweep.command import SweepOptions
from ppo_atari.config import command_line
from ppo_atari.config.options import describe
from ppo_atari.envs.atari import AtariFactory
from ppo_atari.util.folders import PACK, default_parent
from support import FORMAT_1, SHORT, result_in, strict, words

pytestmark = pytest.mark.toy_atari

BAD_VALUES = [
    *(("--num-envs", value) for value in ("0", "-1", "nan", "2.5", "many", "1e400")),
    ("--num-steps", "0"),
    ("--learning-rate", "0"),
    ("--learning-rate", "inf"),
    ("--gamma", "1.5"),
    ("--ent-coef", "-0.1"),
    ("--seed", "-1"),
    ("--seed", "4294967296"),
    ("--max-episode-steps", "0"),
    ("--precision", "fp16"),
    ("--device", "cuda:x"),
    ("--cpus", "0"),
]


@pytest.fixture
def no_env_is_built(monkeypatch):
    monkeypatch.setattr(AtariFactory, "open", lambda *_, **__: pytest.fail("an env was built"))


@pytest.mark.parametrize("command", ["train", "bench", "sweep", "prepare"])
def test_bad_values_are_refused_with_flag_value_and_advice(refused, no_env_is_built, command):
    for flag, value in BAD_VALUES:
        line = refused(command, flag, value)
        assert all(part in line for part in (flag, value, "give")), line
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("typed", "said"),
    [
        ("train --num-envs 2 --num-steps 4 --num-minibatches 9", "give at most 8"),
        ("train --batch-size 64", "is derived"),
        ("train --batch_size=64", "is derived"),
        ("train --minibatch-size 256 --num-minibatches 4", "drop one of them"),
        ("train --minibatch-size 64 --algorithm impala", "only PPO has this"),
        ("train --num-env 8", "try --num-envs"),
        ("train --seed", "needs a value"),
        ("train --network-width 2", "use --network resnet"),
        ("train --network resnet --network-width 9", "from 1 to 8"),
        ("train --network custom", "pass network="),
        ("sweep --network nature --network-width 1 2", "use --network resnet"),
        ("train --gae True", "try --gae-lambda"),
        ("train --clip 0.2", "try --clip-coef or --clip-vloss"),
        ("train --num-envs 0", "from 1 to 65,536"),
        ("prepare --config fixed --num-minibatches 1e5", "--num-envs 128"),
        ("train --engine reference --compile", "always eager"),
        ("train --no-cuda --device cuda", "contradicts"),
        ("train --num-envs 1e6", "GB free"),
        ("prepare --num-envs 1e6", "GB free"),
        ("bench --run-name a/b", "without a slash"),
        ("train --device gpu", "such as cpu, cuda"),
        ("bench --config fixd", "one of breakout, compiled, fixed"),
        ("bench --config nodes", "needs 2 nodes"),
        ("sweep --cpus 4000", "allowed here"),
        ("eval x --episodes 0", "--episodes 0"),
        ("eval nothing.pt", "nothing.pt cannot be read"),
        ("report", "RUN is missing"),
        ("report nowhere", "nowhere is not a folder"),
        ("compare . . --fail-below nan", "--fail-below nan"),
        ("trian", "try train"),
    ],
)
def test_refusals(refused, no_env_is_built, typed, said):
    assert said in refused(*typed.split())


@pytest.mark.parametrize("value", [0, -1, float("nan"), 2.5, "8", True, [8]])
def test_the_api_raises_for_a_bad_value(value):
    with pytest.raises(Refused, match="--num-envs"):
        Config(num_envs=value)


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("--num_envs 8", {"num_envs": 8}),
        ("--num-envs=8", {"num_envs": 8}),
        ("--total-timesteps 1e6", {"total_timesteps": 10**6}),
        ("--total-timesteps 1_000_000", {"total_timesteps": 10**6}),
        ("--no-anneal-lr --norm_adv False", {"anneal_lr": False, "norm_adv": False}),
        ("--target-return -21", {"target_return": -21}),
    ],
)
def test_spellings(typed, expected):
    assert command_line.parse(Config, typed.split(), "train") == Config(**expected)


@pytest.mark.parametrize(
    ("truth", "texts"), [(True, "y Yes t TRUE on 1"), (False, "n No f False OFF 0")]
)
def test_every_truth_value_that_strtobool_took(truth, texts):
    for text in texts.split():
        for typed in (["--cuda", text], [f"--cuda={text}"]):
            assert command_line.read(Config, typed) == {"cuda": truth}


@pytest.mark.parametrize("name", ["1", "0", "true", "no"])
def test_only_trains_switches_take_the_next_word(name):
    assert command_line.read(ReportOptions, ["--json", name]) == {"json": True, "run": Path(name)}
    assert command_line.read(ReportOptions, ["--json=false", name])["json"] is False
    with pytest.raises(Refused, match="is not a flag"):
        command_line.read(SweepOptions, ["--probe", "--json", name], others=[])


def test_fleet_judges_a_first_folder_that_is_named_like_a_truth_value(run):
    for name, rate in {"1": 500, "2": 1000, "3": 1000, "4": 1000}.items():
        output_folder(name, steady(rate), status="ok", machine={"hostname": f"node{name}"})
    assert strict(run("fleet", "--json", 1, 2, 3, 4, status=1).out)["failing_hosts"] == "node1"


ANY_VALUE = st.sampled_from(
    [
        "0",
        "1",
        "2",
        "3",
        "-1",
        "0.5",
        "1e-30",
        "1e30",
        "nan",
        "-inf",
        "",
        "None",
        "true",
        "é\n",
        "cpu",
    ]
)
# The others only choose places or services, or take minutes.
ANY_FLAG = st.sampled_from(
    sorted(set(describe(Config)) - {"compile", "track", "probe", "capture_video"})
)


@settings(max_examples=80)
@given(changes=st.dictionaries(ANY_FLAG, ANY_VALUE, min_size=1, max_size=2))
def test_any_flag_values_run_or_are_refused(run, changes):
    small = SHORT | {"num_envs": 1, "num_steps": 2, "num_iterations": 2, "warmup_iterations": 0}
    if "None" in (changes.get("num_iterations"), changes.get("num_envs")):
        small |= {"total_timesteps": 8, "cpus": 1}
    outcome = run("train", *words(small | changes), status=None)
    assert (outcome.status, "steps/s (" in outcome.out) in {(0, True), (2, False)}, outcome


@pytest.mark.toy_atari(False)
def test_help_and_plain_refusals_load_neither_torch_nor_envpool(spawn):
    script = f"""
import contextlib, sys
from ppo_atari import cli
for command in cli.COMMANDS:
    with contextlib.suppress(SystemExit):
        cli.run([command, "--help"])
    assert cli.run([command, "--seed=-1"]) == 2
run = {str(FORMAT_1 / "run")!r}
assert cli.run(["report", run, "--html", "page.html"]) == cli.run(["compare", run, run]) == 0
assert not {{"torch", "envpool"}} & set(sys.modules)
"""
    said = spawn(sys.executable, "-c", script).succeeds()
    assert "--num-minibatches" in said
    assert "It trains nothing" in said
    assert not re.search(r"\{None|None\}", said)


def test_a_path_with_spaces_accents_and_a_tilde(run, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    run("train", *words(SHORT, output_dir="~/mes résultats/1"))
    assert result_in("mes résultats/1")["status"] == "ok"
    assert "mes résultats" in run("report", "~/mes résultats/1").out


def test_a_result_is_never_overwritten(run, refused):
    run("train", *words(SHORT, output_dir="out"))
    before = {path: path.read_bytes() for path in Path("out").iterdir()}
    assert "already holds a result" in refused("train", *words(SHORT, output_dir="out"))
    assert {path: path.read_bytes() for path in Path("out").iterdir()} == before


@pytest.mark.parametrize("command", ["train", "prepare", "sweep"])
def test_an_unwritable_folder_is_refused_before_training(refused, no_env_is_built, command):
    Path("file").touch()
    assert "cannot be written" in refused(command, *words(SHORT, cpus=1, output_dir="file/out"))


def test_output_never_goes_into_the_pack(monkeypatch):
    monkeypatch.chdir(PACK / "configs")
    assert not default_parent("runs").is_relative_to(PACK)
