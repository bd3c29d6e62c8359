"""`ppo-atari fleet` and `accept`: which nodes of a cluster pass."""

from ppo_atari.commands.fleet.command import run

__all__ = ["run"]
