"""All that a run writes, in an order after which a kill at any point loses nothing.

A part's line is on disk before the logs and the checkpoint that hold its iterations. Until the part
is in effect, its process writes nothing else. No process writes once a later one has begun.
"""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from ppo_atari.engines.base import Engine, EngineSpec
from ppo_atari.errors import Diverged, Interrupted, Refused, RunFailed, is_an_interruption
from ppo_atari.host.memory import FLAGS_TO_LOWER
from ppo_atari.results.iterations import Iteration
from ppo_atari.results.records import (
    CHECKPOINT_FILE,
    EPISODES_FILE,
    ITERATIONS_FILE,
    MODEL_FILE,
    PARTS_FILE,
    RESULT_FILE,
    VIDEO_FILE,
)
from ppo_atari.runtime.device import beside_other_work, is_out_of_memory, synchronize
from ppo_atari.runtime.stopping import Check, StopRequest
from ppo_atari.training.evaluation import record_game
from ppo_atari.training.storage import curves
from ppo_atari.training.storage.checkpoint import Checkpoint, Model, checkpoint_bytes, model_bytes
from ppo_atari.training.storage.opening import OpenRun
from ppo_atari.training.storage.state import RunState
from ppo_atari.util.folders import FolderInUse, unwritable
from ppo_atari.util.reading import size_of
from ppo_atari.util.validation import to_json
from ppo_atari.util.writing import Log, WriteFailed, json_bytes, json_lines, reserve_room, writing

log = logging.getLogger(__name__)

SECONDS_BETWEEN_CHECKPOINTS = 600  # Unless --checkpoint-every is given.
_SECONDS_BETWEEN_RESULTS = 10
_BYTES_FOR_THE_ENDING = 1_000_000  # Held back, so that a run on a full disk can say how it ended.


class Files:
    """Writes the parts, result.json, the two logs and TensorBoard's events.

    `room` is the bytes that the run's weights will need. The run is refused if the disk lacks them.
    """

    def __init__(self, path: Path, run: RunState, opened: OpenRun, room: int = 0) -> None:
        self._run = run
        self._opened = opened
        self._folder = opened.claim(path)
        self._logs: dict[str, Log] = {}
        self._result_written_at = time.perf_counter()
        try:
            self._reserve = opened.exit_stack.enter_context(
                reserve_room(path, _BYTES_FOR_THE_ENDING)
            )
            if room:
                _refuse_without_room(path, room)
            if opened.size_of_parts:
                self._open_parts(opened.size_of_parts, opened.bytes_to_keep[PARTS_FILE])
            else:  # The first of its parts may stand for an older release's result.json.
                self._write_all_parts()
            self.save_part()
            self._write_result(durable=True)
        except OSError as error:
            raise unwritable("--output-dir", path, error) from None

    def start(self) -> None:
        self._write_result(durable=False)

    def record(self, iteration: Iteration) -> None:
        is_first_work = ITERATIONS_FILE not in self._logs
        if is_first_work:
            self.save_part()
        games = [game.as_json() for game in iteration.episodes]
        self._append(EPISODES_FILE, json_lines(*games))
        self._append(ITERATIONS_FILE, json_lines(iteration.as_json()))
        self._append(self._events_file, curves.events_of(iteration))
        is_result_due = time.perf_counter() > self._result_written_at + _SECONDS_BETWEEN_RESULTS
        if is_first_work or is_result_due:
            self._write_result(durable=False)

    def finish(self) -> None:
        """Store the part's ending in parts.jsonl and in result.json."""
        self._reserve.close()
        if self._run.part.status == "ok":
            self._finish_well()
            return
        try:
            self.save_part()
        except OSError:  # A limit on a file's size may still allow one line for each part.
            self._write_all_parts()
        self._write_result(durable=True)

    def save_part(self) -> None:
        self._append(PARTS_FILE, json_lines(to_json(self._run.part)))
        self._logs[PARTS_FILE].sync()
        if self._run.part.is_in_effect and ITERATIONS_FILE not in self._logs:
            self._go_back_to_the_checkpoint()

    def write(self, name: str, content: bytes | memoryview, durable: bool = True) -> None:
        self._stop_if_taken_over()
        # Without locks, another run can have started in a folder that was emptied under us.
        was_emptied = any(file.was_replaced() for file in self._logs.values())
        if was_emptied and self._folder.is_at_its_path():
            self.verify()
        self._folder.write(name, content, durable)

    def log_sizes(self) -> dict[str, int]:
        return {name: self._logs[name].size for name in (ITERATIONS_FILE, EPISODES_FILE)}

    def sync(self) -> None:
        """Put the logs on disk. Each line of parts.jsonl is synced as it is written."""
        for name, file in self._logs.items():
            if name != PARTS_FILE:
                file.sync()

    def verify(self) -> None:
        self._folder.verify(self._logs.values())

    @property
    def _events_file(self) -> str:
        return curves.events_file(self._run.part.number)

    def _finish_well(self) -> None:
        """Leave `ok` in both files, or in neither."""
        self.verify()
        self.sync()
        size_before = self._logs[PARTS_FILE].size
        try:
            self.save_part()
            self._write_result(durable=True)
        except OSError:
            self._logs[PARTS_FILE].cut_to(size_before)
            raise

    def _go_back_to_the_checkpoint(self) -> None:
        """Open the logs, and drop from them what an earlier part trained and did not save."""
        self.verify()
        checkpoint = self._opened.checkpoint
        self._open_log(self._events_file, keep=0)
        steps = checkpoint.counters.steps if checkpoint else 0
        self._append(self._events_file, curves.first_events(steps))
        for name in (EPISODES_FILE, ITERATIONS_FILE):
            self._open_log(name, self._opened.bytes_to_keep.get(name, 0))

    def _append(self, name: str, records: bytes) -> None:
        self._stop_if_taken_over()
        self._logs[name].append(records)

    def _stop_if_taken_over(self) -> None:
        """Protect the folder where its file system has no locks."""
        if PARTS_FILE in self._logs and self._logs[PARTS_FILE].was_added_to():
            raise RunFailed(f"another process has taken over the run in {self._folder.path}")

    def _write_all_parts(self) -> None:
        lines = json_lines(*to_json(self._run.parts))
        self.write(PARTS_FILE, lines)
        self._open_parts(len(lines), keep=len(lines))

    def _open_parts(self, known_size: int, keep: int) -> None:
        path = self._folder.path
        if size_of(path / PARTS_FILE) != known_size:  # Its file system has no locks.
            raise FolderInUse(f"{path} is in use by another process: wait for it to end")
        self._open_log(PARTS_FILE, keep)

    def _open_log(self, name: str, keep: int) -> None:
        self._stop_if_taken_over()
        path = self._folder.path / name
        with writing(path):
            file = self._opened.exit_stack.enter_context(closing(Log(path, keep)))
        self._logs[name] = file

    def _write_result(self, durable: bool) -> None:
        if self._run.part.is_in_effect:
            result = self._run.result.exported(None)
            self.write(RESULT_FILE, json_bytes(result.as_json()), durable)
            self._result_written_at = time.perf_counter()


def _refuse_without_room(path: Path, room: int) -> None:
    try:
        reserve_room(path, room).close()
    except OSError as error:
        raise Refused(
            f"--output-dir {path} has no room for the {room / 1e6:,.1f} MB of this run's weights "
            f"({error.strerror}): free some, or choose another place"
        ) from None


def _room_for_weights(run: RunState, spec: EngineSpec, opened: OpenRun) -> int:
    """Return the bytes that the model and the checkpoints will need, beyond what is there."""
    weights = spec.architecture.skeleton().state_dict().values()
    model_size = sum(tensor.numel() * tensor.element_size() for tensor in weights)
    if run.config.checkpoint_every == 0 or not run.part.trains:
        return model_size
    checkpoint_size = model_size * (1 + len(spec.algorithm.optimiser.state_names))
    # Each checkpoint is written beside the last one, which it then replaces.
    new_checkpoints = 1 if opened.checkpoint else 2
    return model_size + new_checkpoints * checkpoint_size


class Recorder:
    """Writes a run's output. On any rank but the first, it only notes how the part ended.

    It holds a snapshot of the last finished iteration's state, because a signal can come in the
    middle of an update, and the run does not wait for that to end.
    """

    def __init__(self, run: RunState, spec: EngineSpec, opened: OpenRun) -> None:
        self.run = run
        self._spec = spec
        self._unsaved: Callable[[], Checkpoint] | None = None
        self._saved_at = time.perf_counter()
        self._has_ended = False
        self._lock = threading.RLock()  # Another thread ends a run that is stuck.
        self._files: Files | None = None
        if run.folder:
            self._files = Files(run.folder, run, opened, _room_for_weights(run, spec, opened))
        self._tracker: curves.WeightsAndBiases | None = None

    def start(self, engine: Engine) -> None:
        resources = self.run.part.resources
        resources.env_pools = len(engine.pools)
        resources.env_threads = engine.env_threads
        resources.torch_threads = engine.torch_threads
        if not self._files:
            return
        with self._lock:
            self._files.start()
            if self.run.config.track:
                self._tracker = curves.WeightsAndBiases(self.run)
            if self.run.part.is_in_effect:  # A new run can be resumed from its first moment.
                self._take_snapshot(engine)
                self._save_checkpoint()

    def record(self, iteration: Iteration) -> None:
        if not self._files:
            return
        with self._lock:
            self._files.record(iteration)
            if self._tracker:
                self._tracker.record(iteration)

    def keep_state(self, engine: Engine, read_meters: Callable[[], None]) -> float:
        """Take a snapshot of the iteration that has just ended, and save it if that is due.

        Return the seconds that saving took.
        """
        if not self._files:
            return 0.0
        with self._lock:
            self._take_snapshot(engine)
            every = self.run.config.checkpoint_every
            if every is None:
                is_due = time.perf_counter() >= self._saved_at + SECONDS_BETWEEN_CHECKPOINTS
            else:
                is_due = every > 0 and self.run.part.counters.iterations % every == 0
            if not is_due:
                return 0.0
            started = time.perf_counter()
            read_meters()
            self._save_checkpoint()
            self._files.verify()
            return time.perf_counter() - started

    def save_part(self) -> None:
        if self._files:
            with self._lock:
                self._files.save_part()

    def save_final(self, engine: Engine) -> None:
        if self._files:
            spec = self._spec
            steps = self.run.part.counters.steps
            self._model = Model(spec.config, spec.envs.spaces, engine.state().weights, steps)
            with self._lock:
                # The model is smaller, and so the likelier to fit on a disk that has filled up.
                self._files.write(MODEL_FILE, model_bytes(self._model))
                self._save_checkpoint()

    def save_video(self, check: Check) -> None:
        if self._files:
            network = self._spec.architecture.with_weights(self._model.weights)
            save = partial(self._files.write, VIDEO_FILE)
            record_game(self._model, network, self._spec.device, save, check)

    def end_well(self) -> None:
        """End the run as `ok`. If this last write fails, the run still ends badly."""
        with self._lock:
            self.run.part.status = "ok"
            self._finish_tracking()
            if self._files:
                self._files.finish()
            self._has_ended = True

    @contextmanager
    def noting_a_bad_ending(self, stop: StopRequest) -> Iterator[None]:
        """Store an error or an interruption in the context as the part's ending."""
        stop.before_forced_exit = self._end_for_good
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
        self._has_ended = True
        part = self.run.part
        part.status = "interrupted" if is_an_interruption(error) else "failed"
        part.error = str(error) or type(error).__name__
        part.diverged = isinstance(error, Diverged)
        if not part.diverged:
            try:
                self._save_checkpoint()
            except WriteFailed as failure:
                log.warning("the work since the last checkpoint is lost: %s", failure)
            except (OSError, RuntimeError, MemoryError):
                pass  # The device may be what failed.
        if self._files:
            with suppress(OSError, RunFailed, FolderInUse):
                self._files.finish()
        with suppress(OSError):
            self._finish_tracking()

    def _finish_tracking(self) -> None:
        tracker = self._tracker
        self._tracker = None
        if tracker:
            tracker.finish(succeeded=self.run.part.status == "ok")

    def _take_snapshot(self, engine: Engine) -> None:
        if not self._files or self.run.config.checkpoint_every == 0:
            return
        spec = self._spec
        read_state = engine.snapshot()
        counters = replace(self.run.part.counters)
        log_sizes = self._files.log_sizes()
        run_id = self.run.part.run
        synchronize(spec.device)  # Another stream will read it.
        self._unsaved = lambda: Checkpoint(
            spec.config,
            spec.envs.spaces,
            read_state(),
            counters,
            spec.ranks.count,
            log_sizes,
            run_id,
        )

    def _save_checkpoint(self) -> None:
        if self._files and self._unsaved:
            with beside_other_work(self._spec.device):
                checkpoint = self._unsaved()
            self._files.save_part()
            self._files.sync()
            self._files.write(CHECKPOINT_FILE, checkpoint_bytes(checkpoint))
            self._unsaved = None
            self._saved_at = time.perf_counter()


@contextmanager
def explained_failures() -> Iterator[None]:
    """Turn a failed write, or a lack of memory, into a message that says what to do."""
    try:
        yield
    except WriteFailed as error:
        raise RunFailed(str(error)) from error
    except (MemoryError, RuntimeError) as error:
        is_explained = isinstance(error, RunFailed)
        if is_out_of_memory(error) and not is_explained:
            raise RunFailed(f"out of memory: {FLAGS_TO_LOWER}") from error
        raise
