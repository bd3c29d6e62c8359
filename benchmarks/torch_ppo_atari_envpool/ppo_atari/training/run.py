"""One training process from start to end: plan, probe, warm up, measure, save."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from ppo_atari.config import Config, ResolvedConfig
from ppo_atari.engines import build_engine
from ppo_atari.engines.base import EngineSpec
from ppo_atari.envs.base import EnvFactory
from ppo_atari.errors import Refused
from ppo_atari.host import facts
from ppo_atari.host.cpus import CpuBudget, find_budget, pinned
from ppo_atari.networks import find_architecture
from ppo_atari.networks.architecture import NetworkFactory
from ppo_atari.networks.costs import count_costs
from ppo_atari.record.folder import choose_folder
from ppo_atari.record.observer import LiveRun, Observer
from ppo_atari.results.counters import RunCounters
from ppo_atari.results.result import Resources, Result, RunRecord
from ppo_atari.runtime import device as devices
from ppo_atari.runtime.launch_protocol import LauncherInfo
from ppo_atari.runtime.ranks import Ranks
from ppo_atari.runtime.rendezvous import join_ranks
from ppo_atari.runtime.siblings import Siblings
from ppo_atari.runtime.signals import StopRequest
from ppo_atari.runtime.torch_state import torch_settings
from ppo_atari.training import auto_resume, finished, limit, planning, resume
from ppo_atari.training.agreement import check_still_equal, start_equal
from ppo_atari.training.checkpoint import Checkpoint, check_state_fits
from ppo_atari.training.earlier_rates import carry_over
from ppo_atari.training.loop import Loop
from ppo_atari.training.meters import Meters
from ppo_atari.training.recorder import Recorder
from ppo_atari.training.seeds import Seeds
from ppo_atari.training.self_check.checker import SelfCheck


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
        config, ended = auto_resume.start_or_continue(config, launcher)
    if config.resume:
        config, resumed = resume.continued(config, launcher)
    config, envs = planning.find_envs(config, request.custom_envs)
    if resumed and resumed.spaces != envs.spaces:
        raise Refused(f"the checkpoint is for {resumed.spaces}, and envs has {envs.spaces}")
    if config.resume and resumed and finished.has_nothing_left(resumed, config):
        ended = finished.complete(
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
        config = planning.resolve(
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
    machine = facts.machine(devices.name_of(device))
    record = RunRecord(resources, machine, facts.versions(), slurm_job=facts.slurm_job())
    return LiveRun(config, record)
