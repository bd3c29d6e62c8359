"""Opening a run's folder: what it holds, and the flags given, decide how the run goes on.

Every rank reads it and decides alike, since the first writes nothing until the others have joined.
"""

import logging
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ppo_atari.config import Config, ResolvedConfig
from ppo_atari.config.config import minibatches_nearest
from ppo_atari.config.flags import FREE_ON_RESUME, Hides, Needs, Role, default_values, flags_marked
from ppo_atari.config.options import as_typed, describe, flag
from ppo_atari.envs.atari import resolve_game
from ppo_atari.errors import Refused
from ppo_atari.results.output_folder import read_result
from ppo_atari.results.parts import Part, read_parts, result_of
from ppo_atari.results.records import (
    CHECKPOINT_FILE,
    EPISODES_FILE,
    ITERATIONS_FILE,
    MODEL_FILE,
    PARTS_FILE,
    RESULT_FILE,
    VIDEO_FILE,
    StoredResult,
)
from ppo_atari.runtime.launch_protocol import LauncherInfo
from ppo_atari.training.checkpoint import Checkpoint, load_checkpoint
from ppo_atari.util.files import LockedFolder, default_parent, json_bytes, new_folder

log = logging.getLogger(__name__)

_LENGTHS = ("num_iterations", "total_timesteps")
_FILES = (
    *(PARTS_FILE, RESULT_FILE, ITERATIONS_FILE, EPISODES_FILE),
    *(CHECKPOINT_FILE, MODEL_FILE, VIDEO_FILE),
)


@dataclass
class OpenRun:
    """A fresh run is one that has neither parts nor a checkpoint."""

    config: Config
    """The flags to go on with."""
    parts: list[Part] = field(default_factory=list)
    checkpoint: Checkpoint | None = None
    finished: StoredResult | None = None
    """Its result, if nothing at all is left to do."""
    learning_flags: dict[str, Any] = field(default_factory=dict)
    """Those that this command gave, of the flags that a resume may not change."""
    lock: LockedFolder | None = None
    closing: ExitStack = field(default_factory=ExitStack)

    @property
    def has_training_left(self) -> bool:
        if self.checkpoint is None:
            return True
        counters = self.checkpoint.counters
        has_reached_target = counters.target_steps is not None and counters.rates > 0
        return not has_reached_target and counters.iterations < (self.config.num_iterations or 0)

    def claim(self, path: Path) -> LockedFolder:
        """A new folder is made only now, so that flags which are refused leave none behind."""
        lock = self.lock or self.closing.enter_context(closing(LockedFolder(path, "--output-dir")))
        held = [path / name for name in _FILES] + list(path.glob(f"D*/{RESULT_FILE}"))
        if not (self.parts or self.checkpoint) and any(file.exists() for file in held):
            advice = ", or continue it with --resume" if (path / CHECKPOINT_FILE).exists() else ""
            raise Refused(
                f"--output-dir {path} already holds a result: choose another folder{advice}"
            )
        return lock


@contextmanager
def open_run(config: Config, launcher: LauncherInfo) -> Iterator[OpenRun]:
    """It locks before it reads, so that no other process can move the run on in between."""
    run = OpenRun(config, learning_flags=_learning_flags(config))
    with run.closing:
        if config.resume or config.auto_resume:
            path = _folder_to_continue(config, launcher)
            if launcher.rank == 0 and path.is_dir():
                lock = LockedFolder(path, _asked_by(config))
                run.lock = run.closing.enter_context(closing(lock))
            run.parts = read_parts(path)
            _refuse_if_it_went_wrong(run.parts, path)
            if config.resume or (path / CHECKPOINT_FILE).exists():
                _from_its_checkpoint(run, path, launcher)
            else:
                _without_a_checkpoint(run, path)
        yield run


def choose_folder(config: Config, launcher: LauncherInfo) -> Path:
    if config.resume:
        return config.resume.absolute()
    asked = config.output_dir or launcher.output_dir
    if asked is None:
        label = f"{config.exp_name}.{config.env_id}.seed{config.seed}"
        return new_folder(default_parent("runs"), label, "--output-dir")
    return Path(asked, "" if launcher.device is None else f"D{launcher.device}").absolute()


def _asked_by(config: Config) -> str:
    return "--resume" if config.resume else "--auto-resume"


def _folder_to_continue(config: Config, launcher: LauncherInfo) -> Path:
    if launcher.meeting and len(launcher.devices) > 1:
        raise Refused(f"{_asked_by(config)} continues one process: use `ppo-atari train` for each")
    if not (path := config.resume):
        return choose_folder(config, launcher)
    if path.name == CHECKPOINT_FILE and not path.is_dir():
        path = path.parent
    if (other := config.output_dir) and other.resolve() != path.resolve():
        raise Refused(f"--output-dir {other}: a resumed run stays in {path}; drop the flag")
    return path


def _refuse_if_it_went_wrong(parts: list[Part], path: Path) -> None:
    for part in parts:
        if part.went_wrong:
            raise Refused(
                f"{path} cannot be continued, because it failed: {part.error}. To go on from its "
                f"weights all the same, copy its {CHECKPOINT_FILE} to a new folder and resume that"
            )


def _from_its_checkpoint(run: OpenRun, path: Path, launcher: LauncherInfo) -> None:
    if not (path / CHECKPOINT_FILE).exists():
        raise Refused(
            f"--resume {path} holds no {CHECKPOINT_FILE}: give the output folder of a run that "
            "saved one, which --checkpoint-every 0 does not"
        )
    run.checkpoint = checkpoint = load_checkpoint(path / CHECKPOINT_FILE)
    if checkpoint.world_size != launcher.world_size:
        raise Refused(
            f"--resume {path} was trained by {checkpoint.world_size} rank(s), not "
            f"{launcher.world_size}: start as many, with torchrun if there are several"
        )
    run.config = replace(
        _continued(run.config, checkpoint, run.parts), resume=path, output_dir=path
    )
    if run.has_training_left:
        return
    if not run.parts:
        raise Refused(
            f"--resume {path} has nothing left to train, and no {RESULT_FILE} to go with its "
            "checkpoint: `ppo-atari eval` plays its policy"
        )
    wanted = [MODEL_FILE, *[VIDEO_FILE] * run.config.capture_video]
    if run.parts[-1].status == "ok" and all((path / name).exists() for name in wanted):
        run.finished = _final_result(run, path)


def _without_a_checkpoint(run: OpenRun, path: Path) -> None:
    """Under --auto-resume: the run is new, never got to its first iteration, or kept none."""
    if run.parts and (last := run.parts[-1]).status == "ok":
        saved = Config.from_stored(last.config, path)
        try:
            _refuse_conflicts(run.config, run.config.given, saved, last.resources.world_size)
            _refuse_dropped_flags(run.config, run.parts)
        except Refused:
            raise Refused(
                f"--output-dir {path} holds a finished run with other flags, and no checkpoint: "
                "choose another folder"
            ) from None
        run.config, run.finished = replace(run.config, output_dir=path), _final_result(run, path)
        return
    has_logged = (path / ITERATIONS_FILE).exists() and (path / ITERATIONS_FILE).stat().st_size
    if has_logged or any(part.counters.steps for part in run.parts):
        run.parts = []  # It cannot be continued, so `claim` will refuse to write over it.
    # It needs checkpoints, whatever the workload says.
    run.config = replace(run.config, checkpoint_every=run.config.checkpoint_every or None)


def _final_result(run: OpenRun, path: Path) -> StoredResult:
    """result.json is only a view, and is written again if a crash has spoilt it."""
    if not (path / PARTS_FILE).exists():
        return read_result(path)
    result, file = result_of(run.parts), path / RESULT_FILE
    content = json_bytes(result.exported(path).as_json())
    if run.lock and not (file.exists() and file.read_bytes() == content):
        run.lock.write(RESULT_FILE, content)
    return result


# The flags of a continued run.


def _learning_flags(config: Config) -> dict[str, Any]:
    names = {*flags_marked(Role.WORKLOAD, Role.LEARNING)}
    return {name: value for name, value in config.given.items() if name in names}


def _continued(config: Config, checkpoint: Checkpoint, parts: list[Part]) -> Config:
    given, saved, ranks = config.given, checkpoint.config, checkpoint.world_size
    asked = given.get("num_iterations") or _iterations_in(
        given.get("total_timesteps", 0), saved, ranks
    )
    is_longer = asked > (saved.num_iterations or 0)
    # A job's first command is still the one that is requeued after its run has been lengthened.
    earlier = parts[-1].earlier_lengths if parts and config.auto_resume else []
    if is_longer or asked in [_iterations_in(steps, saved, ranks) for steps in earlier]:
        given = {name: value for name, value in given.items() if name not in _LENGTHS}
    _refuse_conflicts(config, given, saved, ranks)
    if not config.resume:
        _refuse_dropped_flags(config, parts)

    changes: dict[str, Any] = {"max_seconds": None} | (
        {"num_iterations": asked} if is_longer else {}
    )
    if "device" in given or "cuda" in given:
        changes |= {"device": None, "cuda": True, "cudagraphs": False}
    if config.engine == "reference":
        changes |= {name: getattr(Config, name) for name in flags_marked(Needs.FAST_ENGINE)}
    changes |= {name: given[name] for name in flags_marked(*FREE_ON_RESUME) if name in given}
    if changes.get("checkpoint_every") == 0:  # The one that is there must not fall behind the logs.
        changes["checkpoint_every"] = None
    return replace(saved, **changes)


def _refuse_conflicts(config: Config, given: Mapping[str, Any], saved: Config, ranks: int) -> None:
    conflicts = []
    for name in flags_marked(Role.WORKLOAD, Role.LEARNING):
        if name in given and not _agrees(name, given, saved, ranks):
            had = "none" if getattr(saved, name) is None else getattr(saved, name)
            had = f"--num-minibatches {saved.num_minibatches}" if name == "minibatch_size" else had
            conflicts.append(f"{flag(name)} {given[name]} (the checkpoint has {had})")
    if conflicts:
        raise Refused(
            f"{_asked_by(config)} conflicts with {', '.join(conflicts)}: drop what conflicts"
        )


def _refuse_dropped_flags(config: Config, parts: list[Part]) -> None:
    """Under --auto-resume a command says what a new run would be, so it must say it in full."""
    first = next((part.given for part in reversed(parts) if part.given is not None), {})
    given, defaults = config.given, default_values(config.algorithm)
    replaced = flags_marked(*map(Hides, given))
    if any(name in given for name in _LENGTHS):
        replaced += _LENGTHS
    dropped = [
        as_typed(name, value)
        for name, value in first.items()
        if name not in (*given, *replaced) and value != defaults.get(name)
    ]
    if dropped:
        raise Refused(
            f"--auto-resume: this run was started with {', '.join(dropped)}, which is now left "
            "out. Give it again, use --resume, or choose another --output-dir"
        )


def _agrees(name: str, given: Mapping[str, Any], saved: Config, ranks: int) -> bool:
    """Whether the flag, given at the start, could have led to the saved value."""
    value = given[name]
    if name == "minibatch_size":
        batch_size = (saved.num_envs or 1) * saved.num_steps
        return minibatches_nearest(batch_size, value) == saved.num_minibatches
    is_hidden = any(given.get(hiding) for hiding in flags_marked(Hides(name)))
    was_left_out = value is None and not describe(ResolvedConfig)[name].optional
    if is_hidden or was_left_out or value == getattr(saved, name):
        return True
    if name == "total_timesteps":
        return _iterations_in(value, saved, ranks) == saved.num_iterations
    return name == "env_id" and resolve_game(value, quiet=True) == saved.env_id


def _iterations_in(steps: int, saved: Config, ranks: int) -> int:
    return steps // ((saved.num_envs or 1) * saved.num_steps * ranks)


def earlier_lengths(run: OpenRun, config: ResolvedConfig) -> list[int]:
    """Those that the run had before. It says what a longer one does to the learning rate."""
    lengths = run.parts[-1].earlier_lengths if run.parts else []
    if (
        run.checkpoint
        and config.total_timesteps > (before := run.checkpoint.config).total_timesteps
    ):
        lengths = [*lengths, before.total_timesteps]
        done = run.checkpoint.counters.iterations
        grows = (
            f"The run grows from {before.total_timesteps:,} to {config.total_timesteps:,} steps."
        )
        if config.anneal_lr:
            log.warning(
                "%s The learning rate is annealed over the new length, so it jumps from %.3g to "
                "%.3g, and the run is not the same as one that had this length from the start.",
                grows,
                before.learning_rate * (1 - done / (before.num_iterations or 1)),
                config.learning_rate_at(done + 1),
            )
        else:
            log.info("%s The learning rate is not annealed, and stays as it is.", grows)
    return sorted({steps for steps in lengths if steps < config.total_timesteps})
