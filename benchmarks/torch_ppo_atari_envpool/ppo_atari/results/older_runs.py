"""Reading runs that earlier releases stored, as if today's release had stored them.

Three other things have older forms, each of which is read beside its present one: accept.json, a
baseline file, and the descriptions of a caller's envs and network. A resume also allows for a
checkpoint without an id.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

from ppo_atari.config import command_line
from ppo_atari.config.flags import TrainingFlags
from ppo_atari.errors import Refused
from ppo_atari.results.iterations import RunCounters
from ppo_atari.results.output_folder import LoggedIteration, read_iterations, read_result
from ppo_atari.results.parts import Part, in_effect, outcome_of
from ppo_atari.results.records import RESULT_FILE, Outcome, StoredResult
from ppo_atari.util.validation import parsed

# The count of minibatches in a stored run, baseline or sweep that gives no count and no size.
UNSTATED_MINIBATCHES = 16

# milabench's earlier benchmark of this kind. Its runs have only milabench's log.
TORCHATARI = "torchatari"
TORCHATARI_ITERATIONS = 33  # voir ended those runs, long before their step count.


def read_lone_result(folder: Path) -> tuple[StoredResult, list[LoggedIteration]]:
    """Return the result and the measured iterations of a folder that has no parts.jsonl."""
    logged = read_iterations(folder)
    stored = read_result(folder)
    _fill_in_graphs(stored)
    measured = [line for line in logged if not line.warmup]
    if stored.earlier_rates:
        measured = [line for line in measured if line.iteration > _last_set_aside(stored)]
    return stored, measured


def completed_parts(parts: list[Part], folder: Path) -> list[Part]:
    """Return a folder's stored parts with all that an earlier release left out of them."""
    parts = parts or _parts_of_a_lone_result(folder)
    if parts and parts[0].counters.steps and not parts[0].counters.iterations:
        _count_iterations(parts[0], folder)
    for part in parts:
        _fill_in_graphs(part)

    # Before 0.3.0 a part did not store that it started a segment, and fewer facts started one. Its
    # counters followed that rule, so its rates stay together as they were.
    trained = [part for part in in_effect(parts) if part.trains]
    for before, part in pairwise(trained):
        if part.starts_a_segment is None:
            part.starts_a_segment = _old_conditions(before) != _old_conditions(part)
    return parts


def _parts_of_a_lone_result(folder: Path) -> list[Part]:
    """Earlier releases kept only result.json, which stands for one part. A crash can empty it."""
    file = folder / RESULT_FILE
    if not file.exists() or file.stat().st_size == 0:
        return []
    stored = read_result(folder)
    counters = RunCounters(steps=stored.steps, seconds=stored.seconds)
    if stored.recent_return is not None:
        counters.recent_scores = [stored.recent_return]
    if stored.target:
        counters.target_steps = stored.target.steps
        counters.target_seconds = stored.target.seconds
    return [Part(**outcome_of(stored), after_iteration=_last_set_aside(stored), counters=counters)]


def _last_set_aside(stored: StoredResult) -> int:
    """Return the last iteration that belongs to the result's `earlier_rates`, or 0."""
    return stored.earlier_rates[-1].last_iteration if stored.earlier_rates else 0


def _count_iterations(part: Part, folder: Path) -> None:
    """Complete the counters of a part that was made from a result.json, which has only steps."""
    batch_size = parsed(part.config.get("batch_size"), int, folder / RESULT_FILE, "'batch_size'")
    counters = part.counters
    counters.iterations = counters.steps // max(1, batch_size * part.resources.world_size)
    for logged in read_iterations(folder, last=counters.iterations):
        if logged.iteration > part.after_iteration and not logged.warmup:
            counters.add_rate(logged.steps, logged.seconds)


def _old_conditions(part: Part) -> list[object]:
    flags = ("engine", "torch_deterministic", "compile", "cudagraphs", "env_pools")
    machine, resources = part.machine, part.resources
    place = machine.hostname, machine.cpu, machine.accelerator, resources.device
    return [*map(part.config.get, flags), *place, resources.cpu_budget, part.versions, part.edits]


def _fill_in_graphs(outcome: Outcome) -> None:
    """Before 0.3.0, only the flag turned CUDA graphs on."""
    if outcome.resources.cudagraphs is None:
        outcome.resources.cudagraphs = outcome.config.get("cudagraphs") is True


def convolution_precision(result: StoredResult, precision: str) -> str:
    """Return what the convolutions ran in. Release 0.1.0 did not store that."""
    lacks_tf32 = result.resources.device == "cpu" or "rocm" in result.versions.get("torch", "")
    return "fp32" if precision == "tf32" and lacks_tf32 else precision


def with_a_minibatch_count(flags: TrainingFlags) -> TrainingFlags:
    """Give flags that were read from a file the count of minibatches that they stood for."""
    return replace(flags, num_minibatches=flags.num_minibatches or UNSTATED_MINIBATCHES)


def torchatari_flags(command: Sequence[str]) -> TrainingFlags | None:
    """Return the flags in the logged command of a torchatari run, unless they cannot be read."""
    try:
        given = command_line.read(TrainingFlags, command, others=[])
        # It left TF32 on for convolutions, as torch does.
        return with_a_minibatch_count(replace(TrainingFlags(precision="tf32"), **given))
    except Refused:
        return None
