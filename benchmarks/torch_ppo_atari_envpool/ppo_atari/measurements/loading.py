"""Finding runs in folders, and reading each of their processes into rows."""

import os
import re
import sys
from collections import Counter
from collections.abc import Container, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from ppo_atari.config import command_line
from ppo_atari.config.flags import Needs, Role, TrainingFlags, as_stored, flags_marked
from ppo_atari.config.options import flag
from ppo_atari.errors import STOP_SIGNALS, Refused
from ppo_atari.measurements import milabench_log
from ppo_atari.measurements.milabench_log import DataLog, Entry
from ppo_atari.measurements.rows import Measurement, Workload, grouped
from ppo_atari.results.output_folder import LoggedIteration, read_log
from ppo_atari.results.parts import read_stretches
from ppo_atari.results.records import (
    ITERATIONS_FILE,
    PARTS_FILE,
    RESULT_FILE,
    Energy,
    Machine,
    Resources,
    StoredResult,
)
from ppo_atari.runtime.launch_protocol import unchanged_name
from ppo_atari.util.records import parsed
from ppo_atari.util.text import ProgressBar, natural_order

OUR_NAME, RETIRED_NAME = "torch_ppo_atari_envpool", "torchatari"
TRAIN = "train"  # In place of a benchmark and a launcher, which an output folder doesn't name.
_SIBLING = re.compile(r"D[0-9]+")
_MANY_RUNS = 20
_WORKLOAD_FLAGS, _SWITCHES = flags_marked(Role.WORKLOAD), flags_marked(Needs.FAST_ENGINE)


class _Run(NamedTuple):
    folder: Path
    logs: dict[Path, Entry]
    """Those of one benchmark. An output folder of `train` has none."""


def load(paths: Sequence[Path], select: str | None = None) -> list[Measurement]:
    """The rows of all our runs in and below these folders, each once. A damaged one has failed."""
    runs: dict[tuple[str, str], _Run] = {}
    for path in map(_as_folder, paths):
        if not (found := [run for folder in _below(path) for run in _runs_in(folder, select)]):
            advice = "give run folders, or a folder above them"
            advice = "correct --select, or the path" if select else advice
            raise Refused(f"{path} holds no run of {select or 'this benchmark'}: {advice}")
        for run in found:
            runs.setdefault((os.path.realpath(run.folder), _name_of(run)), run)

    logged, outputs = (
        [runs[x] for x in sorted(runs) if bool(runs[x].logs) is y] for y in (True, False)
    )
    rows = [row for run in _with_progress(logged) for row in _rows_of(run)]
    # An output folder that a log names is no run of its own.
    claimed = {os.path.realpath(row.folder) for row in rows if row.folder}
    for run in outputs:
        rows += (own := _rows_of(run, claimed))
        claimed |= {os.path.realpath(row.folder) for row in own if row.folder}
    return _without_copies(rows)


def _without_copies(rows: list[Measurement]) -> list[Measurement]:
    """A copy of a run's folder is no repeat. The fullest copy counts."""

    def fingerprint(row: Measurement) -> object:
        process = row.host, row.uuid, row.name, row.process, row.started or row.run
        return *process, row.workload, row.flags and row.flags.seed, row.failure, *row.rates

    sizes = Counter(row.run for row in rows)
    kept = {max(own, key=lambda row: sizes[row.run]) for own in grouped(rows, fingerprint).values()}
    return [row for row in rows if row in kept]


def _with_progress(runs: list[_Run]) -> Iterator[_Run]:
    if len(runs) < _MANY_RUNS:
        yield from runs
        return
    with closing(ProgressBar("run", len(runs), sys.stderr)) as bar:
        for done, run in enumerate(runs, start=1):
            yield run
            bar.show(done, "reading")


def load_run(path: Path, select: str | None = None) -> list[Measurement]:
    """The rows of the one run that this folder is. It may be another benchmark's."""
    folder = _as_folder(path)
    runs = _runs_in(folder, select) or _logged_runs(folder)
    if len(runs) > 1 or (select and runs and _name_of(runs[0]) not in _meant_by(select)):
        raise Refused(f"{folder} holds {', '.join(map(_name_of, runs))}: --select one of them")
    if not (runs or (folder / RESULT_FILE).exists()):
        raise _no_run(folder)
    return undamaged(_rows_of(runs[0] if runs else _Run(folder, {})))


def undamaged(rows: list[Measurement]) -> list[Measurement]:
    for row in rows:
        if row.ending == "damaged":
            raise Refused(row.failure)
    return rows


def _as_folder(path: Path) -> Path:
    folder = path.parent if path.name == RESULT_FILE else path
    if not os.path.isdir(folder):  # noqa: PTH112  (Path's raises without permission.)
        raise Refused(f"{path} is not a folder: give a run folder, or a train output folder")
    return folder


def _below(top: Path) -> Iterator[Path]:
    def unreadable(error: OSError) -> None:
        raise Refused(f"{error.filename} cannot be searched for runs: {error.strerror}")

    seen: set[str] = set()
    for name, subfolders, files in os.walk(top, onerror=unreadable, followlinks=True):
        if (real := os.path.realpath(name)) in seen or "pyvenv.cfg" in files:
            subfolders.clear()
            continue
        seen.add(real)
        subfolders[:] = sorted(x for x in subfolders if x[0] != "." and x != "lost+found")
        yield Path(name)


def _runs_in(folder: Path, select: str | None) -> list[_Run]:
    logged = _logged_runs(folder)
    if select:
        return [run for run in logged if _name_of(run) in _meant_by(select)]
    ours = [run for run in logged if _is_ours(run)]
    return ours or [_Run(folder, {})] * bool(_output_folders(folder))


def _logged_runs(folder: Path) -> list[_Run]:
    # A copy through macOS leaves ._ files.
    names = sorted((x.name for x in folder.glob("*.data") if x.name[:2] != "._"), key=natural_order)
    with suppress(Refused):
        if names and milabench_log.is_another_phase(folder / names[0]):
            return []
    entries = {folder / name: _entry_of(folder / name) for name in names}
    by_name = grouped(entries.items(), lambda item: unchanged_name(item[1].name))
    return [_Run(folder, dict(by_name[name])) for name in sorted(by_name)]


def _entry_of(path: Path) -> Entry:
    """If the log is cut or damaged before its config event, its name says whose it is."""
    with suppress(Refused):
        if entry := milabench_log.read_entry(path):
            return entry
    name = re.sub(r"(\.[RD]?[0-9]+)+$", "", path.stem)
    tag = [name, *path.stem.removeprefix(name).split(".")[1:]]
    return Entry(name, tag, tag[-1][1:] if _SIBLING.fullmatch(tag[-1]) else None)


def _name_of(run: _Run) -> str:
    return next((unchanged_name(entry.name) for entry in run.logs.values()), TRAIN)


def _meant_by(select: str) -> tuple[str, str]:
    """A workload's short name works too."""
    return unchanged_name(select), f"{OUR_NAME}-{select}"


def _is_ours(run: _Run) -> bool:
    """A suite may have given our entry another name. Our output folders then tell."""
    outputs = (_usual_output(run.folder, entry) for entry in run.logs.values())
    return _name_of(run).startswith((OUR_NAME, RETIRED_NAME)) or any(map(_is_output, outputs))


def _usual_output(folder: Path, entry: Entry) -> Path:
    name = unchanged_name(entry.name) + ("" if entry.repeat is None else f".R{entry.repeat}")
    return folder / name / ("" if entry.device is None else f"D{entry.device}")


def _output_folders(folder: Path) -> list[Path]:
    if _is_output(folder):
        return [folder]
    return sorted(filter(_is_output, folder.glob("D*")), key=lambda x: natural_order(x.name))


def _is_output(folder: Path) -> bool:
    """Other programs write a result.json too."""
    with suppress(OSError, ValueError):
        if (folder / ITERATIONS_FILE).exists() or (folder / PARTS_FILE).exists():
            return True
        with (folder / RESULT_FILE).open("rb") as file:
            return b'"num_minibatches"' in file.read(10_000)
    return False


def _no_run(folder: Path) -> Refused:
    if any(folder.glob("*.data")):
        return Refused(f"{folder} holds the log of an install or a prepare phase: give a run's")
    inside = (run.folder for one in _below(folder) for run in _runs_in(one, None) if run.logs)
    newest = max([*inside] or _outputs_inside(folder), key=os.path.getmtime, default=None)
    advice = f"the newest run inside it is {newest}" if newest else "give a run's own folder"
    return Refused(f"{folder} holds no .data file and no {RESULT_FILE}: {advice}")


def _outputs_inside(folder: Path) -> list[Path]:
    return [file.parent for file in folder.glob(f"*/{RESULT_FILE}")]


# One run's files, to rows.


def _rows_of(run: _Run, claimed: Container[str] = ()) -> list[Measurement]:
    rows = [row for path, entry in run.logs.items() for row in _from_log(path, entry)]
    rows += _without_a_log(run, rows)
    for folder in () if run.logs else _output_folders(run.folder) or [run.folder]:
        if os.path.realpath(folder) not in claimed:
            process = "0" if folder == run.folder else folder.name
            blank = _blank(run.folder, Entry(TRAIN, [TRAIN, process], process.lstrip("D"), TRAIN))
            rows += _from_output(blank, folder)
    # A process that failed early is known by its siblings.
    known: dict[str, Any] = {
        name: next(filter(None, (getattr(row, name) for row in rows)), None)
        for name in ("host", "workload", "started")
    }
    return [
        replace(row, **{name: known[name] for name in known if getattr(row, name) is None})
        for row in rows
    ]


def _without_a_log(run: _Run, logged: list[Measurement]) -> list[Measurement]:
    """Processes of which only the output folder is left. They must not drop out unseen."""
    found, claimed = [], {row.folder for row in logged}
    for parent in sorted(run.folder.iterdir()) if logged else ():
        if named := re.fullmatch(rf"{re.escape(_name_of(run))}(?:\.R([0-9]+))?", parent.name):
            for folder in (x for x in _output_folders(parent) if x not in claimed):
                process = ".".join(folder.relative_to(run.folder).parts)
                device = folder.name[1:] if folder != parent else None
                entry = Entry(logged[0].name, process.split("."), device, logged[0].launcher)
                row = _from_output(_blank(run.folder, entry), folder)[-1]
                ending: Any = {"failure": "its .data file is missing", "ending": "incomplete"}
                found.append(replace(row, repeat=int(named[1] or 0), **ending))
    return found


def _blank(folder: Path, entry: Entry) -> Measurement:
    return Measurement(
        run=folder,
        name=entry.name,
        launcher=entry.launcher,
        process=".".join(entry.tag[1:]) or entry.name,
        repeat=entry.repeat or 0,
        host=entry.hostname,
        device=None if entry.device is None else str(entry.device),
        gives_rates="nolog" not in entry.tag,
        result=StoredResult(config={}, resources=Resources(cpu_budget=0, device="", world_size=1)),
    )


def _from_output(blank: Measurement, folder: Path) -> list[Measurement]:
    try:
        stretches = read_stretches(folder)
        logged = [x for x in read_log(folder / ITERATIONS_FILE, LoggedIteration) if not x.warmup]
        rows = []
        for result, variables, after, last in stretches:
            flags = as_stored(TrainingFlags.from_stored(result.config, folder / RESULT_FILE))
            own = [one for one in logged if after < max(1, one.iteration) <= last]
            row = replace(blank, folder=folder, result=result, iterations=own, flags=flags)
            rows.append(_identified(replace(row, is_last=False, variables=variables), flags))
    except Refused as refusal:
        return [replace(blank, folder=folder, failure=str(refusal), ending="damaged")]
    return [*rows[:-1], _with_its_ending(replace(rows[-1], is_last=True))]


def _identified(row: Measurement, flags: TrainingFlags) -> Measurement:
    result = row.result
    work = {name: getattr(flags, name) for name in _WORKLOAD_FLAGS} | {"world_size": row.ranks}
    if flags.network == "custom":
        work["network"] = f"custom ({result.flop_per_step} FLOP a step)"
    switches = (flag(name) for name in _SWITCHES if getattr(flags, name) is True)
    started = row.started
    with suppress(ValueError, OverflowError):
        started = datetime.fromisoformat(result.started_at or "").astimezone(UTC)
    return replace(
        row,
        host=result.machine.hostname or row.host,
        uuid=" ".join(gpu.uuid for gpu in result.gpus[: row.ranks]) or None,
        started=started,
        workload=Workload.of(work, " ".join([flags.engine, *switches]) if row.folder else None),
    )


def _with_its_ending(row: Measurement) -> Measurement:
    status, cause = row.result.status, row.result.error or "no cause given"
    if status == "ok" and len(row.iterations) < row.result.rates:
        cause = f"its {ITERATIONS_FILE} has {len(row.iterations)} of {row.result.rates} rates"
        return replace(row, failure=cause, ending="incomplete")
    if status == "ok":
        return row if row.iterations else replace(row, failure="it gave no rate", ending="failed")
    if status == "running":
        cause = "its result says running: it was killed, or has not finished"
        return replace(row, failure=cause, ending="failed")
    cause = cause if cause.startswith(status) else f"{status}: {cause}"
    return replace(row, failure=cause, ending=status)


def _from_log(path: Path, entry: Entry) -> list[Measurement]:
    blank, output = _blank(path.parent, entry), _usual_output(path.parent, entry)
    try:
        data = milabench_log.read_data_log(path)
        logged = _as_logged(blank, data)
    except Refused as refusal:
        known = _from_output(blank, output)[-1] if _is_output(output) else blank
        return [replace(known, failure=str(refusal), ending="damaged")]
    output = path.parent / data.output_dir if data.output_dir else output
    if not (blank.gives_rates and _is_output(output)):
        if data.output_dir and blank.gives_rates:
            missing = f"its {data.output_dir}/{RESULT_FILE} is missing"
            logged = replace(logged, workload=None, failure=missing, ending="incomplete")
        return [_with_its_energy(_with_the_logs_ending(logged, data), data)]
    *earlier, row = _from_output(replace(logged, workload=None, iterations=[]), output)
    if row.ending != "damaged":
        versions = logged.result.versions | row.result.versions
        row = replace(row, result=replace(row.result, versions=versions))
        row = _with_its_energy(_with_the_logs_ending(row, data), data)
    return [*earlier, row]


def _as_logged(blank: Measurement, data: DataLog) -> Measurement:
    """All that milabench itself records, which is all that there is of `torchatari`."""
    listed = _dig(data.meta, "accelerators", "gpus")
    gpus = listed if isinstance(listed, dict) else {}
    own = [key for key, gpu in gpus.items() if blank.device in (key, str(_dig(gpu, "device")))]
    machine = {
        "hostname": _dig(data.meta, "os", "nodename") or blank.host,
        "cpu": _dig(data.meta, "cpu", "brand"),
        "logical_cpus": _dig(data.meta, "cpu", "count"),
        "accelerator": _dig(gpus, next(iter([*own, *gpus]), ""), "product"),
    }
    versions = {
        "torch": _dig(data.meta, "pytorch", "torch"),
        "milabench": _dig(data.meta, "milabench", "tag"),
        "driver": _dig(data.meta, "accelerators", "system", "DRIVER_VERSION"),
    }
    result = replace(
        blank.result,
        machine=parsed(machine, Machine, f"the log of {blank.process}"),
        versions={name: str(number) for name, number in versions.items() if number is not None},
    )
    flags = _retired_flags(data) if blank.name.startswith(RETIRED_NAME) else None
    steps = (flags.num_envs or 1) * flags.num_steps if flags else 1
    row = replace(
        blank,
        host=result.machine.hostname,
        started=datetime.fromtimestamp(data.started, UTC) if data.started else None,
        # A run that recorded no flags compares only with others of its name.
        workload=Workload.of({"benchmark": blank.name}, None) if data.rates else None,
        flags=flags,
        result=result,
        log=data,
        iterations=[LoggedIteration(steps, steps / rate, warmup=False) for rate in data.rates],
    )
    row = _identified(row, flags) if flags else row
    return replace(row, uuid=next((key for key in own if key.startswith("GPU-")), None))


def _retired_flags(data: DataLog) -> TrainingFlags | None:
    with suppress(Refused):
        given = command_line.read(TrainingFlags, data.command or [], others=[])
        # It left TF32 on for convolutions, as torch does.
        return as_stored(replace(TrainingFlags(precision="tf32"), **given))
    return None


def _dig(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _with_the_logs_ending(row: Measurement, data: DataLog) -> Measurement:
    """milabench's rule, except that a log without an end fails, where milabench leaves it out."""
    status = data.return_code
    if not data.has_ended:
        failure = "its log has no end: it was killed, or is still running"
    elif not row.gives_rates:
        return row
    elif data.was_stopped:
        return row if data.rates else replace(row, failure="it gave no rate", ending="incomplete")
    elif status != 0:
        cause = row.failure if row.folder else data.error
        failure = f"exit status {status}" + (f", {cause}" if cause else "")
        # A process that is still starting has no handler, and its status is minus the signal.
        by_signal = not row.folder and {(status or 0) - 128, -(status or 0)} & {*STOP_SIGNALS}
        if row.ending == "interrupted" or by_signal:
            return replace(row, failure=failure, ending="interrupted")
    elif data.has_nan_loss or not data.rates:
        failure = "its loss became NaN" if data.has_nan_loss else "it gave no rate"
    else:
        return row
    return replace(row, failure=failure, ending="failed")


def _with_its_energy(row: Measurement, data: DataLog) -> Measurement:
    """Without a figure of its own, from the power readings of the time that was measured."""
    if row.result.energy or (row.folder and not row.result.machine.accelerator):
        return row
    end = data.last_rate_at
    readings = (x for x in row.readings if x.watts and end - row.seconds < x.time <= end)
    by_gpu = grouped(readings, lambda reading: reading.device).values()
    # voir reads every GPU that it can see, and the ranks may have left some idle.
    watts = sorted(fmean(reading.watts or 0 for reading in own) for own in by_gpu)[-row.ranks :]
    if not watts:
        return row
    energy = Energy(fmean(watts) * row.ranks * row.seconds / row.steps, fmean(watts))
    return replace(row, result=replace(row.result, energy=energy))
