"""What a run computed, and on what. For `torchatari`, which stored no result, from its log."""

from dataclasses import dataclass, replace
from typing import Any

from ppo_atari.config import command_line
from ppo_atari.config.config import BatchShape
from ppo_atari.config.flags import (
    UNROLLS_PER_STEP,
    Needs,
    Role,
    TrainingFlags,
    as_stored,
    flags_marked,
)
from ppo_atari.config.options import flag
from ppo_atari.errors import Refused
from ppo_atari.report.runs import DataLog, Process, Run
from ppo_atari.results.records import RESULT_FILE, Machine, Resources
from ppo_atari.util.records import parsed


@dataclass(frozen=True)
class Settings:
    flags: TrainingFlags | None
    """None if the run doesn't tell. A flag that it did not store has today's default."""
    resources: Resources | None
    machine: Machine
    versions: dict[str, str]
    flop_per_step: int | None = None

    @property
    def world_size(self) -> int:
        return self.resources.world_size if self.resources else 1

    @property
    def workload(self) -> dict[str, Any]:
        """By the names of its flags, with `world_size`."""
        if self.flags is None:
            return {}
        asked = {name: getattr(self.flags, name) for name in flags_marked(Role.WORKLOAD)}
        if self.flags.network == "custom":  # Its size is all that tells it from another.
            asked["network"] = f"custom ({self.flop_per_step} FLOP a step)"
        return asked | {"world_size": self.world_size}

    @property
    def work_of_a_step(self) -> dict[str, Any] | None:
        """The workload without the counts that follow the CPUs. None unless they were left to."""
        flags, work = self.flags, self.workload
        if not (flags and self.resources and self.resources.envs_follow_cpus):
            return None
        envs, minibatches = work.pop("num_envs") or 1, work.pop("num_minibatches")
        batch = BatchShape(envs, flags.num_steps, minibatches, flags.algorithm in UNROLLS_PER_STEP)
        return work | {"minibatch_size": batch.minibatch_size}

    @property
    def engine(self) -> str | None:
        """With its switches. None where it was not one of ours."""
        if self.flags is None or self.resources is None:
            return None
        switches = (
            name for name in flags_marked(Needs.FAST_ENGINE) if getattr(self.flags, name) is True
        )
        return " ".join([self.flags.engine, *map(flag, switches)])


def settings_of(run: Run) -> Settings:
    telling = next((process for process in run.processes if process.output), run.processes[0])
    return settings_of_process(telling, run.name)


def settings_of_process(process: Process, benchmark: str) -> Settings:
    log = process.log or DataLog()
    result = process.output.result if process.output else None
    drivers = [gpu.driver for gpu in result.gpus if gpu.driver] if result else []
    logged = {
        "torch": _dig(log.meta, "pytorch", "torch"),
        "milabench": _dig(log.meta, "milabench", "tag"),
        "driver": next(iter(drivers), _dig(log.meta, "accelerators", "system", "DRIVER_VERSION")),
    }
    versions = {name: str(number) for name, number in logged.items() if number is not None}
    if process.output and result:
        flags = as_stored(
            TrainingFlags.from_stored(result.config, process.output.path / RESULT_FILE)
        )
        versions |= result.versions
        return Settings(flags, result.resources, result.machine, versions, result.flop_per_step)
    old_flags = _torchatari_flags(log) if benchmark.startswith("torchatari") else None
    return Settings(old_flags, None, _machine_in(process, log), versions)


def _torchatari_flags(log: DataLog) -> TrainingFlags | None:
    try:
        given = command_line.read(TrainingFlags, log.command or [], others=[])
    except Refused:
        return None
    # It left TF32 on for convolutions, as torch does.
    return as_stored(replace(TrainingFlags(precision="tf32"), **given))


def _machine_in(process: Process, log: DataLog) -> Machine:
    listed = _dig(log.meta, "accelerators", "gpus")
    gpus = list(listed.values()) if isinstance(listed, dict) else []
    own = [gpu for gpu in gpus if str(_dig(gpu, "device")) == process.device]
    gpu = _dig(listed, process.device or "") if not own else own[0]
    hostname = _dig(log.meta, "os", "nodename") or (process.entry and process.entry.hostname)
    found = {
        "hostname": hostname,
        "cpu": _dig(log.meta, "cpu", "brand"),
        "logical_cpus": _dig(log.meta, "cpu", "count"),
        "accelerator": _dig(gpu or next(iter(gpus), None), "product"),
    }
    return parsed(found, Machine, f"the log of {process.label}")


def _dig(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value
