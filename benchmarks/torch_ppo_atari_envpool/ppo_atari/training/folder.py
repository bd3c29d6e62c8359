"""A run's output folder: result.json, the two logs and TensorBoard's events."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from ppo_atari.config import Config
from ppo_atari.engines.base import Engine, EngineSpec
from ppo_atari.errors import Diverged, Interrupted, Refused, RunFailed
from ppo_atari.host.limits import FLAGS_TO_LOWER
from ppo_atari.results.records import (
    CHECKPOINT_FILE,
    EPISODES_FILE,
    ITERATIONS_FILE,
    MODEL_FILE,
    RESULT_FILE,
    VIDEO_FILE,
    Iteration,
    RunCounters,
)
from ppo_atari.runtime.device import beside_other_work, is_out_of_memory, synchronize
from ppo_atari.runtime.launch_protocol import LauncherInfo
from ppo_atari.runtime.stopping import Check, StopRequest
from ppo_atari.training.checkpoint import Checkpoint, Model, checkpoint_bytes, model_bytes
from ppo_atari.training.curves import EVENTS_FILE, WeightsAndBiases, encoded_events
from ppo_atari.training.evaluation import record_game
from ppo_atari.training.state import LiveRun, Observer
from ppo_atari.util.files import (
    LockedFolder,
    Log,
    WriteFailed,
    default_parent,
    json_bytes,
    new_folder,
    unwritable,
)

_REFRESH_SECONDS = 10
LOGS = (ITERATIONS_FILE, EPISODES_FILE, EVENTS_FILE)
_OUTPUTS = (RESULT_FILE, MODEL_FILE, CHECKPOINT_FILE, VIDEO_FILE)


def choose_folder(config: Config, launcher: LauncherInfo) -> Path:
    if config.resume:
        return config.resume.absolute()
    asked = config.output_dir or launcher.output_dir
    if asked is None:
        label = f"{config.exp_name}.{config.env_id}.seed{config.seed}"
        return new_folder(default_parent("runs"), label, "--output-dir")
    return Path(asked, "" if launcher.device is None else f"D{launcher.device}").absolute()


class Folder(Observer):
    """A resumed run gives `kept`, the bytes of each log when its checkpoint was taken."""

    def __init__(self, path: Path, run: LiveRun, kept: Mapping[str, int] | None = None) -> None:
        self.path, self._run = path, run
        self._logs: list[Log] = []
        with ExitStack() as stack:
            self._folder = stack.enter_context(closing(LockedFolder(path, "--output-dir")))
            try:
                if kept is None:
                    _refuse_if_used(path)
                self._write_result(durable=True)
                self._logs = [
                    stack.enter_context(closing(Log(path / name, (kept or {}).get(name, 0))))
                    for name in LOGS
                ]
            except OSError as error:
                raise unwritable("--output-dir", path, error) from None
            self.close = stack.pop_all().close

    def start(self, run: LiveRun) -> None:
        self._write_result(durable=False)

    def iteration(self, iteration: Iteration) -> None:
        self._folder.verify(self._logs)
        iterations, episodes, events = self._logs
        episodes.append_json(*(episode.as_json() for episode in iteration.episodes))
        iterations.append_json(iteration.as_json())
        events.append(encoded_events(iteration, with_header=events.size == 0))
        if time.perf_counter() > self._written + _REFRESH_SECONDS:
            self._write_result(durable=False)

    def finish(self, run: LiveRun) -> None:
        if run.record.status == "ok":
            self._folder.verify(self._logs)
            self.sync()
        self._write_result(durable=True)

    def write(self, name: str, content: bytes | memoryview, durable: bool = True) -> None:
        # Without locks, another run can have started in a folder that was emptied under us.
        if self._folder.is_at_its_path() and any(log.was_replaced() for log in self._logs):
            self._folder.verify(self._logs)
        self._folder.write(name, content, durable)

    def log_sizes(self) -> dict[str, int]:
        return {log.path.name: log.size for log in self._logs}

    def sync(self) -> None:
        for log in self._logs:
            log.sync()

    def _write_result(self, durable: bool) -> None:
        self.write(RESULT_FILE, json_bytes(self._run.as_result().as_json()), durable)
        self._written = time.perf_counter()


def _refuse_if_used(path: Path) -> None:
    held = [path / name for name in (*_OUTPUTS, *LOGS)] + list(path.glob(f"D*/{_OUTPUTS[0]}"))
    if any(file.exists() for file in held):
        advice = ", or continue it with --resume" if (path / CHECKPOINT_FILE).exists() else ""
        raise Refused(f"--output-dir {path} already holds a result: choose another folder{advice}")


# All that a run keeps: its observers, its checkpoints, its model, and how it ended.


SECONDS_BETWEEN_CHECKPOINTS = 600  # Unless --checkpoint-every is given.


class Recorder:
    """On any rank but the first it only keeps the record up to date.

    It holds a snapshot of the last finished iteration's state, because a signal can come in the
    middle of an update, and the run does not wait for that to end.
    """

    def __init__(
        self,
        run: LiveRun,
        spec: EngineSpec,
        counters: RunCounters,
        observers: Sequence[Observer],
        resumed: Checkpoint | None,
    ) -> None:
        self.run, self.counters, self._spec = run, counters, spec
        self._unsaved: Callable[[], Checkpoint] | None = None
        self._saved_at = time.perf_counter()
        self._has_ended = False
        self._lock = threading.RLock()  # Another thread ends a run that is stuck.
        run.record.count(counters, run.config.target_return)
        kept = resumed.log_sizes if resumed else None
        self._folder = Folder(run.folder, run, kept) if run.folder else None
        tracking = [WeightsAndBiases()] if run.config.track else []
        self._observers = [self._folder, *tracking, *observers] if self._folder else []

    def start(self, engine: Engine) -> None:
        resources = self.run.record.resources
        resources.env_pools = len(engine.pools)
        resources.env_threads, resources.torch_threads = engine.env_threads, engine.torch_threads
        with self._lock:
            for observer in self._observers:
                observer.start(self.run)
            # Saving now makes a run resumable from its first moment, and counts the restart.
            self._take_snapshot(engine)
            self._save_checkpoint()

    def follow(self, iterations: Iterable[Iteration], engine: Engine) -> None:
        config = self.run.config
        for iteration in iterations:
            with self._lock:
                self.run.record.count(self.counters, config.target_return)
                for observer in self._observers:
                    observer.iteration(iteration)
                self._take_snapshot(engine)
                if self._checkpoint_is_due():
                    self._save_checkpoint()

    def save_final(self, engine: Engine) -> None:
        if self._folder:
            self._model = Model(self._spec.config, self._spec.envs.spaces, engine.state().weights)
            with self._lock:
                self._save_checkpoint()
                self._folder.write(MODEL_FILE, model_bytes(self._model))

    def save_video(self, check: Check) -> None:
        if self._folder:
            record_game(
                self._model,
                self._spec.architecture.with_weights(self._model.weights),
                self._spec.device,
                partial(self._folder.write, VIDEO_FILE),
                check,
            )

    @contextmanager
    def ending(self, stop: StopRequest) -> Iterator[None]:
        """Only a run that got through everything, its last write included, ends `ok`."""
        stop.last_words = self._end_for_good
        try:
            with _explained_failures():
                yield
                stop.check()
                with self._lock:
                    self.run.record.status = "ok"
                    for observer in reversed(self._observers):  # The folder says `ok` last.
                        observer.finish(self.run)
                    self._has_ended = True
        except BaseException as error:
            with self._lock:
                self._end_badly(error)
            raise

    def close(self) -> None:
        if self._folder:
            self._folder.close()

    def _end_for_good(self, interruption: Interrupted) -> None:
        self._lock.acquire()  # The process is about to exit, and the work must write no more.
        self._end_badly(interruption)

    def _end_badly(self, error: BaseException) -> None:
        if self._has_ended:
            return
        self._has_ended, record = True, self.run.record
        interrupted = isinstance(error, Interrupted | KeyboardInterrupt | SystemExit)
        record.status = "interrupted" if interrupted else "failed"
        record.error = str(error) or type(error).__name__
        record.diverged = isinstance(error, Diverged)
        if not record.diverged:
            with suppress(OSError, RuntimeError, MemoryError):  # The device may be what failed.
                self._save_checkpoint()
        for observer in self._observers:
            with suppress(OSError, RunFailed):
                observer.finish(self.run)

    def _take_snapshot(self, engine: Engine) -> None:
        if not self._folder or self.run.config.checkpoint_every == 0:
            return
        spec, state = self._spec, engine.snapshot()
        counters, log_sizes = replace(self.counters), self._folder.log_sizes()
        synchronize(spec.device)  # Another stream will read it.
        self._unsaved = lambda: Checkpoint(
            spec.config, spec.envs.spaces, state(), counters, spec.ranks.count, log_sizes
        )

    def _checkpoint_is_due(self) -> bool:
        if every := self.run.config.checkpoint_every:
            return self.counters.iterations % every == 0
        return time.perf_counter() >= self._saved_at + SECONDS_BETWEEN_CHECKPOINTS

    def _save_checkpoint(self) -> None:
        if self._folder and self._unsaved:
            with beside_other_work(self._spec.device):
                checkpoint = self._unsaved()
            self._folder.sync()
            self._folder.write(CHECKPOINT_FILE, checkpoint_bytes(checkpoint))
            self._unsaved, self._saved_at = None, time.perf_counter()


@contextmanager
def _explained_failures() -> Iterator[None]:
    try:
        yield
    except WriteFailed as error:
        raise RunFailed(str(error)) from error
    except (MemoryError, RuntimeError) as error:
        if is_out_of_memory(error):
            raise RunFailed(f"out of memory: {FLAGS_TO_LOWER}") from error
        raise
