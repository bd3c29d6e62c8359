"""One training process from its plan to its end: probe, check, warm up, measure, check, save."""

import logging
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import replace

from torch import Tensor, nn

from ppo_atari.algorithms import make_algorithm
from ppo_atari.engines import build_engine
from ppo_atari.engines.base import Engine, EngineSpec
from ppo_atari.errors import Diverged, Refused, StopTraining
from ppo_atari.host.contention import LoadMeter
from ppo_atari.results.iterations import Iteration
from ppo_atari.results.records import Limit, StoredResult
from ppo_atari.training import limit
from ppo_atari.training.loop import Loop, Seeds
from ppo_atari.training.meters import Meters
from ppo_atari.training.planning import Plan
from ppo_atari.training.self_check.check import SelfCheck
from ppo_atari.training.storage.checkpoint import check_state_fits
from ppo_atari.training.storage.new_part import add_a_part
from ppo_atari.training.storage.opening import OpenRun
from ppo_atari.training.storage.policy import Origin, as_policy
from ppo_atari.training.storage.recorder import Recorder, explained_failures

log = logging.getLogger(__name__)

# Ranks on unlike CPUs, or with unlike thread counts, may round a step differently.
_RELATIVE_TOLERANCE = 1e-4
_ABSOLUTE_TOLERANCE = 1e-6


@contextmanager
def start_run(plan: Plan, folder: OpenRun) -> Iterator["Run"]:
    """Probe the hardware and build the engine. However the run ends, its folder says how."""
    checkpoint = folder.checkpoint
    if checkpoint:
        if checkpoint.spaces != plan.games.spaces:
            raise Refused(
                f"the checkpoint is for {checkpoint.spaces}, and envs has {plan.games.spaces}"
            )
        optimiser = make_algorithm(plan.config, plan.own_algorithm).optimiser
        check_state_fits(checkpoint.engine, plan.network, optimiser, plan.config.resume)
    run = Run(plan, folder)
    with run.recorder.noting_a_bad_ending(plan.hardware.process.stop), closing(run):
        with explained_failures():
            run.set_up()
        yield run


class Run:
    """Iterating over it trains, and gives each iteration once it has been logged."""

    def __init__(self, plan: Plan, folder: OpenRun) -> None:
        hardware = plan.hardware
        self._hardware = hardware
        self._checkpoint = folder.checkpoint
        self._initial_weights = plan.initial_weights
        self._state = add_a_part(plan, folder)
        self.config = self._state.config
        self.folder = self._state.folder
        self.launcher = hardware.process.launcher
        self._seeds = Seeds(self.config.seed, self.config.num_envs, self.launcher.stream)
        # The plan's flags go into checkpoints, so that a resume finds its own device and CPUs.
        self._spec = EngineSpec(
            config=plan.config,
            envs=plan.games,
            env_seeds=self._seeds.games(self._state.part.counters.restarts),
            device=hardware.device,
            cpu_budget=hardware.budget.count,
            ranks=hardware.ranks,
            network=plan.network,
            own_algorithm=plan.own_algorithm,
            has_spare_cpus=hardware.budget.spare_cpus > 0,
            uses_graphs=plan.uses_graphs,
        )
        self.recorder = Recorder(self._state, self._spec, folder)
        self._in_use = ExitStack()
        self._iterations = self._train()

    @property
    def result(self) -> StoredResult:
        return self._state.result

    def set_up(self) -> None:
        """Probe the hardware, build the engine, and give it the weights to start from."""
        part = self._state.part
        ranks = self._hardware.ranks
        ranks.check()
        # The meters come first, since an ECC error during the probe counts too.
        self._meters = self._in_use.enter_context(closing(Meters(self._hardware, part)))
        if self.config.probe and part.trains:
            part.limit = self._probe()
        self._engine = self._in_use.enter_context(closing(build_engine(self._spec)))
        if self._checkpoint:
            self._engine.load(self._checkpoint.engine)
        elif self._initial_weights:
            self._engine.load(replace(self._engine.state(), weights=self._initial_weights))
        if ranks.count > 1:
            # One seed can give other weights on another CPU, and a copied checkpoint can be stale.
            self._engine.load(ranks.from_first(self._engine.state()))
        self.recorder.start(self._engine)

    def __iter__(self) -> Iterator[Iteration]:
        return self._iterations

    def train_with_callback(self, on_iteration: Callable[[Iteration], object] | None) -> None:
        """Train, and give each iteration to the first rank's callback, which may stop the run."""
        ranks = self._hardware.ranks
        has_a_callback = ranks.from_first(on_iteration is not None)
        for iteration in self:
            is_the_last = False
            if on_iteration and self.launcher.rank == 0:
                try:
                    with iteration.lending(self._copy_policy):
                        on_iteration(iteration)
                except StopTraining:
                    is_the_last = True
            if has_a_callback and ranks.from_first(is_the_last):
                self._loop.was_stopped = True

    def _copy_policy(self) -> nn.Module:
        config, spec, part = self.config, self._spec, self._state.part
        network = spec.architecture.with_weights(self._engine.state().weights)
        origin = Origin(
            config=config,
            spaces=spec.envs.spaces,
            steps=part.counters.steps,
            own_envs=part.own_envs,
            device=config.device,
            cpus=config.cpus,
        )
        return as_policy(network, origin)

    def close(self) -> None:
        self._iterations.close()
        self._in_use.close()

    def _probe(self) -> Limit | None:
        """Return the hardware's limit, or None if other work kept the probe from measuring it."""
        spec = self._spec
        load = LoadMeter(self._hardware.budget)
        rank_limit = limit.measure(
            spec.config, spec.costs, spec.device, spec.cpu_budget, spec.ranks.check
        )
        if any(spec.ranks.gather(load.read().contended)):
            log.warning("other work disturbed the probe, so the hardware's limit is unknown")
            return None
        return limit.of_all_ranks(rank_limit, spec.ranks)

    def _train(self) -> Generator[Iteration, None, None]:
        """Check, warm up, measure, save and check again. The loop may have no iteration left."""
        engine = self._engine
        recorder = self.recorder
        process = self._hardware.process
        self_check = SelfCheck(engine, self.launcher.rank)
        with explained_failures():
            if self._state.part.trains:
                self._check(self_check, "before")

            loop = self._loop = Loop(engine, self._seeds, self._state.part.counters)
            for warmup in (True, False):
                with nullcontext() if warmup else self._meters.measuring():
                    for iteration in loop.iterations(warmup):
                        recorder.record(iteration)
                        yield iteration
                        loop.checkpoint_seconds = recorder.keep_state(engine, self._meters.read)
                if warmup:
                    process.siblings.wait_until_all_are_warm()

            _check_that_the_ranks_agree(engine)
            recorder.save_final(engine)
            process.siblings.keep_busy_until_all_finish(loop.keep_busy)
            self._check(self_check, "after")
            self._in_use.close()
            if self.config.capture_video:
                recorder.save_video(process.stop.check)
            process.stop.check()
            recorder.end_well()

    def _check(self, self_check: SelfCheck, moment: str) -> None:
        if not self.config.self_check:
            return
        try:
            self_check.run(moment)
        finally:
            self._state.part.self_check = self_check.outcome()
        self.recorder.save_part()


def _check_that_the_ranks_agree(engine: Engine) -> None:
    if engine.ranks.count == 1:
        return
    weights = engine.state().weights
    differing = []
    for name, of_first_rank in engine.ranks.from_first(weights).items():
        if not _is_close(weights[name], of_first_rank):
            differing.append(name)
    for rank, names in enumerate(engine.ranks.gather(differing)):
        if names:
            raise Diverged(
                f"the weights of rank {rank} have drifted from those of rank 0, first in "
                f"{names[0]!r}: suspect that rank's hardware, software or link"
            )


def _is_close(tensor: Tensor, first: Tensor) -> bool:
    allowed = _RELATIVE_TOLERANCE * first.abs().max() + _ABSOLUTE_TOLERANCE
    return bool((tensor - first).abs().max() <= allowed)
