"""How much of the CPU budget went to others while we measured."""

import time
from typing import Any

import psutil

from ppo_atari.host import cgroups
from ppo_atari.host.cpus import CpuBudget
from ppo_atari.results.result import Contention

CONTENDED_ABOVE = 0.1
THROTTLED_ABOVE = 0.1
SHORTEST_WINDOW = 1.0  # The kernel counts in ticks of 10 ms: less than this is noise.


class LoadMeter:
    """Measures from its creation to each `read`."""

    def __init__(self, budget: CpuBudget) -> None:
        self._budget = budget
        self._started = time.perf_counter()
        self._others = self._seconds_of_others()
        self._throttling = cgroups.throttling()

    def read(self) -> Contention:
        window = time.perf_counter() - self._started
        others = max(0.0, self._seconds_of_others() - self._others) / window
        # Under a quota, others can be busy on our CPUs without taking from our budget.
        spare = max(0, len(self._budget.cpus) - self._budget.count)
        lost = max(0.0, others - spare) / self._budget.count
        throttled = 0.0
        for group, (held, periods) in cgroups.throttling().items():
            held_before, periods_before = self._throttling.get(group, (held, periods))
            throttled = max(throttled, (held - held_before) / max(1, periods - periods_before))
        return Contention(
            cpus_used_by_others=others,
            contended=window >= SHORTEST_WINDOW and lost > CONTENDED_ABOVE,
            throttled_share=throttled,
            throttled=window >= SHORTEST_WINDOW and throttled > THROTTLED_ABOVE,
        )

    def _seconds_of_others(self) -> float:
        """Steal time counts: on a virtual machine the others may be other guests."""
        times: list[Any] = psutil.cpu_times(percpu=True)
        ours = [times[cpu] for cpu in self._budget.cpus if cpu < len(times)]
        return sum(cpu.user + cpu.nice + cpu.system + cpu.steal for cpu in ours) - (
            time.process_time()
        )
