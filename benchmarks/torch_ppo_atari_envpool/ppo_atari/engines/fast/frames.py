"""Where a rollout's frames stay until they have been learnt from."""

from abc import ABC, abstractmethod
from typing import Self

import numpy as np
import torch
from torch import Tensor

from ppo_atari.engines.base import EngineSpec
from ppo_atari.envs.base import Frames


class FrameStore(ABC):
    """It has one step more than is played, for the value of the last observation."""

    @abstractmethod
    def __init__(self, spec: EngineSpec) -> None: ...

    @abstractmethod
    def take(self, samples: Tensor) -> Tensor:
        """In uint8, channels last. A sample's number is its step times the envs, plus its env."""

    @abstractmethod
    def copy_from(self, other: Self) -> None: ...


class WholeFrames(FrameStore):
    """On an accelerator, where taking a minibatch should be one launch."""

    def __init__(self, spec: EngineSpec) -> None:
        channels, height, width = spec.envs.spaces.frame_shape
        shape = (spec.config.num_steps + 1, spec.config.num_envs, height, width, channels)
        self.by_step = torch.zeros(shape, dtype=torch.uint8, device=spec.device)
        self._by_sample = self.by_step.flatten(0, 1)

    def take(self, samples: Tensor) -> Tensor:
        return self._by_sample.index_select(0, samples)

    def copy_from(self, other: Self) -> None:
        self.by_step.copy_(other.by_step)


class SharedScreens(FrameStore):
    """On a CPU. A frame is a stack of screens, and one that moves down the stack is kept once.

    There is room for frames that share nothing, but a page takes memory only once it is written.
    """

    def __init__(self, spec: EngineSpec) -> None:
        steps, envs = spec.config.num_steps + 1, spec.config.num_envs
        channels, height, width = spec.envs.spaces.frame_shape
        self._size = height * width
        screens = np.zeros((steps * envs * channels, height, width), np.uint8)
        self._screens, self._bytes = torch.from_numpy(screens), screens.ravel().data
        self._places = np.zeros((steps, envs, channels), np.int64)  # Of each channel's screen.
        self._places_by_sample = torch.from_numpy(self._places).flatten(0, 1)
        self._filled: dict[int, int] = {}  # From the start of each pool's stretch, to its end.
        self._expected = [b""] * envs  # How each env's next frame begins, if its stack moves on.

    def put(self, step: int, envs: slice, frames: Frames) -> None:
        """Each pool gives its steps in order, and several may do so at once.

        Plain bytes are faster than numpy here, whose code the emulators push out of the cache.
        """
        first, size = self._places[:, : envs.start].size, self._size
        end, places = self._filled[first] if step else first, self._places[step - 1, envs].tolist()
        for env, (frame, own) in enumerate(zip(frames, places, strict=True), envs.start):
            stack = frame.tobytes()
            kept = own[1:] if step and stack.startswith(self._expected[env]) else []
            start, end = end, end + len(own) - len(kept)
            self._bytes[start * size : end * size] = stack[len(kept) * size :]
            own[:], self._expected[env] = [*kept, *range(start, end)], stack[size:]
        self._places[step, envs], self._filled[first] = places, end

    def take(self, samples: Tensor) -> Tensor:
        places = self._places_by_sample.index_select(0, samples)
        screens = self._screens.index_select(0, places.flatten())
        return channels_last(screens.unflatten(0, places.shape))

    def copy_from(self, other: Self) -> None:
        self._places[:] = other._places
        for first, end in other._filled.items():
            self._screens[first:end] = other._screens[first:end]


def channels_last(frames: Tensor) -> Tensor:
    """Each frame poses as one pixel: torch shuffles channels ten times as fast as it transposes."""
    count, channels, height, width = frames.shape
    size = channels * height * width
    pixels = frames.contiguous().as_strided((1, size, count, 1), (count * size, 1, size, size))
    shuffled = torch.channel_shuffle(pixels, channels)
    return shuffled.permute(0, 2, 3, 1).reshape(count, height, width, channels)
