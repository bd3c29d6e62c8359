"""A rate keeps the engine, device and machine that it was measured on.

A resumed run goes on adding to its rates only under the same conditions. Otherwise they are set
aside with their own labels, and the run's rate starts afresh.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ppo_atari.config.roles import Needs
from ppo_atari.config.training_flags import TrainingFlags, flags_marked
from ppo_atari.record.observer import LiveRun
from ppo_atari.results.counters import RunCounters
from ppo_atari.results.files import ITERATIONS_FILE, RESULT_FILE
from ppo_atari.results.output_folder import LoggedIteration, read_log, read_result
from ppo_atari.results.result import EarlierRates, RunRecord
from ppo_atari.util.file_reading import parsed

_SPEED_FLAGS = ("engine", "torch_deterministic", *flags_marked(Needs.FAST_ENGINE))


def carry_over(folder: Path, run: LiveRun, counters: RunCounters) -> None:
    """Sets the counters' rates, and the record's earlier ones, from what the folder has logged."""
    counters.rates, counters.measured_steps, counters.measured_seconds = 0, 0, 0.0
    if not (folder / RESULT_FILE).exists():
        return
    stored, record = read_result(folder), run.record
    record.earlier_rates = [
        one for one in stored.earlier_rates if one.last_iteration <= counters.iterations
    ]
    record.workload_changes, record.earlier_lengths = (
        stored.workload_changes,
        stored.earlier_lengths,
    )
    if record.resources.cpu_budget == stored.resources.cpu_budget:
        record.resources.envs_follow_cpus = stored.resources.envs_follow_cpus
    after = record.earlier_rates[-1].last_iteration if record.earlier_rates else 0
    measured = [
        x for x in _logged(folder, counters.iterations) if x.iteration > after and not x.warmup
    ]
    if not measured:
        return
    steps, seconds = sum(x.steps for x in measured), sum(x.seconds for x in measured)
    before = _conditions(parsed(stored.config, TrainingFlags, folder / RESULT_FILE), stored)
    if len(record.earlier_rates) < len(stored.earlier_rates):  # The checkpoint is older than those.
        before = stored.earlier_rates[len(record.earlier_rates)].conditions
    if before == _conditions(run.config, record):
        counters.rates, counters.measured_steps, counters.measured_seconds = (
            len(measured),
            steps,
            seconds,
        )
        record.contention = stored.contention  # It stands until there are new rates.
    else:
        record.earlier_rates.append(
            EarlierRates(counters.iterations, len(measured), steps / seconds, before)
        )


def _logged(folder: Path, last: int) -> Iterator[LoggedIteration]:
    """What a crash left after the checkpoint's last line is not read."""
    for iteration in read_log(folder / ITERATIONS_FILE, LoggedIteration) if last else ():
        if iteration.iteration <= last:
            yield iteration
        if iteration.iteration >= last:
            return


def _conditions(flags: TrainingFlags, record: RunRecord) -> dict[str, Any]:
    machine = record.machine
    return {
        **{name: getattr(flags, name) for name in _SPEED_FLAGS},
        "device": record.resources.device,
        "cpu_budget": record.resources.cpu_budget,
        "hostname": machine.hostname,
        "cpu": machine.cpu,
        "accelerator": machine.accelerator,
        "versions": record.versions,
    }
