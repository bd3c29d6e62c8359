"""A GPU's power, clocks and faults over a run."""

import statistics
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from ppo_atari.host.sensors import Sensors
from ppo_atari.results.records import GpuHealth
from ppo_atari.util.threads import start_thread

POLL_SECONDS = 1.0
THROTTLED_ABOVE = 0.1  # NVML also shows a slowdown for a moment when the clock changes.


class _Reading(NamedTuple):
    watts: float | None
    clock_mhz: int | None
    memory_clock_mhz: int | None
    slowdowns: list[str] | None
    pcie_width: int | None
    temperature: int | None


class GpuMeter:
    """ECC errors count from its creation, and all else inside `measuring`."""

    def __init__(self, sensors: Sensors, uuid: str) -> None:
        self._sensors, self._uuid = sensors, uuid
        self._earlier_errors = sensors.ecc_errors()
        self._readings: list[_Reading] = []
        self.mean_watts: float | None = None

    @contextmanager
    def measuring(self) -> Iterator[None]:
        """A thread takes the readings, since a slow call to the driver must not delay the run."""
        finished = threading.Event()

        def keep_reading() -> None:
            while not finished.wait(POLL_SECONDS):
                self._read()

        self._read()
        thread = start_thread(keep_reading)
        first, started = self._sensors.joules(), time.perf_counter()
        try:
            yield
        finally:
            last, seconds = self._sensors.joules(), time.perf_counter() - started
            finished.set()
            thread.join()
            self._read()
            if first is not None and last is not None and last > first:
                self.mean_watts = (last - first) / seconds
            elif sampled := [reading.watts for reading in self._readings if reading.watts]:
                self.mean_watts = statistics.fmean(sampled)

    def health(self) -> GpuHealth:
        sensors, readings = self._sensors, self._readings
        slowdowns = [one.slowdowns for one in readings if one.slowdowns is not None]
        share = statistics.fmean(map(bool, slowdowns)) if slowdowns else None
        corrected, uncorrected = (
            None if now is None or before is None else max(0, now - before)
            for now, before in zip(sensors.ecc_errors(), self._earlier_errors, strict=True)
        )
        pending, failed = sensors.row_remaps()
        return GpuHealth(
            uuid=self._uuid,
            driver=sensors.driver(),
            clock_mhz=_median(one.clock_mhz for one in readings),
            max_clock_mhz=sensors.max_clock_mhz(),
            memory_clock_mhz=_median(one.memory_clock_mhz for one in readings),
            power_limit_watts=sensors.power_limit_watts(),
            throttled=(share or 0) > THROTTLED_ABOVE,
            throttled_share=share,
            throttle_reasons=sorted({reason for reasons in slowdowns for reason in reasons}),
            corrected_ecc_errors=corrected,
            uncorrected_ecc_errors=uncorrected,
            ecc_enabled=sensors.ecc_enabled(),
            earlier_uncorrected_ecc_errors=self._earlier_errors[1],
            row_remap_pending=pending,
            row_remap_failed=failed,
            # An idle link may be narrowed to save power.
            pcie_width=max(filter(None, (one.pcie_width for one in readings)), default=None),
            max_pcie_width=sensors.max_pcie_width(),
            max_temperature=max(filter(None, (one.temperature for one in readings)), default=None),
            unread=sensors.trouble,
        )

    def _read(self) -> None:
        own = self._sensors
        clocks = own.clock_mhz(), own.memory_clock_mhz()
        self._readings.append(
            _Reading(own.watts(), *clocks, own.slowdowns(), own.pcie_width(), own.temperature())
        )


def _median(values: Iterable[int | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.median(known) if known else None
