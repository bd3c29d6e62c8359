"""The limits that a process's cgroups set on its CPUs and its memory."""

import logging
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath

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
