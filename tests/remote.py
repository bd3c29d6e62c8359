"""Calling functions in another process, which has the simulated accelerator installed for good."""

import os
from concurrent.futures import ProcessPoolExecutor
from contextlib import chdir
from pathlib import Path
from unittest.mock import patch

import torch

import stand_in_atari
import stand_in_clock
from children import FORK, rank_variables
from simulated_accelerator import backend, streams
from support import PATIENCE


class Remote:
    def __init__(self):
        self._process = ProcessPoolExecutor(1, FORK, initializer=backend.install)

    def start(self, function, *args, environment=(), **kwargs):
        """In the caller's folder and environment. Returns a future."""
        environment = os.environ | dict(environment)
        return self._process.submit(_call, Path.cwd(), environment, function, args, kwargs)

    def __call__(self, function, *args, **kwargs):
        return self.start(function, *args, **kwargs).result(PATIENCE)

    def close(self):
        for process in list(self._process._processes.values()):  # One may be stuck.
            process.kill()
        self._process.shutdown()


def _call(folder, environment, function, args, kwargs):
    stand_in_clock.install()
    torch.set_num_threads(1)
    streams.thread.unfinished.clear()  # A planted fault leaves copies that nobody waited for.
    with (
        chdir(folder),
        patch.dict(os.environ, environment, clear=True),
        stand_in_atari.installed_if_asked(),
    ):
        return function(*args, **kwargs)


def as_ranks(remotes, *calls):
    """Each call, which takes no argument, as one rank. Returns its result or its exception."""
    futures = [
        remote.start(call, environment=variables)
        for remote, call, variables in zip(remotes, calls, rank_variables(len(calls)), strict=True)
    ]
    return [future.exception(PATIENCE) or future.result() for future in futures]
