"""The GPUs that may be used, their NUMA nodes, and what their sensors say during a run."""

import contextlib
import os
import re
import statistics
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import pynvml

from ppo_atari.errors import Refused, RunFailed
from ppo_atari.host.machine import read_kernel_list
from ppo_atari.results.records import GpuHealth
from ppo_atari.runtime.launch_protocol import HIP_VARIABLES
from ppo_atari.util.threads import start_thread


def list_gpus() -> tuple[str, list[dict[str, Any]]]:
    """Their architecture, such as cuda, and voir's facts on each."""
    from voir.instruments.gpu import get_gpu_info

    try:
        info = get_gpu_info(os.environ.get("MILABENCH_GPU_ARCH"))
    except Exception as error:  # voir raises a plain one if it finds two vendors.
        raise RunFailed(f"the GPUs cannot be listed: {error}") from error
    gpus = list(info["gpus"].values())
    # torch takes an empty variable to mean no GPU, where voir takes it to mean all of them.
    gpus = [gpu for gpu in gpus if os.environ.get(gpu.get("selection_variable") or "") != ""]
    return info["arch"], _chosen_for_hip(gpus) if info["arch"] == "rocm" else gpus


def _chosen_for_hip(gpus: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """voir reads only ROCr's variable. HIP's then counts among the GPUs which that one leaves."""
    chosen = next((os.environ[name] for name in HIP_VARIABLES if name in os.environ), None)
    if chosen is None or chosen == os.environ.get("ROCR_VISIBLE_DEVICES"):  # Slurm sets both.
        return gpus
    places = [place.strip() for place in chosen.split(",") if place.strip() not in ("", "-1")]
    if not all(place.isdecimal() and int(place) < len(gpus) for place in places):
        raise Refused(f"HIP is told to use GPUs {chosen}: give numbers below {len(gpus)}")
    return [gpus[int(place)] for place in places]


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


# These tell of a sick GPU or driver. Any other error is a sensor that a healthy GPU can lack.
_TROUBLES = {
    pynvml.NVML_ERROR_GPU_IS_LOST: "a GPU of this node has fallen off the bus",
    pynvml.NVML_ERROR_RESET_REQUIRED: "it needs a reset",
    pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH: "NVML and the driver have different versions",
}


class Sensors:
    def __init__(self, uuid: str) -> None:
        """By UUID, because NVML numbers the GPUs in another way than CUDA does."""
        self.trouble: str | None = None
        self._is_open = self._call("nvmlInit", default=False) is None
        bare = uuid.removeprefix("GPU-").removeprefix("MIG-")  # torch leaves out the prefix.
        handles = (self._call("nvmlDeviceGetHandleByUUID", x + bare) for x in ("GPU-", "MIG-"))
        self._handle = next((x for x in handles if x is not None), None) if self._is_open else None

    def close(self) -> None:
        if self._is_open:
            self._call("nvmlShutdown")

    def driver(self) -> str | None:
        return None if self._handle is None else self._call("nvmlSystemGetDriverVersion")

    def temperature(self) -> int | None:
        return self._read("Temperature", pynvml.NVML_TEMPERATURE_GPU)

    def pcie_width(self) -> int | None:
        return self._read("CurrPcieLinkWidth")

    def max_pcie_width(self) -> int | None:
        return self._read("MaxPcieLinkWidth")

    def ecc_enabled(self) -> bool | None:
        modes = self._read("EccMode")  # The present one, and that after a reboot.
        return None if modes is None else bool(modes[0])

    def row_remaps(self) -> tuple[bool | None, bool | None]:
        """Whether one is pending, and whether one has failed. Before Ampere, pages are retired."""
        if rows := self._read("RemappedRows"):
            return bool(rows[2]), bool(rows[3])
        pages = self._read("RetiredPagesPendingStatus")
        return None if pages is None else bool(pages), None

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

    def _read(self, name: str, *arguments: int) -> Any:
        if self._handle is None:
            return None
        return self._call(f"nvmlDeviceGet{name}", self._handle, *arguments)

    def _call(self, name: str, *arguments: Any, default: Any = None) -> Any:
        function = getattr(pynvml, name, None)
        try:
            return function(*arguments) if function else default
        except pynvml.NVMLError as error:
            self.trouble = self.trouble or _TROUBLES.get(error.value)
            return default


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
