"""What scores need of each training process."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ppo_atari.config.roles import Role
from ppo_atari.config.training_flags import TrainingFlags, flags_marked
from ppo_atari.report.finding import RunPlace
from ppo_atari.report.game_score import LAST_GAMES, final_score
from ppo_atari.report.runs import read_run
from ppo_atari.report.settings import Settings, settings_of_process
from ppo_atari.results.output_folder import OutputFolder

log = logging.getLogger(__name__)

# The game and the seed vary within a group, and the rest follow from other flags.
_NOT_SETTINGS = ("env_id", "seed", "envs_per_cpu", "minibatch_size", "num_iterations")


@dataclass(frozen=True)
class TrainingRun:
    folder: Path
    env_id: str
    seed: int
    settings: dict[str, Any]
    """Runs are pooled only where these are equal."""
    steps: int
    score: float
    game_steps: NDArray[np.float64]
    game_scores: NDArray[np.float64]

    @property
    def games(self) -> int:
        """Those that its score is the mean of."""
        return min(len(self.game_scores), LAST_GAMES)


def read_training_runs(place: RunPlace) -> Iterator[TrainingRun]:
    run = read_run(place.folder, place.benchmark)
    for process in run.reporting:
        settings, output = settings_of_process(process, run.name), process.output
        if not (output and output.games and settings.flags):
            log.warning(
                "%s logged no whole game, and is left out", output.path if output else run.folder
            )
            continue
        yield TrainingRun(
            folder=output.path,
            env_id=settings.flags.env_id,
            seed=settings.flags.seed,
            settings=_settings(settings.flags, settings, output),
            steps=output.result.steps,
            score=final_score(output),
            game_steps=np.array([game.step for game in output.games]),
            game_scores=np.array([game.score for game in output.games]),
        )


def _settings(flags: TrainingFlags, settings: Settings, output: OutputFolder) -> dict[str, Any]:
    result = output.result
    found = {name: getattr(flags, name) for name in flags_marked(Role.LEARNING)} | settings.workload
    # Seeds reach a target at different steps, and that is the result and no setting.
    is_whole = result.steps == flags.total_timesteps or (result.target and result.target.reached)
    found["stopped_at"] = None if is_whole else result.steps
    found["failed"] = result.status == "failed" or None
    # A lengthened run had another schedule of learning rates.
    lengths = result.earlier_lengths if flags.anneal_lr else []
    found["lengthened_from"] = " and ".join(f"{steps:,}" for steps in lengths) or None
    return {name: value for name, value in found.items() if name not in _NOT_SETTINGS}
