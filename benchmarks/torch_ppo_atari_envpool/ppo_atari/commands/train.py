"""`ppo-atari train` and main.py, with the commands that come before and after: prepare and eval."""

import importlib
import logging
import os
import shlex
import signal
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

from ppo_atari.bench.workloads import find_workload, workload_changes
from ppo_atari.config import Config, command_line
from ppo_atari.config.config import FRAMES_PER_STEP, EvalConfig
from ppo_atari.config.flags import override
from ppo_atari.config.options import Options
from ppo_atari.errors import Interrupted, RunFailed
from ppo_atari.output.writing import save
from ppo_atari.results.records import CHECKPOINT_FILE, RESULT_FILE, Iteration, StoredResult
from ppo_atari.runtime.launch_protocol import LauncherInfo
from ppo_atari.runtime.launcher import is_running, join_siblings, read_launcher
from ppo_atari.runtime.stopping import stop_on_signals
from ppo_atari.training import voir_events
from ppo_atari.training.state import Observer, RunState
from ppo_atari.util.files import check_writable, json_bytes, json_text
from ppo_atari.util.text import ProgressBar, counted, figure, printable

log = logging.getLogger(__name__)


class Console(Observer):
    def __init__(self, shows_progress: bool, shows_result: bool) -> None:
        self._shows_progress, self._shows_result = shows_progress, shows_result
        self._bar: ProgressBar | None = None

    def start(self, run: RunState) -> None:
        config, result, resources = run.config, run.result, run.part.resources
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
            _say(f"Resuming after {result.steps:,} steps")
        for earlier in result.earlier_rates:
            _say(f"Kept apart from this run's rate: {earlier}")
        if result.limit and not (config.max_seconds or config.target_return or config.target_kl):
            least = (config.total_timesteps - result.steps) / result.limit.steps_per_second
            _say(
                f"At this machine's limit of {result.limit.steps_per_second:,.1f} steps/s, the run "
                f"needs at least {timedelta(seconds=round(min(least, 1e12)))}"
            )
        if self._shows_progress:
            self._bar = ProgressBar("iteration", config.num_iterations)

    def already_finished(self, result: StoredResult) -> None:
        _say(f"Nothing is left to train after {result.steps:,} steps, so the result stands.")

    def iteration(self, iteration: Iteration) -> None:
        rate = "warm-up" if iteration.warmup else f"{iteration.steps_per_second:,.0f} steps/s"
        if self._bar:
            self._bar.show(iteration.iteration, f"{rate}, score {figure(iteration.recent_return)}")

    def finish(self, run: RunState) -> None:
        result = run.result
        rates = counted(result.rates, "rate")
        if self._bar:
            self._bar.close()
        if result.status != "ok":
            _say(f"{result.status} after {result.steps:,} steps, with {rates}")
            if run.folder and (run.folder / CHECKPOINT_FILE).exists() and not result.diverged:
                again = f"give --resume {shlex.quote(str(run.folder))}"
                _say(f"To continue, {'run the same command' if run.config.auto_resume else again}")
            return
        if not self._shows_result:
            return
        rate = result.steps_per_second or 0
        _say(
            f"{rate:,.1f} steps/s ({rate * FRAMES_PER_STEP:,.0f} frames/s) from {rates}, "
            f"as their steps over their time, after {result.steps:,} steps"
        )
        if result.self_check:
            _say(
                f"The self-check passed {' and '.join(result.self_check.checked)} the measurement."
            )
        if result.target:
            _say(str(result.target).capitalize())
        if result.contention and result.contention.contended:
            others = result.contention.cpus_used_by_others
            _say(f"The machine was contended: other work took {others:.1f} of this run's CPUs.")


def _say(line: str) -> None:
    print(printable(line), flush=True)


def run(words: Sequence[str]) -> None:
    command_line.show_help_if_asked(Config, words, "ppo-atari train")
    launcher, events = read_launcher(), voir_events.attached
    for warning in launcher.warnings if launcher.stream == 0 else ():
        log.warning("%s", warning)
    config = Config(**given_flags(words, launcher, events.options.flags() if events else {}))
    with stop_on_signals() as stop, join_siblings(launcher, stop, config.peer_timeout) as siblings:
        stop.watchers.append(lambda: _watch_launcher(launcher))
        from ppo_atari.training.run import TrainingRequest, train

        request = TrainingRequest(config, launcher, stop, siblings)
        request.workload_changes = workload_changes(launcher)
        # Under voir, the launcher has a report of its own.
        request.observers = [Console(not launcher.shows_progress, shows_result=not events)]
        if events:
            request.observers, request.most_rates = (
                [*request.observers, events],
                events.options.stop,
            )
        train(request)


def given_flags(
    words: Sequence[str], launcher: LauncherInfo, of_voir: Mapping[str, Any]
) -> dict[str, Any]:
    """The workload's flags, under voir's, under the user's. Moves to the user's directory."""
    if launcher.caller_dir and Path(launcher.caller_dir).is_dir():
        os.chdir(launcher.caller_dir)
    return override(
        {**command_line.read(Config, words), **of_voir},
        command_line.read(Config, launcher.typed_flags),
    )


def _watch_launcher(launcher: LauncherInfo) -> None:
    if not all(map(is_running, filter(None, (launcher.launcher_pid, launcher.torchrun_pid)))):
        raise Interrupted(signal.SIGTERM)


_NEEDED = ("numpy", "torch", "envpool", "voir", "tensorboardX")


@dataclass(frozen=True)
class PrepareOptions(Options):
    """Check that a run can work here: the imports, the ROM, the device, memory and one step.

    It trains nothing. Other flags are those of the run: see `train --help`.
    """

    config: Path | None = None
    """A workload, as for `bench`, whose flags the others override."""
    select: str | None = None
    """The entry, if the config has several."""


def run_prepare(words: Sequence[str]) -> None:
    command_line.show_help_if_asked(PrepareOptions, words, "ppo-atari prepare")
    typed: list[str] = []
    options = PrepareOptions(**command_line.read(PrepareOptions, words, others=typed))
    workload = find_workload(options.config, options.select).flags if options.config else {}
    launcher = read_launcher()
    config = Config(**override(workload, given_flags(typed, launcher, {})))
    if config.output_dir:
        check_writable(config.output_dir / RESULT_FILE, "--output-dir")
    for name in _NEEDED:
        try:
            importlib.import_module(name)
        except (ImportError, OSError) as error:
            raise RunFailed(f"{name} cannot be imported ({error}): run `make install`") from error
    from ppo_atari.training.run import try_a_step

    print(printable(try_a_step(config, launcher)))


def run_eval(words: Sequence[str]) -> None:
    options = command_line.parse(EvalConfig, words, "ppo-atari eval")
    with stop_on_signals() as stop:
        from ppo_atari.training.evaluation import evaluate

        played = evaluate(options, None, None, stop.check)
    content = played.as_json() | {"checkpoint": str(options.checkpoint)}
    if options.save:
        save(options.save, "--save", json_bytes(content))
    if options.json:
        print(json_text(content, indent=2))
        return
    print(
        f"{played.env_id}: mean {played.mean:,.2f}, std {played.std:,.2f}, from "
        f"{min(played.returns):g} to {max(played.returns):g}, "
        f"over {counted(len(played.returns), 'game')}"
    )
    trained = "" if played.steps is None else f", after {played.steps:,} steps of training"
    print(f"Played with {printable(played.file)}{trained}.")
    if played.truncated:
        print(f"The time limit cut {counted(played.truncated, 'game')} short.")
    if options.video:
        print(f"Video: {printable(options.video)}")
