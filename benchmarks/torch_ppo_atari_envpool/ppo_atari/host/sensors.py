"""One NVIDIA GPU's sensors, through NVML. A reading that cannot be had is None, never an error."""

from typing import Any

import pynvml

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
