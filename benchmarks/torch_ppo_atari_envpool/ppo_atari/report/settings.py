"""What a run computed, and on what. For `torchatari`, which stored no result, from its log."""

import contextlib
from typing import Any

from .. import flags
from ..config import WORKLOAD_FLAGS, Config
from ..errors import Refused
from .runs import Run

# torchatari left TF32 on for convolutions, as torch does.
_TORCHATARI = {name: getattr(Config, name) for name in WORKLOAD_FLAGS} | {"precision": "tf32"}


def first_result(run: Run) -> dict[str, Any]:
    return next((process.output.result for process in run.processes if process.output), {})


def workload(run: Run) -> dict[str, Any]:
    """Empty if the run doesn't tell."""
    if result := first_result(run):
        asked = {name: result["config"].get(name) for name in WORKLOAD_FLAGS}
        return asked | {"world_size": result["resources"].get("world_size") or 1}
    if run.name.startswith("torchatari"):
        with contextlib.suppress(Refused):
            given = flags.read(Config, run.processes[0].command, others=[])
            asked = {name: given.get(name, default) for name, default in _TORCHATARI.items()}
            return asked | {"world_size": 1}
    return {}


def machine(run: Run) -> dict[str, Any]:
    if result := first_result(run):
        return dict(result.get("machine") or {})
    meta = run.processes[0].meta
    gpus = _dig(meta, "accelerators", "gpus")
    first_gpu = next(iter(gpus.values()), None) if isinstance(gpus, dict) else None
    return _known(
        hostname=_dig(meta, "os", "nodename"),
        cpu=_dig(meta, "cpu", "brand"),
        logical_cpus=_dig(meta, "cpu", "count"),
        accelerator=_dig(first_gpu, "product"),
    )


def versions(run: Run) -> dict[str, Any]:
    meta = run.processes[0].meta
    logged = _known(torch=_dig(meta, "pytorch", "torch"), milabench=_dig(meta, "milabench", "tag"))
    return logged | (first_result(run).get("versions") or {})


def _dig(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _known(**facts: Any) -> dict[str, Any]:
    return {name: fact for name, fact in facts.items() if fact is not None}
