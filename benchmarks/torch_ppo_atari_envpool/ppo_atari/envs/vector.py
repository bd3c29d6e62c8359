"""A caller's Gymnasium VectorEnv as a source of envs."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from numpy.typing import NDArray

from ppo_atari.envs.base import Bools, EnvFactory, Frames, Pool, Spaces, Transition
from ppo_atari.envs.clipping import check_ale_clipping
from ppo_atari.envs.description import (
    AnyVectorEnv,
    could_be_the_same_envs,
    describe_arguments,
    describe_envs,
    envpool_atari_settings,
)
from ppo_atari.errors import Refused

SMALLEST_SIDE = 36  # The Nature CNN shrinks 36 pixels to one.


class VectorEnvFactory(EnvFactory):
    def __init__(self, env: AnyVectorEnv) -> None:
        if not isinstance(env, VectorEnv):
            raise Refused(f"envs is a {type(env).__name__}: give a gymnasium.vector.VectorEnv")
        _check_synchronous(env)
        _check_autoreset(env)
        actions = env.single_action_space
        if not isinstance(actions, Discrete):
            raise Refused(f"envs has the action space {actions}: only Discrete is supported")
        self._shape, self._height_axis = _image_layout(env)
        height, width = self._shape[self._height_axis : self._height_axis + 2]
        channels = math.prod(self._shape) // (height * width)
        self.spaces = Spaces((channels, height, width), int(actions.n))
        self.fixed_count = env.num_envs
        self._env = env
        self._first_action = int(actions.start)
        check_ale_clipping(env)

    def open(self, envs: slice, seeds: Sequence[int], threads: int) -> Pool:
        return _VectorPool(envs, self._env, seeds[0], self._first_action, self._as_frames)

    def describe(self) -> str:
        return self._description

    def describe_arguments(self) -> str:
        return describe_arguments(self._env)

    def could_be(self, description: str | None) -> bool:
        if description is None:
            return True
        unwrapped_class = type(self._env.unwrapped).__name__
        return could_be_the_same_envs(description, self.describe(), unwrapped_class)

    @cached_property
    def _description(self) -> str:
        """Describe the envs only once, before they are opened, because that may reset them."""
        return describe_envs(self._env, self._as_frames)

    def _as_frames(self, observations: Any) -> Frames:
        """Return the observations channels first. Stacked frames and colours become channels."""
        if isinstance(observations, dict):
            observations = next(iter(observations.values()))
        batch = np.asarray(observations)
        expected = (self.fixed_count, *self._shape)
        if batch.shape != expected:
            raise Refused(
                f"envs gave observations of the shape {batch.shape}, where num_envs and its space "
                f"say {expected}: if it has a batch_size, make that equal to num_envs"
            )
        batch = np.moveaxis(batch, (self._height_axis + 1, self._height_axis + 2), (-2, -1))
        return np.array(batch, dtype=np.uint8, order="C").reshape(-1, *self.spaces.frame_shape)


class _VectorPool(Pool):
    """Rewards may be clipped, and an episode may be one life. So scores come from `info`."""

    def __init__(
        self,
        envs: slice,
        env: AnyVectorEnv,
        seed: int,
        first_action: int,
        as_frames: Callable[[Any], Frames],
    ) -> None:
        observations, _ = env.reset(seed=seed)
        super().__init__(envs, as_frames(observations))
        self._env = env
        self._first_action = first_action
        self._as_frames = as_frames
        self._is_envpool = envpool_atari_settings(env) is not None
        self._reports_games = _envs_that_report_games(env)

    def send(self, actions: NDArray[np.int64]) -> None:
        self._actions = actions + self._first_action

    def receive(self) -> Transition:
        observations, reward, terminated, truncated, info = self._env.step(self._actions)
        frames = self._as_frames(observations)
        reward = np.asarray(reward, np.float64)
        terminated = np.array(terminated, np.bool_)
        truncated = np.array(truncated, np.bool_)
        if self._is_envpool and isinstance(info, dict):
            points = info["reward"]
            game_over = info["terminated"] != 0
        else:
            is_reported = self._take_reported_scores(info, ended=terminated | truncated)
            points = np.where(is_reported, 0, reward)
            # Where games are reported, an episode that ends without a report was only a life.
            game_over = terminated & (is_reported | ~self._reports_games)
        return self._account(frames, reward, terminated, truncated, points, game_over)

    def _take_reported_scores(self, info: Any, ended: Bools) -> Bools:
        """Put the scores of `info["episode"]` in place of our sums. Return which envs had one."""
        report = info.get("episode") if isinstance(info, dict) else None
        if not (isinstance(report, dict) and "r" in report):
            return np.zeros_like(ended)
        is_reported = ended & np.asarray(info.get("_episode", True), np.bool_)
        self._scores[is_reported] = np.ravel(report["r"])[is_reported]
        self._reports_games |= is_reported
        return is_reported


def _envs_that_report_games(env: AnyVectorEnv) -> Bools:
    """Return which envs are inside a RecordEpisodeStatistics, as far as they can be asked."""
    unwrapped = env.unwrapped
    if isinstance(unwrapped, SyncVectorEnv | AsyncVectorEnv):
        # Reading an attribute that is missing would end an AsyncVectorEnv's workers.
        has_the_wrapper = unwrapped.call("has_wrapper_attr", "_stats_key")
        if all(has_the_wrapper):
            return np.array(unwrapped.call("_stats_key")) == "episode"
    return np.zeros(env.num_envs, np.bool_)


def _image_layout(env: AnyVectorEnv) -> tuple[tuple[int, ...], int]:
    """Return an observation's shape, and the axis of its height."""
    space = env.single_observation_space
    images = space
    if isinstance(space, Dict) and len(space) == 1:  # TorchRL names its one observation.
        (images,) = space.values()
    if not (isinstance(images, Box) and images.dtype == np.uint8 and len(images.shape) >= 2):
        raise Refused(f"envs has the observation space {space}: give a Box of uint8 images")
    # The image is the last two neighbouring axes that are long enough to be one.
    for axis in reversed(range(len(images.shape) - 1)):
        if min(images.shape[axis : axis + 2]) >= SMALLEST_SIDE:
            return images.shape, axis
    raise Refused(
        f"envs has the observation space {space}: "
        f"give images of at least {SMALLEST_SIDE} x {SMALLEST_SIDE} pixels"
    )


def _check_autoreset(env: AnyVectorEnv) -> None:
    # Gymnasium keeps the mode in metadata that all envs of a class share, so the attribute wins.
    mode = getattr(env.unwrapped, "autoreset_mode", env.metadata.get("autoreset_mode"))
    if mode not in (AutoresetMode.NEXT_STEP, AutoresetMode.NEXT_STEP.value):
        named = "no stated autoreset mode" if mode is None else f"the autoreset mode {mode}"
        raise Refused(f"envs has {named}: make it with autoreset_mode=AutoresetMode.NEXT_STEP")


def _check_synchronous(env: AnyVectorEnv) -> None:
    """envpool and ale-py can step only the first envs to be ready. 0 means all of them."""
    settings = getattr(env.unwrapped, "config", None)
    batch_size = settings.get("batch_size") if isinstance(settings, dict) else None
    if not batch_size:  # envpool has it in its settings, and ale-py as an attribute.
        batch_size = getattr(env.unwrapped, "batch_size", None)
    if isinstance(batch_size, int) and 0 < batch_size < env.num_envs:
        raise Refused(
            f"envs has batch_size={batch_size} for its {env.num_envs} envs, and all must step "
            "together: make it without batch_size"
        )
