"""The events that voir passes on to milabench: rates, losses, progress and hardware readings.

No `stop` event is ever sent. milabench would count the run as a success, whatever came after it.
"""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from .errors import Refused
from .launch import Launch
from .record.observer import Observer
from .results import Iteration, Result

log = logging.getLogger(__name__)


@dataclass
class VoirOptions:
    """The options under `voir:` in a milabench entry."""

    # Iterations of warm-up. -1 leaves it to --warmup-iterations
    skip: int = -1

    # The most iterations to measure. 0 is no cap
    stop: int = 0

    # Seconds between GPU, CPU and memory readings
    gpu_poll: float = 3.0

    # Accepted because the suite passes it. Each iteration gives a rate of its own
    interval: str = "1s"

    # Show voir's dashboard
    dash: bool = False

    def flags(self) -> dict[str, Any]:
        """The training flags that these stand for. Refuses values that are out of range."""
        if self.skip < -1 or self.stop < 0 or not 0.01 <= self.gpu_poll <= 1e6:
            raise Refused(
                f"the voir options are skip {self.skip}, stop {self.stop} and gpu_poll "
                f"{self.gpu_poll}: give counts of 0 or more, and at least 0.01 seconds"
            )
        return {} if self.skip == -1 else {"warmup_iterations": self.skip}


class Events(Observer):
    def __init__(self, send: Callable[[dict[str, Any]], None], options: VoirOptions) -> None:
        self.options = options
        self._send_unlocked, self._lock = send, threading.Lock()
        self._finished = threading.Event()
        self._monitor = threading.Thread(target=self._keep_reading, daemon=True)
        self._process = psutil.Process()
        self._has_gpu_readings = True
        self._output_told = False

    def start(self, result: Result) -> None:
        self._config = result.config
        self._tell_output(result)
        self._send(task="early_stop", progress=[0, self._config["num_iterations"]])
        self._process.cpu_percent()
        self._monitor.start()

    def iteration(self, iteration: Iteration) -> None:
        losses, config = iteration.losses, self._config
        loss = (
            losses["policy_loss"]
            - config["ent_coef"] * losses["entropy"]
            + config["vf_coef"] * losses["value_loss"]
        )
        self._send(task="train", loss=loss)
        if not iteration.warmup:
            self._send(
                task="train", rate=iteration.steps_per_second, units="steps/s", time=time.time()
            )
        # milabench's dashboard draws its bar from the task of this name.
        self._send(task="early_stop", progress=[iteration.iteration, config["num_iterations"]])

    def finish(self, result: Result) -> None:
        self._tell_output(result)
        self._finished.set()
        if self._monitor.is_alive():
            self._monitor.join()

    def _tell_output(self, result: Result) -> None:
        """Relative to the run folder if it is inside, so that the folder can be moved."""
        if self._output_told or result.output_dir is None:
            return
        self._output_told, folder = True, result.output_dir
        run = Path(Launch.from_environment().output_dir or folder).absolute().parent
        told = folder.relative_to(run) if folder.is_relative_to(run) else folder
        message = {"message": f"results in {told}", "output_dir": str(told)}
        self._send(**{"$event": "message", "$data": message})

    def _keep_reading(self) -> None:
        with suppress(OSError):  # The launcher is gone, which the run will notice too.
            while not self._finished.wait(self.options.gpu_poll):
                self._read_hardware()
            self._read_hardware()

    def _read_hardware(self) -> None:
        self._send(task="main", time=time.time(), gpudata=self._read_gpus())
        used, total = self._process.memory_info().rss, psutil.virtual_memory().total
        reading = {
            "load": self._process.cpu_percent(),
            "memory": [used, total],
        }
        self._send(task="main", time=time.time(), cpudata=reading)

    def _read_gpus(self) -> dict[str, Any]:
        from voir.instruments.gpu import get_gpu_info

        try:
            gpus = get_gpu_info()["gpus"].values() if self._has_gpu_readings else []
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
        with self._lock:
            self._send_unlocked(event)


attached: Events | None = None
"""Set while voirfile.py watches this process."""


@contextmanager
def attach(send: Callable[[dict[str, Any]], None], options: VoirOptions) -> Iterator[None]:
    global attached
    attached = Events(send, options)
    try:
        yield
    finally:
        attached = None
