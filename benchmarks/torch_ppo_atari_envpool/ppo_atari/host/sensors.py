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


# These mean that a sensor is missing. Any other error may tell of a sick GPU or driver.
_MISSING = (
    pynvml.NVML_ERROR_NOT_SUPPORTED,
    pynvml.NVML_ERROR_NO_PERMISSION,
    pynvml.NVML_ERROR_FUNCTION_NOT_FOUND,
    pynvml.NVML_ERROR_LIBRARY_NOT_FOUND,
)
_TROUBLES = {
    pynvml.NVML_ERROR_GPU_IS_LOST: "a GPU of this node has fallen off the bus",
    pynvml.NVML_ERROR_RESET_REQUIRED: "it needs a reset",
    pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH: "NVML and the driver have different versions",
}


class Sensors:
    def __init__(self, uuid: str, is_nvidias: bool = True) -> None:
        """Find the GPU by its UUID, because NVML and CUDA number the GPUs differently."""
        self.trouble: str | None = None
        # nvmlInit returns None when it succeeds.
        self._is_open = is_nvidias and self._call("nvmlInit", default=False) is None
        self._handle = self._find_handle(uuid) if self._is_open else None

    def close(self) -> None:
        if self._is_open:
            self._call("nvmlShutdown")

    def driver(self) -> str | None:
        return None if self._handle is None else self._call("nvmlSystemGetDriverVersion")

    def temperature(self) -> int | None:
        return self._read("Temperature", pynvml.NVML_TEMPERATURE_GPU)

    def load(self) -> float | None:
        """Return the share of the last fraction of a second in which a kernel was running."""
        rates = self._read("UtilizationRates")
        return None if rates is None else rates.gpu / 100

    def processes(self) -> int | None:
        """Count the processes that compute on this GPU, idle or not. Ours is one of them."""
        listed = self._read("ComputeRunningProcesses", is_vital=False)
        return len(listed) if listed else None

    def is_under_mps(self) -> bool:
        """Tell whether processes share this GPU through NVIDIA's Multi-Process Service."""
        return bool(self._read("MPSComputeRunningProcesses", is_vital=False))

    def pcie_width(self) -> int | None:
        return self._read("CurrPcieLinkWidth")

    def max_pcie_width(self) -> int | None:
        return self._read("MaxPcieLinkWidth")

    def ecc_enabled(self) -> bool | None:
        modes = self._read("EccMode")  # The present one, and that after a reboot.
        return None if modes is None else bool(modes[0])

    def row_remaps(self) -> tuple[bool | None, bool | None]:
        """Return whether a remapping of memory rows is pending, and whether one has failed."""
        remaps = self._read("RemappedRows")
        if remaps:
            return bool(remaps[2]), bool(remaps[3])
        pending = self._read("RetiredPagesPendingStatus")  # Before Ampere, pages are retired.
        if pending is None:
            return None, None
        return bool(pending), None

    def joules(self) -> float | None:
        """Return the energy used since the driver was loaded. Volta and later count it."""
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
        if bits is None:
            return None
        return [name for name, bit in _SLOWDOWNS.items() if bits & bit]

    def ecc_errors(self) -> tuple[int | None, int | None]:
        """Return the corrected and the uncorrected errors since the driver was loaded."""
        return (
            self._ecc_errors(pynvml.NVML_MEMORY_ERROR_TYPE_CORRECTED),
            self._ecc_errors(pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED),
        )

    def _find_handle(self, uuid: str) -> Any:
        # torch leaves out the prefix, so both are tried. The GPU's own error is the one to keep.
        bare_uuid = uuid.removeprefix("GPU-").removeprefix("MIG-")
        handle = self._call("nvmlDeviceGetHandleByUUID", f"MIG-{bare_uuid}", is_vital=False)
        if handle is None:
            handle = self._call("nvmlDeviceGetHandleByUUID", f"GPU-{bare_uuid}")
        return handle

    def _ecc_errors(self, error_type: int) -> int | None:
        return self._read("TotalEccErrors", error_type, pynvml.NVML_VOLATILE_ECC)

    def _read(self, name: str, *arguments: int, is_vital: bool = True) -> Any:
        if self._handle is None:
            return None
        return self._call(f"nvmlDeviceGet{name}", self._handle, *arguments, is_vital=is_vital)

    def _call(self, name: str, *arguments: Any, default: Any = None, is_vital: bool = True) -> Any:
        """Call an NVML function. Return `default` if it fails, or if pynvml lacks it.

        The first failure of a vital call is kept as the GPU's trouble.
        """
        function = getattr(pynvml, name, None)
        if function is None:
            return default
        try:
            return function(*arguments)
        except pynvml.NVMLError as error:
            if is_vital and error.value not in _MISSING and not self.trouble:
                self.trouble = _TROUBLES.get(error.value) or f"{name} answered '{error}'"
            return default


def _from_milli(value: int | None) -> float | None:
    return None if value is None else value / 1000
