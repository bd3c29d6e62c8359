"""The flags of every command. Nothing here imports torch or envpool."""

from ppo_atari.config.config import Config, ResolvedConfig

__all__ = ["Config", "ResolvedConfig"]
