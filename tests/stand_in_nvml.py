"""A stand-in for NVML's C library, under the real Python bindings. It has one GPU."""

import time
from contextlib import contextmanager
from unittest.mock import patch

import pynvml

WATTS = 250


class Library:
    """Each function writes its answer through its last arguments, in NVML's units."""

    def __init__(
        self,
        reasons=0,
        lacks=(),
        unsupported=(),
        new_errors=(0, 0),
        earlier=0,
        remaps=(0, 0),
        lost=False,
    ):
        self.users, self._lacks, self._unsupported = 0, lacks, unsupported
        self._reasons, self._errors, self._new_errors = reasons, [7, earlier], new_errors
        self._first_errors, self._remaps, self._lost = [7, earlier], remaps, lost

    def __getattr__(self, name):
        short = name.removeprefix("nvmlDeviceGet")
        if short == name or any(map(short.startswith, self._lacks)):
            raise AttributeError(name)
        answer = getattr(self, short)

        def call(_handle, *arguments):
            if any(map(short.startswith, self._unsupported)):
                return pynvml.NVML_ERROR_NOT_SUPPORTED
            places = [one._obj for one in arguments if hasattr(one, "_obj")]
            found = answer(*(one.value for one in arguments[: -len(places)]))
            for place, value in zip(places, found if places[1:] else [found], strict=True):
                place.value = value
            return pynvml.NVML_SUCCESS

        return call

    def nvmlInitWithFlags(self, _flags):
        self.users += 1
        return pynvml.NVML_SUCCESS

    def nvmlShutdown(self):
        self.users -= 1
        return pynvml.NVML_SUCCESS

    def nvmlSystemGetDriverVersion(self, text, _size):
        text.value = b"580.65.06"
        return pynvml.NVML_SUCCESS

    def nvmlSystemGetCudaDriverVersion(self, version):
        version._obj.value = 12040
        return pynvml.NVML_SUCCESS

    def nvmlDeviceGetHandleByUUID(self, uuid, _handle):
        if self._lost:
            return pynvml.NVML_ERROR_GPU_IS_LOST
        return pynvml.NVML_SUCCESS if uuid.value == b"GPU-1" else pynvml.NVML_ERROR_NOT_FOUND

    def TotalEnergyConsumption(self):
        return int(1000 * WATTS * time.perf_counter())

    def PowerUsage(self):
        return 1000 * (WATTS - 50)  # So that a test can tell which of the two was used.

    def Temperature(self, _sensor):
        return 71

    def CurrPcieLinkWidth(self):
        return 8

    def MaxPcieLinkWidth(self):
        return 16

    def EccMode(self):
        return 1, 0

    def RemappedRows(self):
        return 2, 1, *self._remaps

    def RetiredPagesPendingStatus(self):
        return self._remaps[0]

    def EnforcedPowerLimit(self):
        return 700_000

    def ClockInfo(self, clock):
        return {pynvml.NVML_CLOCK_SM: 1755, pynvml.NVML_CLOCK_MEM: 2619}[clock]

    def MaxClockInfo(self, clock):
        return {pynvml.NVML_CLOCK_SM: 1980}[clock]

    def CurrentClocksEventReasons(self):
        return self._reasons

    CurrentClocksThrottleReasons = CurrentClocksEventReasons

    def TotalEccErrors(self, error_type, counter):
        assert counter == pynvml.NVML_VOLATILE_ECC
        count = self._errors[error_type]
        self._errors[error_type] = self._first_errors[error_type] + self._new_errors[error_type]
        return count


@contextmanager
def installed(**options):
    library = Library(**options)
    with patch.object(pynvml, "nvmlLib", library), patch.dict(pynvml._nvmlGetFunctionPointer_cache):
        yield library
    assert library.users == 0
