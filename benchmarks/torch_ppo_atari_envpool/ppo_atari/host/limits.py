"""The limits that a process's cgroups set on its CPUs and its memory."""

import logging
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath

log = logging.getLogger(__name__)

SYSTEM_ROOT = Path("/")


def cpu_quota(root: Path = SYSTEM_ROOT) -> float | None:
    """Return the tightest quota, in CPUs."""
    return _least("cpu", _read_quota, root)


def memory_left(root: Path = SYSTEM_ROOT) -> float | None:
    """Return the bytes that are left under the tightest memory limit."""
    return _least("memory", _read_memory_left, root)


def throttling(root: Path = SYSTEM_ROOT) -> dict[Path, tuple[int, int]]:
    """Return, for each cgroup, the periods in which it ran out of quota, and all its periods."""
    periods = {}
    for folder in _folders("cpu", root):
        try:
            counters = _read_counters(folder / "cpu.stat")
            periods[folder] = counters["nr_throttled"], counters["nr_periods"]
        except (OSError, ValueError, KeyError):
            continue
    return periods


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
    """Yield the folders of this process's cgroups, and of their ancestors.

    A container's mount starts at its own group, so the deeper folders may not exist.
    """
    for controllers, group in _memberships(root):
        if not controllers:  # Version 2 has one hierarchy for all controllers.
            mounts = {""}
        elif controller in controllers.split(","):
            mounts = {controllers, controller}
        else:
            continue
        for mount in mounts:
            for folder in (group, *group.parents):
                yield root / "sys/fs/cgroup" / mount / folder


def _memberships(root: Path) -> list[tuple[str, PurePosixPath]]:
    """Return the controllers and the path of each cgroup that this process is in."""
    memberships = []
    try:
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            memberships.append((controllers, PurePosixPath(path.lstrip("/"))))
    except FileNotFoundError:
        return []
    except (OSError, ValueError) as error:
        log.warning("ignoring cgroups, as /proc/self/cgroup cannot be read: %s", error)
        return []
    return memberships


def _read_quota(folder: Path) -> float | None:
    if (folder / "cpu.max").exists():
        quota, period = (folder / "cpu.max").read_text().split()
    else:
        quota = (folder / "cpu.cfs_quota_us").read_text().strip()
        period = (folder / "cpu.cfs_period_us").read_text()
    return None if quota in ("max", "-1") else int(quota) / int(period)


def _read_memory_left(folder: Path) -> float | None:
    if (folder / "memory.max").exists():  # Version 2.
        limit_file = "memory.max"
        usage_counter = "anon"
    else:
        limit_file = "memory.limit_in_bytes"
        usage_counter = "total_rss"
    limit = (folder / limit_file).read_text().strip()
    if limit == "max":
        return None
    # The page cache counts as usage but gives way, so only anonymous memory is taken off.
    stat = folder / "memory.stat"
    counters = _read_counters(stat) if stat.exists() else {}
    return int(limit) - counters.get(usage_counter, 0)


def _read_counters(path: Path) -> dict[str, int]:
    counters = {}
    for line in path.read_text().splitlines():
        name, value = line.split()
        counters[name] = int(value)
    return counters
