"""The flags of an evaluation, and its outcome. Importing this loads neither torch nor envpool."""

import statistics
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from tyro.conf import Positional

from . import extras
from .config import Config
from .errors import Refused
from .options import Options, Range, Seed
from .paths import check_writable


@dataclass(frozen=True)
class EvalConfig(Options):
    """Play whole games with a saved policy, and print their unclipped scores."""

    checkpoint: Positional[Path]
    """A model.pt, a checkpoint.pt, or the output folder that holds them."""
    episodes: Annotated[int, Range(1, 10**6)] = 20
    """Whole games to play."""
    seed: Seed = 1
    """Seeds the games and the actions."""
    greedy: bool = False
    """Always take the likeliest action. A greedy policy can stall until the time limit."""
    max_episode_steps: Annotated[int, Range(1, 2**31 - 1)] | None = None
    """Steps after which a game is cut short. Left out: as in training."""
    device: str | None = None
    """cpu, cuda, cuda:1 and so on. Left out: torch's accelerator, else the CPU."""
    video: Path | None = None
    """Record one of the games in this .mp4 file. Needs the video extra."""
    json: bool = False
    """Print JSON."""

    def __post_init__(self) -> None:
        super().__post_init__()
        Config(device=self.device)
        if self.video:
            extras.require("video", "--video")
            if self.video.suffix != ".mp4":
                raise Refused(f"--video {self.video}: give a name that ends in .mp4")
            if self.video.exists():
                raise Refused(f"--video {self.video} exists already: give another name")
            check_writable(self.video, "--video")


@dataclass(frozen=True)
class Evaluation:
    env_id: str
    returns: list[float]
    """The unclipped score of each game."""
    lengths: list[int]
    truncated: int
    """How many of the games were cut short by the time limit."""

    @property
    def mean(self) -> float:
        return statistics.fmean(self.returns)

    @property
    def std(self) -> float:
        return statistics.pstdev(self.returns)

    def as_json(self) -> dict[str, Any]:
        return {"mean": self.mean, "std": self.std, "count": len(self.returns), **vars(self)}
