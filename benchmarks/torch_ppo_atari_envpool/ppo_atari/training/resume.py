"""A checkpoint and the flags given beside --resume, to the flags of the continued run."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ppo_atari.config import Config, ResolvedConfig
from ppo_atari.config.options import describe, flag
from ppo_atari.config.roles import FREE_ON_RESUME, Hides, Needs, Role
from ppo_atari.config.training import minibatches_nearest
from ppo_atari.config.training_flags import flags_marked
from ppo_atari.envs import games
from ppo_atari.errors import Refused
from ppo_atari.record.observer import LiveRun
from ppo_atari.results.files import CHECKPOINT_FILE, RESULT_FILE
from ppo_atari.results.output_folder import read_result
from ppo_atari.runtime.launch_protocol import LauncherInfo
from ppo_atari.training.checkpoint import Checkpoint, load_checkpoint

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
    return name == "env_id" and games.resolve(value, quiet=True) == saved.env_id
