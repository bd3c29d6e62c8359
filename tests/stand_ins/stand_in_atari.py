"""envpool's interface over a toy game, for tests that are not about Atari.

A real emulator takes longer to start than most of those tests take to train. The toy is used
wherever STAND_IN_ATARI is set.
"""

import os
import sys
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import numpy as np

VARIABLE = "STAND_IN_ATARI"
FRAME, ACTIONS, STEPS_OF_A_LIFE, LIVES = (4, 84, 84), {"Breakout-v5": 4, "Pong-v5": 6}, 30, 5


class Game:
    """A paddle follows the actions over a fixed backdrop, and is paid when it is under the ball."""

    def __init__(self, seed, limit):
        self._random, self._limit = np.random.default_rng(seed), limit
        self._backdrop = np.random.default_rng(0).integers(0, 160, FRAME, dtype=np.uint8)
        self._steps, self._paddle, self._ball, self._is_done = 0, 3, 3, False

    def screen(self):
        screen = self._backdrop.copy()
        screen[:, 72:, 12 * self._paddle : 12 * self._paddle + 12] = 255
        screen[:, 24:36, 12 * self._ball : 12 * self._ball + 12] = 255
        return screen

    def step(self, action):
        """As in envpool, the step after an episode's end only starts the next."""
        self._ball = int(self._random.integers(7))
        if self._is_done:
            self._is_done = False
            return self.screen(), 0.0, False, False, False
        self._steps, self._paddle = self._steps + 1, (self._paddle + action) % 7
        is_cut, is_over = self._steps == self._limit, self._steps == LIVES * STEPS_OF_A_LIFE
        has_died = self._steps % STEPS_OF_A_LIFE == 0 and not is_cut
        self._is_done, self._steps = is_cut or has_died, 0 if is_cut or is_over else self._steps
        return self.screen(), float(self._paddle == self._ball), has_died, is_cut, is_over


class Pool:
    def __init__(self, _env_id, seed, max_episode_steps, **_):
        self._games = [Game(own, max_episode_steps) for own in seed]

    def reset(self):
        return np.stack([game.screen() for game in self._games]), {}

    def send(self, actions):
        self._actions = actions.tolist()

    def recv(self):
        steps = map(Game.step, self._games, self._actions)
        frames, reward, died, cut, over = map(np.array, zip(*steps, strict=True))
        reward = reward.astype(np.float32)
        return frames, reward, died, cut, {"terminated": over, "reward": reward}


def make_spec(env_id, **_):
    return SimpleNamespace(
        config=SimpleNamespace(base_path=Path(__file__).parent, task="toy"),
        observation_space=SimpleNamespace(shape=FRAME),
        action_space=SimpleNamespace(n=ACTIONS[env_id]),
    )


_REGISTRY = SimpleNamespace(specs=dict.fromkeys(ACTIONS, ("envpool.atari",)))
_MODULES = {
    "envpool": SimpleNamespace(make=Pool, make_spec=make_spec, list_all_envs=lambda: [*ACTIONS]),
    "envpool.registration": SimpleNamespace(registry=_REGISTRY),
}


def install():
    sys.modules.update(_MODULES)


@contextmanager
def installed_if_asked():
    """In a process that has the real envpool already."""
    real = {name: sys.modules[name] for name in _MODULES}
    if VARIABLE in os.environ:
        install()
    try:
        yield
    finally:
        sys.modules.update(real)
