"""The settings of a run as a whole: what was given, what contradicts, and what is derived."""

import re
from collections.abc import Mapping
from dataclasses import InitVar, dataclass
from pathlib import Path
from typing import Annotated, Any, NamedTuple, Self

from tyro.conf import Positional, Suppress

from ppo_atari.config.flags import (
    UNROLLS_PER_STEP,
    CountOrZero,
    Needs,
    TrainingFlags,
    default_values,
    flags_marked,
)
from ppo_atari.config.options import Count, EpisodeSteps, Options, Seed, flag
from ppo_atari.errors import Refused
from ppo_atari.util import extras
from ppo_atari.util.files import check_writable
from ppo_atari.util.records import Range

_FEWEST_STORED_FLAGS = 42  # The first release stored so many.


class _NotesArguments:
    __slots__ = ("_passed",)  # A slot, so that vars() holds the flags alone.
    _passed: set[str]

    def __new__(cls, **by_name: Any) -> Self:
        made = super().__new__(cls)
        object.__setattr__(made, "_passed", set(by_name))
        return made

    def __getnewargs_ex__(self) -> tuple[tuple[()], dict[str, None]]:
        return (), dict.fromkeys(self._passed)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self)


@dataclass(frozen=True, kw_only=True)
class GivenFlags(TrainingFlags, _NotesArguments):
    """Flags that were not given take the algorithm's published values.

    Two kinds of call pass every flag, whether it is meant or not. `dataclasses.replace` counts as
    giving what the original was given, and what it changes. Any other, such as one from a stored
    dict, counts as giving the values that differ from the defaults.
    """

    _original: InitVar[Suppress[Any]] = None

    def __post_init__(self, _original: "GivenFlags | None") -> None:
        super().__post_init__()
        passed = self._passed
        if _original is not None:
            passed = {*_original.given, *self._differing_from(vars(_original))}
        elif len(passed) >= _FEWEST_STORED_FLAGS:
            passed = self._differing_from(default_values(self.algorithm))
            if self.num_minibatches:  # A stored size only follows from the stored count.
                passed.discard("minibatch_size")
        object.__setattr__(self, "_passed", passed)
        for name, default in default_values(self.algorithm).items():
            if name not in passed:
                object.__setattr__(self, name, default)

    @property
    def given(self) -> dict[str, Any]:
        names = self._passed | self._differing_from(default_values(self.algorithm))
        return {name: value for name, value in vars(self).items() if name in names}

    def _differing_from(self, others: Mapping[str, Any]) -> set[str]:
        return {name for name, value in vars(self).items() if value != others.get(name)}


# dataclasses.replace reads each argument back from the original, and so passes us the original.
GivenFlags._original = property(lambda self: self)  # type: ignore[attr-defined]


# The flags of `train` as a whole: those that contradict each other, and those that are derived.


ENVS_PER_CPU = 4
ENVS_PER_CPU_WITH_ACCELERATOR = 8
FRAMES_PER_STEP = 4
CUSTOM_ENVS = "custom/"  # Starts the env id of a run on a caller's own envs.


class BatchShape(NamedTuple):
    """Of one rank's rollout."""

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
        """Samples in the largest minibatch. The others have at most one, or one unroll, fewer."""
        if self.by_unroll:
            return -(-self.envs // self.minibatches) * self.steps
        return -(-self.size // self.minibatches)


def minibatches_nearest(batch_size: int, rows: int) -> int:
    """The count, at least one, whose minibatches come nearest to so many rows."""
    fewer = max(1, batch_size // rows)
    return min(fewer, fewer + 1, key=lambda count: abs(batch_size / count - rows))


@dataclass(frozen=True, kw_only=True)
class Config(GivenFlags):
    """Train on an Atari game, and measure the steps per second."""

    def __post_init__(self, _original: GivenFlags | None) -> None:
        super().__post_init__(_original)
        self._check_device()
        self._check_algorithm()
        if self.network_width > 1 and self.network != "resnet":
            raise Refused(
                f"--network-width {self.network_width}: --network {self.network} has one width; "
                "drop the flag, or use --network resnet"
            )
        if self.engine == "reference" and (self.compile or self.cudagraphs):
            asked = "compile" if self.compile else "cudagraphs"
            raise Refused(
                f"--{asked}: --engine reference is always eager; use --no-{asked} or --engine fast"
            )
        if self.engine == "reference" and (self.env_pools or 1) > 1:
            raise Refused(
                f"--env-pools {self.env_pools}: --engine reference has one pool; drop the flag, "
                "or use --engine fast"
            )
        if self.auto_resume and not (self.output_dir or self.resume):
            raise Refused("--auto-resume needs the same folder at each start: give --output-dir")
        if self.num_envs is not None:
            self._check_batch(self.num_envs)
        if self.num_iterations is not None:
            self._check_warmup(self.num_iterations, f"--num-iterations {self.num_iterations}")

    @property
    def asked_device(self) -> str | None:
        return self.device if self.cuda else "cpu"

    def asks_for_self_check(self, accelerated: bool) -> bool:
        if self.self_check is None:
            return accelerated or self.compile or self.cudagraphs
        return self.self_check

    def batch_shape(self, cpu_budget: int, accelerated: bool) -> BatchShape:
        envs = self.num_envs or cpu_budget * self._envs_per_cpu(accelerated)
        return self._shape_for(envs)

    def resolved(
        self, cpu_budget: int, accelerated: bool, world_size: int, most_rates: int | None = None
    ) -> "ResolvedConfig":
        """With the counts that follow the machine filled in. `most_rates` shortens the run."""
        shape = self.batch_shape(cpu_budget, accelerated)
        steps = shape.size * world_size
        iterations = self.num_iterations or self.total_timesteps // steps
        self._check_warmup(
            iterations,
            f"--total-timesteps {self.total_timesteps} ({iterations} iterations of {steps} steps)",
        )
        warmup = (
            min(3, iterations - 1) if self.warmup_iterations is None else self.warmup_iterations
        )
        iterations = min(iterations, warmup + (most_rates or iterations))
        counts: dict[str, Any] = {
            "envs_per_cpu": self._envs_per_cpu(accelerated),
            "num_envs": shape.envs,
            "num_minibatches": shape.minibatches,
            "num_iterations": iterations,
            "total_timesteps": min(iterations * steps, 10**15),
            "warmup_iterations": warmup,
        }
        return ResolvedConfig(**vars(self) | counts)

    def _envs_per_cpu(self, accelerated: bool) -> int:
        return self.envs_per_cpu or (ENVS_PER_CPU_WITH_ACCELERATOR if accelerated else ENVS_PER_CPU)

    def _shape_for(self, envs: int) -> BatchShape:
        if unrolls := UNROLLS_PER_STEP.get(self.algorithm):
            minibatches = -(-envs // unrolls)
        else:
            minibatches = minibatches_nearest(envs * self.num_steps, self.minibatch_size)
        return BatchShape(envs, self.num_steps, self.num_minibatches or minibatches, bool(unrolls))

    def _check_algorithm(self) -> None:
        given = self.given if self.algorithm != "ppo" else {}
        if foreign := [flag(x) for x in flags_marked(Needs.PPO) if given.get(x) is not None]:
            raise Refused(
                f"{', '.join(foreign)}: only PPO has this, and not --algorithm {self.algorithm}; "
                "drop it"
            )
        if self.num_minibatches and "minibatch_size" in self.given:
            raise Refused(
                f"--minibatch-size {self.minibatch_size} and --num-minibatches "
                f"{self.num_minibatches} both say how to cut the batch: drop one of them"
            )
        if self.overlap and self.target_kl:
            raise Refused(
                f"--target-kl {self.target_kl} would make the actor wait for each epoch's result: "
                "drop it, or drop --overlap"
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
        shape = self._shape_for(num_envs)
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
        warmup = self.warmup_iterations or 0
        if iterations <= warmup:
            raise Refused(
                f"{length} leaves no iteration to measure after --warmup-iterations {warmup}: "
                "lengthen the run" + (" or shorten the warm-up" if warmup else "")
            )


@dataclass(frozen=True, kw_only=True)
class ResolvedConfig(Config):
    """A Config in which every count is known."""

    num_envs: Count = 1
    envs_per_cpu: Count = 1
    num_minibatches: Count = 1
    num_iterations: Count = 1
    warmup_iterations: CountOrZero = 0

    def __post_init__(self, _original: GivenFlags | None) -> None:
        super().__post_init__(_original)
        object.__setattr__(self, "minibatch_size", self._shape_for(self.num_envs).minibatch_size)

    @property
    def given(self) -> dict[str, Any]:
        """Without `minibatch_size`, which here is the rows of the largest minibatch."""
        return {name: x for name, x in super().given.items() if name != "minibatch_size"}

    @property
    def batch_size(self) -> int:
        """Samples in one rank's rollout."""
        return self.num_envs * self.num_steps

    def learning_rate_at(self, iteration: int) -> float:
        """Iterations count from 1."""
        left = 1 - (iteration - 1) / self.num_iterations if self.anneal_lr else 1
        return self.learning_rate * left


@dataclass(frozen=True)
class EvalConfig(Options):
    """Play whole games with a saved policy, and print their unclipped scores."""

    checkpoint: Positional[Path]
    """A model.pt, a checkpoint.pt, or the output folder that holds them."""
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
    json: bool = False
    """Print JSON."""
    save: Path | None = None
    """Also write that JSON to this new file."""

    def __post_init__(self) -> None:
        super().__post_init__()
        Config(device=self.device)
        if self.save:
            if self.save.exists() or self.save == self.video:
                raise Refused(f"--save {self.save} is taken already: give another name")
            check_writable(self.save, "--save")
        if self.video:
            extras.require("video", "--video")
            if self.video.suffix != ".mp4":
                raise Refused(f"--video {self.video}: give a name that ends in .mp4")
            if self.video.exists():
                raise Refused(f"--video {self.video} exists already: give another name")
            check_writable(self.video, "--video")


# voir builds its own flags from this class, and reads their help from the comments.


@dataclass
class VoirOptions:
    """The options under `voir:` in a milabench entry."""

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
        """The training flags that these stand for. Refuses values that are out of range."""
        if self.skip < -1 or self.stop < 0 or not 0.01 <= self.gpu_poll <= 1e6:
            raise Refused(
                f"the voir options are skip {self.skip}, stop {self.stop} and gpu_poll "
                f"{self.gpu_poll}: give counts of 0 or more, and at least 0.01 seconds"
            )
        return {} if self.skip == -1 else {"warmup_iterations": self.skip}
