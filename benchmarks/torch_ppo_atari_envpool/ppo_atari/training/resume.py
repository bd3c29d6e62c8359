"""A checkpoint and the flags given beside --resume, to the flags of the continued run."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ppo_atari.config import Config, ResolvedConfig
from ppo_atari.config.config import minibatches_nearest
from ppo_atari.config.flags import FREE_ON_RESUME, Hides, Needs, Role, TrainingFlags, flags_marked
from ppo_atari.config.options import describe, flag
from ppo_atari.envs.atari import resolve_game
from ppo_atari.errors import Refused, RunFailed
from ppo_atari.networks.base import NetworkFactory
from ppo_atari.results.output_folder import LoggedIteration, read_log, read_result
from ppo_atari.results.records import (
    CHECKPOINT_FILE,
    ITERATIONS_FILE,
    MODEL_FILE,
    RESULT_FILE,
    VIDEO_FILE,
    EarlierRates,
    RunCounters,
    RunRecord,
    StoredResult,
)
from ppo_atari.runtime import device as devices
from ppo_atari.runtime.launch_protocol import LauncherInfo
from ppo_atari.runtime.stopping import Check
from ppo_atari.training.checkpoint import Checkpoint, load_checkpoint, model_bytes
from ppo_atari.training.evaluation import record_game
from ppo_atari.training.folder import LOGS, choose_folder
from ppo_atari.training.state import LiveRun
from ppo_atari.util import extras
from ppo_atari.util.files import LockedFolder, json_bytes, parsed

log = logging.getLogger(__name__)

_LENGTHS = ("num_iterations", "total_timesteps")


def continued(config: Config, launcher: LauncherInfo) -> tuple[Config, Checkpoint]:
    given = config.given
    folder: Path = given["resume"]
    if folder.name == CHECKPOINT_FILE and not folder.is_dir():
        folder = folder.parent
    if launcher.meeting and len(launcher.devices) > 1:
        raise Refused(f"--resume {folder} continues one process: use `ppo-atari train` for each")
    if not (folder / CHECKPOINT_FILE).exists():
        raise Refused(
            f"--resume {folder} holds no {CHECKPOINT_FILE}: give the output folder of a run that "
            "saved one, which --checkpoint-every 0 does not"
        )
    if (other := config.output_dir) and other.resolve() != folder.resolve():
        raise Refused(f"--output-dir {other}: a resumed run stays in {folder}; drop the flag")
    checkpoint = load_checkpoint(folder / CHECKPOINT_FILE)
    if checkpoint.world_size != launcher.world_size:
        raise Refused(
            f"--resume {folder} was trained by {checkpoint.world_size} rank(s), not "
            f"{launcher.world_size}: start as many, with torchrun if there are several"
        )
    longer = _longer_length(given, checkpoint.config, checkpoint.world_size)
    has_other_length = longer or _is_an_earlier_length(given, checkpoint, folder)
    kept = {name: x for name, x in given.items() if not (has_other_length and name in _LENGTHS)}
    refuse_conflicts(kept, checkpoint.config, checkpoint.world_size)

    changes: dict[str, Any] = {"max_seconds": None} | ({"num_iterations": longer} if longer else {})
    if "device" in given or "cuda" in given:
        changes |= {"device": None, "cuda": True, "cudagraphs": False}
    if config.engine == "reference":
        changes |= {name: getattr(Config, name) for name in flags_marked(Needs.FAST_ENGINE)}
    changes |= {name: given[name] for name in flags_marked(*FREE_ON_RESUME) if name in given}
    changes |= {"resume": folder, "output_dir": folder}
    if changes.get("checkpoint_every") == 0:  # The one that is there must not fall behind the logs.
        changes["checkpoint_every"] = None
    return replace(checkpoint.config, **changes), checkpoint


def note_lengthening(checkpoint: Checkpoint, run: LiveRun) -> None:
    """Says what a longer length does to the learning rate, and records the earlier length."""
    before, now = checkpoint.config, run.config
    iterations, done = before.num_iterations or 0, checkpoint.counters.iterations
    if now.num_iterations <= iterations:
        return
    if before.total_timesteps not in run.record.earlier_lengths:
        run.record.earlier_lengths.append(before.total_timesteps)
    grows = f"The run grows from {before.total_timesteps:,} to {now.total_timesteps:,} steps."
    if not now.anneal_lr:
        log.info("%s The learning rate is not annealed, and stays as it is.", grows)
        return
    log.warning(
        "%s The learning rate is annealed over the new length, so it jumps from %.3g to %.3g, "
        "and the run is not the same as one that had this length from the start.",
        grows,
        before.learning_rate * (1 - done / iterations),
        now.learning_rate_at(done + 1),
    )


def refuse_conflicts(given: Mapping[str, Any], saved: Config, world_size: int) -> None:
    conflicts = []
    for name in flags_marked(Role.WORKLOAD, Role.LEARNING):
        if name in given and not _agrees(name, given, saved, world_size):
            had = "none" if getattr(saved, name) is None else getattr(saved, name)
            had = f"--num-minibatches {saved.num_minibatches}" if name == "minibatch_size" else had
            conflicts.append(f"{flag(name)} {given[name]} (the checkpoint has {had})")
    if conflicts:
        asked = "--auto-resume" if given.get("auto_resume") else "--resume"
        raise Refused(f"{asked} conflicts with {', '.join(conflicts)}: drop what conflicts")


def _longer_length(given: Mapping[str, Any], saved: Config, world_size: int) -> int | None:
    """In iterations. None unless the flags ask for more than the run had."""
    asked = _asked_iterations(given, saved, world_size)
    return asked if asked > (saved.num_iterations or 0) else None


def _is_an_earlier_length(given: Mapping[str, Any], checkpoint: Checkpoint, folder: Path) -> bool:
    """A job's first command is still the one that is requeued after its run has been lengthened."""
    if not (given.get("auto_resume") and (folder / RESULT_FILE).exists()):
        return False
    saved = checkpoint.config, checkpoint.world_size
    earlier = [_iterations_in(steps, *saved) for steps in read_result(folder).earlier_lengths]
    return _asked_iterations(given, *saved) in earlier


def _asked_iterations(given: Mapping[str, Any], saved: Config, world_size: int) -> int:
    steps = given.get("total_timesteps", 0)
    return int(given.get("num_iterations") or _iterations_in(steps, saved, world_size))


def _iterations_in(steps: int, saved: Config, world_size: int) -> int:
    return steps // ((saved.num_envs or 1) * saved.num_steps * world_size)


def _agrees(name: str, given: Mapping[str, Any], saved: Config, world_size: int) -> bool:
    """Whether the flag, given at the start, could have led to the saved value."""
    value = given[name]
    is_hidden = any(given.get(hiding) for hiding in flags_marked(Hides(name)))
    was_left_out = value is None and not describe(ResolvedConfig)[name].kind.optional
    if name == "minibatch_size":
        batch_size = (saved.num_envs or 1) * saved.num_steps
        return minibatches_nearest(batch_size, value) == saved.num_minibatches
    if is_hidden or was_left_out or value == getattr(saved, name):
        return True
    if name == "total_timesteps":
        return _iterations_in(value, saved, world_size) == saved.num_iterations
    return name == "env_id" and resolve_game(value, quiet=True) == saved.env_id


# One command for a run's first start and for every requeue: what its folder holds decides.


def start_or_continue(config: Config, launcher: LauncherInfo) -> tuple[Config, StoredResult | None]:
    """The flags to run with, and the result of a run that is over and has no checkpoint.

    All ranks decide alike, since the first writes nothing until the others have joined it.
    """
    if launcher.meeting and len(launcher.devices) > 1:
        raise Refused("--auto-resume continues one process: use `ppo-atari train` for each")
    folder = choose_folder(config, launcher)
    if config.resume or (folder / CHECKPOINT_FILE).exists():
        return replace(config, resume=folder, output_dir=folder), None
    if _has_trained(folder) and (result := read_result(folder)).status == "ok":
        saved = parsed(result.config, Config, folder / RESULT_FILE)
        try:
            refuse_conflicts(config.given, saved, result.resources.world_size)
        except Refused:
            raise Refused(
                f"--output-dir {folder} holds a finished run with other flags, and no checkpoint: "
                "choose another folder"
            ) from None
        return replace(config, output_dir=folder), result
    if launcher.rank == 0 and (folder / RESULT_FILE).exists() and not _has_trained(folder):
        _clear_false_start(folder)
    # It needs checkpoints, whatever the workload says.
    return replace(config, checkpoint_every=config.checkpoint_every or None), None


def _has_trained(folder: Path) -> bool:
    log = folder / ITERATIONS_FILE
    return log.exists() and log.stat().st_size > 0


def _clear_false_start(folder: Path) -> None:
    """A run that was ended before its first checkpoint leaves a result of no steps."""
    with closing(LockedFolder(folder, "--output-dir")):
        if read_result(folder).steps == 0:
            for name in (*LOGS, RESULT_FILE):
                (folder / name).unlink(missing_ok=True)


# A rate keeps the engine, device and machine that it was measured on.
#
# A resumed run goes on adding to its rates only under the same conditions. Otherwise they are set
# aside with their own labels, and the run's rate starts afresh.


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


# Resuming a run that has nothing left to train. Its rates and their labels stay as they are.


def has_nothing_left(checkpoint: Checkpoint, config: Config) -> bool:
    counters = checkpoint.counters
    has_reached_target = counters.target_steps is not None and counters.rates > 0
    return has_reached_target or counters.iterations >= (config.num_iterations or 0)


def complete_run(
    path: Path,
    checkpoint: Checkpoint,
    config: Config,
    custom: NetworkFactory | None,
    launcher: LauncherInfo,
    check: Check,
) -> StoredResult:
    """Writes only what is missing, if the run was ended between its last checkpoint and `ok`."""
    if not (path / RESULT_FILE).exists():
        raise Refused(
            f"--resume {path} has nothing left to train, and no {RESULT_FILE} to go with its "
            "checkpoint: `ppo-atari eval` plays its policy"
        )
    result = read_result(path)
    if result.diverged or (result.self_check and not result.self_check.passed):
        raise RunFailed(f"{path} has nothing left to train, and it failed: {result.error}")
    wants_video = config.capture_video and not (path / VIDEO_FILE).exists()
    if launcher.rank or (result.status == "ok" and not wants_video):
        return result
    with closing(LockedFolder(path, "--resume")) as folder:
        if wants_video:
            extras.require("video", "--capture-video")
            device = devices.choose(config, launcher)
            record_game(
                checkpoint.model,
                checkpoint.model.network(custom, path),
                device,
                partial(folder.write, VIDEO_FILE),
                check,
            )
        if result.status != "ok":
            folder.write(MODEL_FILE, model_bytes(checkpoint.model))
            result.count(checkpoint.counters, config.target_return)
            result.status, result.error = "ok", None
            folder.write(RESULT_FILE, json_bytes(result.exported(path).as_json()))
    return result
