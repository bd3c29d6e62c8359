"""`make perf-model`: the host's work on an accelerator, and a forecast for a real node."""

import itertools
import json
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from statistics import median
from typing import Annotated, NamedTuple
from unittest.mock import patch

from ppo_atari.config import RunConfig
from ppo_atari.config.options import Count, Options
from ppo_atari.engines.fast import engine
from ppo_atari.envs.atari import AtariFactory
from ppo_atari.host.cpus import find_budget
from ppo_atari.training import limit
from ppo_atari.training.loop import Seeds
from ppo_atari.util.records import Range
from ppo_atari.util.text import counted, table

from . import forecast, free_device
from .command import run_command
from .engines import spec_for
from .launches import NATURE, PLAIN, counted_launches
from .modelled_games import ModelledGames, Workers
from .modelled_overlap import OverlapModel
from .timing import seconds_of

_MODELLED_ROLLOUTS = 5


@dataclass(frozen=True)
class ModelOptions(Options):
    """Forecast an L40S's rate, and time the rollout code on a device whose kernels are free."""

    num_envs: Count = 128
    num_steps: Count = 128
    workers: Count = 16
    """The CPUs of the modelled node."""
    env_pools: tuple[Annotated[int, Range(1, 64)], ...] = ()
    """Pool counts to model beside the one that the engine chooses."""
    rounds: Count = 5


class Contender(NamedTuple):
    label: str
    pools: int
    share: Callable[[], float]
    """Measures one round."""


class Rollouts:
    """The fast engine's rollouts, warmed up."""

    def __init__(self, config: RunConfig, games: AtariFactory, cpus: int) -> None:
        config = config.resolved(cpus, accelerated=True, world_size=1)
        seeds = Seeds(config.seed, config.num_envs)
        spec = spec_for(config, games, free_device.DEVICE, cpus)
        with patch.object(engine, "AutogradLearner"):  # Only rollouts are timed.
            self.engine = engine.FastEngine(spec)
        # The free network's logits are all 0, so the actions are uniform.
        self._noise = seeds.action_noise(1, config.num_steps, games.spaces.actions)
        self.time_one()

    def time_one(self) -> float:
        return seconds_of(lambda: self.engine.play(self.engine.pools, self._noise), 1)

    def close(self) -> None:
        self.engine.close()


def modelled(options: ModelOptions, stack: ExitStack, graphs: bool, pools: int | None) -> Contender:
    """Its share is that of the workers' time in which they step an env."""
    workers = Workers(options.workers)
    config = _config(options, cudagraphs=graphs, env_pools=pools)
    rollouts = stack.enter_context(closing(Rollouts(config, ModelledGames(workers), workers.count)))

    def of_one_rollout() -> float:
        workers.busy_seconds = 0.0
        seconds = rollouts.time_one()
        return workers.busy_seconds / (workers.count * seconds)

    def share() -> float:
        return median(of_one_rollout() for _ in range(_MODELLED_ROLLOUTS))

    label = f"{workers.count} modelled workers, {'--cudagraphs' if graphs else 'eager'}"
    return Contender(label + (", --env-pools" if pools else ""), len(rollouts.engine.pools), share)


def real(options: ModelOptions, stack: ExitStack) -> Contender:
    """Its share is that of envpool's asynchronous rate, for as many steps of as many envs."""
    games, cpus = AtariFactory(RunConfig()), find_budget().count
    rollouts = stack.enter_context(closing(Rollouts(_config(options), games, cpus)))
    batch = limit.asynchronous_batch(options.num_envs)
    play = limit.random_play(games, options.num_envs, batch, cpus)
    calls = options.num_envs * options.num_steps // batch
    seconds_of(play, calls)  # Its games are then as far on as the engine's.

    def share() -> float:
        # Half before and half after, so that a drift in the machine's speed cancels.
        before, ours = seconds_of(play, calls // 2), rollouts.time_one()
        return (before + seconds_of(play, calls - calls // 2)) / ours

    return Contender(f"envpool on these {cpus} CPUs, eager", len(rollouts.engine.pools), share)


def _config(
    options: ModelOptions, cudagraphs: bool = False, env_pools: int | None = None
) -> RunConfig:
    return RunConfig(
        num_envs=options.num_envs,
        num_steps=options.num_steps,
        num_minibatches=1,
        cudagraphs=cudagraphs,
        env_pools=env_pools,
    )


def _overlapped(options: ModelOptions, cudagraphs: bool) -> RunConfig:
    """With the fixed workload's 16 minibatches, if the rollout has that many samples."""
    config = replace(_config(options, cudagraphs), overlap=True)
    most = options.num_envs * options.num_steps
    return replace(config, num_minibatches=min(most, 16))


def show_forecast() -> dict[str, float]:
    launches = counted_launches()
    head = ["Launches on the simulated device", "a pool's step", "an optimiser step"]
    counts = [[name, *map(str, numbers)] for name, numbers in launches.items()]
    print(table([head, *counts]), end="\n\n")
    rates = forecast.forecasts(launches[PLAIN], launches[NATURE])
    measured = [f"{rate:,}" for rate in forecast.MEASURED.values()]
    pairs = itertools.zip_longest(rates, measured, fillvalue="-")
    rows = [[name.replace("_", " "), f"{rates[name]:,.0f}", real] for name, real in pairs]
    print(
        table([[f"Steps/s on an L40S with {forecast.CORES} cores", "modelled", "measured"], *rows]),
        end="\n\n",
    )
    return {
        **{f"forecast_{name}": round(rate) for name, rate in rates.items()},
        "optimiser_step_launches": launches[NATURE].optimiser_step,
    }


def main(options: ModelOptions) -> None:
    forecasts = show_forecast()
    free_device.install()
    with ExitStack() as stack:
        contenders = [
            modelled(options, stack, graphs, pools)
            for pools in (None, *options.env_pools)
            for graphs in (False, True)
        ]
        contenders.append(real(options, stack))
        overlaps = [
            stack.enter_context(
                closing(OverlapModel(_overlapped(options, graphs), options.workers))
            )
            for graphs in (False, True)
        ]
        rounds, overlap_rounds = [], []
        for number in range(options.rounds):
            print(f"Round {number + 1} of {options.rounds}", file=sys.stderr, flush=True)
            rounds.append([contender.share() for contender in contenders])
            overlap_rounds.append([model.ratio() for model in overlaps])
    shares = list(zip(*rounds, strict=True))
    rows = [
        [contender.label, str(contender.pools), *_median_and_range(rounds, ".0%")]
        for contender, rounds in zip(contenders, shares, strict=True)
    ]
    envs = counted(options.num_envs, "env")
    print(f"A model, not a speed: rollouts of {envs}, with kernels that are free")
    print(table([["Emulators", "pools", "share of their capacity", "range"], *rows]))
    ratios = dict(zip(("eager", "--cudagraphs"), zip(*overlap_rounds, strict=True), strict=True))
    rows = [[how, *_median_and_range(rounds, ".2f")] for how, rounds in ratios.items()]
    print("\nWith an update that is modelled to last as long as the rollout")
    print(table([["--overlap", "iteration over rollout", "range"], *rows]))
    eager, captured, *_, on_this_machine = map(median, shares)
    figures = {
        "modelled_share": eager,
        "modelled_share_with_graphs": captured,
        "real_share": on_this_machine,
        "overlap_ratio": median(ratios["eager"]),
        "overlap_ratio_with_graphs": median(ratios["--cudagraphs"]),
    }
    print(json.dumps({name: round(share, 4) for name, share in figures.items()} | forecasts))


def _median_and_range(rounds: Sequence[float], form: str) -> list[str]:
    return [f"{median(rounds):{form}}", f"{min(rounds):{form}} to {max(rounds):{form}}"]


if __name__ == "__main__":
    run_command(main, ModelOptions, "python -m perf.model", starts_trainers=False)
