"""The workload of a stored run, for `bench --like`."""

from dataclasses import fields
from typing import Any

from ppo_atari.bench.workload import NamedWorkload
from ppo_atari.config import Config, command_line
from ppo_atari.config.roles import SAME_ON_ALL_RANKS, Needs
from ppo_atari.config.training import CUSTOM_ENVS
from ppo_atari.config.training_flags import TrainingFlags, default_values, flags_marked
from ppo_atari.config.voir_options import VoirOptions
from ppo_atari.errors import Refused
from ppo_atari.report.runs import OUR_NAMES, OUTPUT_FOLDER, Run
from ppo_atari.report.settings import settings_of

# What is left out belongs to the place where it ran: the device, the CPUs and the outputs.
_KEPT = (
    *flags_marked(*SAME_ON_ALL_RANKS, Needs.FAST_ENGINE),
    *("torch_deterministic", "self_check", "max_seconds", "checkpoint_every"),
)
_TORCHATARI_ITERATIONS = 33  # voir ended those runs, long before their step count.


def workload_like(run: Run) -> NamedWorkload:
    settings = settings_of(run)
    if settings.flags is None:
        raise Refused(f"--like {run.folder}: that run did not record its flags")
    if settings.flags.network == "custom" or settings.flags.env_id.startswith(CUSTOM_ENVS):
        raise Refused(f"--like {run.folder}: its own network or envs need the Python API")
    flags = _own_flags(settings.flags)
    if not run.outputs:
        flags["num_iterations"] = _TORCHATARI_ITERATIONS
    # A workload's name promises its flags, and the default's promises envs that follow the CPUs.
    is_named = run.outputs and run.launcher != OUTPUT_FOLDER and run.name != OUR_NAMES[0]
    is_unchanged = is_named and not run.outputs[0].result.workload_changes
    name = run.name if is_unchanged else f"{OUR_NAMES[0]}-like"
    return NamedWorkload(
        name=name,
        group=name,
        weight=1.0,
        per_gpu=settings.world_size == 1,
        machines=1,
        argv=command_line.to_words(flags),
        voir=VoirOptions(),
        variables={},
    )


def _own_flags(stored: TrainingFlags) -> dict[str, Any]:
    defaults = default_values(stored.algorithm) | {"algorithm": Config.algorithm}
    # The count of minibatches is kept, and their size follows from it.
    names = (one.name for one in fields(stored) if one.name in {*_KEPT} - {"minibatch_size"})
    return {
        name: getattr(stored, name) for name in names if getattr(stored, name) != defaults[name]
    }
