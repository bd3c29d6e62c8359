"""PPO on envpool's Atari games. The names in `__all__` are the API; all others are internal."""

from ppo_atari.errors import Refused, RunFailed, StopTraining, advice_on_pythonpath
from ppo_atari.version import __version__

try:
    from ppo_atari.api import evaluate, load_policy, train
    from ppo_atari.config import Config
    from ppo_atari.results.evaluation import Evaluation
    from ppo_atari.results.iterations import Episode, Iteration
    from ppo_atari.results.records import Result
except Exception as error:
    error.add_note(advice_on_pythonpath() or "run `make install`")
    raise

__all__ = [
    "Config",
    "Episode",
    "Evaluation",
    "Iteration",
    "Refused",
    "Result",
    "RunFailed",
    "StopTraining",
    "__version__",
    "evaluate",
    "load_policy",
    "train",
]
