"""A GPU's power, clocks and faults over a run."""

import statistics
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from ppo_atari.host.sensors import Sensors
from ppo_atari.results.records import GpuHealth
from ppo_atari.util.threads import start_thread

# Our load comes in bursts, and NVML's figure covers as little as a sixth of a second.
POLL_SECONDS = 0.1
_POLLS_PER_READING = 10  # The other sensors change slowly, and are read less often.
THROTTLED_ABOVE = 0.1  # NVML also shows a slowdown for a moment when the clock changes.


class _Sample(NamedTuple):
    watts: float | None
    clock_mhz: int | None
    memory_clock_mhz: int | None
    slowdowns: list[str] | None
    pcie_width: int | None
    temperature: int | None
    processes: int | None


def settings_of(sensors: Sensors, uuid: str) -> GpuHealth:
    """Return what does not depend on the GPU's work."""
    return GpuHealth(
        uuid=uuid,
        driver=sensors.driver(),
        max_clock_mhz=sensors.max_clock_mhz(),
        power_limit_watts=sensors.power_limit_watts(),
        ecc_enabled=sensors.ecc_enabled(),
        max_pcie_width=sensors.max_pcie_width(),
    )


class GpuMeter:
    """Counts ECC errors from its creation on, and measures everything else inside `measuring`."""

    def __init__(self, sensors: Sensors, uuid: str) -> None:
        self._sensors = sensors
        self._uuid = uuid
        self._earlier_errors = sensors.ecc_errors()
        self._readings: list[_Sample] = []
        self._loads: list[float] = []
        self.mean_watts: float | None = None

    @contextmanager
    def measuring(self) -> Iterator[None]:
        """A thread takes the readings, since a slow call to the driver must not delay the run."""
        finished = threading.Event()

        def keep_reading() -> None:
            polls = 0
            while not finished.wait(POLL_SECONDS):
                polls += 1
                self._read_load()
                if polls % _POLLS_PER_READING == 0:
                    self._read()

        self._read()
        thread = start_thread(keep_reading)
        joules_before = self._sensors.joules()
        started = time.perf_counter()
        try:
            yield
        finally:
            joules_after = self._sensors.joules()
            seconds = time.perf_counter() - started
            finished.set()
            thread.join()
            self._read_load()
            self._read()
            if joules_before is None or joules_after is None or joules_after <= joules_before:
                watts = [reading.watts for reading in self._readings if reading.watts]
                self.mean_watts = statistics.fmean(watts) if watts else None
            else:
                self.mean_watts = (joules_after - joules_before) / seconds

    def health(self) -> GpuHealth:
        sensors = self._sensors
        readings = self._readings
        slowdowns = [reading.slowdowns for reading in readings if reading.slowdowns is not None]
        throttled_share = None
        if slowdowns:
            throttled_share = statistics.fmean(len(reasons) > 0 for reasons in slowdowns)
        corrected_before, uncorrected_before = self._earlier_errors
        corrected, uncorrected = sensors.ecc_errors()
        pending, failed = sensors.row_remaps()
        other_processes, processes_unread = self._other_processes()
        return replace(
            settings_of(sensors, self._uuid),
            clock_mhz=_median(reading.clock_mhz for reading in readings),
            memory_clock_mhz=_median(reading.memory_clock_mhz for reading in readings),
            throttled=(throttled_share or 0) > THROTTLED_ABOVE,
            throttled_share=throttled_share,
            throttle_reasons=sorted(set().union(*slowdowns)),
            corrected_ecc_errors=_increase(corrected_before, corrected),
            uncorrected_ecc_errors=_increase(uncorrected_before, uncorrected),
            earlier_uncorrected_ecc_errors=uncorrected_before,
            row_remap_pending=pending,
            row_remap_failed=failed,
            # An idle link may be narrowed to save power.
            pcie_width=_highest(reading.pcie_width for reading in readings),
            max_temperature=_highest(reading.temperature for reading in readings),
            mean_load=statistics.fmean(self._loads) if self._loads else None,
            other_processes=other_processes,
            processes_unread=processes_unread,
            unread=sensors.trouble,
        )

    def _other_processes(self) -> tuple[int | None, str | None]:
        """Return the most processes beside ours that the GPU had, or else why that is unknown.

        They are counted, because in a container NVML's process ids are not those that we know.
        """
        if not self._readings:
            return None, None
        if self._sensors.is_under_mps():
            return None, "it runs under MPS"
        most = _highest(reading.processes for reading in self._readings)
        if most is None:
            return None, "NVML does not list its processes"
        return most - 1, None

    def _read_load(self) -> None:
        load = self._sensors.load()
        if load is not None:
            self._loads.append(load)

    def _read(self) -> None:
        sensors = self._sensors
        reading = _Sample(
            watts=sensors.watts(),
            clock_mhz=sensors.clock_mhz(),
            memory_clock_mhz=sensors.memory_clock_mhz(),
            slowdowns=sensors.slowdowns(),
            pcie_width=sensors.pcie_width(),
            temperature=sensors.temperature(),
            processes=sensors.processes(),
        )
        self._readings.append(reading)


def _increase(before: int | None, after: int | None) -> int | None:
    if before is None or after is None:
        return None
    return max(0, after - before)


def _highest(values: Iterable[int | None]) -> int | None:
    known = [value for value in values if value]
    return max(known, default=None)


def _median(values: Iterable[int | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.median(known) if known else None
