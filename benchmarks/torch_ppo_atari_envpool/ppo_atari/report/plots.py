"""A run's charts, as SVG."""

import io
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, PercentFormatter

from ppo_atari.report.runs import Run
from ppo_atari.report.summary import phase_shares
from ppo_atari.results.records import RECENT_GAMES
from ppo_atari.results.sweep import Point, Sweep
from ppo_atari.util.text import counted, printable

_MOST_POINTS = 500
_MOST_NAMED_LINES = 10  # matplotlib has that many colours.
_FEWEST_GAMES = 5 * RECENT_GAMES  # A shorter curve shows the noise of its window, and no learning.
_STYLE = {
    "text.parse_math": False,  # Labels come from users' files.
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
    "axes.axisbelow": True,
    "legend.frameon": False,
}


@contextmanager
def chart(output: io.BytesIO, kind: str = "svg") -> Iterator[Axes]:
    """Axes in our style, which are saved when the block ends."""
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        figure = Figure(figsize=(5, 3), layout="constrained")
        yield figure.subplots()
        figure.savefig(output, format=kind, dpi=160)


def charts(run: Run) -> dict[str, bytes | None]:
    """By title. None where the run recorded nothing to draw."""
    drawings: dict[str, Callable[[Axes, Run], None]] = {
        "Rate over time": _rates,
        "Where the time went": _phases,
        "Utilisation": _utilisation,
    }
    if any(len(output.games) >= _FEWEST_GAMES for output in run.outputs):
        drawings["Learning curve"] = _scores
    found: dict[str, bytes | None] = {}
    for title, draw in drawings.items():
        with chart(svg := io.BytesIO()) as axes:
            draw(axes, run)
            if len(axes.lines) > 1 or (axes.lines and draw is _utilisation):
                _legend(axes)
        found[title] = svg.getvalue() if axes.has_data() else None
    return found


def _legend(axes: Axes) -> None:
    """Above the chart. Lines that are too many to tell apart get one colour for each kind."""
    if len(axes.lines) > _MOST_NAMED_LINES:
        kinds: dict[str, list[Line2D]] = defaultdict(list)
        for line in axes.lines:
            kinds[str(line.get_gid())].append(line)
        for number, (kind, lines) in enumerate(kinds.items()):
            for line in lines:
                line.set(color=f"C{number}", alpha=0.5, linewidth=0.8, marker="", label="_")
            lines[0].set_label(counted(len(lines), kind))
    axes.figure.legend(loc="outside upper center", ncols=4, fontsize="small")


def sweep_chart(sweep: Sweep) -> bytes:
    """A PNG: the network's share of the time by width, or else the rate by CPU budget."""
    by_width = bool(sweep.turning_points)
    lines: dict[str, list[tuple[int, float]]] = defaultdict(list)
    for point in sweep.measured:
        if point.network_width:
            lines[str(Point(point.num_envs, point.cpus))].append(
                (point.network_width, point.network_share or 0)
            )
        elif not by_width:
            lines[counted(point.num_envs, "env")].append((point.cpus, point.steps_per_second or 0))
    with chart(image := io.BytesIO(), "png") as axes:
        for label, line in lines.items():
            axes.plot(*zip(*line, strict=True), marker="o", label=label)
        axes.set_xticks(sorted({x for line in lines.values() for x, _ in line}))
        if by_width:
            axes.axhline(0.5, color="grey", linestyle=":")
            axes.set(xlabel="ResNet width", ylabel="time in the network", ylim=(0, 1.05))
            axes.yaxis.set_major_formatter(PercentFormatter(1))
        else:
            axes.set(xlabel="CPU budget", ylabel="steps/s", ylim=(0, None))
        if lines:
            axes.legend()
    return image.getvalue()


def _rates(axes: Axes, run: Run) -> None:
    times = [time for process in run.processes for time in process.times]
    timed = None not in times
    start = min(filter(None, times), default=0)
    for process in run.processes:
        seconds = [(time or start) - start for time in process.times]
        _line(axes, seconds if timed else range(len(seconds)), process.rates, process.label)
    axes.set(xlabel="seconds" if timed else "measurement", ylabel="steps/s")
    axes.set_ylim(0, 1.15 * max(run.rates, default=1))


def _phases(axes: Axes, run: Run) -> None:
    if shares := phase_shares(run):
        bars = axes.barh([printable(name)[:20] for name in shares], list(shares.values()))
        axes.bar_label(bars, [f"{share:.0%}" for share in shares.values()], padding=3)
        axes.invert_yaxis()
        axes.set(xlim=(0, 1.1), xlabel="share of the measured time")
        axes.xaxis.set_major_formatter(PercentFormatter(1))


def _utilisation(axes: Axes, run: Run) -> None:
    timed = all(reading.time for process in run.processes for reading in process.gpu)
    for process in run.processes:
        for device in sorted({reading.device for reading in process.gpu}):
            own = [reading for reading in process.gpu if reading.device == device]
            seconds = [(reading.time or 0) - (own[0].time or 0) for reading in own]
            loads = [reading.load for reading in own]
            _line(axes, seconds if timed else range(len(own)), loads, f"GPU {device}", "GPU")
        if output := process.output:
            budget = max(1, output.result.resources.cpu_budget)
            loads = [(one.cpu_seconds or 0) / one.seconds / budget for one in output.measured]
            _line(axes, output.measured_at, loads, f"CPUs {process.label}", "CPU budget")
    axes.set(xlabel="seconds" if timed else "reading", ylabel="busy", ylim=(0, 1.1))
    axes.yaxis.set_major_formatter(PercentFormatter(1))


def _scores(axes: Axes, run: Run) -> None:
    for process in run.processes:
        if process.output and process.output.games:
            games = process.output.games
            steps, scores = [game.step for game in games], [game.score for game in games]
            _line(axes, steps, running_mean(scores, RECENT_GAMES), process.label)
    axes.set(xlabel="steps", ylabel=f"mean of the last {RECENT_GAMES} games")
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))


def running_mean(values: Sequence[float], window: int) -> list[float]:
    sums = np.convolve(values, np.ones(window))[: len(values)]
    return list(sums / np.minimum(np.arange(1, len(values) + 1), window))


def _line(
    axes: Axes, xs: Sequence[float], ys: Sequence[float], label: str, kind: str = "process"
) -> None:
    if len(xs):
        parts = np.array_split(np.array([xs, ys], dtype=float), min(len(xs), _MOST_POINTS), axis=1)
        x, y = np.array([part.mean(axis=1) for part in parts]).T
        axes.plot(x, y, marker="." if len(x) < 60 else None, label=printable(label)[:20], gid=kind)
