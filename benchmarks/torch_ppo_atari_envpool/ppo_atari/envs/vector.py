"""A caller's Gymnasium VectorEnv as a source of envs."""

import math
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete
from gymnasium.vector import AutoresetMode, VectorEnv
from numpy.typing import NDArray

from ppo_atari.envs.base import EnvFactory, Frames, Pool, Spaces, Transition
from ppo_atari.errors import Refused

SMALLEST_SIDE = 36  # The Nature CNN shrinks 36 pixels to one.


class VectorEnvFactory(EnvFactory):
    def __init__(self, env: VectorEnv[Any, Any, Any]) -> None:
        if not isinstance(env, VectorEnv):
            raise Refused(f"envs is a {type(env).__name__}: give a gymnasium.vector.VectorEnv")
        _check_synchronous(env)
        _check_autoreset(env)
        images, actions = env.single_observation_space, env.single_action_space
        if isinstance(images, Dict) and len(images) == 1:  # TorchRL names its one observation.
            (images,) = images.values()
        if not isinstance(actions, Discrete):
            raise Refused(f"envs has the action space {actions}: only Discrete is supported")
        space = env.single_observation_space
        if not (isinstance(images, Box) and images.dtype == np.uint8 and len(images.shape) >= 2):
            raise Refused(f"envs has the observation space {space}: give a Box of uint8 images")
        if (height_axis := _height_axis(images.shape)) is None:
            raise Refused(
                f"envs has the observation space {space}: "
                f"give images of at least {SMALLEST_SIDE} x {SMALLEST_SIDE} pixels"
            )
        height, width = images.shape[height_axis : height_axis + 2]
        channels = math.prod(images.shape) // (height * width)
        self.spaces = Spaces((channels, height, width), int(actions.n))
        self._shape, self._height_axis = images.shape, height_axis
        self.fixed_count = env.num_envs
        self._env = env
        self._first_action = int(actions.start)

    def open(self, envs: slice, seeds: Sequence[int], threads: int) -> Pool:
        return _VectorPool(envs, self._env, seeds[0], self._first_action, self._as_frames)

    def describe(self) -> str:
        if call := getattr(self._env.unwrapped, "call", None):
            return str(call("__str__")[0])  # Its wrappers, its class and its id.
        # One class may play many games, as ale-py's does. A first frame tells them apart.
        frame = self._as_frames(self._env.reset(seed=0)[0])[0]
        return f"{type(self._env.unwrapped).__name__} {zlib.crc32(frame.tobytes()):08x}"

    def _as_frames(self, observations: Any) -> Frames:
        """Channels first. Stacked frames and their colours all become channels."""
        is_named = isinstance(observations, dict)
        batch = np.asarray(next(iter(observations.values())) if is_named else observations)
        if batch.shape != (expected := (self.fixed_count, *self._shape)):
            raise Refused(
                f"envs gave observations of the shape {batch.shape}, where num_envs and its space "
                f"say {expected}: if it has a batch_size, make that equal to num_envs"
            )
        batch = np.moveaxis(batch, (self._height_axis + 1, self._height_axis + 2), (-2, -1))
        return np.array(batch, dtype=np.uint8, order="C").reshape(-1, *self.spaces.frame_shape)


class _VectorPool(Pool):
    def __init__(
        self,
        envs: slice,
        env: VectorEnv[Any, Any, Any],
        seed: int,
        first_action: int,
        as_frames: Callable[[Any], Frames],
    ) -> None:
        super().__init__(envs, as_frames(env.reset(seed=seed)[0]))
        self._env, self._first_action, self._as_frames = env, first_action, as_frames

    def send(self, actions: NDArray[np.int64]) -> None:
        self._actions = actions + self._first_action

    def receive(self) -> Transition:
        frames, reward, terminated, truncated, _ = self._env.step(self._actions)
        reward = np.asarray(reward, np.float64)
        terminated, truncated = np.array(terminated, np.bool_), np.array(truncated, np.bool_)
        frames = self._as_frames(frames)
        return self._account(frames, reward, terminated, truncated, reward, terminated)


def _check_autoreset(env: VectorEnv[Any, Any, Any]) -> None:
    # Gymnasium keeps the mode in metadata that all envs of a class share, so the attribute wins.
    mode = getattr(env.unwrapped, "autoreset_mode", env.metadata.get("autoreset_mode"))
    if mode not in (AutoresetMode.NEXT_STEP, AutoresetMode.NEXT_STEP.value):
        named = "no stated autoreset mode" if mode is None else f"the autoreset mode {mode}"
        raise Refused(f"envs has {named}: make it with autoreset_mode=AutoresetMode.NEXT_STEP")


def _check_synchronous(env: VectorEnv[Any, Any, Any]) -> None:
    """envpool and ale-py can step only the first envs to be ready. 0 means all of them."""
    settings = getattr(env.unwrapped, "config", None)
    batch = settings.get("batch_size") if isinstance(settings, dict) else None
    batch = batch or getattr(env.unwrapped, "batch_size", None)
    if isinstance(batch, int) and 0 < batch < env.num_envs:
        raise Refused(
            f"envs has batch_size={batch} for its {env.num_envs} envs, and all must step "
            "together: make it without batch_size"
        )


def _height_axis(shape: tuple[int, ...]) -> int | None:
    """The first of the last two neighbouring axes that are long enough to be an image."""
    axes = reversed(range(len(shape) - 1))
    return next((axis for axis in axes if min(shape[axis : axis + 2]) >= SMALLEST_SIDE), None)
