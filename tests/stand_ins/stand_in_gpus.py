"""Once this is imported, voir sees the GPUs that STAND_IN_GPUS lists. torch sees none."""

import os
from types import SimpleNamespace

from voir.instruments.gpu import BACKENDS

VARIABLE = "STAND_IN_GPUS"


class DeviceSMI:
    arch = "standin"

    @property
    def visible_devices(self):
        return os.environ[VARIABLE]

    def get_gpus_info(self, selection=None):
        return {
            device: {
                "device": device,
                "product": "stand-in",
                "memory": {"used": 1000 + int(device), "total": 8000},
                "utilization": {"compute": 0.5, "memory": 0.1},
                "temperature": 40,
                "power": 100,
                "selection_variable": VARIABLE,
            }
            for device in (self.visible_devices or "0,1").split(",")
        }

    def system_info(self):
        return {}

    def close(self):
        pass


# Real GPUs are hidden: milabench would kill the processes on them.
BACKENDS.clear()
BACKENDS["standin"] = SimpleNamespace(is_installed=lambda: True, DeviceSMI=DeviceSMI)
