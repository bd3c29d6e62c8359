"""The events that voir passes on to milabench: rates, losses, progress and hardware readings.

No `stop` event is ever sent. milabench would count the run as a success, whatever came after it.
"""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from voir.helpers import current_overseer
from voir.instruments.cpu import cpu_monitor

from ppo_atari.config.config import VoirOptions
from ppo_atari.config.launch_protocol import LauncherInfo
from ppo_atari.host.gpus import list_gpus
from ppo_atari.util.threads import start_thread

if TYPE_CHECKING:
    from ppo_atari.training.run import Run

log = logging.getLogger(__name__)

Event = dict[str, Any]


def connect_to_voir(launcher: LauncherInfo) -> "Voir":
    """Return this process's line to voir. It is silent without voir, and on all ranks but one."""
    overseer = current_overseer.get()
    if overseer is None:
        return Voir(VoirOptions())
    # voir stores the options that voirfile.py declares, if it has found that file.
    options = getattr(overseer.options, "options", VoirOptions())
    if launcher.rank > 0:
        return Voir(options)
    return Voir(options, overseer.log)


class Voir:
    """Sends events to voir, from any thread. Without `send`, it drops them."""

    def __init__(self, options: VoirOptions, send: Callable[[Event], None] | None = None) -> None:
        self.options = options
        self._send_unlocked = send
        self._lock = threading.Lock()
        self._has_gpu_readings = True

    def send_rate(self, steps_per_second: float) -> None:
        self._send(task="train", rate=steps_per_second, units="steps/s", time=time.time())

    def send_loss(self, loss: float | None) -> None:
        self._send(task="train", loss=loss)

    def send_progress(self, done: int, total: int) -> None:
        # milabench's dashboard draws its bar from the task of this name.
        self._send(task="early_stop", progress=[done, total])

    @contextmanager
    def watching(self, run: "Run") -> Iterator[None]:
        """Say where the run's results go, and send hardware readings for as long as it lasts."""
        if self._send_unlocked is None or run.folder is None:
            yield
            return
        self.send_output_folder(run.folder, run.launcher)
        self.send_progress(0, run.config.num_iterations)
        finished = threading.Event()
        monitor = start_thread(lambda: self._read_hardware_until(finished))
        try:
            yield
        finally:
            finished.set()
            monitor.join()

    def send_output_folder(self, folder: Path, launcher: LauncherInfo) -> None:
        run_folder = Path(launcher.output_dir or folder).absolute().parent
        if folder.is_relative_to(run_folder):  # The run folder can then be moved.
            folder = folder.relative_to(run_folder)
        message = {"message": f"results in {folder}", "output_dir": str(folder)}
        self._send(**{"$event": "message", "$data": message})

    def _read_hardware_until(self, finished: threading.Event) -> None:
        read_cpus = cpu_monitor()
        read_cpus()  # Each call gives the whole machine's load since this thread's last call.
        is_last = False
        while not is_last:
            is_last = finished.wait(self.options.gpu_poll)
            self._send(task="main", time=time.time(), gpudata=self._read_gpus())
            self._send(task="main", time=time.time(), cpudata=read_cpus())

    def _read_gpus(self) -> dict[str, Any]:
        if not self._has_gpu_readings:
            return {}
        try:
            _, gpus = list_gpus()
            return {str(gpu["device"]): _as_milabench_reads_it(gpu) for gpu in gpus}
        except Exception as error:  # Each vendor's library has errors of its own.
            log.warning("there are no GPU readings: %s", error)
            self._has_gpu_readings = False
            return {}

    def _send(self, **event: Any) -> None:
        if self._send_unlocked:
            # If the launcher is gone, the run will notice that, save its work and stop.
            with self._lock, suppress(OSError):
                self._send_unlocked(event)


def _as_milabench_reads_it(gpu: dict[str, Any]) -> dict[str, Any]:
    return {
        "memory": [gpu["memory"]["used"], gpu["memory"]["total"]],
        "load": gpu["utilization"]["compute"],
        "temperature": gpu["temperature"],
        "power": gpu["power"],
    }
