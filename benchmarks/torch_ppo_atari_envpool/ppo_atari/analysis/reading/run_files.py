"""Reading the files of one run into rows. A process that cannot be read is one failed row."""

import os
import re
from collections.abc import Container
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

from ppo_atari.analysis.reading import milabench_log
from ppo_atari.analysis.reading.milabench_log import DataLog, LogHeader
from ppo_atari.analysis.reading.rows import Measurement, Workload
from ppo_atari.analysis.reading.workload_names import TRAIN
from ppo_atari.config.flags import TrainingFlags
from ppo_atari.config.launch_protocol import unchanged_name
from ppo_atari.errors import STOP_SIGNALS, Refused
from ppo_atari.results import older_runs
from ppo_atari.results.output_folder import LoggedIteration
from ppo_atari.results.records import (
    ITERATIONS_FILE,
    PARTS_FILE,
    RESULT_FILE,
    Energy,
    Machine,
    Resources,
    StoredResult,
)
from ppo_atari.results.segments import read_segments
from ppo_atari.util.text import natural_order
from ppo_atari.util.validation import parsed


class StoredRun(NamedTuple):
    folder: Path
    logs: dict[Path, LogHeader]
    """The .data files of one benchmark. An output folder of `train` has none."""

    @property
    def name(self) -> str:
        return next((unchanged_name(entry.name) for entry in self.logs.values()), TRAIN)


def read_run(run: StoredRun, already_read: Container[str] = ()) -> list[Measurement]:
    """`already_read` has the real paths of the output folders that belong to other runs."""
    rows = []
    if run.logs:
        for path, entry in run.logs.items():
            rows += _read_logged_process(path, entry)
        rows += _processes_without_a_log(run, rows)
    else:
        for folder in output_folders_in(run.folder) or [run.folder]:
            if os.path.realpath(folder) not in already_read:
                process = "0" if folder == run.folder else folder.name
                entry = LogHeader(TRAIN, [TRAIN, process], process.removeprefix("D"), TRAIN)
                rows += _read_output(_blank_row(run.folder, entry), folder)
    return _completed_from_siblings(rows)


def is_output_folder(folder: Path) -> bool:
    """Other programs write a result.json too, so our logs are what tell."""
    return any(os.path.lexists(folder / name) for name in (ITERATIONS_FILE, PARTS_FILE))


def output_folders_in(folder: Path) -> list[Path]:
    """Return the folder itself if it is one, or else those of its siblings, D0 and so on."""
    if is_output_folder(folder):
        return [folder]
    siblings = filter(is_output_folder, folder.glob("D*"))
    return sorted(siblings, key=lambda sibling: natural_order(sibling.name))


def usual_output_folder(run_folder: Path, entry: LogHeader) -> Path:
    name = unchanged_name(entry.name)
    if entry.repeat is not None:
        name += f".R{entry.repeat}"
    return run_folder / name / ("" if entry.device is None else f"D{entry.device}")


def _completed_from_siblings(rows: list[Measurement]) -> list[Measurement]:
    """A process that failed early has the host, the workload and the date of its siblings."""
    host = next((row.host for row in rows if row.host), None)
    workload = next((row.workload for row in rows if row.workload), None)
    started = next((row.started for row in rows if row.started), None)
    return [
        replace(
            row,
            host=row.host or host,
            workload=row.workload or workload,
            started=row.started or started,
        )
        for row in rows
    ]


def _processes_without_a_log(run: StoredRun, logged: list[Measurement]) -> list[Measurement]:
    """A process of which only the output folder is left must not drop out unseen."""
    rows = []
    with_a_log = {usual_output_folder(run.folder, entry) for entry in run.logs.values()}
    with_a_log.update(row.folder for row in logged if row.folder)
    for parent in sorted(run.folder.iterdir()):
        repeat = re.fullmatch(rf"{re.escape(run.name)}(?:\.R([0-9]+))?", parent.name)
        if not repeat:
            continue
        for folder in output_folders_in(parent):
            if folder in with_a_log:
                continue
            tag = ".".join(folder.relative_to(run.folder).parts).split(".")
            device = None if folder == parent else folder.name.removeprefix("D")
            entry = LogHeader(logged[0].name, tag, device, logged[0].launcher)
            row = _read_output(_blank_row(run.folder, entry), folder)[-1]
            rows.append(replace(row, failure="its .data file is missing", ending="incomplete"))
    return rows


def _blank_row(folder: Path, entry: LogHeader) -> Measurement:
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


def _read_output(blank: Measurement, folder: Path) -> list[Measurement]:
    """Return a row for each segment of the run that had conditions of its own."""
    try:
        rows = []
        for result, iterations in read_segments(folder):
            stored_flags = TrainingFlags.from_stored(result.config, folder / RESULT_FILE)
            flags = older_runs.with_a_minibatch_count(stored_flags)
            row = replace(blank, folder=folder, result=result, iterations=iterations, flags=flags)
            rows.append(_identified(replace(row, is_last=False), flags))
    except Refused as refusal:
        return [replace(blank, folder=folder, failure=str(refusal), ending="damaged")]
    return [*rows[:-1], _with_the_results_ending(replace(rows[-1], is_last=True))]


def _identified(row: Measurement, flags: TrainingFlags) -> Measurement:
    """Fill in the host, the GPUs, the date and the workload from the row's result."""
    result = row.result
    workload = Workload.of_run(result, flags)
    if not row.folder:  # It is another program's run.
        workload = workload._replace(engine=None)
    started = row.started
    with suppress(ValueError, OverflowError):
        started = datetime.fromisoformat(result.started_at or "").astimezone(UTC)
    return replace(
        row,
        host=result.machine.hostname or row.host,
        uuid=" ".join(gpu.uuid for gpu in result.gpus[: row.ranks]) or None,
        started=started,
        workload=workload,
    )


def _with_the_results_ending(row: Measurement) -> Measurement:
    status = row.result.status
    if status == "running":
        failure = "its result says running: it was killed, or has not finished"
        return replace(row, failure=failure, ending="failed")
    if status != "ok":
        cause = row.result.error or "no cause given"
        failure = cause if cause.startswith(status) else f"{status}: {cause}"
        return replace(row, failure=failure, ending=status)
    if len(row.iterations) < row.result.rates:
        failure = f"its {ITERATIONS_FILE} has {len(row.iterations)} of {row.result.rates} rates"
        return replace(row, failure=failure, ending="incomplete")
    if not row.iterations:  # Only StopTraining ends a run well before its first rate.
        return replace(row, failure="it was stopped during its warm-up", ending="interrupted")
    return row


def _read_logged_process(path: Path, entry: LogHeader) -> list[Measurement]:
    blank = _blank_row(path.parent, entry)
    try:
        log = milabench_log.read_data_log(path)
        row = _as_logged(blank, log)
    except Refused as refusal:
        return [replace(blank, failure=str(refusal), ending="damaged")]

    output = usual_output_folder(path.parent, entry)
    if log.output_dir:
        output = path.parent / log.output_dir
    earlier: list[Measurement] = []
    if row.gives_rates and (is_output_folder(output) or os.path.lexists(output / RESULT_FILE)):
        logged_versions = row.result.versions
        *earlier, row = _read_output(replace(row, workload=None, iterations=[]), output)
        if row.ending == "damaged":
            return [row]
        versions = logged_versions | row.result.versions
        row = replace(row, result=replace(row.result, versions=versions))
    elif row.gives_rates and log.output_dir:
        failure = f"its {log.output_dir}/{RESULT_FILE} is missing"
        row = replace(row, workload=None, failure=failure, ending="incomplete")
    return [*earlier, _with_its_energy(_with_the_logs_ending(row, log))]


def _as_logged(blank: Measurement, log: DataLog) -> Measurement:
    """Return all that milabench itself records, which is all that there is of `torchatari`."""
    listed = _look_up(log.meta, "accelerators", "gpus")
    gpus = listed if isinstance(listed, dict) else {}
    own_keys = [
        key for key, gpu in gpus.items() if blank.device in (key, str(_look_up(gpu, "device")))
    ]
    described_key = next(iter([*own_keys, *gpus]), "")
    machine = {
        "hostname": _look_up(log.meta, "os", "nodename") or blank.host,
        "cpu": _look_up(log.meta, "cpu", "brand"),
        "logical_cpus": _look_up(log.meta, "cpu", "count"),
        "accelerator": _look_up(gpus, described_key, "product"),
    }
    versions = {
        "torch": _look_up(log.meta, "pytorch", "torch"),
        "milabench": _look_up(log.meta, "milabench", "tag"),
        "driver": _look_up(log.meta, "accelerators", "system", "DRIVER_VERSION"),
    }
    result = replace(
        blank.result,
        machine=parsed(machine, Machine, f"the log of {blank.process}"),
        versions={name: str(number) for name, number in versions.items() if number is not None},
    )
    flags = None
    if blank.name.startswith(older_runs.TORCHATARI):
        flags = older_runs.torchatari_flags(log.command or [])
    steps = (flags.num_envs or 1) * flags.num_steps if flags else 1
    row = replace(
        blank,
        host=result.machine.hostname,
        started=datetime.fromtimestamp(log.started, UTC) if log.started else None,
        # A run that recorded no flags compares only with others of its name.
        workload=Workload.of({"benchmark": blank.name}, None) if log.rates else None,
        flags=flags,
        result=result,
        log=log,
        iterations=[LoggedIteration(steps, steps / rate, warmup=False) for rate in log.rates],
    )
    if flags:
        row = _identified(row, flags)
    # A result has a UUID as torch gives it, without NVML's prefix.
    uuids = [key.removeprefix("GPU-") for key in own_keys if key.startswith("GPU-")]
    return replace(row, uuid=uuids[0] if uuids else None)


def _look_up(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _with_the_logs_ending(row: Measurement, log: DataLog) -> Measurement:
    """Apply milabench's rule, but fail a log without an end, which milabench leaves out."""
    if not log.has_ended:
        failure = "its log has no end: it was killed, or is still running"
        return replace(row, failure=failure, ending="failed")
    if not row.gives_rates:
        return row
    if log.was_stopped:
        return row if log.rates else replace(row, failure="it gave no rate", ending="incomplete")
    if log.return_code != 0:
        return _with_its_exit_status(row, log)
    if log.has_nan_loss:
        return replace(row, failure="its loss became NaN", ending="failed")
    if not (log.rates or row.iterations):
        return replace(row, failure="it gave no rate", ending="failed")
    return row


def _with_its_exit_status(row: Measurement, log: DataLog) -> Measurement:
    # A process that is still starting has no handler, and its status is minus the signal.
    status = log.return_code or 0
    was_signalled = status - 128 in STOP_SIGNALS or -status in STOP_SIGNALS
    if was_signalled and row.folder and not row.failure:  # A resume has finished it since.
        return row
    failure = f"exit status {log.return_code}"
    cause = row.failure if row.folder else log.error
    if cause:
        failure += f", {cause}"
    if row.ending == "interrupted" or (was_signalled and not row.folder):
        return replace(row, failure=failure, ending="interrupted")
    return replace(row, failure=failure, ending="failed")


def _with_its_energy(row: Measurement) -> Measurement:
    """A process without a figure of its own gets one from the power readings while it measured."""
    if row.result.energy or (row.folder and not row.result.machine.accelerator):
        return row
    watts = row.mean_reading(lambda reading: reading.watts)
    if watts is None:
        return row
    energy = Energy(watts * row.ranks * row.seconds / row.steps, watts)
    return replace(row, result=replace(row.result, energy=energy))
