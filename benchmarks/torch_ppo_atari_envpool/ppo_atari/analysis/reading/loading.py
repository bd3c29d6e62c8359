"""Finding the runs in the folders that a user names, and loading each of them once."""

import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from itertools import chain
from pathlib import Path

from ppo_atari.analysis.reading import milabench_log
from ppo_atari.analysis.reading.milabench_log import LogHeader
from ppo_atari.analysis.reading.rows import Measurement, grouped
from ppo_atari.analysis.reading.run_files import (
    StoredRun,
    is_output_folder,
    output_folders_in,
    read_run,
    usual_output_folder,
)
from ppo_atari.analysis.reading.workload_names import OUR_NAME, is_selected
from ppo_atari.config.launch_protocol import unchanged_name
from ppo_atari.errors import Refused
from ppo_atari.results.older_runs import TORCHATARI
from ppo_atari.results.records import RESULT_FILE
from ppo_atari.util.progress_bar import ProgressBar
from ppo_atari.util.text import natural_order

_MANY_RUNS = 20


def load(paths: Sequence[Path], also: str | None = None) -> list[Measurement]:
    """Return the rows of all our runs in and below these folders, whatever their order.

    The runs of the benchmark that `also` names are included, even if it is another program's.
    """
    runs_by_place: dict[tuple[str, str], StoredRun] = {}
    for path in sorted(map(_as_folder, paths)):
        for run in _runs_below(path, also):
            runs_by_place.setdefault((os.path.realpath(run.folder), run.name), run)
    runs = [runs_by_place[place] for place in sorted(runs_by_place)]
    with_logs = [run for run in runs if run.logs]
    without_logs = [run for run in runs if not run.logs]

    rows: list[Measurement] = []
    already_read: set[str] = set()  # An output folder that a log names is no run of its own.
    for run in chain(_with_progress(with_logs), without_logs):
        run_rows = read_run(run, already_read)
        already_read.update(os.path.realpath(row.folder) for row in run_rows if row.folder)
        rows += run_rows
    return _without_copies(rows)


def load_run(path: Path, select: str | None = None) -> list[Measurement]:
    """Return the rows of the one run that this folder is. It may be another benchmark's."""
    folder = _as_folder(path)
    runs = [run for run in _runs_in(folder, select) if is_selected(run.name, select)]
    runs = runs or _logged_runs(folder)
    if len(runs) > 1 or (runs and not is_selected(runs[0].name, select)):
        names = ", ".join(run.name for run in runs)
        raise Refused(f"{folder} holds {names}: --select one of them")
    if runs:
        return undamaged(read_run(runs[0]))
    if (folder / RESULT_FILE).exists():
        return undamaged(read_run(StoredRun(folder, {})))
    if any(folder.glob("*.data")):
        raise Refused(f"{folder} holds the log of an install or a prepare phase: give a run's")
    raise Refused(f"{folder} holds no .data file and no {RESULT_FILE}: give a run's own folder")


def is_a_run(path: Path) -> bool:
    """Tell whether the path is one run's own folder, and not a folder above runs."""
    folder = _as_folder(path)
    return any(folder.glob("*.data")) or (folder / RESULT_FILE).exists()


def undamaged(rows: list[Measurement]) -> list[Measurement]:
    """Return the rows, or refuse them if a file of theirs could not be read."""
    for row in rows:
        if row.ending == "damaged":
            raise Refused(row.failure)
    return rows


def _without_copies(rows: list[Measurement]) -> list[Measurement]:
    """Two runs that have a process in common are copies of one. The most complete counts."""

    def run_of(row: Measurement) -> tuple[Path, str]:
        return row.run, row.benchmark

    def fingerprint(row: Measurement) -> object:
        process = (row.host, row.uuid, row.name, row.process, row.started or row.run)
        seed = row.flags.seed if row.flags else None
        return *process, row.workload, seed, row.failure, *row.rates

    last_rows = [row for row in rows if row.is_last]
    completeness = {}
    for run, run_rows in grouped(last_rows, run_of).items():
        succeeded = sum(not row.failure for row in run_rows)
        completeness[run] = succeeded, len(run_rows), sum(row.steps for row in run_rows), run
    copies = set()
    for same_process in grouped(last_rows, fingerprint).values():
        runs = {run_of(row) for row in same_process}
        copies.update(runs - {max(runs, key=completeness.__getitem__)})
    return [row for row in rows if run_of(row) not in copies]


def _with_progress(runs: list[StoredRun]) -> Iterator[StoredRun]:
    if len(runs) < _MANY_RUNS:
        yield from runs
        return
    with closing(ProgressBar("run", len(runs), sys.stderr)) as bar:
        for done, run in enumerate(runs, start=1):
            yield run
            bar.show(done, "reading")


def _as_folder(path: Path) -> Path:
    folder = path.parent if path.name == RESULT_FILE else path
    if not os.path.isdir(folder):  # noqa: PTH112  (Path's raises without permission.)
        raise Refused(f"{path} is not a folder: give a run folder, or a train output folder")
    return folder


def _runs_below(top: Path, also: str | None) -> list[StoredRun]:
    runs = [run for folder in folders_below(top) for run in _runs_in(folder, also)]
    if not runs:
        wanted = also or "this benchmark"
        raise Refused(f"{top} holds no run of {wanted}: give run folders, or a folder above them")
    return runs


def folders_below(top: Path) -> Iterator[Path]:
    def refuse(error: OSError) -> None:
        raise Refused(f"{error.filename} cannot be searched for runs: {error.strerror}")

    seen: set[str] = set()
    for name, subfolders, files in os.walk(top, onerror=refuse, followlinks=True):
        real_path = os.path.realpath(name)
        if real_path in seen or "pyvenv.cfg" in files:
            subfolders.clear()
            continue
        seen.add(real_path)
        subfolders[:] = sorted(set(subfolders) - {"lost+found"})
        yield Path(name)


def _runs_in(folder: Path, also: str | None) -> list[StoredRun]:
    logged = _logged_runs(folder)
    wanted = [run for run in logged if _is_ours(run) or (also and is_selected(run.name, also))]
    if not wanted and output_folders_in(folder):
        return [StoredRun(folder, {})]
    return wanted


def _logged_runs(folder: Path) -> list[StoredRun]:
    # A copy through macOS leaves ._ files.
    logs = [path for path in folder.glob("*.data") if not path.name.startswith("._")]
    logs.sort(key=lambda path: natural_order(path.name))
    with suppress(Refused):
        if logs and milabench_log.is_another_phase(logs[0]):
            return []
    entries_by_name: dict[str, dict[Path, LogHeader]] = {}
    for path in logs:
        entry = _entry_of(path)
        entries_by_name.setdefault(unchanged_name(entry.name), {})[path] = entry
    return [StoredRun(folder, entries_by_name[name]) for name in sorted(entries_by_name)]


def _entry_of(path: Path) -> LogHeader:
    """A log is named after its tag, which is all that is known of one that cannot be read."""
    with suppress(Refused):
        entry = milabench_log.read_entry(path)
        if entry:
            return entry
    tag = path.stem.split(".")
    sibling = re.fullmatch(r"D([0-9]+)", tag[-1])
    return LogHeader(tag[0], tag, sibling[1] if sibling else None)


def _is_ours(run: StoredRun) -> bool:
    """A suite may have given our entry another name. Our output folders then tell."""
    if run.name.startswith((OUR_NAME, TORCHATARI)):
        return True
    outputs = [usual_output_folder(run.folder, entry) for entry in run.logs.values()]
    return any(map(is_output_folder, outputs))
