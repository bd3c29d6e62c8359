"""What a process may use: its cgroups' limits, and the memory that a run would need."""

import ctypes
import logging
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath

import psutil

from ppo_atari.config.config import BatchShape
from ppo_atari.config.options import MAX_ENVS
from ppo_atari.errors import Refused

log = logging.getLogger(__name__)

SYSTEM_ROOT = Path("/")


def cpu_quota(root: Path = SYSTEM_ROOT) -> float | None:
    """The tightest quota, in CPUs."""
    return _least("cpu", _read_quota, root)


def memory_left(root: Path = SYSTEM_ROOT) -> float | None:
    """Bytes left under the tightest memory limit."""
    return _least("memory", _read_memory_left, root)


def throttling(root: Path = SYSTEM_ROOT) -> dict[Path, tuple[int, int]]:
    """For each group: the scheduler periods in which it ran out of quota, and all its periods."""
    found = {}
    for folder in _folders("cpu", root):
        try:
            counters = _read_counters(folder / "cpu.stat")
            found[folder] = counters["nr_throttled"], counters["nr_periods"]
        except (OSError, ValueError, KeyError):
            continue
    return found


def _least(controller: str, read: Callable[[Path], float | None], root: Path) -> float | None:
    limits = []
    for folder in _folders(controller, root):
        try:
            limits.append(read(folder))
        except FileNotFoundError:
            continue
        except (OSError, ValueError, ZeroDivisionError) as error:
            log.warning("ignoring the %s limit of cgroup %s: %s", controller, folder, error)
    return min((limit for limit in limits if limit is not None), default=None)


def _folders(controller: str, root: Path) -> Iterator[Path]:
    """A container's mount starts at its own group, so the deeper folders may not exist."""
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
        memberships = [(names, path) for _, names, path in (line.split(":", 2) for line in lines)]
    except FileNotFoundError:
        return
    except (OSError, ValueError) as error:
        log.warning("ignoring cgroups, as /proc/self/cgroup cannot be read: %s", error)
        return
    for names, path in memberships:
        if names and controller not in names.split(","):
            continue
        group = PurePosixPath(path.lstrip("/"))
        for mount in {names, controller} if names else {""}:
            yield from (root / "sys/fs/cgroup" / mount / part for part in (group, *group.parents))


def _read_quota(folder: Path) -> float | None:
    if (folder / "cpu.max").exists():
        quota, period = (folder / "cpu.max").read_text().split()
    else:
        quota = (folder / "cpu.cfs_quota_us").read_text().strip()
        period = (folder / "cpu.cfs_period_us").read_text()
    return None if quota in ("max", "-1") else int(quota) / int(period)


def _read_memory_left(folder: Path) -> float | None:
    v2 = (folder / "memory.max").exists()
    limit = (folder / ("memory.max" if v2 else "memory.limit_in_bytes")).read_text().strip()
    if limit == "max":
        return None
    # The page cache counts as usage but gives way, so only anonymous memory is taken off.
    stat = folder / "memory.stat"
    counters = _read_counters(stat) if stat.exists() else {}
    return int(limit) - counters.get("anon" if v2 else "total_rss", 0)


def _read_counters(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value in map(str.split, path.read_text().splitlines())}


# Whether a rollout fits, worked out before anything is allocated.


EMULATOR_BYTES = 1_200_000
FLAGS_TO_LOWER = "lower --num-envs, --num-steps or --minibatch-size, or raise --num-minibatches"


def check_fits(
    batch: BatchShape,
    engine_bytes: int,
    processes: int,
    device_free: int | None,
    root: Path = SYSTEM_ROOT,
) -> None:
    """`device_free` is None where the engine works in the host's memory."""
    on_host = batch.envs * EMULATOR_BYTES + (engine_bytes if device_free is None else 0)

    def check(needed: float, free: float | None, where: str) -> None:
        if free is not None and needed > free:
            raise Refused(
                f"--num-envs {batch.envs} with --num-steps {batch.steps} needs "
                f"{needed / 1e9:,.2f} GB of memory, and {where} has {free / 1e9:,.2f} GB free: "
                + FLAGS_TO_LOWER
            )

    shared = f", for {processes} processes," if processes > 1 else ""
    check(on_host * processes, psutil.virtual_memory().available, f"the host{shared}")
    check(on_host * processes, memory_left(root), f"the cgroup{shared}")
    check(engine_bytes, device_free, "the device")
    if batch.envs > MAX_ENVS:
        raise Refused(f"--num-envs {batch.envs}: give at most {MAX_ENVS:,} for each process")


# Tells glibc to keep freed memory, so that each minibatch doesn't fault its pages in again.


_TRIM_THRESHOLD, _TOP_PAD, _MMAP_THRESHOLD = -1, -2, -3
_MEGABYTE = 1 << 20


def keep_freed_memory() -> None:
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_MMAP_THRESHOLD, 32 * _MEGABYTE)
        mallopt(_TRIM_THRESHOLD, 512 * _MEGABYTE)
        mallopt(_TOP_PAD, 64 * _MEGABYTE)
