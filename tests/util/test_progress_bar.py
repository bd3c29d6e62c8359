import io

from ppo_atari.util.progress_bar import ProgressBar


def test_the_time_left_comes_from_the_iterations_after_the_warm_up(clock):
    stream = io.StringIO()
    bar = ProgressBar("iteration", 12, stream)
    for done, seconds in enumerate([0, 300, 60, 5, 5]):
        clock.skip(seconds)
        bar.show(done, "", is_warming_up=done <= 2)
    estimates = [line.partition(", ")[2] for line in stream.getvalue().splitlines()]
    assert estimates == ["", "", "", "0:00:45 left", "0:00:40 left"]
