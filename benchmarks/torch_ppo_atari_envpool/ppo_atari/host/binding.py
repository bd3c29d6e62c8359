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
    "OMP_PROC_BIND",
    "OMP_PLACES",
    "GOMP_CPU_AFFINITY",
    "KMP_AFFINITY",
    "KMP_HW_SUBSET",
    "KMP_PLACE_THREADS",
)
_LIBRARY = re.compile(r"/\S*/lib(?:gomp|iomp5|omp)[^/\s]*\.so[.\d]*$", re.MULTILINE)


@contextmanager
def unbound() -> Iterator[None]:
    """Hide the variables from the libraries that load inside, and undo an earlier binding."""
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
    """Return the CPUs that this process would have had if OpenMP had bound nothing."""
    mask = os.sched_getaffinity(0)
    process = psutil.Process()
    # If OpenMP bound the launcher, its original mask is lost. Its starter's mask then serves.
    starter = _starter_of_bound_launcher(process, mask)
    if starter is not None:
        starters_mask = os.sched_getaffinity(starter.pid)
        if starters_mask > mask:  # A strict superset.
            log.warning(
                "OpenMP's binding variables had bound the launcher to CPUs %s, so this run uses "
                "the %d CPUs of the process that started it: unset them to choose the CPUs",
                sorted(mask),
                len(starters_mask),
            )
            return starters_mask
    for library in _openmp_libraries(process):
        places = _places(library)
        # OpenMP binds the thread that loads it to the first place.
        if places and places[0] == mask:
            log.warning(
                "torch was imported under OpenMP's binding variables, so kernels of several "
                "threads may share CPUs: unset the variables for a true rate"
            )
            return set().union(*places)
    return mask


def _starter_of_bound_launcher(process: psutil.Process, mask: set[int]) -> psutil.Process | None:
    """Return the nearest ancestor that is not bound, or None if the parent is not bound."""
    ancestor = process.parent()
    if ancestor is None or not _is_bound_launcher(ancestor, mask):
        return None
    while ancestor is not None and _is_bound_launcher(ancestor, mask):
        ancestor = ancestor.parent()
    return ancestor


def _is_bound_launcher(process: psutil.Process, mask: set[int]) -> bool:
    """Return whether OpenMP has bound this process, as it does torchrun, which imports torch."""
    try:
        return (
            _binds(process.environ())
            and len(_openmp_libraries(process)) > 0
            and os.sched_getaffinity(process.pid) == mask
        )
    except (psutil.Error, OSError):
        return False


def _openmp_libraries(process: psutil.Process) -> set[str]:
    mappings = Path(f"/proc/{process.pid}/maps").read_text(errors="replace")
    return set(_LIBRARY.findall(mappings))


def _places(library: str) -> list[set[int]]:
    """Return the sets of CPUs into which the library divided the mask when it was loaded."""
    openmp = ctypes.CDLL(library)
    places = []
    for place in range(openmp.omp_get_num_places()):
        cpus = (ctypes.c_int * openmp.omp_get_place_num_procs(place))()
        openmp.omp_get_place_proc_ids(place, cpus)
        places.append(set(cpus))
    return places
