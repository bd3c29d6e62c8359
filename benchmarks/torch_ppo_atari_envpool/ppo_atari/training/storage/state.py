"""The state of a run that is going on."""

from dataclasses import dataclass, field
from pathlib import Path

from ppo_atari.config import ResolvedConfig
from ppo_atari.results.parts import Part, in_effect
from ppo_atari.results.records import EarlierRates, StoredResult
from ppo_atari.results.segments import result_of


@dataclass(frozen=True)
class RunState:
    config: ResolvedConfig
    parts: list[Part]
    earlier_rates: list[EarlierRates] = field(default_factory=list)
    """The rates of the segments before the one that this process adds to."""

    @property
    def part(self) -> Part:
        """This process's part, the only one that may change. It holds the run's id and counters."""
        return self.parts[-1]

    @property
    def folder(self) -> Path | None:
        """None on every rank but the first, which alone writes."""
        return self.config.output_dir

    @property
    def result(self) -> StoredResult:
        """The run with this process's part in it, also before that part is in effect."""
        return result_of([*in_effect(self.parts[:-1]), self.part], self.earlier_rates)
