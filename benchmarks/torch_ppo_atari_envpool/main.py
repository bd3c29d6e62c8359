#!/usr/bin/env python3
"""Train PPO on an Atari game. Under voir this is the benchmark; alone it is `ppo-atari train`."""

import sys

from ppo_atari.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
