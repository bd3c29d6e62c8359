"""What a launcher (milabench, `ppo-atari bench` or torchrun) tells a training process."""

import dataclasses
import json
import os
import urllib.parse
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .errors import Refused

# Percent-encoded JSON, so that it crosses ssh and milabench's placeholders unchanged.
# benchfile.py writes it too.
VARIABLE = "PPO_ATARI_LAUNCH"
# torchrun's flags for one node: a free port on loopback, where --standalone needs the host's name.
ONE_NODE = ("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1")


@dataclass(frozen=True)
class Launch:
    device: str | None = None
    """This process's device under the per-GPU plan. A label, not a rank: GPUs 1 and 2 give 1, 2."""
    devices: list[str] = field(default_factory=list)
    """The devices of all the processes that share this machine."""
    meeting: str | None = None
    """A new folder, if these processes were started together and are to wait for each other."""
    gpu_assigned: bool = False
    output_dir: str | None = None
    caller_dir: str | None = None
    """Where the user typed the command. voir has to run in the pack."""
    typed_flags: list[str] = field(default_factory=list)
    """The user's flags, which override the workload's."""
    launcher_pid: int | None = None
    """A process whose end also ends this one."""
    rank: int = 0
    local_rank: int = 0
    world_size: int = 1

    @property
    def local_index(self) -> int:
        """This process's place in `devices`."""
        return self.devices.index(self.device) if self.device in self.devices else self.local_rank

    @property
    def stream(self) -> int:
        """A number that no sibling or other rank has."""
        return self.rank if self.world_size > 1 else self.local_index

    def encoded(self) -> str:
        return urllib.parse.quote(json.dumps(dataclasses.asdict(self)))

    @classmethod
    def from_environment(cls, environ: Mapping[str, str] = os.environ) -> "Launch":
        try:
            if VARIABLE in environ:
                told = json.loads(urllib.parse.unquote(environ[VARIABLE]))
            else:
                told = _from_milabench(environ.get("MILABENCH_CONFIG", ""))
            return cls(**told | _from_torchrun(environ))
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise Refused(
                f"the launcher's variables cannot be read ({error!r}): unset {VARIABLE}, "
                "MILABENCH_CONFIG, RANK and WORLD_SIZE, or let the launcher set them"
            ) from None


def _from_milabench(text: str) -> dict[str, Any]:
    """What milabench alone says, for a suite that starts main.py from a benchfile of its own."""
    if not text.startswith("{"):  # Users export the same variable as the path of a YAML file.
        return {}
    config = json.loads(text)
    gpus = config.get("system", {}).get("gpu", {}).get("count", 0)
    told: dict[str, Any] = {"gpu_assigned": gpus > 0}
    if "device" in config:
        device = str(config["device"])
        told |= {"device": device, "devices": [str(index) for index in range(gpus)]}
        told["local_rank"] = int(device) % gpus if gpus and device.isdigit() else 0
    if "runs" in config.get("dirs", {}):
        told["output_dir"] = str(Path(config["dirs"]["runs"], config["run_name"], config["name"]))
    return told


def _from_torchrun(environ: Mapping[str, str]) -> dict[str, Any]:
    if "RANK" not in environ or int(environ.get("WORLD_SIZE", 1)) == 1:
        return {}
    local_rank = int(environ.get("LOCAL_RANK", 0))
    local_size = max(int(environ.get("LOCAL_WORLD_SIZE", 1)), local_rank + 1)
    visible = environ.get("CUDA_VISIBLE_DEVICES", environ.get("ROCR_VISIBLE_DEVICES", ""))
    devices = visible.split(",")[:local_size]
    if not visible or len(devices) < local_size:
        devices = [str(index) for index in range(local_size)]
    return {
        "rank": int(environ["RANK"]),
        "local_rank": local_rank,
        "world_size": int(environ["WORLD_SIZE"]),
        "device": None,
        "devices": devices,
        "meeting": None,
        "launcher_pid": os.getppid(),
    }
