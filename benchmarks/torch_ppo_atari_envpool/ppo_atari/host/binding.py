"""OpenMP's binding variables, which would leave a run with one CPU.

With one of them set, the OpenMP library binds the thread that loads it to a single place. torch
loads it on import, and every thread and process that starts afterwards inherits that mask.
"""

import ctypes
import logging
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import psutil

from ppo_atari.host.cpus import pinned

log = logging.getLogger(__name__)


VARIABLES = (
    *("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY"),
    *("KMP_AFFINITY", "KMP_HW_SUBSET", "KMP_PLACE_THREADS"),
)
_LIBRARY = re.compile(r"/\S*/lib(?:gomp|iomp5|omp)[^/\s]*\.so[.\d]*$", re.MULTILINE)


@contextmanager
def unbound() -> Iterator[None]:
    """Hides the variables from the libraries that load inside, and undoes an earlier binding."""
    mask = _mask_before_binding() if _binds(os.environ) else os.sched_getaffinity(0)
    hidden = {name: os.environ.pop(name) for name in VARIABLES if name in os.environ}
    try:
        with pinned(mask):
            yield
    finally:
        os.environ.update(hidden)


def _binds(environ: Mapping[str, str]) -> bool:
    return any(name in environ for name in VARIABLES)


def _mask_before_binding() -> set[int]:
    mask, process = os.sched_getaffinity(0), psutil.Process()
    if _is_bound_launcher(launcher := process.parent(), mask):
        # Its own mask is lost, so that of the process that started it is the best there is.
        while _is_bound_launcher(launcher, mask):
            launcher = launcher and launcher.parent()
        if launcher and (wider := os.sched_getaffinity(launcher.pid)) > mask:
            log.warning(
                "OpenMP's binding variables had bound the launcher to CPUs %s, so this run uses "
                "the %d CPUs of the process that started it: unset them to choose the CPUs",
                sorted(mask),
                len(wider),
            )
            return wider
    for library in _openmp_libraries(process):
        if (places := _places(library)) and places[0] == mask:
            log.warning(
                "torch was imported under OpenMP's binding variables, so kernels of several "
                "threads may share CPUs: unset the variables for a true rate"
            )
            return set().union(*places)
    return mask


def _is_bound_launcher(process: psutil.Process | None, mask: set[int]) -> bool:
    """Such as torchrun, which imports torch before it starts us."""
    try:
        return bool(
            process
            and _binds(process.environ())
            and _openmp_libraries(process)
            and os.sched_getaffinity(process.pid) == mask
        )
    except (psutil.Error, OSError):
        return False


def _openmp_libraries(process: psutil.Process) -> set[str]:
    return set(_LIBRARY.findall(Path(f"/proc/{process.pid}/maps").read_text(errors="replace")))


def _places(library: str) -> list[set[int]]:
    """The library has cut these from the mask that it found."""
    openmp, places = ctypes.CDLL(library), []
    for place in range(openmp.omp_get_num_places()):
        cpus = (ctypes.c_int * openmp.omp_get_place_num_procs(place))()
        openmp.omp_get_place_proc_ids(place, cpus)
        places.append(set(cpus))
    return places
