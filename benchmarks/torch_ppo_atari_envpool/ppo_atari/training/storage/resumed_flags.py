"""The flags of a resume. One that is left out has its stored value, and one given is compared."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ppo_atari.algorithms.base import Algorithm
from ppo_atari.config import Config, RunConfig
from ppo_atari.config.config import minibatches_nearest
from ppo_atari.config.flags import (
    Hides,
    Needs,
    TrainingFlags,
    default_values,
    flags_marked,
)
from ppo_atari.config.options import as_typed, flag
from ppo_atari.envs.game_names import resolve_game
from ppo_atari.errors import Refused
from ppo_atari.results import facts
from ppo_atari.results.facts import Exemption
from ppo_atari.results.parts import Part
from ppo_atari.results.segments import lengths_of
from ppo_atari.runtime.device import could_have_graphs

log = logging.getLogger(__name__)

_FIXED_FLAGS = facts.flags_of(facts.select(*facts.EXPERIMENT_ROLES, unless=Exemption.LABEL))
_LENGTH_FLAGS = facts.flags_of(facts.exempt(Exemption.LENGTH))


@dataclass(frozen=True)
class StoredFlags:
    """A run's flags, as its checkpoint has them, or else its last part."""

    config: RunConfig
    world_size: int
    source: str
    """Where the flags were read from, for messages."""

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
    """Return the given flags that decide what is learned. A resume may not change them."""
    return {name: value for name, value in config.given.items() if name in _FIXED_FLAGS}


def flags_to_go_on_with(config: Config, stored: StoredFlags, parts: Sequence[Part]) -> RunConfig:
    """Return the stored flags with those given over them, or refuse any that conflict."""
    # A part can have begun to train towards a greater length than its checkpoint knows of.
    past_lengths = {stored.iterations_in(steps) for steps in lengths_of(parts)}
    length = max(past_lengths | {stored.config.num_iterations or 0})
    asked_length = config.num_iterations or stored.iterations_in(config.total_timesteps or 0)
    # A job's first command is still the one that is requeued after its run has been lengthened.
    is_requeued = bool(config.auto_resume) and asked_length in past_lengths
    is_too_short = asked_length < length and not is_requeued

    _refuse_conflicts(config, stored, length, is_too_short)
    if not config.resume:
        _refuse_dropped_flags(config, parts)

    continued = replace(
        stored.config, num_iterations=max(length, asked_length), **_free_flags(config, stored)
    )
    config.refuse_ignored_flags(continued)
    return continued


def _free_flags(config: Config, stored: StoredFlags) -> dict[str, Any]:
    """Return the values that replace stored ones, among the flags that a resume may change."""
    given = config.given
    values: dict[str, Any] = {"max_seconds": None}
    device = stored.config.asked_device
    if "device" in given or "cuda" in given:  # The stored choice of a device no longer holds.
        values |= {"device": None, "cuda": True}
        device = "cpu" if config.cuda is False else config.device
    if stored.config.cudagraphs and not could_have_graphs(device):
        values["cudagraphs"] = None
    if config.engine == "reference":
        for name in flags_marked(Needs.FAST_ENGINE):
            if getattr(stored.config, name):
                values[name] = getattr(TrainingFlags, name)
    values |= {name: value for name, value in given.items() if name not in _FIXED_FLAGS}
    if config.checkpoint_every == 0:  # The folder's checkpoint must not fall behind the logs.
        values["checkpoint_every"] = None
    return values


def _refuse_conflicts(config: Config, stored: StoredFlags, length: int, is_too_short: bool) -> None:
    given = learning_flags(config)
    conflicts = []
    for name, value in given.items():
        if _is_hidden(name, given):
            continue
        if name in _LENGTH_FLAGS:
            if is_too_short:
                conflicts.append(f"{flag(name)} {value} ({stored.source} has {length} iterations)")
        elif not _agrees(name, value, stored):
            stored_value = _describe_stored(name, stored)
            conflicts.append(f"{flag(name)} {value} ({stored.source} has {stored_value})")
    if conflicts:
        raise Refused(
            f"{resume_flag(config)} conflicts with {', '.join(conflicts)}: drop what conflicts"
        )


def _is_hidden(name: str, given: Mapping[str, Any]) -> bool:
    """Tell whether another given flag settles what this one would, so that it has no effect."""
    # The size of a minibatch and their count hide each other, so both are compared.
    if name == "minibatch_size":
        return False
    hiding = [other for other in flags_marked(Hides(name)) if other != "minibatch_size"]
    return any(other in given for other in hiding)


def _agrees(name: str, value: Any, stored: StoredFlags) -> bool:
    """Tell whether the flag, given at the start, could have led to the stored value."""
    if value == getattr(stored.config, name):
        return True
    if name == "init_from":  # Weights that are still there are compared by their digest.
        return bool(value.exists())
    if name == "minibatch_size":
        return minibatches_nearest(stored.batch_size, value) == stored.config.num_minibatches
    return name == "env_id" and _is_another_name_for(value, stored.config.env_id)


def _describe_stored(name: str, stored: StoredFlags) -> str:
    if name == "minibatch_size":
        return f"--num-minibatches {stored.config.num_minibatches}"
    value = getattr(stored.config, name)
    return "none" if value is None else str(value)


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
    covered = list(given)
    for name in given:
        covered += flags_marked(Hides(name))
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


def announce_a_greater_length(before: Algorithm[Any], now: Algorithm[Any], done: int) -> None:
    """Say that the run grows after so many iterations, and what that does to its learning rate."""
    old, new = before.config, now.config
    grows = f"The run grows from {old.total_timesteps:,} to {new.total_timesteps:,} steps."
    old_rate = before.learning_rate(min(done + 1, old.num_iterations))
    new_rate = now.learning_rate(done + 1)
    if old_rate == new_rate and not new.anneal_lr:
        log.info("%s The learning rate stays as it is.", grows)
        return
    log.warning(
        "%s The learning rate is annealed over the new length, so it jumps from %.3g to %.3g, and "
        "the run is not the same as one that had this length from the start.",
        grows,
        old_rate,
        new_rate,
    )
