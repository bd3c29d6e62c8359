import pytest

from perf import gpu, tables
from perf.suites import OURS
from perf.timing import Work, time_trainer
from ppo_atari import RunFailed

TINY = Work(envs=1, minibatches=1, measured=2, steps=4)


@pytest.mark.parametrize(
    ("now", "shown"),
    [([110, 111, 112], "+11.0% *"), ([100, 111, 112], "+11.0%"), ([103, 104, 105], "+4.0%")],
)
def test_a_change_is_marked_if_it_is_over_5_percent_and_beyond_the_noise(now, shown):
    text = tables.render({"ms": {"update": now}}, {"ms": {"update": [99, 100, 101]}})
    assert text.splitlines()[1].endswith(shown)


@pytest.mark.parametrize(
    "command", [OURS, ["-m", "perf.trainers.torch_rl"]], ids=["ours", "TorchRL"]
)
def test_a_contender_is_timed_from_outside(command):
    assert time_trainer(command, TINY).steps_per_second > 0


def test_a_contender_that_fails_gives_no_figure():
    with pytest.raises(RunFailed, match="ended after 0 iterations"):
        time_trainer(["-c", "pass"], TINY)


def test_the_gpu_table_relates_each_column_to_the_reference_and_to_e():
    rows = gpu.render({"reference": [100], "fast": [300], "both": [], "E": [500]}).splitlines()
    assert rows[3].split()[-4:] == ["1.00", "3.00", "-", "5.00"]
    assert rows[4].split()[-4:] == ["20%", "60%", "-", "100%"]
