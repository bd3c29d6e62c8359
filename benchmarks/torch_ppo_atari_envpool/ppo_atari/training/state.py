"""What follows a run, and what it is shown."""

from dataclasses import dataclass
from pathlib import Path

from ppo_atari.config import ResolvedConfig
from ppo_atari.results.records import Iteration, Result, RunRecord, StoredResult


@dataclass(frozen=True)
class LiveRun:
    config: ResolvedConfig
    record: RunRecord
    """It changes as the run goes on."""

    @property
    def folder(self) -> Path | None:
        """None on every rank but the first, which alone writes."""
        return self.config.output_dir

    def as_result(self) -> Result:
        flags = self.config.as_json() | {"batch_size": self.config.batch_size}
        return StoredResult(config=flags, **vars(self.record)).exported(self.folder)


class Observer:
    """Follows a run. `finish` comes however the run ends: also without `start`, or twice."""

    def start(self, run: LiveRun) -> None:
        """The engine has been built."""

    def already_finished(self, result: RunRecord) -> None:
        """In place of all other calls: a resumed run had nothing left to train."""

    def iteration(self, iteration: Iteration) -> None:
        pass

    def finish(self, run: LiveRun) -> None:
        pass
