"""The flags of every command. Nothing here imports torch or envpool.

A run's flags go through three forms. A `Config` has those that were given. A `RunConfig` has a
value for each, from the defaults or from a checkpoint. A `ResolvedConfig` also has the counts that
follow the machine.
"""

from ppo_atari.config.config import ResolvedConfig, RunConfig
from ppo_atari.config.given import Config

__all__ = ["Config", "ResolvedConfig", "RunConfig"]
