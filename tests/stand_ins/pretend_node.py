"""A node with NVIDIA GPUs, of which only NVML's C library and the device are faked.

Every process that a test starts gets the GPUs that `describe` has written down. Whatever stands
above them is real: pynvml, voir's CUDA backend, milabench, Slurm and our commands.
"""

import importlib.machinery
import json
import os
import sys
from contextlib import suppress
from pathlib import Path

import stand_in_clock

VARIABLE = "PRETEND_NODE"
ANY_HOST = "*"


def describe(monkeypatch, gpus_by_host, driver="580.65.06"):
    """Each GPU is a dict of `stand_in_nvml.Gpu`'s arguments, and may also have a `speed`."""
    path = Path("pretend_node.json").absolute()
    path.write_text(json.dumps({"hosts": gpus_by_host, "driver": driver}))
    monkeypatch.setenv(VARIABLE, str(path))
    monkeypatch.setenv("MILABENCH_GPU_ARCH", "cuda")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def install():
    description = json.loads(Path(os.environ[VARIABLE]).read_text())
    hosts = description["hosts"]
    gpus = hosts.get(os.environ.get("SLURMD_NODENAME"), hosts.get(ANY_HOST, []))
    speeds = {gpu["uuid"]: gpu.pop("speed", 1) for gpu in gpus}
    with suppress(ImportError):  # Not every environment has the bindings.
        import pynvml

        import stand_in_nvml

        cards = [stand_in_nvml.Gpu(**gpu) for gpu in gpus]
        pynvml.nvmlLib = stand_in_nvml.Library(cards, description["driver"])
    sys.meta_path.insert(0, _DeviceInstaller(speeds))


def visible_to_cuda(uuids):
    """CUDA need not number the GPUs as NVML does. Here its order is the reverse."""
    in_cuda_order = uuids[::-1]
    if "CUDA_VISIBLE_DEVICES" not in os.environ:
        return in_cuda_order
    names = filter(None, os.environ["CUDA_VISIBLE_DEVICES"].split(","))
    return [in_cuda_order[int(name)] if name.isdecimal() else name for name in names]


class _DeviceInstaller:
    """Installs the simulated device once a process has loaded torch in order to train."""

    def __init__(self, speeds):
        self._speeds = speeds

    def find_spec(self, name, path, _target):
        if name != "ppo_atari.runtime.device":
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        load = spec.loader.exec_module

        def load_and_install(module):
            load(module)
            self._install_device()

        spec.loader.exec_module = load_and_install
        return spec

    def _install_device(self):
        sys.path.append(str(Path(__file__).parents[1]))
        from simulated_accelerator import backend

        uuids = visible_to_cuda(list(self._speeds))
        backend.install([uuid.removeprefix("GPU-") for uuid in uuids])  # As torch gives them.
        slowest = min((self._speeds[uuid] for uuid in uuids), default=1)
        tick = float(os.environ.get("STAND_IN_TICK", stand_in_clock.TICK))
        stand_in_clock.install(tick / slowest)
