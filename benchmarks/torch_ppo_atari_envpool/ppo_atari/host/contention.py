"""How much of the CPU budget went to other work while a run was measured."""

import os
import time
from pathlib import Path

from ppo_atari.host import limits
from ppo_atari.host.cpus import CpuBudget
from ppo_atari.results.records import Contention

CONTENDED_ABOVE = 0.1
THROTTLED_ABOVE = 0.1
SHORTEST_WINDOW = 1.0  # The kernel counts in ticks of 10 ms: less than this is noise.


class LoadMeter:
    """Measures the load of other processes, from its creation to each `read`."""

    def __init__(self, budget: CpuBudget, root: Path = limits.SYSTEM_ROOT) -> None:
        self._budget = budget
        self._root = root
        self._started = time.perf_counter()
        self._others = _seconds_of_others(self._counters())
        self._throttling = limits.throttling()

    def read(self) -> Contention:
        window = time.perf_counter() - self._started
        counters = self._counters()
        cpus_of_others = max(0.0, _seconds_of_others(counters) - self._others) / window
        # Under a quota, others can be busy on our CPUs without taking from our budget.
        lost_share = max(0.0, cpus_of_others - self._budget.spare_cpus) / self._budget.count
        throttled_share = self._throttled_share()
        is_long_enough = window >= SHORTEST_WINDOW
        return Contention(
            cpus_used_by_others=cpus_of_others,
            contended=is_long_enough and lost_share > CONTENDED_ABOVE,
            throttled_share=throttled_share,
            throttled=is_long_enough and throttled_share > THROTTLED_ABOVE,
            unread=not all(any(counts) for counts in counters),
        )

    def _throttled_share(self) -> float:
        """Return the largest share of periods in which one of our cgroups ran out of quota."""
        largest = 0.0
        for group, (throttled, periods) in limits.throttling().items():
            throttled_before, periods_before = self._throttling.get(group, (throttled, periods))
            share = (throttled - throttled_before) / max(1, periods - periods_before)
            largest = max(largest, share)
        return largest

    def _counters(self) -> list[list[int]]:
        """Return the kernel's ticks for each of our CPUs. They are zeros for one that it omits."""
        # psutil's list has no ids and leaves out offline CPUs, so a place in it is not a CPU's id.
        by_name = {}
        for line in (self._root / "proc/stat").read_text().splitlines():
            name, *counts = line.split()
            by_name[name] = counts[:8]
        return [list(map(int, by_name.get(f"cpu{cpu}", [0] * 8))) for cpu in self._budget.cpus]


def _seconds_of_others(counters: list[list[int]]) -> float:
    """Return the time that other work has had on our CPUs.

    Steal time counts, because on a virtual machine the others may be other guests.
    """
    ticks = 0
    for user, nice, system, _idle, _wait, _irq, _soft_irq, steal in counters:
        ticks += user + nice + system + steal
    return ticks / os.sysconf("SC_CLK_TCK") - time.process_time()
