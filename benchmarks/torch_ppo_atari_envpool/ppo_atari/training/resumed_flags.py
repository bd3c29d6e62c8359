"""The flags of a resume. One that is left out has its stored value, and one given is compared."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ppo_atari.config import Config, ResolvedConfig, RunConfig
from ppo_atari.config.config import minibatches_nearest
from ppo_atari.config.flags import (
    FREE_ON_RESUME,
    Hides,
    Needs,
    Role,
    TrainingFlags,
    default_values,
    flags_marked,
)
from ppo_atari.config.options import as_typed, flag
from ppo_atari.envs.game_names import resolve_game
from ppo_atari.errors import Refused
from ppo_atari.results.parts import Part
from ppo_atari.results.segments import lengths_of
from ppo_atari.training.checkpoint import Checkpoint

log = logging.getLogger(__name__)

_FIXED_FLAGS = flags_marked(Role.WORKLOAD, Role.LEARNING)
_LENGTH_FLAGS = ("num_iterations", "total_timesteps")


@dataclass(frozen=True)
class StoredFlags:
    """A run's flags, as its checkpoint has them, or else its last part."""

    config: RunConfig
    world_size: int
    source: str
    """Where they are from, for messages."""

    @property
    def batch_size(self) -> int:
        return (self.config.num_envs or 1) * self.config.num_steps

    def iterations_in(self, steps: int) -> int:
        return steps // (self.batch_size * self.world_size)

    def differences_from(self, other: TrainingFlags) -> list[str]:
        """Return the flags, apart from the length, by which another run learns something else."""
        # The size of a minibatch only follows from their count.
        ignored = (*_LENGTH_FLAGS, "minibatch_size")
        names = [name for name in _FIXED_FLAGS if name not in ignored]
        return [flag(name) for name in names if getattr(self.config, name) != getattr(other, name)]


def resume_flag(config: Config) -> str:
    """Return the flag by which the caller asked to go on, for messages."""
    return "--resume" if config.resume else "--auto-resume"


def learning_flags(config: Config) -> dict[str, Any]:
    """Return the flags that were given, of those that a resume may not change."""
    return {name: value for name, value in config.given.items() if name in _FIXED_FLAGS}


def flags_to_go_on_with(config: Config, stored: StoredFlags, parts: Sequence[Part]) -> RunConfig:
    """Return the stored flags with those given over them, or refuse any that conflict."""
    given = config.given
    # A part can have begun to train towards a greater length than its checkpoint knows of.
    lengths = {stored.iterations_in(steps) for steps in lengths_of(parts)}
    length = max(lengths | {stored.config.num_iterations or 0})
    asked = config.num_iterations or stored.iterations_in(config.total_timesteps or 0)
    # A job's first command is still the one that is requeued after its run has been lengthened.
    is_requeued = bool(config.auto_resume) and asked in lengths

    compared = learning_flags(config)
    if asked >= length or is_requeued:
        for name in _LENGTH_FLAGS:
            compared.pop(name, None)
    _refuse_conflicts(compared, stored, length, resume_flag(config))
    if not config.resume:
        _refuse_dropped_flags(config, parts)

    changes: dict[str, Any] = {"num_iterations": max(length, asked), "max_seconds": None}
    if "device" in given or "cuda" in given:
        changes |= {"device": None, "cuda": True, "cudagraphs": False}
    if config.engine == "reference":
        for name in flags_marked(Needs.FAST_ENGINE):
            changes[name] = getattr(TrainingFlags, name)
    for name in flags_marked(*FREE_ON_RESUME):
        if name in given:
            changes[name] = given[name]
    if config.checkpoint_every == 0:  # The one that is there must not fall behind the logs.
        changes["checkpoint_every"] = None
    continued = replace(stored.config, **changes)
    config.refuse_ignored_flags(continued)
    return continued


def _refuse_conflicts(
    given: Mapping[str, Any], stored: StoredFlags, length: int, asked_by: str
) -> None:
    conflicts = []
    for name, value in given.items():
        if _agrees(name, given, stored):
            continue
        if name in _LENGTH_FLAGS:
            had = f"{length} iterations"
        elif name == "minibatch_size":
            had = f"--num-minibatches {stored.config.num_minibatches}"
        else:
            had = str(getattr(stored.config, name)).replace("None", "none")
        conflicts.append(f"{flag(name)} {value} ({stored.source} has {had})")
    if conflicts:
        raise Refused(f"{asked_by} conflicts with {', '.join(conflicts)}: drop what conflicts")


def _agrees(name: str, given: Mapping[str, Any], stored: StoredFlags) -> bool:
    """Tell whether the flag, given at the start, could have led to the stored value."""
    value = given[name]
    if name == "minibatch_size":
        count = minibatches_nearest(stored.batch_size, value)
        return value == stored.config.minibatch_size or count == stored.config.num_minibatches
    # The size of a minibatch and their count hide each other, so both are compared.
    hiding = [other for other in flags_marked(Hides(name)) if other != "minibatch_size"]
    if any(other in given for other in hiding):
        return True
    if name in _LENGTH_FLAGS:  # Only a length that is too short gets here.
        return False
    if value == getattr(stored.config, name):
        return True
    return name == "env_id" and _is_another_name_for(value, stored.config.env_id)


def _is_another_name_for(name: str, env_id: str) -> bool:
    try:
        return resolve_game(name, quiet=True) == env_id
    except Refused:
        return False


def _refuse_dropped_flags(config: Config, parts: Sequence[Part]) -> None:
    """Under --auto-resume a command says what a new run would be, so it must say it in full."""
    commands = [part.given for part in parts if part.given is not None]
    if not commands:
        return
    given = config.given
    covered = [*given, *flags_marked(*map(Hides, given))]
    if config.num_iterations or config.total_timesteps:
        covered += _LENGTH_FLAGS
    defaults = default_values(config.algorithm or TrainingFlags.algorithm)
    dropped = []
    for name, value in commands[-1].items():
        if name not in covered and value != defaults.get(name):
            dropped.append(as_typed(name, value))
    if dropped:
        raise Refused(
            f"--auto-resume: this run was started with {', '.join(dropped)}, which is now left "
            "out. Give it again, use --resume, or choose another --output-dir"
        )


def announce_a_greater_length(checkpoint: Checkpoint, config: ResolvedConfig) -> None:
    """Say that the run grows, and what that does to its learning rate."""
    before = checkpoint.config
    grows = f"The run grows from {before.total_timesteps:,} to {config.total_timesteps:,} steps."
    if not config.anneal_lr:
        log.info("%s The learning rate is not annealed, and stays as it is.", grows)
        return
    done = checkpoint.counters.iterations
    log.warning(
        "%s The learning rate is annealed over the new length, so it jumps from %.3g to %.3g, and "
        "the run is not the same as one that had this length from the start.",
        grows,
        before.learning_rate * (1 - done / (before.num_iterations or 1)),
        config.learning_rate_at(done + 1),
    )
