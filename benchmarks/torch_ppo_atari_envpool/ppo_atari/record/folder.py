"""A run's output folder: result.json, the two logs and TensorBoard's events."""

import time
from collections.abc import Mapping
from contextlib import ExitStack, closing
from pathlib import Path

from ppo_atari.config import Config
from ppo_atari.errors import Refused
from ppo_atari.record import tensorboard
from ppo_atari.record.observer import LiveRun, Observer
from ppo_atari.results.files import (
    CHECKPOINT_FILE,
    EPISODES_FILE,
    ITERATIONS_FILE,
    MODEL_FILE,
    RESULT_FILE,
    VIDEO_FILE,
)
from ppo_atari.results.iteration import Iteration
from ppo_atari.runtime.launch_protocol import LauncherInfo
from ppo_atari.util.file_writing import Log, json_bytes
from ppo_atari.util.locked_folder import LockedFolder
from ppo_atari.util.paths import default_parent, new_folder, unwritable

_REFRESH_SECONDS = 10
LOGS = (ITERATIONS_FILE, EPISODES_FILE, tensorboard.FILE)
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
        events.append(tensorboard.encode(iteration, with_header=events.size == 0))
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
