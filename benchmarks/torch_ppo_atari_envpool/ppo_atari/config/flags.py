"""Each flag of `train`, declared once: its type, its range, its role and its help."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from enum import Enum, auto
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from ppo_atari.config.options import (
    Count,
    CpuCount,
    EnvCount,
    EpisodeSteps,
    Fraction,
    NonNegative,
    Options,
    Positive,
    Seed,
    describe,
)
from ppo_atari.util.records import Range

T = TypeVar("T")


class Role(Enum):
    WORKLOAD = auto()
    """What is computed. Rates compare only where these, and the number of ranks, are equal."""
    LEARNING = auto()
    """What is learned. It leaves the work of an iteration as it is."""
    PROCEDURE = auto()
    """How the ranks go about the run together."""
    LOCAL = auto()
    """How one process computes, and what it keeps."""


SAME_ON_ALL_RANKS = (Role.WORKLOAD, Role.LEARNING, Role.PROCEDURE)
FREE_ON_RESUME = (Role.PROCEDURE, Role.LOCAL)


class Needs(Enum):
    """A flag with one of these marks applies only to a run that uses that part."""

    ENVPOOL = auto()
    FAST_ENGINE = auto()
    PPO = auto()


class Affects(Enum):
    SPEED = auto()
    """The same work takes another time, so rates are kept apart where such a flag differs."""


@dataclass(frozen=True)
class Hides:
    """A flag with this mark decides the same thing as the flag that it names, and replaces it."""

    name: str


Workload = Annotated[T, Role.WORKLOAD]
Learning = Annotated[T, Role.LEARNING]
Procedure = Annotated[T, Role.PROCEDURE]
Local = Annotated[T, Role.LOCAL]
EnvpoolOnly = Annotated[T, Needs.ENVPOOL]
FastOnly = Annotated[T, Needs.FAST_ENGINE]
PpoOnly = Annotated[T, Needs.PPO]
Speed = Annotated[T, Affects.SPEED]


CountOrZero = Annotated[int, Range(0, 10**15)]
NetworkWidth = Annotated[int, Range(1, 8)]
NoopCount = Annotated[int, Range(0, 1000)]
PoolCount = Annotated[int, Range(1, 64)]
Rows = Annotated[Count, Hides("num_minibatches")]

# For each algorithm, its published values where they differ from the defaults below.
PUBLISHED_VALUES: dict[str, Mapping[str, Any]] = {
    "impala": {
        "overlap": True,
        "num_steps": 20,
        "update_epochs": 1,
        "learning_rate": 6e-4,
        "gae_lambda": 1.0,
        "max_grad_norm": 40.0,
    },
}
# For each algorithm that learns from whole unrolls, the most of them in one optimiser step.
UNROLLS_PER_STEP = {"impala": 32}
# The algorithms that are not built on PPO. All others have its flags, such as --clip-coef.
WITHOUT_PPO_FLAGS = ("impala",)
# The count of minibatches in a stored run, baseline or sweep that gives no count and no size.
UNSTATED_MINIBATCHES = 16


@dataclass(frozen=True, kw_only=True)
class TrainingFlags(Options):
    """Train on an Atari game, and measure the steps per second."""

    # The workload

    env_id: Workload[str] = "Breakout-v5"
    """The game. breakout, ALE/Breakout-v5 and BreakoutNoFrameskip-v4 all mean Breakout-v5."""
    network: Workload[Literal["nature", "resnet", "custom"]] = "nature"
    """The Nature CNN, or IMPALA's ResNet. custom is a network that was passed to the Python API."""
    network_width: Workload[NetworkWidth] = 1
    """The ResNet has this many times its usual channels."""
    algorithm: Workload[Literal["ppo", "impala"]] = "ppo"
    """The learning algorithm. Flags that are left out take its published values."""
    overlap: Workload[bool] = False
    """Play the next rollout during the update, with weights one iteration old. On for impala."""
    num_envs: Workload[Annotated[EnvCount | None, Hides("envs_per_cpu")]] = None
    """Games played side by side, per rank. Left out: the CPU budget times --envs-per-cpu."""
    envs_per_cpu: Learning[EnvpoolOnly[EnvCount | None]] = None
    """Envs for each CPU of the budget. Left out: 4 on a CPU, 8 with an accelerator."""
    num_steps: Workload[Count] = 128
    """Steps that each env takes in an iteration."""
    num_minibatches: Workload[Annotated[Count | None, Hides("minibatch_size")]] = None
    """Optimiser steps in an epoch. Left out: from --minibatch-size, and for impala the fewest with
    at most 32 envs each."""
    minibatch_size: Learning[PpoOnly[Rows]] = 256
    """Cut each rank's batch into the number of minibatches that comes nearest to so many rows."""
    update_epochs: Workload[Annotated[int, Range(1, 1000)]] = 4
    """Passes over each rollout."""
    precision: Workload[Literal["fp32", "tf32", "bf16"]] = "fp32"
    """Arithmetic of the network, in rollout and update alike. On a CPU tf32 is fp32."""
    max_episode_steps: Learning[EnvpoolOnly[EpisodeSteps]] = 27_000
    """Steps after which a game is cut short."""
    seed: Learning[Seed] = 1
    """Seeds the weights, the games, the actions and the minibatches."""

    # The game's protocol

    repeat_action_probability: Workload[EnvpoolOnly[Fraction]] = 0.0
    """Sticky actions: the chance that a frame repeats the last action in place of the new one."""
    full_action_space: Workload[EnvpoolOnly[bool]] = False
    """All 18 actions, and not only those that the game uses."""
    episodic_life: Workload[EnvpoolOnly[bool]] = True
    """Losing a life ends an episode. Scores are for whole games either way."""
    noop_max: Workload[EnvpoolOnly[NoopCount]] = 30
    """An episode starts with a random number of idle frames, up to this. 0 is none."""

    # The length of the run

    total_timesteps: Learning[Count] = 10_000_000
    """Steps over all ranks, warm-up included, rounded down to whole iterations."""
    num_iterations: Learning[Annotated[Count | None, Hides("total_timesteps")]] = None
    """Iterations, warm-up included. Replaces --total-timesteps."""
    warmup_iterations: Procedure[CountOrZero | None] = None
    """Iterations that train but give no rate. Left out: 3, or fewer in a run of three or less."""
    max_seconds: Local[Positive | None] = None
    """Stop at the end of the iteration in which training has lasted this long."""
    target_return: Learning[Annotated[float, Range(-(10**9), 10**9)] | None] = None
    """Stop once the mean score of the last 20 whole games reaches this."""

    # Learning

    learning_rate: Learning[Positive] = 2.5e-4
    """The optimiser's step size."""
    anneal_lr: Learning[bool] = True
    """Lower the learning rate in a straight line to zero over the run."""
    gamma: Learning[Fraction] = 0.99
    """The discount."""
    gae_lambda: Learning[Fraction] = 0.95
    """The lambda of generalised advantage estimation, or of V-trace."""
    norm_adv: Learning[PpoOnly[bool]] = True
    """Standardise the advantages of each minibatch."""
    clip_coef: Learning[PpoOnly[Positive]] = 0.1
    """How far the probability ratio, and the value, may move before they are clipped."""
    clip_vloss: Learning[PpoOnly[bool]] = True
    """Clip the value loss too."""
    ent_coef: Learning[NonNegative] = 0.01
    """The weight of the entropy bonus."""
    vf_coef: Learning[NonNegative] = 0.5
    """The weight of the value loss."""
    max_grad_norm: Learning[Positive] = 0.5
    """Gradients are scaled down to this norm."""
    target_kl: Workload[PpoOnly[Positive | None]] = None
    """Skip an iteration's remaining epochs once an epoch's last minibatch exceeds this KL."""

    # How it is computed

    engine: Procedure[Speed[Literal["fast", "reference"]]] = "fast"
    """The tuned engine, or the same mathematics in plain PyTorch."""
    device: Local[str | None] = None
    """cpu, cuda, cuda:1, xpu and so on. Left out: torch's accelerator, else the CPU."""
    cuda: Local[bool] = True
    """--no-cuda means --device cpu."""
    cpus: Local[Speed[CpuCount | None]] = None
    """This process's CPU budget. Left out: its share of the affinity, cgroup and Slurm limits."""
    compile: Local[Speed[FastOnly[bool]]] = False
    """Run the policy and the update step through torch.compile."""
    cudagraphs: Local[Speed[FastOnly[bool | None]]] = None
    """Replay the policy and the update step as CUDA graphs. Left out: on for the fast engine on an
    NVIDIA GPU, if the algorithm, the optimiser and the network are the shipped ones."""
    torch_deterministic: Local[Speed[bool]] = True
    """Keep cuDNN and MIOpen to deterministic kernels. Without it they pick the fastest."""
    env_pools: Local[Speed[FastOnly[EnvpoolOnly[PoolCount | None]]]] = None
    """Groups of envs that step together. Left out: from the env count and the CPU budget."""
    self_check: Local[bool | None] = None
    """Check the engine against plain PyTorch on the CPU, before and after the measurement. Left
    out: on with an accelerator or --compile."""
    probe: Procedure[EnvpoolOnly[bool]] = False
    """Measure the machine's limit before training."""
    peer_timeout: Local[Annotated[float, Range(1, 10**6)]] = 300.0
    """Seconds of silence after which a sibling or rank counts as lost."""

    # What is kept

    exp_name: Local[str] = "ppo_atari"
    """Names the default output folder and the Weights & Biases run."""
    output_dir: Local[Path | None] = None
    """Where results go. Left out: inside the milabench run, else a new folder under runs/."""
    checkpoint_every: Local[CountOrZero | None] = None
    """Iterations between checkpoints. Left out: ten minutes. One is also saved at the start, at
    the end and at any stop. 0 saves none."""
    resume: Local[Path | None] = None
    """Continue the run in this output folder. It can be given more steps or iterations."""
    auto_resume: Local[bool] = False
    """Continue the run in --output-dir if there is one, and otherwise start it."""
    capture_video: Local[EnvpoolOnly[bool]] = False
    """Record one game with the final policy. Needs the video extra."""
    track: Local[bool] = False
    """Log to Weights & Biases. Needs the wandb extra."""
    wandb_project_name: Local[str] = "cleanRL"
    """The Weights & Biases project."""
    wandb_entity: Local[str | None] = None
    """The Weights & Biases team."""

    @property
    def algorithm_name(self) -> str:
        return self.algorithm.upper() + (" with overlap" if self.overlap else "")

    @property
    def network_name(self) -> str:
        names = {"nature": "Nature CNN", "resnet": f"ResNet of width {self.network_width}"}
        return names.get(self.network, f"{self.network} network")


PROTOCOL = ("repeat_action_probability", "full_action_space", "episodic_life", "noop_max")


def flags_marked(*marks: object) -> list[str]:
    """Return the names of the flags that have any of these marks."""
    names = []
    for name, option in describe(TrainingFlags).items():
        if any(mark in option.marks for mark in marks):
            names.append(name)
    return names


def flags_lacked_by(algorithm: str) -> list[str]:
    """Return the names of the flags that mean nothing to this algorithm."""
    return flags_marked(Needs.PPO) if algorithm in WITHOUT_PPO_FLAGS else []


def default_values(algorithm: str) -> dict[str, Any]:
    """Return the value that each flag takes under this algorithm, if it is left out."""
    declared = {field.name: field.default for field in fields(TrainingFlags)}
    return declared | dict(PUBLISHED_VALUES.get(algorithm, {}))


def override(workload: Mapping[str, Any], typed: Mapping[str, Any]) -> dict[str, Any]:
    """Put the user's flags over a workload's, and drop those that would hide the user's."""
    hiding = flags_marked(*map(Hides, typed))
    kept = {name: value for name, value in workload.items() if name not in hiding}
    return kept | dict(typed)


def as_stored(flags: TrainingFlags) -> TrainingFlags:
    """Give flags that were read from a file the count of minibatches that they stood for."""
    return replace(flags, num_minibatches=flags.num_minibatches or UNSTATED_MINIBATCHES)
