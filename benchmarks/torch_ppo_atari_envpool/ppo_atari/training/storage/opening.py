"""Opening a run's folder: what it holds, and the flags given, decide how the run goes on.

All ranks read it and decide alike, since rank 0 writes nothing until the others have joined.
"""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ppo_atari.algorithms import make_algorithm
from ppo_atari.config import Config, RunConfig
from ppo_atari.config.config import CUSTOM_ENVS
from ppo_atari.config.launch_protocol import LauncherInfo
from ppo_atari.envs.base import EnvFactory
from ppo_atari.errors import Refused
from ppo_atari.networks import find_architecture
from ppo_atari.networks.base import Architecture
from ppo_atari.results.iterations import RunCounters
from ppo_atari.results.output_folder import read_iterations, read_result
from ppo_atari.results.parts import Part, in_effect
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
from ppo_atari.results.segments import read_parts, result_of, split_into_segments
from ppo_atari.training.planning import NO_REPLACEMENTS, Replacements, find_edits
from ppo_atari.training.storage.checkpoint import Checkpoint, load_checkpoint
from ppo_atari.training.storage.policy import digest_of_the_weights_in
from ppo_atari.training.storage.resumed_flags import (
    StoredFlags,
    flags_to_go_on_with,
    learning_flags,
    resume_flag,
)
from ppo_atari.util.folders import LockedFolder, default_parent, new_folder
from ppo_atari.util.reading import size_of, whole_lines
from ppo_atari.util.text import counted
from ppo_atari.util.writing import json_bytes

_FILES = (
    PARTS_FILE,
    RESULT_FILE,
    ITERATIONS_FILE,
    EPISODES_FILE,
    CHECKPOINT_FILE,
    MODEL_FILE,
    VIDEO_FILE,
)
_TO_GO_ON_ANYWAY = f"copy its {CHECKPOINT_FILE} to a new folder and resume that"


@dataclass
class OpenRun:
    """What a process has to go on from. A new run has neither parts nor a checkpoint."""

    config: RunConfig
    """The flags to go on with."""
    parts: list[Part] = field(default_factory=list)
    checkpoint: Checkpoint | None = None
    finished: StoredResult | None = None
    """The run's result, if nothing at all is left to do."""
    learning_flags: dict[str, Any] = field(default_factory=dict)
    """The flags of this command that decide what is learned, and that a resume may not change."""
    bytes_to_keep: dict[str, int] = field(default_factory=dict)
    """How much of each log to keep. The rest is a torn line, or is from after the checkpoint."""
    size_of_parts: int = 0
    """The bytes of parts.jsonl when it was read."""
    lock: LockedFolder | None = None
    exit_stack: ExitStack = field(default_factory=ExitStack)
    """It closes the run's files, and any lock that `claim` took, when the run is closed."""

    @property
    def has_training_left(self) -> bool:
        if self.checkpoint is None:
            return True
        counters = self.checkpoint.counters
        if counters.has_ended_at_its_target:
            return False
        return counters.iterations < (self.config.num_iterations or 0)

    @property
    def path(self) -> Path:
        """The folder of a run that is being continued."""
        assert self.config.resume
        return self.config.resume.absolute()

    @property
    def last_part(self) -> Part | None:
        """The last part that is in effect."""
        parts = in_effect(self.parts)
        return parts[-1] if parts else None

    def claim(self, path: Path) -> LockedFolder:
        """Lock the folder. A new one is made only now, so that refused flags leave none behind."""
        lock = self.lock
        if lock is None:
            lock = self.exit_stack.enter_context(closing(LockedFolder(path, "--output-dir")))
        is_new_run = not self.parts and not self.checkpoint
        if is_new_run:
            _refuse_a_used_folder(path)
        return lock

    def mismatch_with(self, envs: EnvFactory | None, network: Architecture | None) -> str | None:
        """Say why these are not the envs or the network that the run had, if they are not."""
        last = self.last_part
        if last is None:
            return None
        if envs and not envs.could_be(last.own_envs):
            given = f"envs= is {envs.describe()}"
            stored = last.own_envs
        elif envs and last.env_arguments not in (None, envs.describe_arguments()):
            given = f"envs= has {envs.describe_arguments() or 'no arguments'}"
            stored = last.env_arguments or "none"
        elif network and not network.could_be(last.own_network):
            given = f"network= is {network.describe()}"
            stored = last.own_network
        else:
            return None
        return (
            f"{given}, and the run in {self.path} had {stored}: pass the same again. To go on all "
            f"the same, {_TO_GO_ON_ANYWAY}"
        )


@contextmanager
def open_run(
    config: Config, launcher: LauncherInfo, own: Replacements = NO_REPLACEMENTS
) -> Iterator[OpenRun]:
    """Decide how the run goes on. Its folder stays locked until the context ends."""
    with ExitStack() as stack:
        if config.resume or config.auto_resume:
            path = _folder_to_continue(config, launcher)
            lock = None
            # The lock comes first, so that no other process moves the run on while it is read.
            if launcher.rank == 0 and path.is_dir():
                lock = stack.enter_context(closing(LockedFolder(path, resume_flag(config))))
            size_of_parts = size_of(path / PARTS_FILE)
            run = _read_run(config, path, launcher)
            _refuse_another_experiment(run, config, own, launcher)
            run.lock = lock
            run.size_of_parts = size_of_parts
            if run.finished and lock:
                _repair_result(run.finished, lock)
        else:
            run = OpenRun(config.with_defaults())
        if launcher.rank == 0:
            config.warn_if_lengths_disagree(run.config, launcher.world_size)
        run.learning_flags = learning_flags(config)
        stack.enter_context(run.exit_stack)
        yield run


def choose_folder(config: RunConfig, launcher: LauncherInfo) -> Path:
    """Return the output folder. Under a launcher, each device has a subfolder of its own."""
    if config.resume:
        return config.resume.absolute()
    asked = config.output_dir or launcher.output_dir
    if asked is None:
        label = f"{config.exp_name}.{config.env_id}.seed{config.seed}"
        return new_folder(default_parent("runs"), label, "--output-dir")
    if launcher.device is None:
        return Path(asked).absolute()
    return Path(asked, f"D{launcher.device}").absolute()


def _refuse_a_used_folder(path: Path) -> None:
    files = [path / name for name in _FILES]
    files += path.glob(f"D*/{RESULT_FILE}")
    if not any(file.exists() for file in files):
        return
    advice = "choose another folder"
    if (path / CHECKPOINT_FILE).exists():
        advice += ", or continue it with --resume"
    raise Refused(f"--output-dir {path} already holds a result: {advice}")


def _folder_to_continue(config: Config, launcher: LauncherInfo) -> Path:
    if launcher.meeting and len(launcher.devices) > 1:
        raise Refused(
            f"{resume_flag(config)} continues one process: use `ppo-atari train` for each"
        )
    path = config.resume
    if path is None:
        return choose_folder(config.with_defaults(), launcher)
    if path.name == CHECKPOINT_FILE and not path.is_dir():
        path = path.parent
    if config.output_dir and config.output_dir.resolve() != path.resolve():
        raise Refused(
            f"--output-dir {config.output_dir}: a resumed run stays in {path}; drop the flag"
        )
    return path


def _read_run(config: Config, path: Path, launcher: LauncherInfo) -> OpenRun:
    """Open the run that --resume or --auto-resume names, by what its folder holds."""
    all_parts = read_parts(path)
    parts = in_effect(all_parts)
    for part in parts:
        if part.went_wrong:
            raise Refused(
                f"{path} cannot be continued, because it failed: {part.error}. To go on from its "
                f"weights all the same, {_TO_GO_ON_ANYWAY}"
            )
    if (path / CHECKPOINT_FILE).exists():
        return _open_at_the_checkpoint(config, all_parts, path, launcher)
    if config.resume:
        raise Refused(
            f"--resume {path} holds no {CHECKPOINT_FILE}: give the output folder of a run that "
            "saved one, which --checkpoint-every 0 does not"
        )

    # A run that finished without a checkpoint can give its result, but cannot be lengthened.
    if parts and parts[-1].status == "ok":
        last_flags = RunConfig.from_stored(parts[-1].config, path)
        stored = StoredFlags(last_flags, parts[-1].resources.world_size, "the finished run")
        flags = _continued_flags(config, stored, parts, path, launcher)
        if flags.num_iterations != last_flags.num_iterations:
            raise Refused(
                f"{path} holds no {CHECKPOINT_FILE} to lengthen: choose another --output-dir"
            )
        return OpenRun(flags, all_parts, finished=_final_result(parts, path))

    # Any other must be new, or have ended before it had trained anything.
    flags = config.with_defaults()
    if flags.checkpoint_every == 0:  # --auto-resume needs checkpoints, whatever the workload says.
        flags = replace(flags, checkpoint_every=None)
    has_trained = size_of(path / ITERATIONS_FILE) or any(part.counters.steps for part in all_parts)
    if has_trained:
        raise Refused(
            f"--output-dir {path} already holds a result, and no {CHECKPOINT_FILE} to continue it "
            "from: choose another folder"
        )
    return OpenRun(flags, all_parts, bytes_to_keep=_bytes_to_keep(path, RunCounters()))


def _refuse_another_experiment(
    run: OpenRun, given: Config, own: Replacements, launcher: LauncherInfo
) -> None:
    """Refuse to go on with other code, first weights, envs or network than the run has had.

    A run that has training left compares its envs and its network later, once the ranks have met.
    """
    if not run.config.resume:  # It starts from the beginning.
        return
    if own.envs and not run.config.env_id.startswith(CUSTOM_ENVS):
        raise Refused(f"this run played envpool's {run.config.env_id}: drop envs=")
    last = run.last_part
    if last is None:
        return

    source = given.init_from
    if source and source.exists() and digest_of_the_weights_in(source) != last.initial_weights:
        raise Refused(
            f"--init-from {source} does not hold the weights from which the run in {run.path} "
            "started: continue it with --resume alone, or choose another --output-dir"
        )

    # The stored flags have all their counts, so the hardware decides nothing here.
    config = run.config.resolved(cpu_budget=1, accelerated=False, world_size=launcher.world_size)
    edits = ", ".join(find_edits(make_algorithm(config, own.algorithm))) or None
    if edits != last.edits:
        raise Refused(
            f"this run has {edits or 'the shipped code'}, and the run in {run.path} had "
            f"{last.edits or 'the shipped code'}: use the same code, and pass any algorithm= "
            f"again. To go on all the same, {_TO_GO_ON_ANYWAY}"
        )

    if run.finished and launcher.rank == 0:
        network = None
        if own.network and run.checkpoint:
            network = find_architecture(run.config, run.checkpoint.spaces, own.network)
        mismatch = run.mismatch_with(own.envs, network)
        if mismatch:
            raise Refused(mismatch)


def _open_at_the_checkpoint(
    config: Config, all_parts: list[Part], path: Path, launcher: LauncherInfo
) -> OpenRun:
    parts = in_effect(all_parts)
    checkpoint = load_checkpoint(path / CHECKPOINT_FILE)
    stored = StoredFlags(checkpoint.config, checkpoint.world_size, "the checkpoint")
    _refuse_another_runs_checkpoint(checkpoint, stored, all_parts, path)
    run = OpenRun(_continued_flags(config, stored, parts, path, launcher), all_parts, checkpoint)
    if not parts and not run.has_training_left:
        raise Refused(
            f"--resume {path} has nothing left to train, and no {RESULT_FILE} to go with its "
            "checkpoint: `ppo-atari eval` plays its policy"
        )
    final_files = [MODEL_FILE, VIDEO_FILE] if run.config.capture_video else [MODEL_FILE]
    has_ended_well = bool(parts) and parts[-1].status == "ok"
    has_its_files = all((path / name).exists() for name in final_files)
    if has_ended_well and has_its_files and not run.has_training_left:
        run.finished = _final_result(parts, path)
    else:
        run.bytes_to_keep = _bytes_to_keep(path, checkpoint.counters)
    return run


def _continued_flags(
    config: Config, stored: StoredFlags, parts: list[Part], path: Path, launcher: LauncherInfo
) -> RunConfig:
    """Return the flags to go on with in this folder, or refuse a command that does not fit it."""
    if stored.world_size != launcher.world_size:
        raise Refused(
            f"{resume_flag(config)} {path} was trained by {counted(stored.world_size, 'rank')}, "
            f"not {launcher.world_size}: start as many, with torchrun if there are several"
        )
    flags = flags_to_go_on_with(config, stored, parts)
    return replace(flags, resume=path, output_dir=path)


def _refuse_another_runs_checkpoint(
    checkpoint: Checkpoint, stored: StoredFlags, parts: list[Part], path: Path
) -> None:
    if not parts:
        return
    last = in_effect(parts)[-1]
    differences = stored.differences_from(RunConfig.from_stored(last.config, path))
    # Without parts.jsonl there is only an old result.json, which has no id and may be behind its
    # checkpoint. An old checkpoint has no id either.
    has_parts_file = size_of(path / PARTS_FILE) > 0
    ids = {part.run for part in parts} | {part.copied_from for part in parts}
    most_iterations = max(part.counters.iterations for part in parts)
    if differences:
        cause = f"it has another {', '.join(differences)}"
    elif has_parts_file and checkpoint.run and checkpoint.run not in ids:
        cause = "it has another id"
    elif has_parts_file and checkpoint.counters.iterations > most_iterations:
        cause = "it has more iterations than were trained there"
    else:
        return
    raise Refused(
        f"{path / CHECKPOINT_FILE} is not of the run in that folder, since {cause}: put back "
        "the run's own, or move this one to a new folder and resume that"
    )


def _bytes_to_keep(path: Path, saved: RunCounters) -> dict[str, int]:
    """Return how much of each log to keep. It goes by the lines, as an editor may change sizes."""
    return {
        PARTS_FILE: whole_lines(path / PARTS_FILE, "number").size,
        ITERATIONS_FILE: whole_lines(path / ITERATIONS_FILE, "iteration", saved.iterations).size,
        EPISODES_FILE: whole_lines(path / EPISODES_FILE, "step", saved.steps).size,
    }


def _final_result(parts: list[Part], path: Path) -> StoredResult:
    if not (path / PARTS_FILE).exists():
        return read_result(path)
    logged = read_iterations(path, last=parts[-1].counters.iterations)
    last_segment = split_into_segments(parts, logged)[-1]
    return result_of(parts, last_segment.result.earlier_rates)


def _repair_result(result: StoredResult, folder: LockedFolder) -> None:
    """Write result.json again if a crash has spoilt it. It is only a view of the parts."""
    if not (folder.path / PARTS_FILE).exists():
        return
    file = folder.path / RESULT_FILE
    content = json_bytes(result.exported(None).as_json())
    if not file.exists() or file.read_bytes() != content:
        folder.write(RESULT_FILE, content)
