#!/usr/bin/env python3
"""The benchmark: PPO learns one of envpool's Atari games, and each rate goes to voir.

milabench starts this script once for each GPU. The comments name files inside ppo_atari/.
"""

import sys
from collections.abc import Sequence

from ppo_atari.cli import run_script
from ppo_atari.commands.console import Console, say_that_it_is_finished
from ppo_atari.commands.train import read_flags
from ppo_atari.config import Config
from ppo_atari.envs.atari import find_envs
from ppo_atari.host.cpus import find_budget
from ppo_atari.runtime.launcher_variables import read_launcher
from ppo_atari.runtime.siblings import Process, join_launch
from ppo_atari.training.voir_events import Voir, connect_to_voir


def main(words: Sequence[str]) -> None:
    launcher = read_launcher()
    voir = connect_to_voir(launcher)

    # config/flags.py declares the flags, and dev.yaml has the benchmark's values for them.
    flags = read_flags(words, launcher, voir.options)

    # The processes of a node's GPUs are measured together (runtime/launcher_variables.py).
    with join_launch(launcher, flags.peer_timeout) as process:
        benchmark(flags, process, voir)


def benchmark(flags: Config, process: Process, voir: Voir) -> None:
    # These load torch, which can wait until the flags are known to be good.
    from ppo_atari.networks import find_architecture
    from ppo_atari.training.planning import claim_hardware, plan_training, set_env_count
    from ppo_atari.training.run import start_run
    from ppo_atari.training.storage.opening import open_run

    launcher = process.launcher
    with open_run(flags, launcher) as folder:
        if folder.finished:
            say_that_it_is_finished(folder.finished, launcher)
            voir.send_output_folder(folder.path, launcher)
            return

        # envpool emulates the games (envs/atari.py).
        config, games = find_envs(folder.config)

        # This GPU's share of the CPUs (host/cpus.py) sets the env count: 8 envs for each CPU.
        budget = find_budget(config.cpus, launcher.devices, launcher.local_index)
        with claim_hardware(config, process, budget) as hardware:
            config = set_env_count(config, hardware)

            # PPO (algorithms/ppo.py) trains a CNN (networks/models.py), on an engine (engines/).
            network = find_architecture(config, games.spaces)
            plan = plan_training(config, games, network, hardware, most_rates=voir.options.stop)
            with start_run(plan, folder) as run, Console(run) as console, voir.watching(run):
                # An iteration is a rollout of all envs and PPO's update on it (training/loop.py).
                for iteration in run:
                    console.show(iteration)
                    voir.send_loss(iteration.loss)
                    if not iteration.warmup:
                        voir.send_rate(iteration.steps / iteration.seconds)
                    voir.send_progress(iteration.iteration, run.config.num_iterations)


if __name__ == "__main__":
    run_script(main, sys.argv[1:])
