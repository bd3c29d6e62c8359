"""The state of a run that is going on."""

from dataclasses import dataclass
from pathlib import Path

from ppo_atari.config import ResolvedConfig
from ppo_atari.results.parts import Part, result_of
from ppo_atari.results.records import StoredResult


@dataclass(frozen=True)
class RunState:
    config: ResolvedConfig
    parts: list[Part]

    @property
    def part(self) -> Part:
        """This process's own, which alone may change. It holds the run's id and counters."""
        return self.parts[-1]

    @property
    def folder(self) -> Path | None:
        """None on every rank but the first, which alone writes."""
        return self.config.output_dir

    @property
    def result(self) -> StoredResult:
        return result_of(self.parts)
