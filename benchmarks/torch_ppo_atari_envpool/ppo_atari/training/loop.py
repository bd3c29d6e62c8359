"""The one loop, which both engines plug into, and its clock."""

import time
from collections.abc import Iterator

from ppo_atari.engines.base import Engine
from ppo_atari.envs.base import FinishedGame
from ppo_atari.errors import RunFailed
from ppo_atari.results.counters import RunCounters
from ppo_atari.results.iteration import Episode, Iteration
from ppo_atari.training.schedule import schedule_for
from ppo_atari.training.seeds import Seeds


class Loop:
    """An iteration's time runs from the end of the one before, so it includes all recording."""

    def __init__(self, engine: Engine, seeds: Seeds, counters: RunCounters) -> None:
        self._config, self._ranks = engine.config, engine.ranks
        self._schedule = schedule_for(engine, seeds)
        self._counters = counters
        self._first = counters.iterations
        self._out_of_time = False
        # A resumed process is cold again, but the run must end with a rate.
        last_allowed = self._config.num_iterations - (0 if counters.rates else 1)
        self._last_warmup = min(self._first + self._config.warmup_iterations, last_allowed)
        self._seconds_before = counters.seconds

    def warm_up(self) -> Iterator[Iteration]:
        yield from self._until(self._last_warmup, warmup=True)

    def measure(self) -> Iterator[Iteration]:
        yield from self._until(self._config.num_iterations, warmup=False)
        if not self._counters.rates:
            raise RunFailed(
                f"--max-seconds {self._config.max_seconds} ended the run during warm-up, with 0 "
                "rates: raise it, or lower --warmup-iterations"
            )

    def keep_busy(self) -> None:
        """An iteration's work that is not counted and teaches nothing."""
        self._schedule.iterate(self._counters.iterations, learning_rate=0.0)

    def _until(self, last: int, warmup: bool) -> Iterator[Iteration]:
        counters = self._counters
        ended, cpu_ended = time.perf_counter(), time.process_time()
        while counters.iterations < last and not self._has_stopped():
            started, cpu_started = ended, cpu_ended
            learning_rate = self._config.learning_rate_at(counters.iterations + 1)
            work = self._schedule.iterate(counters.iterations + 1, learning_rate)
            seconds, phases = counters.seconds + time.perf_counter() - started, work.phases
            steps, episodes = self._gather_from_ranks(seconds, work.games)
            phases["communication"] += self._ranks.take_seconds()
            ended, cpu_ended = time.perf_counter(), time.process_time()

            phases["other"] = max(0.0, ended - started - sum(phases.values()))
            counters.add(steps, ended - started, warmup, episodes)
            counters.note_target(self._config.target_return)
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
            )

    def _has_stopped(self) -> bool:
        reached = self._counters.target_steps is not None and self._counters.rates > 0
        return reached or self._out_of_time

    def _gather_from_ranks(
        self, seconds: float, own_games: list[FinishedGame]
    ) -> tuple[int, list[Episode]]:
        """The steps and games of all ranks. All then stop at the same iteration."""
        late = seconds - self._seconds_before >= (self._config.max_seconds or float("inf"))
        reports = self._ranks.gather((late, own_games))
        self._out_of_time = any(late for late, _ in reports)
        envs = self._config.num_envs
        earlier = (self._counters.iterations - self._first) * self._config.num_steps
        episodes = [
            Episode(
                step=self._counters.steps + (game.pool_step - earlier) * envs * len(reports),
                env=rank * envs + game.env,
                score=game.score,
                length=game.length,
                truncated=game.truncated,
            )
            for rank, (_, games) in enumerate(reports)
            for game in games
        ]
        episodes.sort(key=lambda episode: (episode.step, episode.env))
        return self._config.batch_size * len(reports), episodes
