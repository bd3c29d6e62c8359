"""What every kind of env gives: pools, their episode boundaries and their scores.

An env that is done shows its final observation. Its next step ignores the action, starts again
and gives no reward, so that step is masked: nothing is learned from it.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Bools = NDArray[np.bool_]
Frames = NDArray[np.uint8]


@dataclass(frozen=True)
class Spaces:
    frame_shape: tuple[int, int, int]
    """Channels, height and width."""
    actions: int


class Transition(NamedTuple):
    frames: Frames
    reward: NDArray[Any]
    terminated: Bools
    truncated: Bools
    mask: Bools
    """False where the step only reset the env."""


class FinishedGame(NamedTuple):
    """A whole game, with its unclipped score. Its length leaves out the steps that reset."""

    pool_step: int
    env: int
    score: float
    length: int
    truncated: bool


class Pool(ABC):
    """Envs that step together. Between `send` and `receive` they may run in the background."""

    def __init__(self, envs: slice, frames: Frames) -> None:
        self.envs = envs
        self.frames = frames
        self._steps = 0
        self._next_mask = np.ones(len(frames), dtype=np.bool_)
        self._scores = np.zeros(len(frames))
        self._lengths = np.zeros(len(frames), dtype=np.int64)
        self._games: list[FinishedGame] = []

    @abstractmethod
    def send(self, actions: NDArray[np.int64]) -> None: ...

    @abstractmethod
    def receive(self) -> Transition: ...

    def step(self, actions: NDArray[np.int64]) -> Transition:
        self.send(actions)
        return self.receive()

    def take_games(self) -> list[FinishedGame]:
        """Return the games that have ended since the last call."""
        games = self._games
        self._games = []
        return games

    def cut_games(self, most_steps: int) -> list[int]:
        """End the scoring of games of this length, and return their envs, which play on."""
        too_long = self._lengths >= most_steps
        self._close_games(ended=too_long, truncated=too_long)
        return np.flatnonzero(too_long).tolist()

    def _account(
        self,
        frames: Frames,
        reward: NDArray[Any],
        terminated: Bools,
        truncated: Bools,
        points: NDArray[Any],
        game_over: Bools,
    ) -> Transition:
        """Add a step's points to the scores, close the games that ended, and return the step."""
        mask = self._next_mask
        self._next_mask = ~(terminated | truncated)
        self.frames = frames
        self._steps += 1
        self._scores += points
        self._lengths += mask
        if not self._next_mask.all():
            # A game that ends on its very last allowed step has really ended.
            game_over = game_over & ~self._next_mask
            terminated = terminated | game_over
            truncated = truncated & ~game_over
            self._close_games(game_over | truncated, truncated)
        return Transition(frames, reward, terminated, truncated, mask)

    def _close_games(self, ended: Bools, truncated: Bools) -> None:
        for env in np.flatnonzero(ended).tolist():
            game = FinishedGame(
                pool_step=self._steps,
                env=self.envs.start + env,
                score=float(self._scores[env]),
                length=int(self._lengths[env]),
                truncated=bool(truncated[env]),
            )
            self._games.append(game)
        self._scores[ended] = 0
        self._lengths[ended] = 0


class EnvFactory(ABC):
    """Where a run's envs come from."""

    spaces: Spaces
    fixed_count: int | None = None
    """The number of envs, if they exist already and so can be opened only as one pool."""

    def describe(self) -> str | None:
        """Return the text by which a run tells a caller's own envs from others."""
        return None

    def describe_arguments(self) -> str | None:
        """Return the keyword arguments with which a caller made the envs, as far as they show."""
        return None

    def could_be(self, description: str | None) -> bool:
        """Return False if a run that stored this description had other envs."""
        return True

    @abstractmethod
    def open(self, envs: slice, seeds: Sequence[int], threads: int) -> Pool:
        """Open a pool of these envs. `seeds` has one seed for each of them."""
