"""Runs that end early, for tests of resuming."""

import itertools
import os
import platform
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest.mock import patch

import pytest

import ppo_atari
from ppo_atari.config import Config
from ppo_atari.host.contention import LoadMeter
from ppo_atari.results.records import Contention, SelfCheckOutcome
from ppo_atari.training.self_check.check import SelfCheck
from ppo_atari.util.writing import Log
from support import SHORT
from toys import cues

AUTO = SHORT | {"output_dir": "out", "auto_resume": True, "cpus": 1}
CONTENDED = Contention(cpus_used_by_others=1.0, contended=True, throttled_share=0.0)
QUIET = Contention(cpus_used_by_others=0.0, throttled_share=0.0)


class Cut(Exception):
    pass


def cut_short(after, envs=None, **changes):
    """A run of six iterations into out/, which fails as iteration `after` is recorded."""

    def watch(iteration):
        if iteration.iteration == after:
            raise Cut

    flags = {"num_iterations": 6, "checkpoint_every": 2, "output_dir": Path("out")}
    with pytest.raises(Cut):
        ppo_atari.train(Config(**SHORT | flags | changes), envs=envs, on_iteration=watch)


def files_of(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def life(flags, load=QUIET, last_check=None, host="first"):
    """One process, with a self-check that costs nothing. Returns the moments that it checked."""
    checked = []

    def check(_, moment):
        if moment == "after" and last_check:
            raise last_check
        checked.append(moment)

    def outcome(_):
        return SelfCheckOutcome(True, list(checked), {}, {})

    with ExitStack() as stack:
        stack.enter_context(patch.multiple(SelfCheck, run=check, outcome=outcome))
        stack.enter_context(patch.object(LoadMeter, "read", return_value=load))
        stack.enter_context(patch.object(platform, "node", return_value=host))
        ppo_atari.train(Config(**flags, self_check=True), envs=cues(2))
    return checked


@contextmanager
def around_each_write(act):
    """Each write becomes `act(number, write)`. An append takes the share of its bytes to write."""
    numbers, append, replace = itertools.count(), Log.append, os.replace

    def appending(log, records):
        if records:
            act(next(numbers), lambda share=1: append(log, records[: int(share * len(records))]))

    def replacing(*paths):
        act(next(numbers), lambda share=1: share == 1 and replace(*paths))

    with patch.object(Log, "append", appending), patch.object(os, "replace", replacing):
        yield


class Killed(BaseException):
    pass


def is_killed(flags, at_write, torn=0.5, **conditions):
    """A life of which only a share of that write reaches the disk, and nothing after it."""

    def act(number, write):
        if number < at_write:
            return write()
        if number == at_write:
            write(torn)
        raise Killed

    try:
        with around_each_write(act):
            life(flags, **conditions)
    except Killed:
        return True
    return False
