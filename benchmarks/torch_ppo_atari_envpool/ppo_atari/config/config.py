"""The settings of a run as a whole: which flags contradict each other, and what is derived."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from ppo_atari.config.flags import UNROLLS_PER_STEP, CountOrZero, TrainingFlags, flags_lacked_by
from ppo_atari.config.options import Count, EpisodeSteps, Options, Seed
from ppo_atari.errors import Refused
from ppo_atari.util import extras
from ppo_atari.util.folders import check_writable
from ppo_atari.util.validation import Range

ENVS_PER_CPU = 4
ENVS_PER_CPU_WITH_ACCELERATOR = 8
FRAMES_PER_STEP = 4
CUSTOM_ENVS = "custom/"  # Starts the env id of a run on a caller's own envs.


class BatchShape(NamedTuple):
    """The shape of one rank's rollout."""

    envs: int
    steps: int
    minibatches: int
    by_unroll: bool = False
    """Whether an env's steps stay together in one minibatch."""

    @property
    def size(self) -> int:
        return self.envs * self.steps

    @property
    def minibatch_size(self) -> int:
        """Return the size of the largest minibatch. Others may be a sample or an unroll shorter."""
        if self.by_unroll:
            return _divide_rounding_up(self.envs, self.minibatches) * self.steps
        return _divide_rounding_up(self.size, self.minibatches)


def _divide_rounding_up(total: int, divisor: int) -> int:
    return (total + divisor - 1) // divisor


def minibatches_nearest(batch_size: int, rows: int) -> int:
    """Return the count, at least one, whose minibatches come nearest to so many rows."""
    fewer = max(1, batch_size // rows)
    return min(fewer, fewer + 1, key=lambda count: abs(batch_size / count - rows))


@dataclass(frozen=True, kw_only=True)
class RunConfig(TrainingFlags):
    """A value for each flag, without contradictions. `Config.with_defaults` makes one."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_device()
        self._check_engine()
        if self.overlap and self.target_kl:
            raise Refused(
                f"--target-kl {self.target_kl} would make the actor wait for each epoch's result: "
                "drop it, or drop --overlap"
            )
        if self.network_width > 1 and self.network != "resnet":
            raise Refused(
                f"--network-width {self.network_width}: --network {self.network} has one width; "
                "drop the flag, or use --network resnet"
            )
        if self.num_envs is not None:
            self._check_batch(self.num_envs)
        if self.num_iterations is not None:
            self._check_warmup(self.num_iterations, f"--num-iterations {self.num_iterations}")

    def as_json(self) -> dict[str, Any]:
        """Return the flags to store. One that the algorithm lacks is null."""
        stored = super().as_json()
        for name in flags_lacked_by(self.algorithm):
            if name != "minibatch_size":  # Every algorithm's minibatches have a size.
                stored[name] = None
        return stored

    @property
    def asked_device(self) -> str | None:
        return self.device if self.cuda else "cpu"

    def asks_for_self_check(self, accelerated: bool) -> bool:
        if self.self_check is None:
            return accelerated or self.compile
        return self.self_check

    def batch_shape(self, cpu_budget: int, accelerated: bool) -> BatchShape:
        envs = self.num_envs or cpu_budget * self._envs_per_cpu(accelerated)
        return self.shape_for(envs)

    def resolved(
        self, cpu_budget: int, accelerated: bool, world_size: int, most_rates: int | None = None
    ) -> "ResolvedConfig":
        """Fill in the counts that follow the machine.

        `most_rates`, if given, is the most iterations that may follow the warm-up.
        """
        shape = self.batch_shape(cpu_budget, accelerated)
        steps = shape.size * world_size
        iterations = self.num_iterations or self.total_timesteps // steps
        self._check_warmup(
            iterations,
            f"--total-timesteps {self.total_timesteps} ({iterations} iterations of {steps} steps)",
        )
        warmup = self.warmup_iterations
        if warmup is None:
            warmup = min(3, iterations - 1)
        if most_rates:
            iterations = min(iterations, warmup + most_rates)
        counts: dict[str, Any] = {
            "envs_per_cpu": self._envs_per_cpu(accelerated),
            "num_envs": shape.envs,
            "num_minibatches": shape.minibatches,
            "num_iterations": iterations,
            "total_timesteps": min(iterations * steps, 10**15),
            "warmup_iterations": warmup,
        }
        return ResolvedConfig(**vars(self) | counts)

    def shape_for(self, envs: int) -> BatchShape:
        """Return the shape that a rollout of so many envs has."""
        unrolls = UNROLLS_PER_STEP.get(self.algorithm)
        if self.num_minibatches:
            minibatches = self.num_minibatches
        elif unrolls:
            minibatches = _divide_rounding_up(envs, unrolls)
        else:
            minibatches = minibatches_nearest(envs * self.num_steps, self.minibatch_size)
        return BatchShape(envs, self.num_steps, minibatches, by_unroll=unrolls is not None)

    def _envs_per_cpu(self, accelerated: bool) -> int:
        return self.envs_per_cpu or (ENVS_PER_CPU_WITH_ACCELERATOR if accelerated else ENVS_PER_CPU)

    def _check_engine(self) -> None:
        if self.engine != "reference":
            return
        if self.compile or self.cudagraphs:
            asked = "compile" if self.compile else "cudagraphs"
            raise Refused(
                f"--{asked}: --engine reference is always eager; use --no-{asked} or --engine fast"
            )
        if (self.env_pools or 1) > 1:
            raise Refused(
                f"--env-pools {self.env_pools}: --engine reference has one pool; drop the flag, "
                "or use --engine fast"
            )

    def _check_device(self) -> None:
        if self.device is not None and not re.fullmatch(r"[a-z]+(:(0|[1-9]\d?))?", self.device):
            raise Refused(f"--device {self.device!r}: give a name such as cpu, cuda or cuda:1")
        if not self.cuda and self.device not in (None, "cpu"):
            raise Refused(f"--no-cuda contradicts --device {self.device}: drop one of them")
        if self.cudagraphs and not (self.asked_device or "cuda").startswith("cuda"):
            raise Refused(f"--cudagraphs needs CUDA, not --device {self.asked_device}: drop it")

    def _check_batch(self, num_envs: int) -> None:
        if (self.env_pools or 1) > num_envs:
            raise Refused(
                f"--env-pools {self.env_pools} is more than --num-envs {num_envs}: give at most "
                f"{num_envs}"
            )
        shape = self.shape_for(num_envs)
        if shape.by_unroll and shape.minibatches > num_envs:
            raise Refused(
                f"--num-minibatches {shape.minibatches} is more than --num-envs {num_envs}, and "
                f"--algorithm {self.algorithm} keeps an env's steps together: give at most "
                f"{num_envs}"
            )
        if shape.minibatches > shape.size:
            raise Refused(
                f"--num-minibatches {shape.minibatches} is more than the {shape.size} samples of "
                f"--num-envs {num_envs} x --num-steps {self.num_steps}: give at most {shape.size}"
            )

    def _check_warmup(self, iterations: int, length: str) -> None:
        """Refuse a run that is all warm-up. `length` names the flag that set its length."""
        warmup = self.warmup_iterations or 0
        if iterations <= warmup:
            advice = "lengthen the run or shorten the warm-up" if warmup else "lengthen the run"
            raise Refused(
                f"{length} leaves no iteration to measure after --warmup-iterations {warmup}: "
                f"{advice}"
            )


@dataclass(frozen=True, kw_only=True)
class ResolvedConfig(RunConfig):
    """A RunConfig in which every count is known. `minibatch_size` is the largest minibatch's."""

    num_envs: Count = 1
    envs_per_cpu: Count = 1
    num_minibatches: Count = 1
    num_iterations: Count = 1
    warmup_iterations: CountOrZero = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "minibatch_size", self.shape_for(self.num_envs).minibatch_size)

    @property
    def batch_size(self) -> int:
        """Return the number of samples in one rank's rollout."""
        return self.num_envs * self.num_steps


@dataclass(frozen=True)
class Playing(Options):
    """How a policy is evaluated."""

    episodes: Annotated[int, Range(1, 10**6)] = 20
    """Whole games to play."""
    seed: Seed = 1
    """Seeds the games and the actions."""
    greedy: bool = False
    """Always take the likeliest action. A greedy policy can stall until the time limit."""
    max_episode_steps: EpisodeSteps | None = None
    """Steps after which a game is cut short. Left out: as in training."""
    device: str | None = None
    """cpu, cuda, cuda:1 and so on. Left out: torch's accelerator, else the CPU."""
    video: Path | None = None
    """Record one of the games in this .mp4 file. Needs the video extra."""

    def __post_init__(self) -> None:
        super().__post_init__()
        RunConfig(device=self.device)  # It refuses a bad name.
        if self.video:
            extras.require("video", "--video")
            if self.video.suffix != ".mp4":
                raise Refused(f"--video {self.video}: give a name that ends in .mp4")
            if self.video.exists():
                raise Refused(f"--video {self.video} exists already: give another name")
            check_writable(self.video, "--video")


@dataclass
class VoirOptions:
    """The options under `voir:` in a milabench entry.

    voir builds its own flags from this class, and reads their help from the comments.
    """

    # Iterations of warm-up. -1 leaves it to --warmup-iterations
    skip: int = -1

    # The most iterations to measure. 0 is no cap
    stop: int = 0

    # Seconds between GPU, CPU and memory readings
    gpu_poll: float = 3.0

    # Accepted because the suite passes it. Each iteration gives a rate of its own
    interval: str = "1s"

    # Show voir's dashboard
    dash: bool = False

    def flags(self) -> dict[str, Any]:
        """Return the training flags that these stand for, or refuse a value out of range."""
        if self.skip < -1 or self.stop < 0 or not 0.01 <= self.gpu_poll <= 1e6:
            raise Refused(
                f"the voir options are skip {self.skip}, stop {self.stop} and gpu_poll "
                f"{self.gpu_poll}: give counts of 0 or more, and at least 0.01 seconds"
            )
        return {} if self.skip == -1 else {"warmup_iterations": self.skip}
