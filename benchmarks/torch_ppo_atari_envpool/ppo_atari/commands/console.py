"""What a training process prints: its set-up, its progress and how it ended."""

import logging
import shlex
from datetime import timedelta
from typing import TYPE_CHECKING, Self

from ppo_atari.analysis.reading.loading import load
from ppo_atari.analysis.verdicts.findings import Kind, Verdict
from ppo_atari.analysis.verdicts.node_assessment import assess_run
from ppo_atari.config.config import FRAMES_PER_STEP
from ppo_atari.config.launch_protocol import BENCH, LauncherInfo
from ppo_atari.errors import Diverged, is_an_interruption
from ppo_atari.results.iterations import Iteration
from ppo_atari.results.records import CHECKPOINT_FILE, StoredResult
from ppo_atari.util.progress_bar import ProgressBar
from ppo_atari.util.text import counted, figure, printable

if TYPE_CHECKING:
    from ppo_atari.training.run import Run

log = logging.getLogger(__name__)


def say_that_it_is_finished(result: StoredResult, launcher: LauncherInfo) -> None:
    if launcher.rank == 0:
        _say(f"Nothing is left to train after {result.steps:,} steps, so the result stands.")


class Console:
    """Prints a run's set-up on entry and its ending on exit. Only the first rank prints."""

    def __init__(self, run: "Run") -> None:
        self._run = run
        self._bar: ProgressBar | None = None

    def __enter__(self) -> Self:
        run = self._run
        if run.launcher.rank == 0:
            self._describe_the_set_up()
            self._describe_the_work_ahead()
            if run.launcher.name != BENCH:  # That draws one bar for all its processes.
                self._bar = ProgressBar("iteration", run.config.num_iterations)
        return self

    def show(self, iteration: Iteration) -> None:
        if self._bar:
            rate = "warm-up" if iteration.warmup else f"{iteration.steps_per_second:,.0f} steps/s"
            note = f"{rate}, score {figure(iteration.recent_return)}"
            self._bar.show(iteration.iteration, note, is_warming_up=iteration.warmup)

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        launcher = self._run.launcher
        if self._bar:
            self._bar.close()
        if launcher.rank > 0:
            return
        if error:
            self._describe_a_bad_ending(error)
            return
        if launcher.name is None:  # A launcher ends with a report of its own.
            self._describe_the_result()
        if launcher.name != BENCH:  # milabench's report has no place for these.
            self._warn_of_findings()

    def _describe_the_set_up(self) -> None:
        config = self._run.config
        resources = self._run.result.resources
        work = (
            f"{config.env_id} on {resources.device}: {config.engine} engine, "
            f"{config.precision}, {config.network_name}, {config.algorithm_name}"
        )
        if resources.cudagraphs:
            work += ", CUDA graphs"
        if resources.world_size > 1:
            work += f", {resources.world_size} ranks, each with:"
        _say(work)
        envs = counted(config.num_envs, "env")
        if resources.envs_follow_cpus:
            envs += f" ({config.envs_per_cpu} for each CPU)"
        _say(
            f"CPU budget {resources.cpu_budget} ({resources.cpu_reason}): {envs}, "
            f"{counted(resources.env_pools or 0, 'pool')}, "
            f"{counted(resources.env_threads or 0, 'emulator thread')}, "
            f"{counted(resources.torch_threads or 0, 'torch thread')}"
        )
        if resources.cpus_shared:
            _say("There are more processes than CPUs, so they share them.")
        _say(f"Writing to {self._run.folder}")

    def _describe_the_work_ahead(self) -> None:
        config = self._run.config
        result = self._run.result
        if config.resume:
            _say(f"Resuming after {result.steps:,} steps")
        for earlier in result.earlier_rates:
            _say(f"An earlier rate is not averaged with this run's: {earlier}")
        may_stop_early = config.max_seconds or config.target_return or config.target_kl
        if result.limit and not may_stop_early:
            limit = result.limit.steps_per_second
            steps_left = config.total_timesteps - result.steps
            seconds = min(steps_left / limit, 1e12)  # timedelta cannot hold much more.
            _say(
                f"At the limit that the probe measured, {limit:,.1f} steps/s, the run would take "
                f"{timedelta(seconds=round(seconds))}"
            )

    def _describe_a_bad_ending(self, error: BaseException) -> None:
        run = self._run
        result = run.result
        ending = "interrupted" if is_an_interruption(error) else "failed"
        _say(f"{ending} after {result.steps:,} steps, with {counted(result.rates, 'rate')}")
        has_checkpoint = run.folder and (run.folder / CHECKPOINT_FILE).exists()
        if not has_checkpoint or isinstance(error, Diverged):
            return
        if run.config.auto_resume:
            _say("To continue, run the same command")
        else:
            _say(f"To continue, give --resume {shlex.quote(str(run.folder))}")

    def _describe_the_result(self) -> None:
        result = self._run.result
        rate = result.steps_per_second or 0
        _say(
            f"{rate:,.1f} steps/s ({rate * FRAMES_PER_STEP:,.0f} frames/s) over "
            f"{counted(result.rates, 'measured iteration')}, after {result.steps:,} steps in all"
        )
        if result.self_check:
            moments = " and ".join(result.self_check.checked)
            _say(f"The self-check passed {moments} the measurement.")
        if result.target:
            _say(str(result.target).capitalize())

    def _warn_of_findings(self) -> None:
        assert self._run.folder
        for finding in assess_run(load([self._run.folder])).findings:
            # A short run and a missed target are plain to see without a warning.
            is_obvious = finding.kind in (Kind.TOO_FEW_RATES, Kind.FAILED)
            if finding.verdict != Verdict.PASS and not is_obvious:
                log.warning("this rate may not be the machine's: %s", finding.text)


def _say(line: str) -> None:
    print(printable(line), flush=True)
