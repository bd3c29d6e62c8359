"""One command for a run's first start and for every requeue: what its folder holds decides."""

from contextlib import closing
from dataclasses import replace
from pathlib import Path

from ppo_atari.config import Config
from ppo_atari.errors import Refused
from ppo_atari.record.folder import LOGS, choose_folder
from ppo_atari.results.files import CHECKPOINT_FILE, ITERATIONS_FILE, RESULT_FILE
from ppo_atari.results.output_folder import read_result
from ppo_atari.results.result import StoredResult
from ppo_atari.runtime.launch_protocol import LauncherInfo
from ppo_atari.training.resume import refuse_conflicts
from ppo_atari.util.file_reading import parsed
from ppo_atari.util.locked_folder import LockedFolder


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
