import sys
from functools import partial
from unittest.mock import patch

import ppo_atari
from ppo_atari.config import command_line
from ppo_atari.networks.base import Architecture

from . import NCHW, tick

if __name__ == "__main__":
    if NCHW in sys.argv:
        sys.argv.remove(NCHW)
        patch(
            "ppo_atari.networks.Architecture", partial(Architecture, takes_channels_last=False)
        ).start()
    config = command_line.parse(ppo_atari.Config, sys.argv[1:], sys.argv[0])
    ppo_atari.train(config, on_iteration=lambda _: tick())
