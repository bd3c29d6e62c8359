"""When the model, checkpoints and the video are written."""

import dataclasses
from collections.abc import Callable

from .. import results
from ..checkpoint import Checkpoint, Model, save_checkpoint, save_model
from ..engine import Engine, Setup
from ..evaluation import record_game
from ..results import Tally
from .folder import Folder


class Saver:
    """With checkpoints on, it keeps a copy of the last finished iteration's state.

    A signal can come in the middle of an update, and the run does not wait for that to end.
    """

    def __init__(self, folder: Folder, setup: Setup, world_size: int) -> None:
        self._folder, self._setup, self._world_size = folder, setup, world_size
        self._unsaved: Checkpoint | None = None

    def start(self, engine: Engine, tally: Tally) -> None:
        """Saving now makes a run resumable from its first moment, and counts the restart."""
        self._copy(engine, tally)
        self.save_latest()

    def after_iteration(self, engine: Engine, tally: Tally) -> None:
        self._copy(engine, tally)
        if tally.iterations % (self._setup.plan.checkpoint_every or 1) == 0:
            self.save_latest()

    def save_latest(self) -> None:
        if self._unsaved:
            self._folder.sync()
            save_checkpoint(self._folder.path / results.CHECKPOINT_FILE, self._unsaved)
            self._unsaved = None

    def save_final(self, engine: Engine) -> None:
        self.save_latest()
        self._model = Model(self._setup.plan, self._setup.source.spaces, engine.state()["weights"])
        save_model(self._folder.path / results.MODEL_FILE, self._model)

    def save_video(self, check: Callable[[], None]) -> None:
        record_game(self._model, self._setup.device, self._folder.path / results.VIDEO_FILE, check)

    def _copy(self, engine: Engine, tally: Tally) -> None:
        if self._setup.plan.checkpoint_every:
            self._unsaved = Checkpoint(
                config=self._setup.plan,
                spaces=self._setup.source.spaces,
                engine=engine.state(),
                tally=dataclasses.replace(tally),
                world_size=self._world_size,
                log_sizes=self._folder.log_sizes(),
            )
