"""Our own trainer as a contender, through the API."""

import sys

import ppo_atari
from ppo_atari.config import command_line

from . import tick

if __name__ == "__main__":
    config = command_line.parse(ppo_atari.Config, sys.argv[1:], sys.argv[0])
    ppo_atari.train(config, on_iteration=lambda _: tick())
