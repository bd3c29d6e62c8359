"""One training process from start to end: plan, probe, warm up, measure, save."""

import statistics
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from typing import Any

import torch
from torch import Tensor

from ppo_atari.config import Config, ResolvedConfig
from ppo_atari.config.flags import SAME_ON_ALL_RANKS, flags_marked
from ppo_atari.config.options import flag
from ppo_atari.engines import ENGINES, build_engine, true_to_the_definitions
from ppo_atari.engines.base import Engine, EngineSpec
from ppo_atari.envs.atari import find_envs
from ppo_atari.envs.base import EnvFactory, Spaces
from ppo_atari.errors import Diverged, Refused, RunFailed
from ppo_atari.host import limits
from ppo_atari.host.cpus import CpuBudget, LoadMeter, find_budget, pinned
from ppo_atari.host.gpus import GpuMeter, Sensors
from ppo_atari.host.machine import (
    describe_machine,
    installed_versions,
    slurm_job,
    variables_to_store,
)
from ppo_atari.networks import find_architecture
from ppo_atari.networks.base import Architecture, Costs, NetworkFactory, forward
from ppo_atari.results.parts import Part, carry_on
from ppo_atari.results.records import Energy, Resources, Result
from ppo_atari.runtime import device as devices
from ppo_atari.runtime.device import torch_settings, uuid_of
from ppo_atari.runtime.launch_protocol import LauncherInfo
from ppo_atari.runtime.launcher import Siblings
from ppo_atari.runtime.ranks import Ranks, join_ranks
from ppo_atari.runtime.stopping import StopRequest
from ppo_atari.training import limit
from ppo_atari.training.checkpoint import Checkpoint, check_state_fits
from ppo_atari.training.folder import (
    OpenRun,
    choose_folder,
    earlier_lengths,
    learning_flags,
    open_run,
)
from ppo_atari.training.loop import Loop, Seeds
from ppo_atari.training.recorder import Recorder
from ppo_atari.training.self_check import SelfCheck
from ppo_atari.training.state import Observer, RunState
from ppo_atari.util import extras
from ppo_atari.util.text import counted
from ppo_atari.version import __version__


@dataclass
class TrainingRequest:
    """What the command line or the API asks for."""

    config: Config
    launcher: LauncherInfo
    stop: StopRequest = field(default_factory=StopRequest)
    siblings: Siblings = field(default_factory=Siblings)
    custom_envs: EnvFactory | None = None
    custom_network: NetworkFactory | None = None
    most_rates: int | None = None
    """voir's `stop`."""
    workload_changes: dict[str, list[Any]] = field(default_factory=dict)
    observers: Sequence[Observer] = ()
    """Only the first rank tells them anything."""


def train(request: TrainingRequest) -> Result:
    launcher = request.launcher
    with open_run(request.config, launcher) as opened:
        if result := opened.finished:
            for observer in request.observers if launcher.rank == 0 else ():
                observer.already_finished(result)
            folder = None if launcher.rank else opened.config.output_dir
            return result.exported(folder and folder.absolute())
        config, envs = find_envs(opened.config, request.custom_envs)
        if (saved := opened.checkpoint) and saved.spaces != envs.spaces:
            raise Refused(f"the checkpoint is for {saved.spaces}, and envs has {envs.spaces}")
        device = devices.choose(config, launcher)
        budget = find_budget(config.cpus, launcher.devices, launcher.local_index)
        with (
            pinned(budget.cpus),
            torch_settings(config, device, budget.count),
            join_ranks(launcher, device, request.stop, config.peer_timeout) as ranks,
        ):
            network = find_architecture(config, envs.spaces, request.custom_network)
            if saved:
                check_state_fits(saved.engine, network, config.resume)
            most_rates = None if saved else request.most_rates
            config = fit_to_machine(config, network, device, budget, launcher, ranks, most_rates)
            run = _add_a_part(request, opened, config, network, device, budget, ranks)
            seeds = Seeds(config.seed, config.num_envs, launcher.stream)
            games = seeds.games(run.part.counters.restarts)
            # Checkpoints store these flags, so a resume finds its own device and CPUs.
            spec = EngineSpec(config, envs, games, device, budget.count, ranks, network)
            recorder = Recorder(run, spec, opened, request.observers)
            with recorder.ending(request.stop):
                _carry_out(request, spec, recorder, budget, seeds, saved)
            return run.result.exported(run.folder)


def _carry_out(
    request: TrainingRequest,
    spec: EngineSpec,
    recorder: Recorder,
    budget: CpuBudget,
    seeds: Seeds,
    saved: Checkpoint | None,
) -> None:
    """With nothing left to train, the loop has no iteration, and the ending is the same."""
    part, siblings = recorder.run.part, request.siblings
    spec.ranks.check()
    with ExitStack() as stack:
        meters = stack.enter_context(
            closing(Meters(spec, budget, part))
        )  # The probe's errors count.
        if spec.config.probe and part.trains:
            own = limit.measure(
                spec.config, spec.costs, spec.device, spec.cpu_budget, spec.ranks.check
            )
            part.limit = limit.of_all_ranks(own, spec.ranks)
        engine = stack.enter_context(closing(build_engine(spec)))
        if saved:
            engine.load(saved.engine)
        start_equal(engine)
        recorder.start(engine)
        self_check = SelfCheck(engine, request.launcher.rank)
        if part.trains:
            _check(self_check, "before", recorder)

        loop = Loop(engine, seeds, part.counters)
        recorder.follow(loop.warm_up(), engine, meters.read)
        siblings.wait_until_all_are_warm()
        with meters.measuring():
            recorder.follow(loop.measure(), engine, meters.read)
        check_still_equal(engine)
        recorder.save_final(engine)
        siblings.keep_busy_until_all_finish(loop.keep_busy)
        _check(self_check, "after", recorder)
    if spec.config.capture_video:
        recorder.save_video(request.stop.check)


def _check(self_check: SelfCheck, moment: str, recorder: Recorder) -> None:
    if recorder.run.config.self_check:
        try:
            self_check.run(moment)
        finally:
            recorder.run.part.self_check = self_check.outcome()
        recorder.save_part()


def _add_a_part(
    request: TrainingRequest,
    opened: OpenRun,
    config: ResolvedConfig,
    network: Architecture,
    device: torch.device,
    budget: CpuBudget,
    ranks: Ranks,
) -> RunState:
    """This process's, with the flags that were left to the machine filled in."""
    launcher, saved = request.launcher, opened.checkpoint
    previous = opened.parts[-1] if saved and opened.parts else None
    # The check has collectives, so one rank that asks for it decides for all.
    self_check = any(ranks.gather(config.asks_for_self_check(devices.is_accelerator(device))))
    folder = choose_folder(config, launcher) if launcher.rank == 0 else None
    config = replace(
        config, device=str(device), cpus=budget.count, self_check=self_check, output_dir=folder
    )
    envs_follow_cpus = opened.config.num_envs is None
    if previous and previous.resources.cpu_budget == budget.count:
        envs_follow_cpus = previous.resources.envs_follow_cpus
    part = Part(
        started_at=datetime.now(UTC).isoformat(timespec="seconds"),
        trains=opened.has_training_left,
        config=config.as_json() | {"batch_size": config.batch_size},
        given=None if saved else learning_flags(request.config),
        workload_changes=previous.workload_changes if previous else request.workload_changes,
        earlier_lengths=earlier_lengths(opened, config),
        flop_per_step=network.costs.flop_per_step(config.update_epochs),
        own_envs=request.custom_envs.describe() if request.custom_envs else None,
        own_network=network.describe(),
        resources=Resources(
            cpu_budget=budget.count,
            cpu_source=budget.source,
            cpu_reason=budget.reason,
            cpus=budget.cpus,
            cpus_shared=budget.shared,
            envs_follow_cpus=envs_follow_cpus,
            device=str(device),
            world_size=launcher.world_size,
        ),
        machine=describe_machine(devices.name_of(device)),
        versions=installed_versions(),
        slurm_job=slurm_job(),
        variables=variables_to_store(launcher.variables),
    )
    if saved:
        part.counters = replace(saved.counters, restarts=saved.counters.restarts + 1)
    if folder:
        carry_on(part, opened.parts, folder)
    part.counters, part.trains = ranks.from_first((part.counters, part.trains))
    part.after_iteration = part.counters.iterations
    return RunState(config, [*opened.parts, part])


# Fitting a Config to the machine. Whatever cannot work is refused here, before an env is built.


def fit_to_machine(
    config: Config,
    architecture: Architecture,
    device: torch.device,
    budget: CpuBudget,
    launcher: LauncherInfo,
    ranks: Ranks,
    most_rates: int | None = None,
) -> ResolvedConfig:
    if config.track:
        extras.require("wandb", "--track")
    if config.capture_video:
        extras.require("video", "--capture-video")
    # Nodes may differ, and all ranks need the same number of envs.
    cpus, accelerated = min(ranks.gather(budget.count)), devices.is_accelerator(device)

    costs, spaces, batch = (
        architecture.costs,
        architecture.spaces,
        config.batch_shape(cpus, accelerated),
    )

    def check_memory(config: Config) -> None:
        needed = ENGINES[config.engine].bytes_needed(config, batch, spaces, costs, device)
        limits.check_fits(batch, needed, max(1, len(launcher.devices)), devices.free_memory(device))

    # Memory first: a batch that is far too large also leaves the run without an iteration.
    check_memory(config)
    resolved = config.resolved(cpus, accelerated, launcher.world_size, most_rates)
    resolved = true_to_the_definitions(resolved, spaces)
    check_memory(resolved)
    refuse_differences(resolved, spaces, costs, ranks)
    return resolved


# Ranks train one policy only if they compute the same thing, from the same weights.


# Ranks on unlike CPUs, or with unlike thread counts, may round a step differently.
_RELATIVE_TOLERANCE, _ABSOLUTE_TOLERANCE = 1e-4, 1e-6


def refuse_differences(config: ResolvedConfig, spaces: Spaces, costs: Costs, ranks: Ranks) -> None:
    own = {flag(name): getattr(config, name) for name in flags_marked(*SAME_ON_ALL_RANKS)}
    by_rank = ranks.gather(
        own | {"envs": spaces, "the network": costs, "ppo-atari's version": __version__}
    )
    differences = [
        f"{name} differs between the ranks ({' and '.join(sorted(values))})"
        for name in by_rank[0]
        if len(values := {str(theirs.get(name)) for theirs in by_rank}) > 1
    ]
    if differences:
        raise Refused(f"{', '.join(differences)}: give all the same")


def start_equal(engine: Engine) -> None:
    """One seed can give other weights on another CPU, and a copied checkpoint can be stale."""
    if engine.ranks.count > 1:
        engine.load(engine.ranks.from_first(engine.state()))


def check_still_equal(engine: Engine) -> None:
    if engine.ranks.count == 1:
        return
    weights = engine.state().weights
    first = engine.ranks.from_first(weights)
    differing = [name for name, tensor in first.items() if not _is_close(weights[name], tensor)]
    for rank, names in enumerate(engine.ranks.gather(differing)):
        if names:
            raise Diverged(
                f"the weights of rank {rank} have drifted from those of rank 0, first in "
                f"{names[0]!r}: suspect that rank's hardware, software or link"
            )


def _is_close(tensor: Tensor, first: Tensor) -> bool:
    allowed = _RELATIVE_TOLERANCE * first.abs().max() + _ABSOLUTE_TOLERANCE
    return bool((tensor - first).abs().max() <= allowed)


# What the hardware went through while it was measured: contention, energy and faults.


class Meters:
    """Whatever ends the run, its part gets the readings so far. Close it when the work ends."""

    def __init__(self, spec: EngineSpec, budget: CpuBudget, part: Part) -> None:
        self._ranks, self._budget, self._part = spec.ranks, budget, part
        self._rates_before = part.counters.rates
        self._load: LoadMeter | None = None
        self._gpu: GpuMeter | None = None
        stack = ExitStack()
        if uuid := uuid_of(spec.device):
            self._gpu = GpuMeter(stack.enter_context(closing(Sensors(uuid))), uuid)
        stack.callback(self.read)
        self.close = stack.close

    def read(self) -> None:
        """This rank's own. Only the first rank's part is stored, and its GPU is the first."""
        if self._load and self._part.counters.rates > self._rates_before:
            self._part.contention = self._load.read()
        if self._gpu:
            self._part.gpus[:1] = [self._gpu.health()]

    @contextmanager
    def measuring(self) -> Iterator[None]:
        part, gpu = self._part, self._gpu
        self._load, before = LoadMeter(self._budget), replace(part.counters)
        try:
            with gpu.measuring() if gpu else nullcontext():
                yield
        finally:
            self.read()
            self._load = None
        of_ranks = self._ranks.gather((gpu.mean_watts, gpu.health()) if gpu else (None, None))
        part.gpus = [health for _, health in of_ranks if health]
        watts = [own for own, _ in of_ranks if own]
        if len(watts) == len(of_ranks) and (steps := part.counters.steps - before.steps):
            joules = sum(watts) * (part.counters.seconds - before.seconds)
            part.energy = Energy(joules / steps, statistics.fmean(watts))


# Proof that a run could start: its plan, one pass of its network, and one step of its game.


def try_a_step(config: Config, launcher: LauncherInfo) -> str:
    """Returns a line on what is ready."""
    config, envs = find_envs(config, None)
    device = devices.choose(config, launcher)
    budget = find_budget(config.cpus, launcher.devices, launcher.local_index)
    architecture = find_architecture(config, envs.spaces)
    config = fit_to_machine(config, architecture, device, budget, launcher, Ranks())
    pool = envs.open(slice(0, 1), [config.seed], threads=1)
    try:
        with torch_settings(config, device, budget.count):
            network = architecture.initial(config.seed)
            frames = torch.from_numpy(pool.frames).to(device)
            logits, _ = forward(network.to(device), frames, config.precision)
            action = logits.argmax(1).cpu().numpy()
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        raise RunFailed(
            f"the network cannot run on {device} ({cause}): {devices.TORCH_ADVICE}"
        ) from error
    pool.step(action)
    return (
        f"Ready: {config.env_id} on {devices.name_of(device) or device}, "
        f"torch {torch.__version__}, CPU budget {budget.count} ({budget.reason}), "
        f"{counted(config.num_envs, 'env')}"
    )
