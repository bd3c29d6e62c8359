"""One update as one of two ranks, and the minibatches that make one process do the same."""

import numpy as np
import torch

from ppo_atari.runtime.launcher_variables import read_launcher
from ppo_atari.runtime.rendezvous import join_ranks
from ppo_atari.runtime.stopping import StopRequest
from support import Trainee

# The time limit gives the ranks masked rows, and the shuffles spread them unevenly.
FLAGS = {"num_steps": 12, "num_minibatches": 3, "update_epochs": 2, "max_episode_steps": 3}
ENVS = 2


def joined(minibatches):
    """Both ranks' minibatches as those of one process, in the joined batch."""
    step, env = np.divmod(np.stack(minibatches), ENVS)
    samples = step * 2 * ENVS + env + ENVS * np.arange(2)[:, None, None, None]
    return np.concatenate(list(samples), axis=-1)


def update_with_each_engine():
    launcher, found = read_launcher(), {}
    with join_ranks(launcher, torch.device("cpu"), StopRequest(), 120) as ranks:
        for engine in ("fast", "reference"):
            made = Trainee(ranks=ranks, stream=launcher.rank, engine=engine, num_envs=ENVS, **FLAGS)
            found[engine] = made.iterate(), made.engine.state(), made.minibatches()
            made.engine.close()
    return found
