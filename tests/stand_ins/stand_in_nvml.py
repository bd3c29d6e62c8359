"""A stand-in for NVML's C library, under the real Python bindings."""

import ctypes
import time
from contextlib import contextmanager
from unittest.mock import patch

import pynvml

WATTS = 250
MODEL = "Pretend GPU"
DRIVER = "580.65.06"


class Gpu:
    """Each method that is named after one of NVML's readings answers it, in NVML's units."""

    def __init__(
        self,
        uuid="GPU-1",
        reasons=0,
        new_errors=(0, 0),
        earlier=0,
        remaps=(0, 0),
        processes=1,
        mps_clients=0,
    ):
        self.uuid = uuid
        self.processes, self.mps_clients = processes, mps_clients
        self.errors_at_start = [7, earlier]
        self.errors = [7, earlier]
        self._reasons, self._new_errors, self._remaps = reasons, new_errors, remaps

    def UUID(self):
        return self.uuid.encode()

    def Name(self):
        return MODEL.encode()

    def UtilizationRates(self):
        return {"gpu": 50, "memory": 10}

    def MemoryInfo(self):
        return {"used": 1000 << 20, "total": 8000 << 20}

    def MinorNumber(self):
        return 0

    def PciInfo_v3(self):
        return {"busId": b"00000000:FF:1F.7"}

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
        count = self.errors[error_type]
        self.errors[error_type] = self.errors_at_start[error_type] + self._new_errors[error_type]
        return count


class Library:
    """Its functions write their answers through their arguments, as C functions do."""

    def __init__(self, gpus, driver=DRIVER, lacks=(), unsupported=(), lost=False):
        self.gpus, self.users = gpus, 0
        self._driver, self._lacks, self._unsupported, self._lost = driver, lacks, unsupported, lost

    def __getattr__(self, name):
        reading = name.removeprefix("nvmlDeviceGet")
        if not hasattr(Gpu, reading) or reading.startswith(tuple(self._lacks)):
            raise AttributeError(name)

        def call(handle, *arguments):
            if reading.startswith(tuple(self._unsupported)):
                return pynvml.NVML_ERROR_NOT_SUPPORTED
            _answer(getattr(self._gpu(handle), reading), arguments)
            return pynvml.NVML_SUCCESS

        return call

    def nvmlInitWithFlags(self, _flags):
        self.users += 1
        return pynvml.NVML_SUCCESS

    def nvmlShutdown(self):
        self.users -= 1
        return pynvml.NVML_SUCCESS

    def nvmlSystemGetDriverVersion(self, text, _size):
        text.value = self._driver.encode()
        return pynvml.NVML_SUCCESS

    nvmlSystemGetNVMLVersion = nvmlSystemGetDriverVersion

    def nvmlSystemGetCudaDriverVersion(self, version):
        version._obj.value = 12040
        return pynvml.NVML_SUCCESS

    nvmlSystemGetCudaDriverVersion_v2 = nvmlSystemGetCudaDriverVersion

    def nvmlSystemGetHicVersion(self, _count, _entries):
        return pynvml.NVML_SUCCESS

    def nvmlDeviceGetCount_v2(self, count):
        count._obj.value = len(self.gpus)
        return pynvml.NVML_SUCCESS

    def nvmlDeviceGetComputeRunningProcesses_v3(self, handle, count, processes):
        return _list(self._gpu(handle).processes, count, processes)

    def nvmlDeviceGetMPSComputeRunningProcesses_v3(self, handle, count, processes):
        return _list(self._gpu(handle).mps_clients, count, processes)

    def _gpu(self, handle):
        return self.gpus[ctypes.cast(handle, ctypes.c_void_p).value - 1]

    def nvmlDeviceGetHandleByIndex_v2(self, index, handle):
        if self._lost:
            return pynvml.NVML_ERROR_GPU_IS_LOST
        if index.value >= len(self.gpus):
            return pynvml.NVML_ERROR_NOT_FOUND
        ctypes.c_void_p.from_buffer(handle._obj).value = index.value + 1
        return pynvml.NVML_SUCCESS

    def nvmlDeviceGetHandleByUUID(self, uuid, handle):
        uuids = [gpu.UUID() for gpu in self.gpus]
        index = uuids.index(uuid.value) if uuid.value in uuids else len(uuids)
        return self.nvmlDeviceGetHandleByIndex_v2(ctypes.c_uint(index), handle)


def _answer(reading, arguments):
    if isinstance(arguments[0], ctypes.Array):  # A buffer for text, and then its size.
        arguments[0].value = reading()
        return
    places = [argument._obj for argument in arguments if hasattr(argument, "_obj")]
    inputs = [argument.value for argument in arguments[: -len(places)]]
    answer = reading(*inputs)
    if isinstance(answer, dict):
        for field, value in answer.items():
            setattr(places[0], field, value)
    elif len(places) == 1:
        places[0].value = answer
    else:
        for place, value in zip(places, answer, strict=True):
            place.value = value


def _list(length, count, room):
    """The first call gives no room, and asks only for the length."""
    count._obj.value = length
    return pynvml.NVML_ERROR_INSUFFICIENT_SIZE if length and not room else pynvml.NVML_SUCCESS


@contextmanager
def installed(*gpus, **options):
    """Give this process these GPUs, or one healthy GPU."""
    library = Library(gpus or [Gpu()], **options)
    with patch.object(pynvml, "nvmlLib", library), patch.dict(pynvml._nvmlGetFunctionPointer_cache):
        yield library
