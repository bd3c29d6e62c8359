"""The flags that a caller gave to `train`, on the command line or through the API."""

import logging
from dataclasses import InitVar, dataclass, make_dataclass
from typing import TYPE_CHECKING, Any

from ppo_atari.config.config import ResolvedConfig, RunConfig
from ppo_atari.config.flags import TrainingFlags, default_values, flags_lacked_by
from ppo_atari.config.options import Options, describe, flag
from ppo_atari.errors import Refused

log = logging.getLogger(__name__)

_HOW_TO_CHANGE_A_STORED_BATCH = (
    "To change the batch of a result's config, set minibatch_size and batch_size to None"
)


if TYPE_CHECKING:
    _EachFlag = TrainingFlags  # So that an editor shows each flag's name, type and help.
else:
    # The same flags, each with None for its default, so that we can tell which were given.
    _EachFlag = make_dataclass(
        "_EachFlag",
        [(name, option.type | None, None) for name, option in describe(TrainingFlags).items()],
        bases=(Options,),
        frozen=True,
        kw_only=True,
    )


@dataclass(frozen=True, kw_only=True)
class Config(_EachFlag):
    """The flags of a training run. One that is left out is None.

    It then takes the algorithm's published value, or in a resume its stored value. A result's
    `config` has the values that ran. `ppo-atari train --help` describes each flag.
    """

    batch_size: InitVar[int | None] = None
    """The batch size cannot be chosen: it is always `num_envs` times `num_steps`.

    It is accepted only so that `Config(**result.config)` works, and any other value is refused.
    """

    def __post_init__(self, batch_size: int | None) -> None:
        options = describe(Config)
        for name, value in self.given.items():
            object.__setattr__(self, name, options[name].checked(value))
        derived_batch_size = (self.num_envs or 0) * (self.num_steps or 0)
        if batch_size is not None and batch_size != derived_batch_size:
            raise Refused(
                f"batch_size {batch_size} is derived, as num_envs x num_steps: drop it. "
                + _HOW_TO_CHANGE_A_STORED_BATCH
            )
        if self.resume:  # What it leaves out is known only when the checkpoint has been read.
            return
        if self.auto_resume and not self.output_dir:
            raise Refused("--auto-resume needs the same folder at each start: give --output-dir")
        self.with_defaults()  # It refuses flags that contradict each other.

    @classmethod
    def declaration(cls) -> type[Options]:
        return TrainingFlags

    @property
    def given(self) -> dict[str, Any]:
        """Return the flags that were not left out, by name."""
        return {name: value for name, value in vars(self).items() if value is not None}

    def with_defaults(self) -> RunConfig:
        """Return the flags of a new run, in which those that were left out have their defaults."""
        defaults = default_values(self.algorithm or TrainingFlags.algorithm)
        config = RunConfig(**defaults | self.given)
        self.refuse_ignored_flags(config)
        return config

    def resolved(self, cpu_budget: int, accelerated: bool, world_size: int) -> ResolvedConfig:
        """Return the flags of a new run on such a machine, with every count filled in."""
        return self.with_defaults().resolved(cpu_budget, accelerated, world_size)

    def refuse_ignored_flags(self, config: RunConfig) -> None:
        """Refuse any flag that was given, and would have no effect on the run of `config`."""
        given = self.given
        if self.minibatch_size and self.num_minibatches:
            # Both are allowed if they agree, as they do in a result's `config`.
            shape = config.shape_for(config.num_envs) if config.num_envs else None
            if shape is None or shape.minibatch_size != self.minibatch_size:
                raise Refused(
                    f"--minibatch-size {self.minibatch_size} and --num-minibatches "
                    f"{self.num_minibatches} both say how to cut the batch: drop one of them. "
                    + _HOW_TO_CHANGE_A_STORED_BATCH
                )
            del given["minibatch_size"]
        lacked = [flag(name) for name in flags_lacked_by(config.algorithm) if name in given]
        if lacked:
            raise Refused(
                f"{', '.join(lacked)}: only PPO has this, and not --algorithm {config.algorithm}; "
                "drop it"
            )

    def warn_if_lengths_disagree(self, config: RunConfig, world_size: int) -> None:
        """Warn if `total_timesteps` was given, and `num_iterations` overrides it in `config`."""
        if self.num_iterations is None or self.total_timesteps is None:
            return
        # Without an env count the batch follows the machine, so the two could agree only by chance.
        if config.num_envs is not None:
            steps_per_iteration = config.num_envs * config.num_steps * world_size
            if self.total_timesteps // steps_per_iteration == self.num_iterations:
                return
        log.warning(
            "--total-timesteps %d is ignored, because --num-iterations %d replaces it: drop one of "
            "them, or in a Config set it to None",
            self.total_timesteps,
            self.num_iterations,
        )
