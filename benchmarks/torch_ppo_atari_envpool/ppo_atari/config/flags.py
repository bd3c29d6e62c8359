"""Each flag of `train`, declared once: its type, its range, its role and its help."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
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
from ppo_atari.util.validation import Range

T = TypeVar("T")


class Role(Enum):
    """What it means if a flag, or any other fact, differs between two runs.

    results/facts.py lists every fact with its role.
    """

    WORK = auto()
    """What is computed. If it differs, the rates do not compare. It is part of the experiment."""
    EXPERIMENT = auto()
    """What is learned. If it differs, `scores` keeps the runs apart, and a resume is refused."""
    METHOD = auto()
    """How the work is done. If it differs, `compare` lists it, `fleet` fails the node, and a resume
    starts a segment."""
    HARDWARE = auto()
    SOFTWARE = auto()
    """These two are the machine. A difference has the same effects as one in the method."""
    PROCEDURE = auto()
    """How the run is measured. `compare` lists a difference, and `bench --like` repeats it."""
    DETAIL = auto()
    """`compare` lists a difference, and nothing else depends on it."""


class OnRanks(Enum):
    AGREE = auto()
    """All ranks need the same value, as they do of the work and the experiment."""


class Needs(Enum):
    """A flag with one of these marks applies only to a run that uses that part."""

    ENVPOOL = auto()
    FAST_ENGINE = auto()
    PPO = auto()


@dataclass(frozen=True)
class Hides:
    """A flag with this mark decides the same thing as the flag that it names, and replaces it."""

    name: str


Work = Annotated[T, Role.WORK]
Experiment = Annotated[T, Role.EXPERIMENT]
Method = Annotated[T, Role.METHOD]
Procedure = Annotated[T, Role.PROCEDURE]
Detail = Annotated[T, Role.DETAIL]
OnAllRanks = Annotated[T, OnRanks.AGREE]
EnvpoolOnly = Annotated[T, Needs.ENVPOOL]
FastOnly = Annotated[T, Needs.FAST_ENGINE]
PpoOnly = Annotated[T, Needs.PPO]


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


@dataclass(frozen=True, kw_only=True)
class TrainingFlags(Options):
    """Train on an Atari game, and measure the steps per second."""

    # The workload

    env_id: Work[str] = "Breakout-v5"
    """The game. breakout, ALE/Breakout-v5 and BreakoutNoFrameskip-v4 all mean Breakout-v5."""
    network: Work[Literal["nature", "resnet", "custom"]] = "nature"
    """The Nature CNN, or IMPALA's ResNet. custom is a network that was passed to the Python API."""
    network_width: Work[NetworkWidth] = 1
    """The ResNet has this many times its usual channels."""
    algorithm: Work[Literal["ppo", "impala"]] = "ppo"
    """The learning algorithm. Flags that are left out take its published values."""
    overlap: Work[bool] = False
    """Play the next rollout during the update, with weights one iteration old. On for impala."""
    num_envs: Work[Annotated[EnvCount | None, Hides("envs_per_cpu")]] = None
    """Games played side by side, per rank. Left out: the CPU budget times --envs-per-cpu."""
    envs_per_cpu: Work[EnvpoolOnly[EnvCount | None]] = None
    """Envs for each CPU of the budget. Left out: 4 on a CPU, 8 with an accelerator."""
    num_steps: Work[Count] = 128
    """Steps that each env takes in an iteration."""
    num_minibatches: Work[Annotated[Count | None, Hides("minibatch_size")]] = None
    """Optimiser steps in an epoch. Left out: from --minibatch-size, and for impala the fewest with
    at most 32 envs each."""
    minibatch_size: Work[PpoOnly[Rows]] = 256
    """Cut each rank's batch into the number of minibatches that comes nearest to so many rows."""
    update_epochs: Work[Annotated[int, Range(1, 1000)]] = 4
    """Passes over each rollout."""
    precision: Work[Literal["fp32", "tf32", "bf16"]] = "fp32"
    """Arithmetic of the network, in rollout and update alike. On a CPU tf32 is fp32."""
    max_episode_steps: Experiment[EnvpoolOnly[EpisodeSteps]] = 27_000
    """Steps after which a game is cut short."""
    seed: Experiment[Seed] = 1
    """Seeds the weights, the games, the actions and the minibatches."""

    # The game's protocol

    repeat_action_probability: Work[EnvpoolOnly[Fraction]] = 0.0
    """Sticky actions: the chance that a frame repeats the last action in place of the new one."""
    full_action_space: Work[EnvpoolOnly[bool]] = False
    """All 18 actions, and not only those that the game uses."""
    episodic_life: Work[EnvpoolOnly[bool]] = True
    """Losing a life ends an episode. Scores are for whole games either way."""
    noop_max: Work[EnvpoolOnly[NoopCount]] = 30
    """An episode starts with a random number of idle frames, up to this. 0 is none."""

    # The length of the run

    total_timesteps: Experiment[Count] = 10_000_000
    """Steps over all ranks, warm-up included, rounded down to whole iterations."""
    num_iterations: Experiment[Annotated[Count | None, Hides("total_timesteps")]] = None
    """Iterations, warm-up included. Replaces --total-timesteps."""
    warmup_iterations: Procedure[OnAllRanks[CountOrZero | None]] = None
    """Iterations that train but give no rate. Left out: 3, or fewer in a run of three or less."""
    max_seconds: Procedure[Positive | None] = None
    """Stop at the end of the iteration in which training has lasted this long."""
    target_return: Experiment[Annotated[float, Range(-(10**9), 10**9)] | None] = None
    """Stop once the mean score of the last 20 whole games reaches this."""

    # Learning

    init_from: Experiment[Path | None] = None
    """Start from the weights in this model, checkpoint or output folder, with a fresh optimiser."""
    learning_rate: Experiment[Positive] = 2.5e-4
    """The optimiser's step size."""
    anneal_lr: Experiment[bool] = True
    """Lower the learning rate in a straight line to zero over the run."""
    gamma: Experiment[Fraction] = 0.99
    """The discount."""
    gae_lambda: Experiment[Fraction] = 0.95
    """The lambda of generalised advantage estimation, or of V-trace."""
    norm_adv: Experiment[PpoOnly[bool]] = True
    """Standardise the advantages of each minibatch."""
    clip_coef: Experiment[PpoOnly[Positive]] = 0.1
    """How far the probability ratio, and the value, may move before they are clipped."""
    clip_vloss: Experiment[PpoOnly[bool]] = True
    """Clip the value loss too."""
    ent_coef: Experiment[NonNegative] = 0.01
    """The weight of the entropy bonus."""
    vf_coef: Experiment[NonNegative] = 0.5
    """The weight of the value loss."""
    max_grad_norm: Experiment[Positive] = 0.5
    """Gradients are scaled down to this norm."""
    target_kl: Work[PpoOnly[Positive | None]] = None
    """Skip an iteration's remaining epochs once an epoch's last minibatch exceeds this KL."""

    # How it is computed

    engine: Method[OnAllRanks[Literal["fast", "reference"]]] = "fast"
    """The tuned engine, or the same mathematics in plain PyTorch."""
    device: Method[str | None] = None
    """cpu, cuda, cuda:1, xpu and so on. Left out: torch's accelerator, else the CPU."""
    cuda: Detail[bool] = True
    """--no-cuda means --device cpu."""
    cpus: Method[CpuCount | None] = None
    """This process's CPU budget. Left out: its share of the affinity, cgroup and Slurm limits."""
    compile: Method[FastOnly[bool]] = False
    """Run the policy and the update step through torch.compile."""
    cudagraphs: Method[FastOnly[bool | None]] = None
    """Replay the policy and the update step as CUDA graphs. Left out: on for the fast engine on an
    NVIDIA GPU, if the algorithm, the optimiser and the network are the shipped ones."""
    torch_deterministic: Method[bool] = True
    """Keep cuDNN and MIOpen to deterministic kernels. Without it they pick the fastest."""
    env_pools: Method[FastOnly[EnvpoolOnly[PoolCount | None]]] = None
    """Groups of envs that step together. Left out: from the env count and the CPU budget."""
    self_check: Procedure[bool | None] = None
    """Check the engine against plain PyTorch on the CPU, before and after the measurement. Left
    out: on with an accelerator or --compile."""
    probe: Procedure[OnAllRanks[EnvpoolOnly[bool]]] = False
    """Measure the machine's limit before training."""
    peer_timeout: Detail[Annotated[float, Range(1, 10**6)]] = 300.0
    """Seconds of silence after which a sibling or rank counts as lost."""

    # What is kept

    exp_name: Experiment[str] = "ppo_atari"
    """Names the default output folder, the Weights & Biases run and the group in `scores`."""
    output_dir: Detail[Path | None] = None
    """Where results go. Left out: inside the milabench run, else a new folder under runs/."""
    checkpoint_every: Procedure[CountOrZero | None] = None
    """Iterations between checkpoints. Left out: ten minutes. One is also saved at the start, at
    the end and at any stop. 0 saves none."""
    resume: Detail[Path | None] = None
    """Continue the run in this output folder. It can be given more steps or iterations."""
    auto_resume: Detail[bool] = False
    """Continue the run in --output-dir if there is one, and otherwise start it."""
    capture_video: Detail[EnvpoolOnly[bool]] = False
    """Record one game with the final policy. Needs the video extra."""
    track: Detail[bool] = False
    """Log to Weights & Biases. Needs the wandb extra."""
    wandb_project_name: Detail[str] = "cleanRL"
    """The Weights & Biases project."""
    wandb_entity: Detail[str | None] = None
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
    if "num_iterations" in typed and "total_timesteps" in kept:
        kept["total_timesteps"] = None  # Or the run would warn that it has two lengths.
    return kept | dict(typed)
