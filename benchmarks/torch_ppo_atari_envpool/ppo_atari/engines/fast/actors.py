"""An actor, which turns one pool's frames into actions, on a CPU or on an accelerator."""

from abc import ABC, abstractmethod

import numpy as np
import torch
from numpy.typing import NDArray

from ppo_atari.engines.base import EngineSpec
from ppo_atari.engines.fast.frames import SharedScreens, WholeFrames, channels_last
from ppo_atari.engines.fast.graphs import prepared
from ppo_atari.engines.fast.network import Network
from ppo_atari.envs.base import Frames, Pool
from ppo_atari.runtime.device import URGENT, DeviceSpan, pinned_buffer


class Actor(ABC):
    """Stores one pool's frames, and runs the network on them."""

    def __init__(self, network: Network) -> None:
        self.network = network
        self._device_seconds = 0.0

    def take_device_seconds(self) -> float:
        """Return how long an accelerator has worked for this actor since the last call."""
        seconds = self._device_seconds
        self._device_seconds = 0.0
        return seconds

    @abstractmethod
    def observe(self, step: int, frames: Frames) -> None: ...

    @abstractmethod
    def infer(self) -> NDArray[np.float32]:
        """Return the outputs for the frames last observed. The next call may overwrite them."""


class CpuActor(Actor):
    def __init__(
        self, spec: EngineSpec, network: Network, pool: Pool, store: SharedScreens
    ) -> None:
        super().__init__(network)
        self._envs = pool.envs
        self._store = store
        self.observe(0, pool.frames)
        # With --compile, this compiles the network now, before anything is timed.
        prepared(self.infer, example=(), changed=(), spec=spec)

    def observe(self, step: int, frames: Frames) -> None:
        self._store.put(step, self._envs, frames)
        self._frames = channels_last(torch.from_numpy(frames))

    def infer(self) -> NDArray[np.float32]:
        return self.network.infer(self._frames).numpy()


class DeviceActor(Actor):
    """A step goes from pinned memory to pinned memory, so that it can be one graph."""

    def __init__(self, spec: EngineSpec, network: Network, pool: Pool, store: WholeFrames) -> None:
        super().__init__(network)
        storage = store.by_step[:, pool.envs]
        self._storage = storage
        self._span = DeviceSpan(spec.device)
        spaces = spec.envs.spaces
        envs = storage.shape[1]
        self._step = _Upload((1,), torch.int64, spec.device)
        self._frames = _Upload((envs, *spaces.frame_shape), torch.uint8, spec.device)
        self._transposed = self._frames.on_device.permute(0, 2, 3, 1)
        self._channels_last = storage.new_zeros((1, *storage.shape[1:]))
        self._inputs = self._channels_last[0]
        self._outputs = pinned_buffer((envs, spaces.actions + 1), torch.float32)
        self._outputs_array = self._outputs.numpy()
        self._launch = prepared(
            self._launch_kernels, example=(), changed=(), spec=spec, priority=URGENT
        )
        torch.accelerator.synchronize(spec.device)  # Preparing it has used the pinned buffers.

    def observe(self, step: int, frames: Frames) -> None:
        self._step.array[0] = step
        self._frames.array[:] = frames

    def infer(self) -> NDArray[np.float32]:
        with self._span:
            self._launch()
        self._device_seconds += self._span.wait()
        return self._outputs_array

    def _launch_kernels(self) -> None:
        self._step.launch()
        self._frames.launch()
        self._inputs.copy_(self._transposed)
        self._storage.index_copy_(0, self._step.on_device, self._channels_last)
        self._outputs.copy_(self.network.infer(self._inputs), non_blocking=True)


class _Upload:
    """A pinned array, and its place on the device."""

    def __init__(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> None:
        self._pinned = pinned_buffer(shape, dtype)
        self.array = self._pinned.numpy()
        self.on_device = torch.zeros(shape, dtype=dtype, device=device)

    def launch(self) -> None:
        self.on_device.copy_(self._pinned, non_blocking=True)
