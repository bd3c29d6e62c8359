"""A run's output folder: result.json, the two logs and TensorBoard's events."""

import contextlib
import fcntl
import os
import time
from pathlib import Path
from typing import Any

from .. import results
from ..checkpoint import Checkpoint
from ..config import Config
from ..errors import Refused
from ..launch import Launch
from ..paths import default_parent, make_folder, new_folder, unwritable
from ..report.outputs import read_result
from ..results import Iteration, Result
from ..storage import Log, write_json
from . import tensorboard
from .observer import Observer

_REFRESH_SECONDS = 10
_LOGS = (results.ITERATIONS_FILE, results.EPISODES_FILE, tensorboard.FILE)
_OUTPUTS = (results.RESULT_FILE, results.MODEL_FILE, results.CHECKPOINT_FILE, results.VIDEO_FILE)


def choose_folder(config: Config, launch: Launch) -> Path:
    if config.resume:
        return config.resume.absolute()
    asked = config.output_dir or launch.output_dir
    if asked is None:
        label = f"{config.exp_name}.{config.env_id}.seed{config.seed}"
        return new_folder(default_parent("runs"), label, "--output-dir")
    return Path(asked, "" if launch.device is None else f"D{launch.device}").absolute()


class Folder(Observer):
    """A resumed run's logs go back to where its checkpoint was taken."""

    def __init__(self, path: Path, result: Result, resumed: Checkpoint | None) -> None:
        self.path, self._result = path, result
        make_folder(path, "--output-dir")
        with contextlib.ExitStack() as stack:
            try:
                stack.callback(os.close, _lock(path))
                if resumed:
                    result.contention = _earlier_contention(path)
                else:
                    _refuse_if_used(path)
                result.config["output_dir"] = str(path)
                self._write_result(durable=True)
                kept = resumed.log_sizes if resumed else {}
                self._logs = [
                    stack.enter_context(contextlib.closing(Log(path / name, kept.get(name, 0))))
                    for name in _LOGS
                ]
            except OSError as error:
                raise unwritable("--output-dir", path, error) from None
            self.close = stack.pop_all().close

    def start(self, result: Result) -> None:
        self._write_result(durable=False)

    def iteration(self, iteration: Iteration) -> None:
        iterations, episodes, events = self._logs
        episodes.append_json(*(episode.as_json() for episode in iteration.episodes))
        iterations.append_json(iteration.as_json())
        events.append(tensorboard.encode(iteration, with_header=events.size == 0))
        if time.monotonic() > self._written + _REFRESH_SECONDS:
            self._write_result(durable=False)

    def finish(self, result: Result) -> None:
        if result.status == "ok":
            self.sync()
        self._write_result(durable=True)

    def log_sizes(self) -> dict[str, int]:
        return {log.path.name: log.size for log in self._logs}

    def sync(self) -> None:
        for log in self._logs:
            log.sync()

    def _write_result(self, durable: bool) -> None:
        write_json(self.path / results.RESULT_FILE, self._result.as_json(), durable)
        self._written = time.monotonic()


def _lock(path: Path) -> int:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        raise Refused(
            f"--output-dir {path} is in use by a running process: choose another"
        ) from None
    except OSError:
        pass  # Some cluster file systems have no locks.
    return descriptor


def _earlier_contention(path: Path) -> dict[str, Any] | None:
    """It stands until the resumed run has rates of its own."""
    file = path / results.RESULT_FILE
    return read_result(file).get("contention") if file.exists() else None


def _refuse_if_used(path: Path) -> None:
    held = [path / name for name in (*_OUTPUTS, *_LOGS)] + list(path.glob(f"D*/{_OUTPUTS[0]}"))
    if any(file.exists() for file in held):
        mend = ", or continue it with --resume" if (path / results.CHECKPOINT_FILE).exists() else ""
        raise Refused(f"--output-dir {path} already holds a result: choose another folder{mend}")
