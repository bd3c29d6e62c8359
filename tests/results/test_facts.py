"""Each fact of the one list is changed in turn, and every command must do what the manual says."""

import shutil
from pathlib import Path

import pytest
import torch

import ppo_atari
import scenarios
import stand_in_nvml
from fleets import NAME, node, write_lines
from ppo_atari import Config, Refused
from ppo_atari.analysis.reading.loading import load_run
from ppo_atari.commands.bench_like import workload_like
from ppo_atari.config import command_line
from ppo_atari.config.launch_protocol import LauncherInfo
from ppo_atari.launch.changes import workload_changes
from ppo_atari.results.facts import FACTS
from support import SHORT, lines_in, strict

pytestmark = pytest.mark.toy_atari

# What a difference does. `renames` is a launcher's naming, and `renames a race` is that of a
# workload with a target score. Every fact is listed by `compare`.
WORK = {"renames", "is not compared", "fails", "is repeated", "is kept apart", "ends a resume"}
LEARNING = {"renames a race", "is repeated", "is kept apart", "ends a resume"}
METHOD = {"renames", "fails", "is repeated", "starts a segment"}
MACHINE = {"fails", "starts a segment"}
PROCEDURE = {"is repeated"}


def flags(effects, **values):
    return {name: (effects, {"config": {name: value}}) for name, value in values.items()}


def stored(effects, place, **values):
    return {name: (effects, {place: {name: value}}) for name, value in values.items()}


CHANGES = {
    **flags(WORK, env_id="Pong-v5", network="resnet", network_width=2, algorithm="impala"),
    **flags(WORK, overlap=True, num_envs=4, num_steps=16, num_minibatches=1, update_epochs=2),
    **flags(WORK, precision="bf16", target_kl=0.1, repeat_action_probability=0.25),
    **flags(WORK, full_action_space=True, episodic_life=False, noop_max=0),
    **flags({"renames", "is repeated", "ends a resume"}, envs_per_cpu=3),
    **flags({"renames", "ends a resume"}, minibatch_size=4),
    "world_size": (WORK - {"renames"}, {"resources": {"world_size": 2}}),
    "definitions": (
        WORK - {"renames", "is repeated"},
        {"workload_changes": {"definitions": ["shipped", "Ppo edited (1)"]}},
    ),
    **flags(LEARNING, max_episode_steps=9, learning_rate=0.1, anneal_lr=False),
    **flags(LEARNING, gamma=0.5, gae_lambda=0.5, norm_adv=False, clip_coef=0.5, clip_vloss=False),
    **flags(LEARNING, ent_coef=0.5, vf_coef=0.1, max_grad_norm=9.0),
    **flags(LEARNING | {"fails"}, target_return=5.0),  # It misses that target.
    **flags({"is repeated", "ends a resume"}, seed=2),
    **flags({"renames a race", "is kept apart"}, total_timesteps=20_000_000),
    **flags({"renames a race", "is repeated"}, num_iterations=700_000),
    **flags({"is kept apart"}, exp_name="mine"),
    "own_envs": ({"is kept apart"}, {"own_envs": "Cue under no vector wrapper"}),
    "own_network": ({"is kept apart"}, {"own_network": "Small (checksum 1.0)"}),
    "env_arguments": ({"is kept apart", "ends a resume"}, {"env_arguments": "reward=10"}),
    "init_from": (LEARNING, {"config": {"init_from": "runs/first"}, "initial_weights": "0123"}),
    "stopped_at": ({"is kept apart"}, {"count": 13}),
    "lengthened_from": ({"is kept apart"}, {"earlier_lengths": [16]}),
    "failed": ({"is kept apart", "fails"}, {"status": "failed"}),
    **flags(METHOD, engine="reference", compile=True, torch_deterministic=False, env_pools=2),
    "cudagraphs": (METHOD, {"config": {"cudagraphs": False}, "resources": {"cudagraphs": True}}),
    "cpu_budget": (
        METHOD - {"is repeated"},
        {"config": {"cpus": 2}, "resources": {"cpu_budget": 2}},
    ),
    "device": (
        {"renames", "starts a segment"},
        {"config": {"device": "cpu"}, "resources": {"device": "cuda:1"}},
    ),
    "env": (METHOD - {"renames"}, {"variables": {"OMP_WAIT_POLICY": "ACTIVE"}}),
    **stored({"starts a segment"}, "machine", hostname="odd2"),
    **stored(MACHINE, "machine", cpu="Other", cpu_id="model 9", architecture="sparc", kernel="9"),
    **stored(MACHINE, "machine", logical_cpus=3, physical_cores=3, memory_bytes=2**20),
    **stored(MACHINE, "versions", ppo_atari="9", python="9", torch="9", envpool="9", numpy="9"),
    **stored(MACHINE, "versions", voir="9"),
    # The run that is resumed here records none of these, so they never differ in it.
    **stored({"fails"}, "versions", milabench="9"),
    **stored({"fails"}, "machine", accelerator="Other"),
    **stored({"fails"}, "gpu", driver="9", power_limit_watts=9, max_clock_mhz=9, ecc_enabled=False),
    **stored({"fails"}, "gpu", memory_clock_mhz=9, pcie_width=1),
    **flags(PROCEDURE, warmup_iterations=0, max_seconds=99.0, probe=True, self_check=True),
    **flags(PROCEDURE, checkpoint_every=7),
    **flags(set(), peer_timeout=9.0, auto_resume=True, capture_video=True, track=True),
    **flags(set(), wandb_project_name="mine", wandb_entity="us"),
    **flags({"renames"}, cuda=False),
    "convolution_precision": (set(), {"resources": {"convolution_precision": "tf32"}}),
}
OF_A_WHOLE_FOLDER = {"launcher", "processes"}  # The tests of `compare` have these.
COMPLETE = {
    "machine": {"cpu_id": "model 1"},
    "versions": dict.fromkeys(("python", "numpy", "voir", "milabench"), "1"),
    "gpu": {"max_clock_mhz": 1980},
}
# These are valid only beside another flag.
BESIDE = {"network_width": {"network": "resnet"}}


def test_every_fact_has_a_case():
    assert {*CHANGES, *OF_A_WHOLE_FOLDER} == set(FACTS)


def made_up_run(host, *changes):
    options = {}
    for change in (COMPLETE, *changes):
        for key, value in change.items():
            options[key] = options.get(key, {}) | value if isinstance(value, dict) else value
    folder = node(host, gpus=1, noise=0, **options)
    write_lines(folder / NAME / "D0/episodes.jsonl", [{"step": 1, "return": 1.0}])
    return folder


def naming(name, typed):
    def renames(*workload):
        words = command_line.to_words(BESIDE.get(name, {}))
        typed_words = command_line.to_words(typed)
        launcher = LauncherInfo(
            gpu_assigned=True, workload_flags=[*words, *workload], typed_flags=typed_words
        )
        return bool(workload_changes(launcher))

    if renames():
        return {"renames"}
    return {"renames a race"} if renames("--target-return=1") else set()


@pytest.mark.parametrize("name", CHANGES)
def test_what_the_commands_that_read_runs_do(run, name):
    expected, change = CHANGES[name]
    beside = {"config": BESIDE.get(name, {})}
    usual = [made_up_run(host, beside) for host in ("usual1", "usual2", "usual3")]
    odd = made_up_run("odd", beside, change)
    effects = naming(name, change.get("config", {}))

    if run("compare", usual[0], odd, status=None).status == 2:
        effects.add("is not compared")
    compared = run("compare", usual[0], odd, "--allow-different-workloads", "--json")
    assert name in strict(compared.out)["differences"]
    if strict(run("fleet", "fleet", "--json", status=None).out)["failing_hosts"]:
        effects.add("fails")
    if len(strict(run("scores", usual[0], odd, "--json").out)["games"]) == 2:
        effects.add("is kept apart")
    usual_repeat, odd_repeat = (workload_like(load_run(folder)[-1]) for folder in (usual[0], odd))
    if any(
        getattr(usual_repeat, x) != getattr(odd_repeat, x) for x in ("argv", "variables", "per_gpu")
    ):
        effects.add("is repeated")
    assert effects == expected - {"ends a resume", "starts a segment"}


@pytest.fixture(scope="module")
def stopped_runs():
    return {}


@pytest.fixture
def stopped(stopped_runs, tmp_path_factory):
    """A copy of a run that has one iteration left."""
    if not stopped_runs:
        folder = stopped_runs["folder"] = tmp_path_factory.mktemp("stopped") / "out"
        short = SHORT | {
            "output_dir": folder,
            "checkpoint_every": 1,
            "cpus": 1,
            "max_episode_steps": 5,
        }
        with pytest.raises(scenarios.Stop):
            scenarios.train(short | {"warmup_iterations": 0}, stop_after=3)
    return Path(shutil.copytree(stopped_runs["folder"], "out"))


# These have tests of their own, since they take long or need more than one changed value.
NEEDS_MORE = {"probe", "capture_video", "track", "total_timesteps", "num_iterations", "failed"}


@pytest.mark.parametrize("name", [name for name in CHANGES if name not in NEEDS_MORE])
def test_what_a_resume_does(stopped, name):
    """A flag of the experiment is given anew. Any other fact is changed in the stored run."""
    expected, change = CHANGES[name]
    given = {}
    if "ends a resume" in expected and "config" in change:
        given = change["config"] | BESIDE.get(name, {})
    elif name == "world_size":
        checkpoint = torch.load(stopped / "checkpoint.pt")
        torch.save(checkpoint | {"world_size": 2}, stopped / "checkpoint.pt")
    else:
        parts = lines_in(stopped, "parts.jsonl")
        for key, value in change.items():
            parts[-1][key] = (
                (parts[-1].get(key) or {}) | value if isinstance(value, dict) else value
            )
        write_lines(stopped / "parts.jsonl", parts)
    try:
        result = ppo_atari.train(Config(resume=stopped, **given))
        effects = {"starts a segment"} if result.earlier_rates else set()
    except Refused:
        effects = {"ends a resume"}
    assert effects == expected & {"ends a resume", "starts a segment"}


def resume_on_a_driver(driver):
    toy = scenarios.TOY | scenarios.SIMULATED | {"self_check": False, "output_dir": "out"}
    with stand_in_nvml.installed(), pytest.raises(scenarios.Stop):
        scenarios.train(toy, stop_after=2, toys=2)
    with stand_in_nvml.installed(driver=driver):
        return scenarios.train({"resume": "out"}, toys=2).result.earlier_rates


@pytest.mark.parametrize(("driver", "earlier"), [(stand_in_nvml.DRIVER, 0), ("590.10", 1)])
def test_a_gpus_facts_are_known_in_time_to_start_a_segment(simulator, driver, earlier):
    assert len(simulator(resume_on_a_driver, driver)) == earlier


def test_a_budget_that_a_quota_has_cut_fails_no_node(fleet):
    for host in ("a", "b", "c"):
        node(host, gpus=1)
    node("d", gpus=1, resources={"cpu_budget": 27, "cpu_source": "cgroup"})
    fleet(status=0)
