"""Finding our runs in a tree of folders."""

import logging
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ppo_atari.errors import Refused
from ppo_atari.report.runs import OUR_NAMES, is_another_phase, logs_in, read_entry
from ppo_atari.results.records import ITERATIONS_FILE, RESULT_FILE, SWEEP_FILE
from ppo_atari.runtime.launch_protocol import unchanged_name

log = logging.getLogger(__name__)

_SIBLING = re.compile(r"D[0-9]+")
_NOT_SEARCHED = {SWEEP_FILE, "pyvenv.cfg"}  # Folders that hold one of these.


class RunPlace(NamedTuple):
    folder: Path
    benchmark: str | None
    """None for an output folder of `train`."""


def find_runs(paths: Sequence[Path], select: str | None = None) -> list[RunPlace]:
    """Each once, however many of the paths lead to it. Damaged ones are included."""
    found: dict[tuple[Path, str | None], RunPlace] = {}
    for path in paths:
        if not (own := list(_under(_as_folder(path), select))):
            if select:
                raise Refused(f"{path} holds no run of {select}: correct --select, or the path")
            raise Refused(
                f"{path} holds no run of this benchmark: give run folders, or a folder above them"
            )
        for place in own:
            found.setdefault((place.folder.resolve(), place.benchmark), place)
    return list(found.values())


def _as_folder(path: Path) -> Path:
    folder = path.parent if path.name == RESULT_FILE else path
    if not os.path.isdir(folder):  # noqa: PTH112  (Path's raises without permission.)
        raise Refused(f"{path} is not a folder: give run folders, or a folder above them")
    return folder


def _under(top: Path, select: str | None) -> Iterator[RunPlace]:
    seen: set[Path] = set()
    for name, subfolders, files in os.walk(top, onerror=_warn, followlinks=True):
        folder = Path(name)
        is_new = (real := folder.resolve()) not in seen
        seen.add(real)
        searched = is_new and not _NOT_SEARCHED.intersection(files)
        places = _places_in(folder, files, subfolders, select) if searched else []
        yield from places
        deeper = subfolders if searched and not places else []
        subfolders[:] = sorted(one for one in deeper if not one.startswith("."))


def _places_in(
    folder: Path, files: list[str], subfolders: list[str], select: str | None
) -> list[RunPlace]:
    if any(file.endswith(".data") for file in files) and (logs := logs_in(folder)):
        with suppress(Refused):
            if is_another_phase(logs[0]):
                return []
        names = sorted({_benchmark_of(log) for log in logs})
        chosen = [x for x in names if (x in _meant_by(select) if select else _is_ours(x, folder))]
        if chosen or select:
            return [RunPlace(folder, name) for name in chosen]
    siblings = [folder / name for name in subfolders if _SIBLING.fullmatch(name)]
    is_output = any(map(_is_output_folder, [folder, *siblings]))
    return [RunPlace(folder, None)] if is_output and not select else []


def _meant_by(select: str) -> tuple[str, str]:
    """A workload's short name works too."""
    return unchanged_name(select), f"{OUR_NAMES[0]}-{select}"


def _benchmark_of(log: Path) -> str:
    with suppress(Refused):
        if entry := read_entry(log):
            return entry.benchmark
    return re.sub(r"(\.(R?[0-9]+|D[0-9]+))+$", "", log.stem)


def _is_ours(benchmark: str, folder: Path) -> bool:
    """A suite may have given our entry another name. Our output folders then tell."""
    outputs = (folder / one for one in (benchmark, f"{benchmark}.R0"))
    return benchmark.startswith(OUR_NAMES) or any(
        _is_output_folder(one) for output in outputs for one in (output, *output.glob("D*"))
    )


def _is_output_folder(folder: Path) -> bool:
    """Other programs write a result.json too."""
    with suppress(OSError):
        if (folder / ITERATIONS_FILE).exists():
            return True
        with (folder / RESULT_FILE).open("rb") as file:
            return b'"num_minibatches"' in file.read(10_000)
    return False


def _warn(error: OSError) -> None:
    log.warning("%s is not searched: %s", error.filename, error.strerror)
