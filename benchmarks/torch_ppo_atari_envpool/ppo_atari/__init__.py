"""PPO on envpool's Atari games. The names in `__all__` are the API; all others are internal."""

from .api import evaluate, train
from .config import Config
from .errors import Refused, RunFailed
from .eval_config import Evaluation
from .results import Episode, Iteration, Result
from .version import __version__

__all__ = [
    "Config",
    "Episode",
    "Evaluation",
    "Iteration",
    "Refused",
    "Result",
    "RunFailed",
    "__version__",
    "evaluate",
    "train",
]
