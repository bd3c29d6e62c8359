"""The GPUs that may be used, their NUMA nodes, and what their sensors say during a run."""

import contextlib
import os
import re
import statistics
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import pynvml

from ppo_atari.errors import RunFailed
from ppo_atari.host.machine import read_kernel_list
from ppo_atari.results.records import GpuHealth
from ppo_atari.util.threads import start_thread


def list_gpus() -> tuple[str, list[dict[str, Any]]]:
    """Their architecture, such as cuda, and voir's facts on each."""
    from voir.instruments.gpu import get_gpu_info

    try:
        info = get_gpu_info(os.environ.get("MILABENCH_GPU_ARCH"))
    except Exception as error:  # voir raises a plain one if it finds two vendors.
        raise RunFailed(f"the GPUs cannot be listed: {error}") from error
    # torch takes an empty variable to mean no GPU, where voir takes it to mean all of them.
    return info["arch"], [gpu for gpu in info["gpus"].values() if not _is_hidden(gpu, info["arch"])]


def _is_hidden(gpu: dict[str, Any], arch: str) -> bool:
    also = ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES") if arch == "rocm" else ()
    return any(os.environ.get(name) == "" for name in (gpu.get("selection_variable") or "", *also))


def gpu_node(device: str, root: Path) -> int | None:
    """The NUMA node of a GPU, given by the number that its driver's tools show."""
    folder = _nvidia_folder(device, root) or _render_folder(device, root)
    if folder is None:
        return None
    return next(
        iter(read_kernel_list(folder / "numa_node")), None
    )  # An unknown node is written -1.


def _nvidia_folder(device: str, root: Path) -> Path | None:
    # NVML sees all of the job's GPUs, where CUDA sees only this process's.
    import pynvml

    with contextlib.suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        try:
            if device.isdecimal():
                handle = pynvml.nvmlDeviceGetHandleByIndex(int(device))
            else:
                handle = pynvml.nvmlDeviceGetHandleByUUID(device)
            address = pynvml.nvmlDeviceGetPciInfo(handle).busId
        finally:
            pynvml.nvmlShutdown()
        return root / "sys/bus/pci/devices" / address[-len("0000:00:00.0") :].lower()
    return None


def _render_folder(device: str, root: Path) -> Path | None:
    """AMD's and Intel's GPUs are numbered in the order of the render nodes that can be seen."""
    names = sorted(node.name for node in root.glob("dev/dri/renderD*"))
    names = [name for name in _amd_render_nodes(root) if name in names] or names
    if device.isdecimal() and int(device) < len(names):
        return root / "sys/class/drm" / names[int(device)] / "device"
    return None


def _amd_render_nodes(root: Path) -> Iterator[str]:
    """An MI300 has eight render nodes. The kernel's compute driver names those that are GPUs."""
    folders = root.glob("sys/class/kfd/kfd/topology/nodes/[0-9]*")
    for folder in sorted(folders, key=lambda folder: int(folder.name)):
        with contextlib.suppress(OSError):  # Another job's GPU cannot be read.
            if minor := re.search(
                r"(?m)^drm_render_minor ([1-9]\d*)", (folder / "properties").read_text()
            ):
                yield f"renderD{minor[1]}"


# One NVIDIA GPU's sensors, through NVML. A reading that cannot be had is None, never an error.


# Bits of nvmlClocksEventReasons. The others are normal: idling, set clocks and the power limit.
_SLOWDOWNS = {
    "hardware slowdown": 0x08,
    "software thermal slowdown": 0x20,
    "hardware thermal slowdown": 0x40,
    "power brake": 0x80,
}


class Sensors:
    def __init__(self, handle: Any = None) -> None:
        self._handle = handle

    def driver(self) -> str | None:
        return None if self._handle is None else _call("nvmlSystemGetDriverVersion")

    def joules(self) -> float | None:
        """Since the driver was loaded. Volta and later have this counter."""
        return _from_milli(self._read("TotalEnergyConsumption"))

    def watts(self) -> float | None:
        return _from_milli(self._read("PowerUsage"))

    def power_limit_watts(self) -> float | None:
        return _from_milli(self._read("EnforcedPowerLimit"))

    def clock_mhz(self) -> int | None:
        return self._read("ClockInfo", pynvml.NVML_CLOCK_SM)

    def max_clock_mhz(self) -> int | None:
        return self._read("MaxClockInfo", pynvml.NVML_CLOCK_SM)

    def memory_clock_mhz(self) -> int | None:
        return self._read("ClockInfo", pynvml.NVML_CLOCK_MEM)

    def slowdowns(self) -> list[str] | None:
        bits = self._read("CurrentClocksEventReasons")
        if bits is None:  # Its name in older drivers.
            bits = self._read("CurrentClocksThrottleReasons")
        return None if bits is None else [name for name, bit in _SLOWDOWNS.items() if bits & bit]

    def ecc_errors(self) -> tuple[int | None, int | None]:
        """The corrected and the uncorrected ones, since the driver was loaded."""
        return (
            self._ecc_errors(pynvml.NVML_MEMORY_ERROR_TYPE_CORRECTED),
            self._ecc_errors(pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED),
        )

    def _ecc_errors(self, error_type: int) -> int | None:
        return self._read("TotalEccErrors", error_type, pynvml.NVML_VOLATILE_ECC)

    def _read(self, name: str, *arguments: int) -> int | None:
        if self._handle is None:
            return None
        return _call(f"nvmlDeviceGet{name}", self._handle, *arguments)


@contextmanager
def open_sensors(uuid: str) -> Iterator[Sensors]:
    """By UUID, because NVML numbers the GPUs in another way than CUDA does."""
    with ExitStack() as stack:
        handle = None
        with suppress(pynvml.NVMLError):
            pynvml.nvmlInit()
            stack.callback(_call, "nvmlShutdown")
            # torch leaves out the prefix.
            handle = pynvml.nvmlDeviceGetHandleByUUID("GPU-" + uuid.removeprefix("GPU-"))
        yield Sensors(handle)


def _call(name: str, *arguments: Any) -> Any:
    function = getattr(pynvml, name, None)
    try:
        return function(*arguments) if function else None
    except pynvml.NVMLError:
        return None


def _from_milli(value: int | None) -> float | None:
    return None if value is None else value / 1000


# A GPU's power, clocks and faults over a run.


POLL_SECONDS = 1.0
THROTTLED_ABOVE = 0.1  # NVML also shows a slowdown for a moment when the clock changes.


class _Reading(NamedTuple):
    watts: float | None
    clock_mhz: int | None
    memory_clock_mhz: int | None
    slowdowns: list[str] | None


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
        )

    def _read(self) -> None:
        own = self._sensors
        self._readings.append(
            _Reading(own.watts(), own.clock_mhz(), own.memory_clock_mhz(), own.slowdowns())
        )


def _median(values: Iterable[int | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.median(known) if known else None
