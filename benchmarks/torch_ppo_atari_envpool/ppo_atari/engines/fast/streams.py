"""An update and a rollout at once on an accelerator, from one host thread.

Each has a stream. The update's minibatches are launched between the rollout's steps, a few at a
time: CUDA queues only about a thousand launches, and then blocks the host, and so the actor.
"""

from collections.abc import Callable, Generator

import torch
from torch import Tensor

from ppo_atari.algorithms.base import Trajectory
from ppo_atari.engines.base import Overlap, RolloutTimes
from ppo_atari.runtime.device import URGENT, DeviceSpan, synchronize
from ppo_atari.runtime.ranks import Ranks

# One runs, and one is ready to follow it. Two of the ResNet's fit in the queue.
MINIBATCHES_IN_FLIGHT = 2

Play = Callable[[Callable[[], None]], tuple[Trajectory, RolloutTimes]]
"""Plays a rollout, and calls its argument between the steps."""


class Streams:
    def __init__(self, device: torch.device, ranks: Ranks) -> None:
        self._device = device
        self._ranks = ranks
        self._learner_stream = torch.Stream(device)
        self._actor_stream = torch.Stream(device, priority=URGENT)  # The emulators wait for it.

    def run(self, steps: Generator[None, None, Tensor], play: Play) -> Overlap:
        """Play a rollout, and take the update's optimiser steps meanwhile."""
        for stream in (self._learner_stream, self._actor_stream):
            stream.wait_stream(torch.accelerator.current_stream(self._device))
        update = _UpdateInFlight(steps, self._learner_stream, self._device, self._ranks)
        try:
            update.launch_if_there_is_room()
            with self._actor_stream:
                trajectory, times = play(update.launch_if_there_is_room)
            while update.losses is None:
                update.launch()
        finally:  # Also after a signal, so that nothing still uses memory that is let go.
            synchronize(self._device)
        learner_seconds = sum(span.wait() for span in update.spans)
        return Overlap(update.losses, trajectory, times, learner_seconds)


class _UpdateInFlight:
    """An update that is launched a minibatch at a time. `losses` is None until all are launched."""

    def __init__(
        self,
        steps: Generator[None, None, Tensor],
        stream: torch.Stream,
        device: torch.device,
        ranks: Ranks,
    ) -> None:
        self._steps = steps
        self._stream = stream
        self._device = device
        self._ranks = ranks
        self.spans: list[DeviceSpan] = []
        self.losses: Tensor | None = None

    def launch_if_there_is_room(self) -> None:
        if self.losses is not None:
            return
        if len(self.spans) < MINIBATCHES_IN_FLIGHT or self.spans[-MINIBATCHES_IN_FLIGHT].is_over():
            self.launch()

    def launch(self) -> None:
        """Launch the next minibatch."""
        span = DeviceSpan(self._device)
        self.spans.append(span)
        with self._stream, span:
            try:
                next(self._steps)
            except StopIteration as end:
                self.losses = end.value
        if self.losses is not None:
            self._ranks.gather(None)  # After a vote, the ranks heed a signal during the rollout.
