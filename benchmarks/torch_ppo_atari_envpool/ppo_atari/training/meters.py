"""What the hardware went through while it was measured: contention, energy and faults."""

import statistics
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import replace

import torch

from ppo_atari.host.contention import LoadMeter
from ppo_atari.host.gpu_meter import GpuMeter, settings_of
from ppo_atari.host.sensors import Sensors
from ppo_atari.results.parts import Part
from ppo_atari.results.records import Energy, GpuHealth
from ppo_atari.runtime.device import is_nvidias, uuid_of
from ppo_atari.training.planning import Hardware


class Meters:
    """Puts readings in a part. Closing it takes the last ones, however the run has ended."""

    def __init__(self, hardware: Hardware, part: Part) -> None:
        self._hardware = hardware
        self._part = part
        self._rates_before = part.counters.rates
        self._load: LoadMeter | None = None
        self._gpu: GpuMeter | None = None
        stack = ExitStack()
        uuid = uuid_of(hardware.device)
        if uuid:
            sensors = stack.enter_context(closing(Sensors(uuid, is_nvidias(hardware.device))))
            self._gpu = GpuMeter(sensors, uuid)
        stack.callback(self.read)
        self.close = stack.close

    def read(self) -> None:
        """Put this rank's readings in the part. Only the first rank's part is stored."""
        if self._load and self._part.counters.rates > self._rates_before:
            self._part.contention = self._load.read()
        if self._gpu:
            other_ranks_gpus = self._part.gpus[1:]
            self._part.gpus = [self._gpu.health(), *other_ranks_gpus]

    @contextmanager
    def measuring(self) -> Iterator[None]:
        """Watch the measured iterations, and then collect the readings of all ranks' GPUs."""
        part = self._part
        gpu = self._gpu
        before = replace(part.counters)
        self._load = LoadMeter(self._hardware.budget)
        try:
            with gpu.measuring() if gpu else nullcontext():
                yield
        finally:
            self.read()
            self._load = None

        readings = (gpu.mean_watts, gpu.health()) if gpu else (None, None)
        readings_by_rank = self._hardware.ranks.gather(readings)
        part.gpus = [health for _, health in readings_by_rank if health]
        watts = [mean_watts for mean_watts, _ in readings_by_rank if mean_watts]
        steps = part.counters.steps - before.steps
        if steps and len(watts) == len(readings_by_rank):
            joules = sum(watts) * (part.counters.seconds - before.seconds)
            part.energy = Energy(joules / steps, statistics.fmean(watts))


def describe_gpu(device: torch.device) -> list[GpuHealth]:
    """Return what is known of the device before the run, if it is a GPU."""
    uuid = uuid_of(device)
    if uuid is None:
        return []
    with closing(Sensors(uuid, is_nvidias(device))) as sensors:
        return [settings_of(sensors, uuid)]
