"""Where a rollout's frames stay until they have been learnt from."""

from abc import ABC, abstractmethod
from typing import Self

import numpy as np
import torch
from torch import Tensor

from ppo_atari.engines.base import EngineSpec
from ppo_atari.envs.base import Frames


class FrameStore(ABC):
    """A rollout's frames, with one step more than is played, for the last observation's value."""

    @abstractmethod
    def __init__(self, spec: EngineSpec) -> None: ...

    @abstractmethod
    def take(self, samples: Tensor) -> Tensor:
        """Return these samples' frames in uint8, channels last.

        A sample's number is its step times the number of envs, plus its env.
        """

    @abstractmethod
    def copy_from(self, other: Self) -> None: ...


class WholeFrames(FrameStore):
    """The store on an accelerator, where taking a minibatch should be one launch."""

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
    """The store on a CPU, which keeps each screen once.

    A frame is a stack of screens, one in each channel, with the newest last. At each step the stack
    usually moves on by one screen: (a, b, c, d) becomes (b, c, d, e). Then only e is stored. So a
    frame is kept as the slots in which its screens lie.

    There are enough slots for frames that share nothing, but a page takes memory only once it is
    written. Each pool fills a range of slots of its own, so pools can store frames at once.
    """

    def __init__(self, spec: EngineSpec) -> None:
        steps = spec.config.num_steps + 1
        envs = spec.config.num_envs
        channels, height, width = spec.envs.spaces.frame_shape
        self._screen_size = height * width
        self._slots_per_env = steps * channels

        # One memory, as a tensor to read from and as bytes to write to.
        screens = np.zeros((envs * self._slots_per_env, height, width), np.uint8)
        self._screens = torch.from_numpy(screens)
        self._screen_bytes = screens.ravel().data

        # The slot of each screen, by step, env and channel. These two share their memory too.
        self._slots = np.zeros((steps, envs, channels), np.int64)
        self._slots_by_sample = torch.from_numpy(self._slots).flatten(0, 1)

        # The next free slot of each pool, by the pool's first slot.
        self._next_free_slots: dict[int, int] = {}
        # Each env's last frame without its oldest screen. A stack that moves on begins so.
        self._newer_screens = [b""] * envs

    def put(self, step: int, envs: slice, frames: Frames) -> None:
        """Store one pool's frames. A pool gives its steps in order, and starts again at step 0.

        Plain bytes and lists are faster than numpy here, whose code the emulators push out of the
        cache.
        """
        size = self._screen_size
        first_slot = envs.start * self._slots_per_env
        free_slot = self._next_free_slots[first_slot] if step > 0 else first_slot
        previous_slots = self._slots[step - 1, envs].tolist()
        slots = []
        for index, frame in enumerate(frames):
            env = envs.start + index
            stack = frame.tobytes()
            has_moved_on = step > 0 and stack.startswith(self._newer_screens[env])
            shared_slots = previous_slots[index][1:] if has_moved_on else []

            new_screens = stack[len(shared_slots) * size :]
            end_slot = free_slot + len(new_screens) // size
            self._screen_bytes[free_slot * size : end_slot * size] = new_screens
            slots.append([*shared_slots, *range(free_slot, end_slot)])
            free_slot = end_slot
            self._newer_screens[env] = stack[size:]
        self._slots[step, envs] = slots
        self._next_free_slots[first_slot] = free_slot

    def take(self, samples: Tensor) -> Tensor:
        slots = self._slots_by_sample.index_select(0, samples)
        screens = self._screens.index_select(0, slots.flatten())
        return channels_last(screens.unflatten(0, slots.shape))

    def copy_from(self, other: Self) -> None:
        self._slots[:] = other._slots
        for first_slot, free_slot in other._next_free_slots.items():
            self._screens[first_slot:free_slot] = other._screens[first_slot:free_slot]


def channels_last(frames: Tensor) -> Tensor:
    """Return a contiguous copy of these frames, with the channels as the last dimension.

    It equals `frames.permute(0, 2, 3, 1).contiguous()`, and is ten times as fast. torch's channel
    shuffle interleaves equal groups of a pixel's channels. So each frame poses as one pixel, with
    all its bytes as channels, and with each screen as a group.
    """
    count, channels, height, width = frames.shape
    frame_size = channels * height * width
    shape = (1, frame_size, count, 1)  # One image, which is a column of `count` pixels.
    strides = (count * frame_size, 1, frame_size, frame_size)
    pixels = frames.contiguous().as_strided(shape, strides)
    interleaved = torch.channel_shuffle(pixels, groups=channels)
    return interleaved.permute(0, 2, 3, 1).reshape(count, height, width, channels)
