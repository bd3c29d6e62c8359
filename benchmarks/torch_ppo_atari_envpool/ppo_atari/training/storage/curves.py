"""Learning curves under CleanRL's tag names, for TensorBoard and for Weights & Biases.

TensorBoard's events are encoded here, because SummaryWriter's own thread would hide a full disk.
"""

import io
import struct
import time
from collections.abc import Iterator

from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.proto.summary_pb2 import Summary
from tensorboardX.record_writer import masked_crc32c

from ppo_atari.errors import RunFailed
from ppo_atari.results.iterations import Iteration
from ppo_atari.training.storage.state import RunState
from ppo_atari.util import extras

_CLEANRLS_NAMES = {"clip_fraction": "clipfrac"}


def scalars(iteration: Iteration) -> Iterator[tuple[int, dict[str, float]]]:
    """Yield each step that has values to plot, in order, with those values by their tags."""
    for game in iteration.episodes:
        of_game = {"charts/episodic_return": game.score, "charts/episodic_length": game.length}
        yield game.step, of_game
    values = {}
    for name, value in iteration.losses.items():
        if name != "epochs":  # The loop counts these. All the rest comes from the algorithm.
            values[f"losses/{_CLEANRLS_NAMES.get(name, name)}"] = value
    values["charts/learning_rate"] = iteration.learning_rate
    if not iteration.warmup:
        values["charts/SPS"] = iteration.steps_per_second
    if iteration.recent_return is not None:
        values["charts/avg_episodic_return"] = iteration.recent_return
    yield iteration.total_steps, values


def events_file(part: int) -> str:
    """Name a part's own events file. An open TensorBoard cannot follow a file that shrinks."""
    name = "events.out.tfevents.0.ppo_atari"
    return f"{name}.{part:06}" if part else name


def first_events(steps_done: int) -> bytes:
    """Encode a file's start, which makes TensorBoard drop what was logged after `steps_done`."""
    start = Event(step=steps_done + 1, session_log=SessionLog(status=SessionLog.START))
    return _encoded([Event(file_version="brain.Event:2"), start])


def events_of(iteration: Iteration) -> bytes:
    events = []
    for step, values in scalars(iteration):
        entries = [Summary.Value(tag=tag, simple_value=value) for tag, value in values.items()]
        events.append(Event(step=step, summary=Summary(value=entries)))
    return _encoded(events)


def _encoded(events: list[Event]) -> bytes:
    records = io.BytesIO()
    for event in events:
        event.wall_time = time.time()
        content = event.SerializeToString()
        for piece in (struct.pack("<Q", len(content)), content):
            records.write(piece + struct.pack("<I", masked_crc32c(piece)))
    return records.getvalue()


class WeightsAndBiases:
    """Sends the curves to Weights & Biases, for --track."""

    def __init__(self, run: RunState) -> None:
        wandb = extras.require("wandb", "--track")
        config = run.config
        try:
            self._tracker = wandb.init(
                project=config.wandb_project_name,
                entity=config.wandb_entity,
                name=f"{config.env_id}__{config.exp_name}__{config.seed}",
                id=run.part.run,
                resume="allow",
                config=run.part.config,
                dir=run.folder,
                settings=wandb.Settings(console="off"),
            )
        except wandb.Error as error:
            raise RunFailed(
                f"--track failed ({error}): run `wandb login`, or set WANDB_MODE=offline"
            ) from error
        self._tracker.define_metric("*", step_metric="global_step")

    def record(self, iteration: Iteration) -> None:
        for step, values in scalars(iteration):
            self._tracker.log(values | {"global_step": step})

    def finish(self, succeeded: bool) -> None:
        self._tracker.finish(exit_code=0 if succeeded else 1)
