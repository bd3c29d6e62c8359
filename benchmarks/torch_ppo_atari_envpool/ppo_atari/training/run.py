"""One training process from start to end: plan, probe, warm up, measure, save."""

import statistics
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from ppo_atari.config import Config, ResolvedConfig
from ppo_atari.config.flags import SAME_ON_ALL_RANKS, flags_marked
from ppo_atari.config.options import flag
from ppo_atari.engines import ENGINES, build_engine
from ppo_atari.engines.base import Engine, EngineSpec
from ppo_atari.envs.atari import find_envs
from ppo_atari.envs.base import EnvFactory, Spaces
from ppo_atari.errors import Diverged, Refused, RunFailed
from ppo_atari.host import limits
from ppo_atari.host.cpus import CpuBudget, LoadMeter, find_budget, pinned
from ppo_atari.host.gpus import GpuMeter, open_sensors
from ppo_atari.host.machine import describe_machine, installed_versions, slurm_job
from ppo_atari.networks import find_architecture
from ppo_atari.networks.base import Architecture, Costs, NetworkFactory, count_costs, forward
from ppo_atari.results.records import Energy, Resources, Result, RunCounters, RunRecord
from ppo_atari.runtime import device as devices
from ppo_atari.runtime.device import torch_settings, uuid_of
from ppo_atari.runtime.launch_protocol import LauncherInfo
from ppo_atari.runtime.launcher import Siblings
from ppo_atari.runtime.ranks import Ranks, join_ranks
from ppo_atari.runtime.stopping import StopRequest
from ppo_atari.training import limit, resume
from ppo_atari.training.checkpoint import Checkpoint, check_state_fits
from ppo_atari.training.folder import Recorder, choose_folder
from ppo_atari.training.loop import Loop, Seeds
from ppo_atari.training.resume import carry_over, complete_run, has_nothing_left, start_or_continue
from ppo_atari.training.self_check import SelfCheck
from ppo_atari.training.state import LiveRun, Observer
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
    config, launcher, resumed, ended = request.config, request.launcher, None, None
    if config.auto_resume:
        config, ended = start_or_continue(config, launcher)
    if config.resume:
        config, resumed = resume.continued(config, launcher)
    config, envs = find_envs(config, request.custom_envs)
    if resumed and resumed.spaces != envs.spaces:
        raise Refused(f"the checkpoint is for {resumed.spaces}, and envs has {envs.spaces}")
    if config.resume and resumed and has_nothing_left(resumed, config):
        ended = complete_run(
            config.resume, resumed, config, request.custom_network, launcher, request.stop.check
        )
    if ended:
        for observer in request.observers if launcher.rank == 0 else ():
            observer.already_finished(ended)
        folder = None if launcher.rank else config.output_dir
        return ended.exported(folder and folder.absolute())
    device = devices.choose(config, launcher)
    budget = find_budget(config.cpus, launcher.devices, launcher.local_index)
    with (
        pinned(budget.cpus),
        torch_settings(config, device, budget.count),
        join_ranks(launcher, device, request.stop, config.peer_timeout) as ranks,
    ):
        most_rates = None if resumed else request.most_rates
        architecture = find_architecture(config, envs.spaces, request.custom_network)
        if resumed:
            check_state_fits(resumed.engine, architecture, config.resume)
        costs, envs_follow_cpus = count_costs(architecture), config.num_envs is None
        config = fit_to_machine(
            config, architecture, costs, device, budget, launcher, ranks, most_rates
        )
        run, counters = _describe_run(config, device, budget, ranks, launcher), RunCounters()
        run.record.resources.envs_follow_cpus = envs_follow_cpus
        run.record.workload_changes = request.workload_changes
        run.record.flop_per_step = costs.flop_per_step(config.update_epochs)
        if resumed and run.folder:
            counters = replace(resumed.counters, restarts=resumed.counters.restarts + 1)
            carry_over(run.folder, run, counters)
            resume.note_lengthening(resumed, run)
        counters = ranks.from_first(counters)
        seeds = Seeds(config.seed, config.num_envs, launcher.stream)
        spec = EngineSpec(
            config,
            envs,
            seeds.games(counters.restarts),
            device,
            budget.count,
            ranks,
            architecture,
        )
        recorder = Recorder(run, spec, counters, request.observers, resumed)
        with closing(recorder), recorder.ending(request.stop):
            _carry_out(request, spec, recorder, budget, seeds, resumed)
        return run.as_result()


def _carry_out(
    request: TrainingRequest,
    spec: EngineSpec,
    recorder: Recorder,
    budget: CpuBudget,
    seeds: Seeds,
    resumed: Checkpoint | None,
) -> None:
    record, counters, siblings = recorder.run.record, recorder.counters, request.siblings
    spec.ranks.check()
    if spec.config.probe:
        own = limit.measure(spec.config, spec.costs, spec.device, spec.cpu_budget, spec.ranks.check)
        record.limit = limit.of_all_ranks(own, spec.ranks)
    with (
        closing(Meters(spec, budget, record)) as meters,
        closing(build_engine(spec)) as engine,
    ):
        if resumed:
            engine.load(resumed.engine)
        start_equal(engine)
        recorder.start(engine)
        self_check = SelfCheck(engine, request.launcher.rank)
        _check(self_check, "before", recorder.run)

        loop = Loop(engine, seeds, counters)
        recorder.follow(loop.warm_up(), engine)
        siblings.wait_until_all_are_warm()
        with meters.measuring(counters):
            recorder.follow(loop.measure(), engine)
        check_still_equal(engine)
        recorder.save_final(engine)
        siblings.keep_busy_until_all_finish(loop.keep_busy)
        _check(self_check, "after", recorder.run)
    if spec.config.capture_video:
        recorder.save_video(request.stop.check)


def _check(self_check: SelfCheck, moment: str, run: LiveRun) -> None:
    if run.config.self_check:
        try:
            self_check.run(moment)
        finally:
            run.record.self_check = self_check.outcome()


def _describe_run(
    config: ResolvedConfig,
    device: torch.device,
    budget: CpuBudget,
    ranks: Ranks,
    launcher: LauncherInfo,
) -> LiveRun:
    """The flags that were left to the machine are filled in."""
    # The check has collectives, so one rank that asks for it decides for all.
    self_check = any(ranks.gather(config.asks_for_self_check(devices.is_accelerator(device))))
    folder = choose_folder(config, launcher) if launcher.rank == 0 else None
    config = replace(
        config, device=str(device), cpus=budget.count, self_check=self_check, output_dir=folder
    )
    resources = Resources(
        cpu_budget=budget.count,
        cpu_source=budget.source,
        cpu_reason=budget.reason,
        cpus=budget.cpus,
        cpus_shared=budget.shared,
        device=str(device),
        world_size=launcher.world_size,
    )
    machine = describe_machine(devices.name_of(device))
    record = RunRecord(resources, machine, installed_versions(), slurm_job=slurm_job())
    return LiveRun(config, record)


# Fitting a Config to the machine. Whatever cannot work is refused here, before an env is built.


def fit_to_machine(
    config: Config,
    architecture: Architecture,
    costs: Costs,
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

    # Memory first: a batch that is far too large also leaves the run without an iteration.
    batch = config.batch_shape(cpus, accelerated)
    needed = ENGINES[config.engine].bytes_needed(config, batch, architecture.spaces, costs, device)
    limits.check_fits(batch, needed, max(1, len(launcher.devices)), devices.free_memory(device))

    resolved = config.resolved(cpus, accelerated, launcher.world_size, most_rates)
    refuse_differences(resolved, architecture.spaces, costs, ranks)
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
    """Whatever ends the run, the record gets the readings so far. Close it when the work ends."""

    def __init__(self, spec: EngineSpec, budget: CpuBudget, record: RunRecord) -> None:
        self._ranks, self._budget, self._record = spec.ranks, budget, record
        self._gpu: GpuMeter | None = None
        stack = ExitStack()
        if uuid := uuid_of(spec.device):
            self._gpu = GpuMeter(stack.enter_context(open_sensors(uuid)), uuid)
            stack.callback(self._note_own_health, self._gpu)
        self.close = stack.close

    @contextmanager
    def measuring(self, counters: RunCounters) -> Iterator[None]:
        load, before, gpu = LoadMeter(self._budget), replace(counters), self._gpu
        try:
            with gpu.measuring() if gpu else nullcontext():
                yield
        finally:
            if counters.rates > before.rates:
                self._record.contention = load.read()
        of_ranks = self._ranks.gather((gpu.mean_watts, gpu.health()) if gpu else (None, None))
        self._record.gpus = [health for _, health in of_ranks if health]
        watts = [own for own, _ in of_ranks if own]
        if len(watts) == len(of_ranks) and (steps := counters.steps - before.steps):
            joules = sum(watts) * (counters.seconds - before.seconds)
            self._record.energy = Energy(joules / steps, statistics.fmean(watts))

    def _note_own_health(self, gpu: GpuMeter) -> None:
        """Only the first rank's record is stored, and its GPU is the first."""
        self._record.gpus[:1] = [gpu.health()]


# Proof that a run could start: its plan, one pass of its network, and one step of its game.


def try_a_step(config: Config, launcher: LauncherInfo) -> str:
    """Returns a line on what is ready."""
    config, envs = find_envs(config, None)
    device = devices.choose(config, launcher)
    budget = find_budget(config.cpus, launcher.devices, launcher.local_index)
    architecture = find_architecture(config, envs.spaces)
    config = fit_to_machine(
        config, architecture, count_costs(architecture), device, budget, launcher, Ranks()
    )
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
