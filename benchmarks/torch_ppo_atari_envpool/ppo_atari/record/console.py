"""What a run tells its user: its choices, its progress and how it ended."""

import shlex
from datetime import timedelta

from ppo_atari.config.training import FRAMES_PER_STEP
from ppo_atari.record.observer import LiveRun, Observer
from ppo_atari.results.files import CHECKPOINT_FILE
from ppo_atari.results.iteration import Iteration
from ppo_atari.results.result import RunRecord
from ppo_atari.util.progress import ProgressBar
from ppo_atari.util.text import counted, figure, printable


class Console(Observer):
    def __init__(self, shows_progress: bool) -> None:
        self._shows_progress = shows_progress
        self._bar: ProgressBar | None = None

    def start(self, run: LiveRun) -> None:
        config, record, resources = run.config, run.record, run.record.resources
        envs = counted(config.num_envs, "env")
        if resources.envs_follow_cpus:
            envs += f" ({config.envs_per_cpu} for each CPU)"
        ranks = f", {resources.world_size} ranks, each with:" if resources.world_size > 1 else ""
        _say(
            f"{config.env_id} on {resources.device}: {config.engine} engine, "
            f"{config.precision}, {config.network_name}, {config.algorithm_name}{ranks}"
        )
        _say(
            f"CPU budget {resources.cpu_budget} ({resources.cpu_reason}): {envs}, "
            f"{counted(resources.env_pools or 0, 'pool')}, "
            f"{counted(resources.env_threads or 0, 'emulator thread')}, "
            f"{counted(resources.torch_threads or 0, 'torch thread')}"
        )
        if resources.cpus_shared:
            _say("There are more processes than CPUs, so they share them.")
        _say(f"Writing to {run.folder}")
        if config.resume:
            _say(f"Resuming after {record.steps:,} steps")
        for earlier in record.earlier_rates:
            _say(f"Kept apart from this run's rate: {earlier}")
        if record.limit and not (config.max_seconds or config.target_return or config.target_kl):
            least = (config.total_timesteps - record.steps) / record.limit.steps_per_second
            _say(
                f"At this machine's limit of {record.limit.steps_per_second:,.1f} steps/s, the run "
                f"needs at least {timedelta(seconds=round(min(least, 1e12)))}"
            )
        if self._shows_progress:
            self._bar = ProgressBar("iteration", config.num_iterations)

    def already_finished(self, result: RunRecord) -> None:
        _say(f"Nothing is left to train after {result.steps:,} steps, so the result stands.")

    def iteration(self, iteration: Iteration) -> None:
        rate = "warm-up" if iteration.warmup else f"{iteration.steps_per_second:,.0f} steps/s"
        if self._bar:
            self._bar.show(iteration.iteration, f"{rate}, score {figure(iteration.recent_return)}")

    def finish(self, run: LiveRun) -> None:
        record, rates = run.record, counted(run.record.rates, "rate")
        if self._bar:
            self._bar.close()
        if record.status != "ok":
            _say(f"{record.status} after {record.steps:,} steps, with {rates}")
            if run.folder and (run.folder / CHECKPOINT_FILE).exists():
                again = f"give --resume {shlex.quote(str(run.folder))}"
                _say(f"To continue, {'run the same command' if run.config.auto_resume else again}")
            return
        rate = record.steps_per_second or 0
        _say(
            f"{rate:,.1f} steps/s ({rate * FRAMES_PER_STEP:,.0f} frames/s) from {rates}, "
            f"as their steps over their time, after {record.steps:,} steps"
        )
        if record.self_check:
            _say("The self-check passed before and after the measurement.")
        if record.target:
            _say(str(record.target).capitalize())
        if record.contention and record.contention.contended:
            others = record.contention.cpus_used_by_others
            _say(f"The machine was contended: other work took {others:.1f} of this run's CPUs.")


def _say(line: str) -> None:
    print(printable(line), flush=True)
