"""The one loop, which both engines plug into: its random numbers, its work and its clock."""

import math
import numbers
import statistics
import time
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import NDArray
from torch import Tensor

from ppo_atari.algorithms.base import Algorithm, Trajectory
from ppo_atari.engines.base import Engine, RolloutTimes, Update
from ppo_atari.envs.base import FinishedGame
from ppo_atari.errors import RunFailed
from ppo_atari.results.iterations import PHASES, Episode, Iteration, RunCounters
from ppo_atari.runtime.device import is_accelerator, synchronize

_GAMES, _ACTIONS, _MINIBATCHES, _EVALUATION = range(4)
_SEED_SPACE = 2**31 - 1  # envpool takes signed 32-bit seeds.
_FIRST_GAMES = 3  # Once each env has played so many, the envs no longer end their games in step.


@dataclass(frozen=True)
class Seeds:
    """Every random number of a run, as a function of its seed.

    It has no state. So both engines and all devices draw the same numbers, a compiled or captured
    policy needs no generator, and a checkpoint's random state is its seed and counters.

    The envs of all ranks or siblings are numbered consecutively, and each has its own numbers.
    """

    seed: int
    num_envs: int
    stream: int = 0

    def games(self, restarts: int = 0) -> list[int]:
        """Return a seed for each env."""
        return self._consecutive(_GAMES, restarts)

    def evaluation_games(self, restarts: int = 0) -> list[int]:
        return self._consecutive(_EVALUATION, restarts)

    def action_noise(self, iteration: int, steps: int, actions: int) -> NDArray[np.float32]:
        """Return Gumbel noise by step, env and action. argmax(logits + noise) is a sample."""
        bits = np.random.PCG64([_ACTIONS, self.seed, iteration])
        bits.advance(self.stream * self.num_envs * steps * actions)
        uniform = np.random.Generator(bits).random((self.num_envs, steps, actions))
        noise = -np.log(-np.log(np.maximum(uniform, 1e-300)))
        return np.ascontiguousarray(noise.transpose(1, 0, 2), dtype=np.float32)

    def minibatch_generator(self, iteration: int) -> Generator:
        return np.random.default_rng([_MINIBATCHES, self.seed, iteration, self.stream])

    def _consecutive(self, purpose: int, restarts: int) -> list[int]:
        # The start is hashed, because `seed + env` would give seed 2 the games of seed 1.
        start = int(np.random.SeedSequence([purpose, self.seed, restarts]).generate_state(1)[0])
        first = start + self.stream * self.num_envs
        return [(first + env) % _SEED_SPACE for env in range(self.num_envs)]


class Work(NamedTuple):
    """What one iteration did, and where its time went."""

    phases: dict[str, float]
    update: Update
    games: list[FinishedGame]
    """The games that ended in the rollout that was learnt from."""
    device_seconds: float | None
    policy_lag: int = 0
    learner_seconds: float | None = None


def checked_learning_rate(
    algorithm: Algorithm[Any], iteration: int, error: type[Exception]
) -> float:
    """Return the algorithm's learning rate, or raise this error if a caller's schedule is wrong."""
    rate = algorithm.learning_rate(iteration)
    if not (isinstance(rate, numbers.Real) and 0 <= float(rate) < math.inf):
        name = type(algorithm).__name__
        raise error(f"{name}.learning_rate({iteration}) gave {rate!r}: give a number from 0 up")
    return float(rate)


class Loop:
    """Runs and times the iterations.

    An iteration's time runs from the end of the one before, so it includes all recording.
    """

    def __init__(self, engine: Engine, seeds: Seeds, counters: RunCounters) -> None:
        self._engine = engine
        self._config = engine.config
        self._ranks = engine.ranks
        self._seeds = seeds
        self._unlearnt: tuple[Trajectory, list[FinishedGame]] | None = None
        self._counters = counters
        self._iterations_before = counters.iterations
        self._out_of_time = False
        self.was_stopped = False
        """Set this on every rank, to make the iteration that has just ended the last."""
        self._last_scores: dict[int, deque[float]] = defaultdict(
            partial(deque, maxlen=_FIRST_GAMES)
        )
        # A resumed process is cold again, but the run must end with a rate.
        last_allowed = self._config.num_iterations
        if not counters.rates:
            last_allowed -= 1
        self._last_warmup = min(counters.iterations + self._config.warmup_iterations, last_allowed)
        self._seconds_before = counters.seconds
        self.checkpoint_seconds = 0.0
        """How long the last checkpoint took to save. That is inside the next iteration's time."""

    def iterations(self, warmup: bool) -> Iterator[Iteration]:
        """Train through the warm-up, or through the measured iterations that follow it."""
        config = self._config
        last = self._last_warmup if warmup else config.num_iterations
        counters = self._counters
        ended, cpu_ended = time.perf_counter(), time.process_time()
        self.checkpoint_seconds = 0.0
        while counters.iterations < last:
            if counters.has_ended_at_its_target or self._out_of_time or self.was_stopped:
                break

            started, cpu_started = ended, cpu_ended
            number = counters.iterations + 1
            learning_rate = checked_learning_rate(self._engine.algorithm, number, RunFailed)
            if config.overlap:
                work = self._learn_while_playing(number, learning_rate)
            else:
                work = self._play_then_learn(number, learning_rate)
            run_seconds = counters.seconds + time.perf_counter() - started
            steps, episodes, rank_phases = self._gather_from_ranks(run_seconds, work)
            phases = work.phases
            phases["communication"] += self._ranks.take_seconds()
            ended, cpu_ended = time.perf_counter(), time.process_time()

            phases["other"] = max(0.0, ended - started - sum(phases.values()))
            counters.add(steps, ended - started, warmup, episodes)
            self._watch_the_target(episodes)
            yield Iteration(
                iteration=counters.iterations,
                steps=steps,
                seconds=ended - started,
                warmup=warmup,
                phases=phases,
                total_steps=counters.steps,
                cpu_seconds=cpu_ended - cpu_started,
                learning_rate=learning_rate,
                losses=work.update.figures,
                episodes=episodes,
                recent_return=counters.recent_return,
                device_seconds=work.device_seconds,
                loss=work.update.loss,
                policy_lag=work.policy_lag,
                learner_seconds=work.learner_seconds,
                rank_phases=rank_phases if self._ranks.count > 1 else [],
                checkpoint_seconds=self.checkpoint_seconds,
            )

        if not (warmup or counters.rates or self.was_stopped):
            raise RunFailed(
                f"--max-seconds {config.max_seconds} ended the run during warm-up, with 0 "
                "rates: raise it, or lower --warmup-iterations"
            )

    def keep_busy(self) -> None:
        """Do an iteration's work, without counting it or learning from it."""
        work = self._learn_while_playing if self._config.overlap else self._play_then_learn
        work(self._counters.iterations, learning_rate=0.0)

    def _play_then_learn(self, number: int, learning_rate: float) -> Work:
        """Play a rollout and then learn from it, so that every action is on-policy."""
        engine = self._engine
        engine.ranks.take_seconds()
        noise = self._noise(number)
        minibatches = self._minibatches(number)
        trajectory, times = engine.play(engine.pools, noise)

        played = time.perf_counter()
        batch = engine.algorithm.targets(trajectory).to(engine.device)
        losses = engine.learn(batch, minibatches.to(engine.device), learning_rate)
        update = engine.summarise(losses, batch)
        synchronize(engine.device)

        phases = self._phases([times], time.perf_counter() - played)
        device_seconds = None
        if is_accelerator(engine.device):
            device_seconds = times.device_seconds + phases["update"]
        return Work(phases, update, engine.take_games(), device_seconds)

    def _learn_while_playing(self, number: int, learning_rate: float) -> Work:
        """Iteration k learns from rollout k, and meanwhile plays rollout k + 1 (Huang et al. 2023).

        The last iteration plays one too, which nothing learns from, or its rate would be too high.
        """
        engine = self._engine
        engine.ranks.take_seconds()
        rollouts = []
        policy_lag = 1
        if self._unlearnt is None:  # The first iteration has to play its own rollout too.
            first, times = engine.play(engine.pools, self._noise(number))
            self._unlearnt = first, engine.take_games()
            rollouts.append(times)
            policy_lag = 0
        trajectory, games = self._unlearnt
        noise = self._noise(number + 1)
        minibatches = self._minibatches(number)

        started = time.perf_counter()
        batch = engine.algorithm.targets(trajectory).to(engine.device)
        overlap = engine.learn_while_playing(
            batch, minibatches.to(engine.device), learning_rate, engine.pools, noise
        )
        update = engine.summarise(overlap.losses, batch)
        synchronize(engine.device)
        rollout_seconds = sum(overlap.times.phases.values())
        seconds_not_playing = max(0.0, time.perf_counter() - started - rollout_seconds)
        self._unlearnt = overlap.trajectory, engine.take_games()
        rollouts.append(overlap.times)

        phases = self._phases(rollouts, seconds_not_playing)
        device_seconds = None
        if is_accelerator(engine.device):
            acting = sum(times.device_seconds for times in rollouts)
            learning = overlap.learner_seconds or phases["update"]
            device_seconds = min(acting + learning, sum(phases.values()))
        return Work(phases, update, games, device_seconds, policy_lag, overlap.learner_seconds)

    def _noise(self, number: int) -> NDArray[np.float32]:
        actions = self._engine.architecture.spaces.actions
        return self._seeds.action_noise(number, self._config.num_steps, actions)

    def _minibatches(self, number: int) -> Tensor:
        generator = self._seeds.minibatch_generator(number)
        return torch.from_numpy(self._engine.algorithm.minibatches(generator))

    def _phases(self, rollouts: list[RolloutTimes], seconds_not_playing: float) -> dict[str, float]:
        """Add up the rollouts' phases, and split the rest between communication and the update."""
        phases = {}
        for phase in PHASES:
            phases[phase] = sum(times.phases.get(phase, 0.0) for times in rollouts)
        phases["communication"] = min(seconds_not_playing, self._ranks.take_seconds())
        phases["update"] = seconds_not_playing - phases["communication"]
        return phases

    def _watch_the_target(self, episodes: list[Episode]) -> None:
        """Note whether the run has reached --target-return.

        All envs start together, also after a resume, so the first games to end are short ones.
        Until that has worn off, the mean of each env's latest game must reach the target too.
        """
        target = self._config.target_return
        if target is None:
            return
        for episode in episodes:
            self._last_scores[episode.env].append(episode.score)
        scores_by_env = self._last_scores.values()
        if len(scores_by_env) != self._config.num_envs * self._ranks.count:
            return  # Some env has not ended a game yet.
        has_worn_off = all(len(scores) == _FIRST_GAMES for scores in scores_by_env)
        if has_worn_off or statistics.fmean(scores[-1] for scores in scores_by_env) >= target:
            self._counters.note_target(target)

    def _gather_from_ranks(
        self, run_seconds: float, work: Work
    ) -> tuple[int, list[Episode], list[dict[str, float]]]:
        """Return the steps, games and phases of all ranks. If one is out of time, all stop."""
        config = self._config
        is_late = run_seconds - self._seconds_before >= (config.max_seconds or float("inf"))
        reports = self._ranks.gather((is_late, work.games, dict(work.phases)))
        late_by_rank, games_by_rank, phases_by_rank = zip(*reports, strict=True)
        self._out_of_time = any(late_by_rank)

        # A pool counts its steps from the start of this process, and the run from its own start.
        pool_steps_before = (self._counters.iterations - self._iterations_before) * config.num_steps
        all_envs = config.num_envs * len(reports)
        episodes = []
        for rank, games in enumerate(games_by_rank):
            for game in games:
                step = self._counters.steps + (game.pool_step - pool_steps_before) * all_envs
                env = rank * config.num_envs + game.env
                episodes.append(Episode(step, env, game.score, game.length, game.truncated))
        episodes.sort(key=lambda episode: (episode.step, episode.env))
        return config.batch_size * len(reports), episodes, list(phases_by_rank)
