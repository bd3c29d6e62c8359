"""All that a run writes, in an order after which a kill at any point loses nothing.

A part's findings are on disk before the checkpoint that holds its iterations, and the last thing
that a good run writes is the line that calls its part `ok`.
"""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from ppo_atari.engines.base import Engine, EngineSpec
from ppo_atari.errors import Diverged, Interrupted, RunFailed, is_an_interruption
from ppo_atari.host.limits import FLAGS_TO_LOWER
from ppo_atari.results.records import (
    CHECKPOINT_FILE,
    EPISODES_FILE,
    ITERATIONS_FILE,
    MODEL_FILE,
    PARTS_FILE,
    RESULT_FILE,
    VIDEO_FILE,
    Iteration,
)
from ppo_atari.runtime.device import beside_other_work, is_out_of_memory, synchronize
from ppo_atari.runtime.stopping import Check, StopRequest
from ppo_atari.training import curves
from ppo_atari.training.checkpoint import Checkpoint, Model, checkpoint_bytes, model_bytes
from ppo_atari.training.evaluation import record_game
from ppo_atari.training.folder import OpenRun
from ppo_atari.training.state import RunState
from ppo_atari.util.files import Log, WriteFailed, json_bytes, json_lines, unwritable
from ppo_atari.util.records import to_json

SECONDS_BETWEEN_CHECKPOINTS = 600  # Unless --checkpoint-every is given.
_SECONDS_BETWEEN_RESULTS = 10


class Files:
    """The parts, result.json, the two logs and TensorBoard's events."""

    def __init__(self, path: Path, run: RunState, opened: OpenRun) -> None:
        self._run, self._folder = run, opened.claim(path)
        self._logs: list[Log] = []

        def open_log(name: str, keep: int | None = 0) -> Log:
            self._logs.append(opened.closing.enter_context(closing(Log(path / name, keep))))
            return self._logs[-1]

        kept = opened.checkpoint.log_sizes if opened.checkpoint else {}
        try:
            if not (path / PARTS_FILE).exists():  # It may take over an older release's result.
                self.write(PARTS_FILE, json_lines(*to_json(run.parts)))
            self._parts = open_log(PARTS_FILE, keep=None)
            self.save_part()
            self._write_result(durable=True)
            self._iterations, self._episodes = (
                open_log(name, kept.get(name, 0)) for name in (ITERATIONS_FILE, EPISODES_FILE)
            )
            self._events = open_log(curves.events_file(run.part.number))
            self._events.append(curves.first_events(run.part.counters.steps))
        except OSError as error:
            raise unwritable("--output-dir", path, error) from None

    def start(self) -> None:
        self._write_result(durable=False)

    def record(self, iteration: Iteration) -> None:
        self._episodes.append(json_lines(*(game.as_json() for game in iteration.episodes)))
        self._iterations.append(json_lines(iteration.as_json()))
        self._events.append(curves.events_of(iteration))
        if time.perf_counter() > self._result_written_at + _SECONDS_BETWEEN_RESULTS:
            self._write_result(durable=False)

    def finish(self) -> None:
        if self._run.part.status == "ok":
            self.verify()
            self.sync()
            self._write_result(durable=True)
            self.save_part()
            return
        try:
            self.save_part()
        finally:
            self._write_result(durable=True)

    def save_part(self) -> None:
        self._parts.append(json_lines(to_json(self._run.part)))
        self._parts.sync()

    def write(self, name: str, content: bytes | memoryview, durable: bool = True) -> None:
        # Without locks, another run can have started in a folder that was emptied under us.
        if self._folder.is_at_its_path() and any(log.was_replaced() for log in self._logs):
            self.verify()
        self._folder.write(name, content, durable)

    def log_sizes(self) -> dict[str, int]:
        return {log.path.name: log.size for log in (self._iterations, self._episodes)}

    def sync(self) -> None:
        for log in self._logs:
            log.sync()

    def verify(self) -> None:
        self._folder.verify(self._logs)

    def _write_result(self, durable: bool) -> None:
        self.write(RESULT_FILE, json_bytes(self._run.result.exported(None).as_json()), durable)
        self._result_written_at = time.perf_counter()


class Recorder:
    """On any rank but the first it only keeps the part's ending up to date.

    It holds a snapshot of the last finished iteration's state, because a signal can come in the
    middle of an update, and the run does not wait for that to end.
    """

    def __init__(self, run: RunState, spec: EngineSpec, opened: OpenRun) -> None:
        self.run, self._spec = run, spec
        self._unsaved: Callable[[], Checkpoint] | None = None
        self._saved_at = time.perf_counter()
        self._has_ended = False
        self._lock = threading.RLock()  # Another thread ends a run that is stuck.
        self._files = Files(run.folder, run, opened) if run.folder else None
        self._tracker: curves.WeightsAndBiases | None = None

    def start(self, engine: Engine) -> None:
        resources = self.run.part.resources
        resources.env_pools = len(engine.pools)
        resources.env_threads, resources.torch_threads = engine.env_threads, engine.torch_threads
        if not self._files:
            return
        with self._lock:
            self._files.start()
            if self.run.config.track:
                self._tracker = curves.WeightsAndBiases(self.run)
            # Saving now makes a run resumable from its first moment, and counts the restart.
            self._take_snapshot(engine)
            self._save_checkpoint()

    def record(self, iteration: Iteration) -> None:
        if not self._files:
            return
        with self._lock:
            self._files.record(iteration)
            if self._tracker:
                self._tracker.record(iteration)

    def keep_state(self, engine: Engine, read_meters: Callable[[], None]) -> None:
        """Take a snapshot of the iteration that has just ended, and save it if that is due."""
        if not self._files:
            return
        with self._lock:
            self._take_snapshot(engine)
            if self._checkpoint_is_due():
                read_meters()
                self._save_checkpoint()
                self._files.verify()

    def save_part(self) -> None:
        if self._files:
            with self._lock:
                self._files.save_part()

    def save_final(self, engine: Engine) -> None:
        if self._files:
            spec, steps = self._spec, self.run.part.counters.steps
            self._model = Model(spec.config, spec.envs.spaces, engine.state().weights, steps)
            with self._lock:
                self._save_checkpoint()
                self._files.write(MODEL_FILE, model_bytes(self._model))

    def save_video(self, check: Check) -> None:
        if self._files:
            network = self._spec.architecture.with_weights(self._model.weights)
            save = partial(self._files.write, VIDEO_FILE)
            record_game(self._model, network, self._spec.device, save, check)

    def end_well(self) -> None:
        """Only a run that got through everything, its last write included, ends `ok`."""
        with self._lock:
            self.run.part.status = "ok"
            self._finish_tracking()
            if self._files:
                self._files.finish()
            self._has_ended = True

    @contextmanager
    def noting_a_bad_ending(self, stop: StopRequest) -> Iterator[None]:
        stop.last_words = self._end_for_good
        try:
            yield
        except BaseException as error:
            with self._lock:
                self._end_badly(error)
            raise

    def _end_for_good(self, interruption: Interrupted) -> None:
        self._lock.acquire()  # The process is about to exit, and the work must write no more.
        self._end_badly(interruption)

    def _end_badly(self, error: BaseException) -> None:
        if self._has_ended:
            return
        self._has_ended, part = True, self.run.part
        part.status = "interrupted" if is_an_interruption(error) else "failed"
        part.error = str(error) or type(error).__name__
        part.diverged = isinstance(error, Diverged)
        if not part.diverged:
            with suppress(OSError, RuntimeError, MemoryError):  # The device may be what failed.
                self._save_checkpoint()
        if self._files:
            with suppress(OSError, RunFailed):
                self._files.finish()
        with suppress(OSError):
            self._finish_tracking()

    def _finish_tracking(self) -> None:
        tracker, self._tracker = self._tracker, None
        if tracker:
            tracker.finish(succeeded=self.run.part.status == "ok")

    def _take_snapshot(self, engine: Engine) -> None:
        if not self._files or self.run.config.checkpoint_every == 0:
            return
        spec, state = self._spec, engine.snapshot()
        counters, log_sizes = replace(self.run.part.counters), self._files.log_sizes()
        synchronize(spec.device)  # Another stream will read it.
        self._unsaved = lambda: Checkpoint(
            spec.config, spec.envs.spaces, state(), counters, spec.ranks.count, log_sizes
        )

    def _checkpoint_is_due(self) -> bool:
        if every := self.run.config.checkpoint_every:
            return self.run.part.counters.iterations % every == 0
        is_late = time.perf_counter() >= self._saved_at + SECONDS_BETWEEN_CHECKPOINTS
        return is_late and every is None

    def _save_checkpoint(self) -> None:
        if self._files and self._unsaved:
            with beside_other_work(self._spec.device):
                checkpoint = self._unsaved()
            self._files.save_part()
            self._files.sync()
            self._files.write(CHECKPOINT_FILE, checkpoint_bytes(checkpoint))
            self._unsaved, self._saved_at = None, time.perf_counter()


@contextmanager
def explained_failures() -> Iterator[None]:
    """Turn a failed write, or a lack of memory, into a message that says what to do."""
    try:
        yield
    except WriteFailed as error:
        raise RunFailed(str(error)) from error
    except (MemoryError, RuntimeError) as error:
        if is_out_of_memory(error):
            raise RunFailed(f"out of memory: {FLAGS_TO_LOWER}") from error
        raise
