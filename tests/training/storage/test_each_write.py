"""Whatever happens at any one of a run's writes, its folder tells the truth and can go on."""

import errno
import itertools
import json
import os
import random
import shutil
from contextlib import suppress
from functools import partial
from pathlib import Path
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cutting import AUTO, CONTENDED, around_each_write, files_of, is_killed, life
from ppo_atari import Refused, RunFailed
from ppo_atari.errors import Diverged
from ppo_atari.results.segments import read_segments
from ppo_atari.training.storage.checkpoint import load_checkpoint
from ppo_atari.util.writing import WriteFailed
from remote import as_ranks
from support import lines_in, result_in

pytestmark = [pytest.mark.toy_atari, pytest.mark.slow]

OUT = Path("out")
LONGER = {"resume": "out", "num_iterations": 5}


def whole_lines(name):
    path = OUT / name
    return path.read_bytes().split(b"\n")[:-1] if path.exists() else []


def saved_iterations():
    path = OUT / "checkpoint.pt"
    return load_checkpoint(path).counters.iterations if path.exists() else 0


def assert_whole(iterations, ranks=1):
    result, segments = result_in(OUT), read_segments(OUT)
    assert [line["iteration"] for line in lines_in(OUT)] == list(range(1, iterations + 1))
    assert (result["status"], result["steps"]) == ("ok", 16 * ranks * iterations)
    assert result["config"]["total_timesteps"] == result["steps"]
    assert result["self_check"]["checked"] == ["before", "after"]
    assert result["rates"] == len(segments[-1].iterations) > 0
    set_aside = sum(earlier["rates"] for earlier in result["earlier_rates"])
    assert result["rates"] + set_aside == sum(not line["warmup"] for line in lines_in(OUT))
    assert (OUT / "model.pt").exists()


@pytest.mark.parametrize(
    ("every", "last_check"), [(1, None), (2, None), (2, Diverged("it differs"))], ids=str
)
def test_a_kill_at_any_write_loses_nothing(every, last_check):
    """Every write is tried, each torn at another place."""
    generator = random.Random(f"{every} {last_check}")
    flags = AUTO | {"checkpoint_every": every}
    # A run that diverges differs from a valid one only in its last writes.
    for at_write in itertools.count(16 if last_check else 0):
        shutil.rmtree(OUT, ignore_errors=True)
        was_killed, torn = False, generator.uniform(0, 0.999)
        with suppress(Diverged):
            was_killed = is_killed(flags, at_write, torn, load=CONTENDED, last_check=last_check)
        if not was_killed:
            break
        saved = saved_iterations()
        kept = whole_lines("iterations.jsonl")[:saved]
        if any(json.loads(line)["diverged"] for line in whole_lines("parts.jsonl")):
            with pytest.raises(Refused, match="it differs"):
                life(flags)
            continue
        life(flags)
        assert_whole(3)
        assert len(kept) == saved
        assert whole_lines("iterations.jsonl")[:saved] == kept
        # The first iteration has no rate.
        assert result_in(OUT)["contention"]["contended"] or saved < 2
    assert at_write > 18


def test_a_killed_lengthening_on_another_host_leaves_the_run_as_it_was_or_is_finished_later():
    life(AUTO)
    OUT.rename("finished")
    before, lengths = result_in("finished"), []
    for at_write in itertools.count():
        shutil.rmtree(OUT, ignore_errors=True)
        shutil.copytree("finished", OUT)
        if not is_killed(LONGER, at_write, host="second"):
            break
        life({"resume": "out"})
        result = result_in(OUT)
        lengths.append(result["config"]["num_iterations"])
        assert_whole(lengths[-1])
        if lengths[-1] == 3:
            assert result == before
            continue
        assert result["earlier_lengths"] == [48]
        (earlier,) = result["earlier_rates"]
        assert earlier["conditions"]["hostname"] == "first"
        assert earlier["steps_per_second"] == before["steps_per_second"]
    assert lengths == sorted(lengths)
    assert set(lengths) == {3, 5}


@settings(max_examples=4)
@given(at_write=st.integers(0, 22))
def test_two_ranks_go_on_after_the_first_is_killed_at_a_write(simulators, at_write):
    shutil.rmtree(OUT, ignore_errors=True)
    flags = AUTO | {"checkpoint_every": 1}
    live = partial(life, flags)
    assert as_ranks(simulators, partial(is_killed, flags, at_write), live)[0] is True
    for _ in range(2):  # The second time it is finished.
        assert [type(checked) for checked in as_ranks(simulators, live, live)] == [list, list]
    assert_whole(3, ranks=2)


def test_without_locks_a_process_writes_nothing_once_a_later_one_has_begun(monkeypatch):
    def no_locks(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    def let_another_finish_it(number, write):
        write()
        if number == after_write:
            life(flags)
            left.update(files_of(OUT))

    monkeypatch.setattr("fcntl.flock", no_locks)
    flags, stops = AUTO | {"num_iterations": 2}, []
    for after_write in itertools.count():  # noqa: B007
        shutil.rmtree(OUT, ignore_errors=True)
        left = {}
        try:
            with around_each_write(let_another_finish_it):
                life(flags)
        except (Refused, RunFailed) as error:
            stops.append(str(error))
        if not left:
            break
        assert files_of(OUT) == left
        assert_whole(2)
    assert len(stops) >= after_write - 2  # At its last two writes the run is finished already.
    assert all("another process" in message for message in stops)


@pytest.mark.parametrize("stays_full", [False, True])
def test_a_full_disk_at_the_last_writes_gives_one_status(stays_full):
    def fail(number, write):
        if number == at_write or (stays_full and number > at_write):
            raise WriteFailed(errno.ENOSPC, "No space left on device", "a file")
        write()

    for at_write in itertools.count(14):  # noqa: B007
        shutil.rmtree(OUT, ignore_errors=True)
        try:
            with around_each_write(fail):
                life(AUTO)
            break
        except RunFailed as error:
            message = str(error)
        stored, of_the_parts = result_in(OUT), read_segments(OUT)[-1].result
        assert "No space left" in message
        assert stored["status"] == of_the_parts.status == ("running" if stays_full else "failed")
        assert stays_full or stored["error"] == of_the_parts.error == message
    assert at_write > 18


def test_a_checkpoint_and_all_that_it_builds_on_are_synced_before_it_replaces_the_last():
    synced, checkpoints = {}, []

    def note(descriptor):
        status = os.fstat(descriptor)
        synced[status.st_ino] = status.st_size

    def replace(draft, path, real=os.replace):
        if Path(path).name == "checkpoint.pt":
            checkpoints.append(path)
            for file in (Path(draft), *OUT.glob("*.jsonl")):
                assert synced.get(file.stat().st_ino) == file.stat().st_size, file
        synced.pop(Path(draft).stat().st_ino, None)  # The next draft may get this number.
        real(draft, path)

    with patch.multiple(os, fsync=note, replace=replace):
        life(AUTO | {"checkpoint_every": 1})
    assert len(checkpoints) == 4
