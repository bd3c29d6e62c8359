"""Timing trainers from outside, each in a fresh process."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from ppo_atari.errors import RunFailed

from .trainers import TICK

ROOT = Path(__file__).resolve().parents[1]
PACK = "benchmarks/torch_ppo_atari_envpool"


@dataclass(frozen=True)
class Work:
    envs: int
    minibatches: int
    measured: int
    """Iterations."""
    warmup: int = 1
    steps: int = 128
    ranks: int = 1
    more_flags: tuple[str, ...] = ()

    @property
    def batch(self) -> int:
        return self.envs * self.steps * self.ranks

    @property
    def flags(self) -> list[str]:
        return [
            *("--num-envs", str(self.envs), "--num-steps", str(self.steps)),
            *("--num-minibatches", str(self.minibatches)),
            *("--total-timesteps", str(self.batch * (self.warmup + self.measured))),
            *self.more_flags,
        ]


@dataclass(frozen=True)
class Trainer:
    command: Sequence[str]
    """What follows `python`."""
    tree: Path = ROOT


@dataclass(frozen=True)
class Timing:
    steps_per_second: float
    peak_bytes: int


def environment(tree: Path) -> dict[str, str]:
    """Makes a child import this tree's package, whichever is installed."""
    return os.environ | {"PYTHONPATH": f"{tree / PACK}:{tree}", "PYTHONUNBUFFERED": "1"}


def time_trainer(command: Sequence[str], work: Work) -> Timing:
    return time_in_turns({"alone": Trainer(command)}, work)["alone"]


def time_in_turns(trainers: Mapping[str, Trainer], work: Work) -> dict[str, Timing]:
    """They take turns at each iteration, so that a slow spell of the machine falls on all."""
    with ExitStack() as stack:
        running = {name: Suspended(trainer, work, stack) for name, trainer in trainers.items()}
        order, seconds = list(running), dict.fromkeys(running, 0.0)
        for _ in range(work.measured):
            for name in order:
                seconds[name] += seconds_of(running[name].iterate)
            order.reverse()
        steps = work.measured * work.batch
        return {
            name: Timing(steps / seconds[name], process.end()) for name, process in running.items()
        }


class Suspended:
    """A trainer that has warmed up, and is suspended between its iterations."""

    def __init__(self, trainer: Trainer, work: Work, stack: ExitStack) -> None:
        self._command, self._iterations = " ".join(trainer.command), 0
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self._errors = scratch / "errors"
        with self._errors.open("w") as errors:
            self._process = subprocess.Popen(
                [sys.executable, *trainer.command, *work.flags],
                cwd=scratch,
                env=environment(trainer.tree),
                stdout=subprocess.PIPE,
                stderr=errors,
                text=True,
            )
        stack.enter_context(self._process)
        stack.callback(self._process.send_signal, signal.SIGCONT)
        stack.callback(self._process.terminate)  # torchrun passes it on to its ranks.
        self._ticks = (line for line in self._process.stdout or () if line.startswith(TICK))
        for _ in range(work.warmup):
            self._await_a_tick()
        os.kill(self._process.pid, signal.SIGSTOP)

    def iterate(self) -> None:
        os.kill(self._process.pid, signal.SIGCONT)
        self._await_a_tick()
        os.kill(self._process.pid, signal.SIGSTOP)

    def end(self) -> int:
        """Returns its peak memory in bytes."""
        os.kill(self._process.pid, signal.SIGCONT)
        surplus = len(list(self._ticks))
        self._iterations += surplus
        _, status, usage = os.wait4(self._process.pid, 0)
        if status or surplus:
            raise self._failure()
        return usage.ru_maxrss * 1024

    def _await_a_tick(self) -> None:
        if not next(self._ticks, None):
            raise self._failure()
        self._iterations += 1

    def _failure(self) -> RunFailed:
        cause = self._errors.read_text().strip().rpartition("\n")[2]
        cause = cause or f"it must print a line that starts with {TICK} after each of them"
        return RunFailed(f"{self._command} ended after {self._iterations} iterations: {cause}")


@contextmanager
def busy_process() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


def seconds_of(call: Callable[[], object], count: int = 1) -> float:
    started = time.perf_counter()
    for _ in range(count):
        call()
    return time.perf_counter() - started
