"""Whatever ends a run from outside saves its work. Whatever happens to the console ends nothing."""

import itertools
import os
import pty
import shutil
import signal
import sys
import threading
from functools import partial
from pathlib import Path

import pytest

import ppo_atari
import stand_in_clock
from children import rank_variables
from ppo_atari.config import Config
from ppo_atari.errors import RunFailed
from ppo_atari.training.storage.checkpoint import load_checkpoint
from support import ENDLESS, FORMAT_1, SHORT, has_iterations, lines_in, result_in, words
from toys import cues

pytestmark = pytest.mark.toy_atari

SAVED_ONLY_AT_THE_END = ENDLESS | {"checkpoint_every": 1000, "output_dir": "out", "cpus": 1}


def saved_iterations(folder="out"):
    return load_checkpoint(Path(folder, "checkpoint.pt")).counters.iterations


@pytest.mark.parametrize("name", ["SIGUSR1", "SIGUSR2", "SIGHUP", "SIGQUIT", "SIGXCPU"])
def test_the_signals_of_schedulers_and_terminals_act_as_sigterm(fork, name):
    number = signal.Signals[name]
    child = fork(
        "train", *words(SAVED_ONLY_AT_THE_END), first=partial(signal.signal, number, signal.SIG_DFL)
    )
    child.until(lambda: has_iterations("out", 2))
    child.signal(number)
    assert child.wait() == 128 + number
    assert result_in("out")["error"] == f"interrupted by {name}"
    assert saved_iterations() == len(lines_in("out"))


def test_a_signal_that_was_ignored_at_the_start_stays_ignored(fork):
    child = fork(
        "train",
        *words(SAVED_ONLY_AT_THE_END),
        first=partial(signal.signal, signal.SIGHUP, signal.SIG_IGN),
    )
    child.until(lambda: has_iterations("out", 1))
    child.signal(signal.SIGHUP)
    child.signal(signal.SIGTERM)
    assert child.wait() == 143


def test_a_rank_that_waits_alone_says_so_and_heeds_a_signal(fork):
    child = fork(
        "train", *words(SHORT), variables=rank_variables(2)[0], first=stand_in_clock.remove
    )
    child.until(lambda: "Waiting for all 2 ranks to meet at 127.0.0.1" in child.output)
    child.signal(signal.SIGTERM)
    assert child.wait() == 143


def test_a_signal_saves_and_ends_a_rank_whose_peer_has_stopped(fork):
    first, second = (
        fork("train", *words(SAVED_ONLY_AT_THE_END), variables=own, first=stand_in_clock.remove)
        for own in rank_variables(2)
    )
    first.until(lambda: has_iterations("out", 2))
    second.signal(signal.SIGSTOP)
    first.until(lambda: "Waiting for another rank" in first.output)
    first.signal(signal.SIGTERM)
    assert first.wait() == 143
    assert result_in("out")["status"] == "interrupted"
    assert saved_iterations() == len(lines_in("out"))


def break_the_console(how):
    if how == "closed":
        sys.stdout = sys.stderr = None
        os.closerange(0, 3)
        return
    if how == "ASCII":
        sys.stdout.reconfigure(encoding="ascii", errors="strict")
        return
    if how == "full disk":
        ours = os.open("/dev/full", os.O_WRONLY)
    else:
        theirs, ours = os.pipe() if how == "closed pipe" else pty.openpty()
        os.close(theirs)
    for descriptor in (1, 2):
        os.dup2(ours, descriptor)


@pytest.mark.parametrize("how", ["closed pipe", "full disk", "hung-up terminal", "closed", "ASCII"])
def test_no_trouble_with_the_console_ends_training(fork, how):
    flags = words(SHORT, env_id="breakout", output_dir="résultat", cpus=1)
    fork("train", *flags, first=partial(break_the_console, how)).succeeds()
    assert result_in("résultat")["status"] == "ok"


def test_a_report_that_cannot_be_printed_fails(fork):
    assert (
        fork("report", FORMAT_1 / "run", first=partial(break_the_console, "full disk")).wait() == 1
    )


@pytest.mark.parametrize("moment", [1, 3], ids=["early", "at the last iteration"])
@pytest.mark.parametrize("loss", ["removed", "moved", "emptied"])
def test_a_run_whose_files_are_gone_fails_and_writes_over_nobodys(monkeypatch, loss, moment):
    monkeypatch.setattr("fcntl.flock", lambda *_: None)  # As on some cluster file systems.
    flags, second = SHORT | {"output_dir": "out", "checkpoint_every": 1}, {}

    def interfere(iteration):
        if iteration.iteration == moment:
            if loss == "emptied":
                list(map(Path.unlink, Path("out").iterdir()))
            else:
                shutil.rmtree("out") if loss == "removed" else Path("out").rename("moved")
            ppo_atari.train(Config(**flags, seed=2), envs=cues(2))
            second.update({path: path.read_bytes() for path in Path("out").iterdir()})

    with pytest.raises(RunFailed, match=r"removed or moved|cannot be written"):
        ppo_atari.train(Config(**flags), envs=cues(2), on_iteration=interfere)
    assert {path: path.read_bytes() for path in Path("out").iterdir()} == second
    if loss == "moved":
        assert (result_in("moved")["status"], saved_iterations("moved")) == ("failed", moment)


@pytest.mark.parametrize("nth", [0, 1, 2])
def test_a_thread_that_cannot_start_gives_a_message_and_leaves_none_behind(run, monkeypatch, nth):
    start, before = threading.Thread.start, set(threading.enumerate())
    calls = itertools.count()

    def start_unless_too_many(thread):
        if next(calls) >= nth:
            raise RuntimeError("can't start new thread")
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", start_unless_too_many)
    assert "a thread could not be started" in run("train", *words(SHORT, cpus=3), status=1).err
    assert set(threading.enumerate()) == before
