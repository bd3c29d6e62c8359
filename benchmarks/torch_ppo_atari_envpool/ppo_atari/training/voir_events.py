"""The events that voir passes on to milabench: rates, losses, progress and hardware readings.

No `stop` event is ever sent. milabench would count the run as a success, whatever came after it.
"""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from voir.instruments.cpu import cpu_monitor

from ppo_atari.config.config import VoirOptions
from ppo_atari.host.gpus import list_gpus
from ppo_atari.results.records import Iteration
from ppo_atari.runtime.launcher import read_launcher
from ppo_atari.training.state import Observer, RunState
from ppo_atari.util.threads import start_thread

log = logging.getLogger(__name__)


class VoirEvents(Observer):
    def __init__(self, send: Callable[[dict[str, Any]], None], options: VoirOptions) -> None:
        self.options = options
        self._send_unlocked, self._lock = send, threading.Lock()
        self._finished = threading.Event()
        self._monitor: threading.Thread | None = None
        self._read_cpus = cpu_monitor()  # Of the whole machine.
        self._has_gpu_readings = True
        self._output_told = False

    def start(self, run: RunState) -> None:
        self._iterations = run.config.num_iterations
        self._tell_output(run)
        self._send(task="early_stop", progress=[0, self._iterations])
        self._monitor = start_thread(self._keep_reading)

    def iteration(self, iteration: Iteration) -> None:
        self._send(task="train", loss=iteration.loss)
        if not iteration.warmup:
            self._send(
                task="train", rate=iteration.steps_per_second, units="steps/s", time=time.time()
            )
        # milabench's dashboard draws its bar from the task of this name.
        self._send(task="early_stop", progress=[iteration.iteration, self._iterations])

    def finish(self, run: RunState) -> None:
        self._tell_output(run)
        self._finished.set()
        if self._monitor:
            self._monitor.join()

    def _tell_output(self, run: RunState) -> None:
        """Relative to the run folder if it is inside, so that the folder can be moved."""
        if self._output_told or run.folder is None:
            return
        self._output_told, folder = True, run.folder
        parent = Path(read_launcher().output_dir or folder).absolute().parent
        told = folder.relative_to(parent) if folder.is_relative_to(parent) else folder
        message = {"message": f"results in {told}", "output_dir": str(told)}
        self._send(**{"$event": "message", "$data": message})

    def _keep_reading(self) -> None:
        self._read_cpus()  # The load is since this thread's last call.
        while not self._finished.wait(self.options.gpu_poll):
            self._read_hardware()
        self._read_hardware()

    def _read_hardware(self) -> None:
        self._send(task="main", time=time.time(), gpudata=self._read_gpus())
        self._send(task="main", time=time.time(), cpudata=self._read_cpus())

    def _read_gpus(self) -> dict[str, Any]:
        try:
            gpus = list_gpus()[1] if self._has_gpu_readings else []
            return {
                str(gpu["device"]): {
                    "memory": [gpu["memory"]["used"], gpu["memory"]["total"]],
                    "load": gpu["utilization"]["compute"],
                    "temperature": gpu["temperature"],
                    "power": gpu["power"],
                }
                for gpu in gpus
            }
        except Exception as error:  # Each vendor's library has errors of its own.
            log.warning("there are no GPU readings: %s", error)
            self._has_gpu_readings = False
            return {}

    def _send(self, **event: Any) -> None:
        # If the launcher is gone, the run will notice that, save its work and stop.
        with self._lock, suppress(OSError):
            self._send_unlocked(event)


attached: VoirEvents | None = None
"""Set while voirfile.py watches this process."""


@contextmanager
def attach(send: Callable[[dict[str, Any]], None], options: VoirOptions) -> Iterator[None]:
    global attached
    attached = VoirEvents(send, options)
    try:
        yield
    finally:
        attached = None
