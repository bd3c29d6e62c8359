"""Atari games in envpool (Weng et al. 2022). An episode may be one life of a game."""

import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ppo_atari.config.config import CUSTOM_ENVS, RunConfig
from ppo_atari.config.flags import PROTOCOL, TrainingFlags
from ppo_atari.envs.base import EnvFactory, Frames, Pool, Spaces, Transition
from ppo_atari.envs.game_names import resolve_game
from ppo_atari.errors import Refused, RunFailed
from ppo_atari.util.threads import check_threads_can_start

log = logging.getLogger(__name__)


class AtariPool(Pool):
    def __init__(self, envs: slice, pool: Any) -> None:
        frames, _ = pool.reset()
        super().__init__(envs, frames)
        self._pool = pool

    def send(self, actions: NDArray[np.int64]) -> None:
        self._pool.send(actions)

    def receive(self) -> Transition:
        frames, reward, terminated, truncated, info = self._pool.recv()
        game_over = info["terminated"] != 0
        return self._account(frames, reward, terminated, truncated, info["reward"], game_over)

    def render(self) -> Frames:
        """Return the first env's screen, by height, width and colour."""
        return np.ascontiguousarray(self._pool.render()[0])


class AtariFactory(EnvFactory):
    def __init__(self, flags: TrainingFlags) -> None:
        import envpool

        self._env_id = flags.env_id
        self._settings = {name: getattr(flags, name) for name in (*PROTOCOL, "max_episode_steps")}
        # envpool crashes on 0. With 1, every episode starts with the same single frame.
        self._settings["noop_max"] = max(1, flags.noop_max)
        spec = envpool.make_spec(flags.env_id, **self._settings)
        rom = Path(spec.config.base_path, "atari", "roms", f"{spec.config.task}.bin")
        if not rom.is_file():  # The emulator would exit from C.
            raise RunFailed(f"the ROM {rom} is missing: reinstall envpool and envpool-assets")
        self.spaces = Spaces(spec.observation_space.shape, int(spec.action_space.n))

    def open(self, envs: slice, seeds: Sequence[int], threads: int) -> AtariPool:
        return AtariPool(envs, self.make(seeds, threads, batch=len(seeds)))

    def make(self, seeds: Sequence[int], threads: int, batch: int) -> Any:
        """Return envpool's own object. A batch of fewer than all envs is its asynchronous mode."""
        import envpool

        # envpool aborts the process if one of its threads cannot start.
        loading_threads = min(os.cpu_count() or 1, len(seeds))
        check_threads_can_start(max(threads, loading_threads))
        return envpool.make(
            self._env_id,
            env_type="gymnasium",
            num_envs=len(seeds),
            batch_size=batch,
            num_threads=threads,  # Its default ignores affinity and cgroups.
            seed=list(seeds),
            reward_clip=True,
            render_mode="rgb_array",
            **self._settings,
        )


def find_envs(config: RunConfig, custom: EnvFactory | None = None) -> tuple[RunConfig, EnvFactory]:
    """Return the config, with envpool's own name for its game, and the source of the run's envs."""
    if custom:
        return config, custom
    if config.env_id.startswith(CUSTOM_ENVS):
        raise Refused(f"this run used its own envs ({config.env_id}): pass envs= to the Python API")
    env_id = resolve_game(config.env_id, sticky=config.repeat_action_probability)
    config = replace(config, env_id=env_id)
    return config, AtariFactory(config)
