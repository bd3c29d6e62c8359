"""`ppo-atari sweep`: how many CPUs and envs a GPU needs."""

from ppo_atari.commands.sweep.advice import stored_document
from ppo_atari.commands.sweep.command import run

__all__ = ["run", "stored_document"]
