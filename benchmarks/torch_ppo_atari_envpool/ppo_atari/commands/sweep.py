"""`ppo-atari sweep`."""

import io
import sys
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Any

from .. import flags, games, paths, sweeping
from ..config import Config, override
from ..errors import Refused, RunFailed
from ..host.cpus import find_budget
from ..options import Count, Options, Range, flag
from ..progress import ProgressBar
from ..reading import Maybe, check, check_version, read_json
from ..results import SCHEMA
from ..signals import stop_on_signals
from ..storage import json_text, write_json, write_whole
from ..sweeping import Point
from ..text import counted, figure, printable, table

SWEEP_FILE, PLOT_FILE = "sweep.json", "sweep.png"

_LENGTH = {"num_iterations": 13}
_POINT = {"num_envs": int, "cpus": int, "status": str, "steps_per_second": Maybe(float)}
_STORED = {"flags": [str], "points": [_POINT | {"std_percent": Maybe(float)}]}


@dataclass(frozen=True)
class SweepOptions(Options):
    """Measure a grid of env counts and CPU budgets. Other flags go to `train`.

    A point has 13 iterations unless they say otherwise. Repeat the command to continue a sweep.
    """

    num_envs: tuple[Count, ...] = ()
    """Env counts. Left out: 1, 4 and 16 for each CPU of the budget."""
    cpus: tuple[Annotated[int, Range(1, 4096)], ...] = ()
    """CPU budgets. Left out: the powers of two up to the budget, and the budget."""
    output_dir: Path | None = None
    """Where the points, sweep.json and sweep.png go. Left out: a folder under runs/."""
    json: bool = False
    """Print JSON."""


def run(words: Sequence[str]) -> None:
    flags.show_help_if_asked(SweepOptions, words, "ppo-atari sweep")
    typed: list[str] = []
    options = SweepOptions(**flags.read(SweepOptions, words, others=typed))
    given = override(_LENGTH, flags.read(Config, typed))
    for name in {"resume", "envs_per_cpu"} & set(given):
        raise Refused(f"{flag(name)} does not apply to a sweep: drop it")
    games.resolve(Config(**given).env_id)
    points = sweeping.grid(options.num_envs, options.cpus, find_budget().count)
    settings = sorted(flags.to_words(given))
    folder = options.output_dir or _unfinished(settings, points)
    folder = folder or paths.new_folder(paths.default_parent("runs"), "sweep", "--output-dir")
    paths.make_folder(folder, "--output-dir")
    paths.check_writable(folder / SWEEP_FILE, "--output-dir")
    points = _with_stored(points, settings, folder)

    def save() -> dict[str, Any]:
        named = {"best": sweeping.best(points), "smallest_budget": sweeping.enough(points)}
        content = {"schema": SCHEMA, "flags": settings, "points": [vars(one) for one in points]}
        content |= {name: point and vars(point) for name, point in named.items()}
        write_json(folder / SWEEP_FILE, content)
        return content

    content = save()
    with stop_on_signals() as stop, closing(ProgressBar("point", len(points), sys.stderr)) as bar:
        bar.say(f"Writing to {folder}. If this is interrupted, the same command continues it.")
        for done, point in enumerate(points):
            if point.status != "ok":
                stop.check()
                bar.show(done, f"measuring {_name(point)}", always=True)
                sweeping.measure(point, given, folder, stop)
                content = save()
        bar.show(len(points), "done")
    _plot(points, folder / PLOT_FILE)
    print(json_text(content, indent=2) if options.json else _text(points, folder))
    if sweeping.best(points) is None:
        raise RunFailed(f"every point failed, the first with: {points[0].error}")


def _read(path: Path) -> tuple[list[str], list[Point]]:
    content = read_json(path)
    check(content, {"schema": int}, path)
    check_version(content["schema"], SCHEMA, path)
    check(content, _STORED, path)
    names = [field.name for field in fields(Point)]
    return content["flags"], [Point(*map(point.get, names)) for point in content["points"]]


def _unfinished(settings: list[str], points: list[Point]) -> Path | None:
    """The newest sweep of the same grid and flags that has points left."""
    for path in sorted(paths.default_parent("runs").glob(f"sweep.*/{SWEEP_FILE}"), reverse=True):
        with suppress(Refused):
            its_settings, its_points = _read(path)
            same = its_settings == settings and set(map(_name, its_points)) == set(
                map(_name, points)
            )
            if same and any(point.status == "waiting" for point in its_points):
                return path.parent
    return None


def _with_stored(points: list[Point], settings: list[str], folder: Path) -> list[Point]:
    if not (folder / SWEEP_FILE).exists():
        return points
    its_settings, stored = _read(folder / SWEEP_FILE)
    if its_settings != settings:
        raise Refused(
            f"--output-dir {folder} holds a sweep with other flags ({' '.join(its_settings)}): "
            "give those, or choose another folder"
        )
    by_place = {(point.num_envs, point.cpus): point for point in [*points, *stored]}
    return [by_place[place] for place in sorted(by_place)]


def _name(point: Point) -> str:
    return f"{counted(point.num_envs, 'env')} on {counted(point.cpus, 'CPU')}"


def _text(points: list[Point], folder: Path) -> str:
    rows = [["envs", "CPUs", "steps/s", "std%", "status"]] + [
        [str(p.num_envs), str(p.cpus), figure(p.steps_per_second), figure(p.std_percent), p.status]
        for p in points
    ]
    lines = [
        f"{_name(point)} failed: {point.error}" for point in points if point.status == "failed"
    ]
    if (best := sweeping.best(points)) and (enough := sweeping.enough(points)):
        lines += [
            f"The best rate is {figure(best.steps_per_second)} steps/s, with {_name(best)}.",
            f"The smallest budget within 5% of it is {counted(enough.cpus, 'CPU')}: "
            f"{figure(enough.steps_per_second)} steps/s with {counted(enough.num_envs, 'env')}.",
        ]
    return "\n".join(
        [table(rows, left=0), "", *map(printable, [*lines, f"Plot: {folder / PLOT_FILE}"])]
    )


def _plot(points: list[Point], path: Path) -> None:
    from ..report.plots import chart

    with chart(image := io.BytesIO(), "png") as axes:
        for envs in sorted({point.num_envs for point in points if point.status == "ok"}):
            line = [point for point in points if point.num_envs == envs and point.status == "ok"]
            rates = [point.steps_per_second or 0 for point in line]
            axes.plot([point.cpus for point in line], rates, marker="o", label=counted(envs, "env"))
        axes.set(xlabel="CPU budget", ylabel="steps/s", ylim=(0, None))
        axes.set_xticks(sorted({point.cpus for point in points}))
        if axes.lines:
            axes.legend()
    write_whole(path, image.getvalue())
