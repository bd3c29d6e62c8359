"""Fitting a run to its machine. Whatever cannot work is refused here, before an env is built."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch

from ppo_atari.algorithms import ALGORITHMS, AlgorithmFactory, make_algorithm
from ppo_atari.algorithms.base import Algorithm
from ppo_atari.algorithms.screening import refuse_malformed_results
from ppo_atari.config import ResolvedConfig, RunConfig
from ppo_atari.config.flags import OnRanks, flags_marked
from ppo_atari.config.launch_protocol import LauncherInfo
from ppo_atari.config.options import flag
from ppo_atari.definitions.shipped import (
    describe_edit,
    is_shipped,
    promised_definitions,
    source_edits,
)
from ppo_atari.definitions.source import digest_of_members
from ppo_atari.engines import ENGINES, choose_engine
from ppo_atari.envs.atari import find_envs
from ppo_atari.envs.base import EnvFactory
from ppo_atari.errors import Refused, RunFailed
from ppo_atari.host.cpus import CpuBudget, find_budget, pinned
from ppo_atari.host.memory import check_fits
from ppo_atari.networks import NETWORKS, find_architecture
from ppo_atari.networks.base import Architecture, NetworkFactory, Weights, constructor_of, forward
from ppo_atari.results import facts
from ppo_atari.runtime import device as devices
from ppo_atari.runtime.ranks import Ranks
from ppo_atari.runtime.rendezvous import join_ranks
from ppo_atari.runtime.siblings import Process
from ppo_atari.runtime.torch_settings import torch_settings
from ppo_atari.training.loop import checked_learning_rate
from ppo_atari.training.storage.policy import load_initial_weights
from ppo_atari.training.video import check_encoder
from ppo_atari.util import extras
from ppo_atari.util.text import counted, first_line
from ppo_atari.version import __version__

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Replacements:
    """What a caller of the API has passed in place of ours."""

    envs: EnvFactory | None = None
    network: NetworkFactory | None = None
    algorithm: AlgorithmFactory | None = None


NO_REPLACEMENTS = Replacements()


@dataclass(frozen=True)
class Hardware:
    """What one process trains on."""

    process: Process
    device: torch.device
    budget: CpuBudget
    ranks: Ranks

    @property
    def is_accelerated(self) -> bool:
        return devices.is_accelerator(self.device)


@dataclass(frozen=True)
class Plan:
    """A run that is known to fit its hardware."""

    config: ResolvedConfig
    games: EnvFactory
    network: Architecture
    hardware: Hardware
    edits: list[str]
    """How its algorithm, optimiser and network differ from those that its flags promise."""
    own_algorithm: AlgorithmFactory | None = None
    initial_weights: Weights | None = None
    """Those of --init-from, unless the run goes on from a checkpoint."""

    @property
    def uses_graphs(self) -> bool:
        """A CUDA graph runs no Python, so by default only shipped code is captured."""
        config = self.config
        if config.cudagraphs is not None:
            return config.cudagraphs
        has_shipped_code = self.network.is_shipped and is_shipped(ALGORITHMS[config.algorithm])
        can_capture = config.engine == "fast" and devices.is_nvidias(self.hardware.device)
        return can_capture and has_shipped_code and not self.edits


@contextmanager
def planned(
    config: RunConfig, process: Process, own: Replacements = NO_REPLACEMENTS
) -> Iterator[Plan]:
    """Take the steps that main.py shows one by one, for `train`, `prepare` and the API."""
    launcher = process.launcher
    config, games = find_envs(config, own.envs)
    budget = find_budget(config.cpus, launcher.devices, launcher.local_index)
    with claim_hardware(config, process, budget) as hardware:
        config = set_env_count(config, hardware)
        network = find_architecture(config, games.spaces, own.network)
        yield plan_training(config, games, network, hardware, own_algorithm=own.algorithm)


@contextmanager
def claim_hardware(config: RunConfig, process: Process, budget: CpuBudget) -> Iterator[Hardware]:
    """Choose the device, keep this process on its CPUs, and join any other ranks."""
    device = devices.choose(config, process.launcher)
    with (
        pinned(budget.cpus),
        torch_settings(config, device, budget.count),
        join_ranks(process.launcher, device, process.stop, config.peer_timeout) as ranks,
    ):
        yield Hardware(process, device, budget, ranks)


def set_env_count(config: RunConfig, hardware: Hardware) -> RunConfig:
    """Return the config with its env count, which follows the CPUs unless a flag gave it."""
    # Nodes may differ, and all ranks need the same number of envs.
    cpus = min(hardware.ranks.gather(hardware.budget.count))
    return replace(config, num_envs=config.batch_shape(cpus, hardware.is_accelerated).envs)


def plan_training(
    config: RunConfig,
    games: EnvFactory,
    network: Architecture,
    hardware: Hardware,
    most_rates: int | None = None,
    own_algorithm: AlgorithmFactory | None = None,
) -> Plan:
    """Work out the run's remaining counts and its engine. `most_rates` shortens a new run."""
    if config.track:
        extras.require("wandb", "--track")
    if config.capture_video:
        check_encoder("--capture-video")
    if config.resume:
        most_rates = None
    budget = hardware.budget
    if budget.spare_cpus and (config.env_pools or 1) > budget.count:
        raise Refused(
            f"--env-pools {config.env_pools}: each pool needs a thread, and the CPU budget is "
            f"{budget.count} ({budget.reason}); give at most that"
        )

    # Memory comes first: a batch that is far too large also leaves the run without an iteration.
    _check_memory(config, network, hardware)
    world_size = hardware.process.launcher.world_size
    resolved = config.resolved(budget.count, hardware.is_accelerated, world_size, most_rates)
    algorithm = make_algorithm(resolved, own_algorithm)
    checked_learning_rate(algorithm, 1, Refused)
    edits = find_edits(algorithm)
    if edits:
        refuse_malformed_results(algorithm, games.spaces.actions)
        _announce_edits(edits, resolved, hardware.process.launcher)
    resolved = choose_engine(algorithm, games.spaces)
    _check_memory(resolved, network, hardware)  # The engine may have changed.
    _refuse_differences_between_ranks(resolved, network, edits, hardware.ranks)
    weights = None
    if config.init_from and not config.resume:
        weights = load_initial_weights(config.init_from, network)
    return Plan(resolved, games, network, hardware, edits, own_algorithm, weights)


def find_edits(algorithm: Algorithm[Any]) -> list[str]:
    """Say how the code that would train differs from the definitions that the flags promise."""
    config = algorithm.config
    promised = promised_definitions(config.algorithm, config.network)
    used: dict[str, object] = {"algorithm": type(algorithm), "optimiser": type(algorithm.optimiser)}
    if "network" in promised:
        used["network"] = constructor_of(NETWORKS[config.network](config))
    edits = []
    for role, definition in promised.items():
        edit = describe_edit(definition, used[role])
        if edit:
            edits.append(edit)
    plain = make_algorithm(config)
    kind = type(algorithm)
    # A caller's function can set a method on the object. A subclass also has attributes of its own.
    patches = {}
    for name in sorted(vars(algorithm).keys() - vars(plain).keys()):
        if kind is type(plain) or hasattr(kind, name):
            patches[name] = getattr(algorithm, name)
    if patches:
        digest = digest_of_members(patches.items())
        edits.append(f"{kind.__name__} patched at {' and '.join(patches)} ({digest})")
    return edits


def _announce_edits(edits: list[str], config: ResolvedConfig, launcher: LauncherInfo) -> None:
    listed = ", ".join(edits)
    # A launcher names the run before it starts, and can go only by the definitions' files.
    has_a_workloads_name = launcher.workload_flags is not None
    if has_a_workloads_name and not source_edits(config.algorithm, config.network):
        raise Refused(
            f"this run would be scored under its workload's name with {listed}: make the change "
            "in the definition's own source, or use `ppo-atari train`"
        )
    log.warning(
        "This run trains your changes (%s), with no hand-written code in their place. "
        "Its rate is not that of the shipped workload",
        listed,
    )
    if config.cudagraphs:
        log.warning("--cudagraphs replays the first steps' kernels, so a change must keep no state")


def _check_memory(config: RunConfig, network: Architecture, hardware: Hardware) -> None:
    batch = config.batch_shape(hardware.budget.count, hardware.is_accelerated)
    engine = ENGINES[config.engine]
    needed = engine.bytes_needed(config, batch, network.spaces, network.costs, hardware.device)
    processes = max(1, len(hardware.process.launcher.devices))
    check_fits(batch, needed, processes, devices.free_memory(hardware.device))


def _refuse_differences_between_ranks(
    config: ResolvedConfig, network: Architecture, edits: list[str], ranks: Ranks
) -> None:
    """Ranks train one policy only if they compute the same thing."""
    names = facts.flags_of(facts.select(*facts.EXPERIMENT_ROLES, unless=facts.Exemption.LABEL))
    names += flags_marked(OnRanks.AGREE)
    settings = {flag(name): getattr(config, name) for name in names}
    settings["envs"] = network.spaces
    settings["the network"] = network.costs
    settings["the code"] = ", ".join(edits) or "as shipped"
    settings["ppo-atari's version"] = __version__
    settings_by_rank = ranks.gather(settings)
    differences = []
    for name in settings_by_rank[0]:
        values = sorted({str(of_rank.get(name)) for of_rank in settings_by_rank})
        if len(values) > 1:
            differences.append(f"{name} differs between the ranks ({' and '.join(values)})")
    if differences:
        raise Refused(f"{', '.join(differences)}: give all the same")


def try_a_step(config: RunConfig, launcher: LauncherInfo) -> str:
    """Plan a run, pass one frame through its network and step its game. Say what is ready."""
    with planned(config, Process(launcher)) as plan:
        config, device, budget = plan.config, plan.hardware.device, plan.hardware.budget
        pool = plan.games.open(slice(0, 1), [config.seed], threads=1)
        try:
            module = plan.network.initial(config.seed).to(device)
            frames = torch.from_numpy(pool.frames).to(device)
            logits, _ = forward(module, frames, config.precision)
            action = logits.argmax(1).cpu().numpy()
        except RuntimeError as error:
            cause = first_line(error)
            raise RunFailed(
                f"the network cannot run on {device} ({cause}): {devices.TORCH_ADVICE}"
            ) from error
        pool.step(action)
    return (
        f"Ready: {config.env_id} on {devices.name_of(device) or device}, "
        f"torch {torch.__version__}, CPU budget {budget.count} ({budget.reason}), "
        f"{counted(config.num_envs, 'env')}"
    )
