"""Which thread takes which pool's steps. No pool waits for another pool's emulators."""

from collections.abc import Callable, Sequence
from queue import SimpleQueue

import numpy as np
from numpy.typing import NDArray

from ppo_atari.engines.base import Stopwatch
from ppo_atari.engines.fast.actors import Actor
from ppo_atari.engines.fast.worker_threads import Workers
from ppo_atari.envs.base import Pool
from ppo_atari.runtime.stopping import Check

Floats = NDArray[np.float32]
Chore = Callable[[], None]
"""Other work for the calling thread, at moments when the emulators are busy."""


class Player:
    """One pool's part of a rollout. `act` and `wait` take turns, until `act` returns False.

    The arrays are indexed by step and env. `outcomes` stacks five such arrays: action, reward,
    terminated, truncated and mask.
    """

    def __init__(
        self, pool: Pool, actor: Actor, noise: Floats, outputs: Floats, outcomes: Floats
    ) -> None:
        self._pool = pool
        self._actor = actor
        self._noise = noise
        self._outputs = outputs
        self._outcomes = outcomes
        self._step = 0
        self._watch = Stopwatch()
        self.seconds = self._watch.seconds
        self._observe()

    def act(self) -> bool:
        """Run the network, and start the envs' next step. Return False if there is none."""
        step = self._step
        outputs = self._actor.infer()
        self._outputs[step] = outputs
        if step == len(self._noise):
            self._watch.lap("inference")
            return False
        logits = outputs[:, :-1]
        actions = (logits + self._noise[step]).argmax(1)
        self._outcomes[0, step] = actions
        self._watch.lap("inference")  # Before the envs start, since they may take this CPU.
        self._pool.send(actions)
        return True

    def wait(self) -> None:
        """Wait for the envs, and store their step. This makes no call to an accelerator."""
        transition = self._pool.receive()
        self._outcomes[1:, self._step] = transition[1:]  # All but the frames.
        self._watch.lap("emulation")
        self._step += 1
        self._observe()

    def _observe(self) -> None:
        self._actor.observe(self._step, self._pool.frames)
        self._watch.lap("transfer")


def play_side_by_side(
    players: Sequence[Player], workers: Workers, check: Check, meanwhile: Chore
) -> None:
    """Each pool has a worker, which also runs the network for it."""

    def play(worker: int) -> None:
        player = players[worker]
        while player.act():
            check()
            if worker == 0:
                meanwhile()
            player.wait()

    workers.run(play, len(players))


def serve_when_ready(
    players: Sequence[Player], workers: Workers, check: Check, meanwhile: Chore
) -> None:
    """The calling thread runs the network for whichever pool is ready, first come first served.

    envpool cannot be polled, so each pool has another worker that waits for it.
    """
    ready: SimpleQueue[Player | None] = SimpleQueue()
    has_sent: dict[Player, SimpleQueue[bool]] = {player: SimpleQueue() for player in players}
    for player in players:
        ready.put(player)

    def serve() -> None:
        playing = len(players)
        served = 0
        try:
            while playing > 0:
                player = ready.get()
                if player is None:
                    return
                if player.act():
                    has_sent[player].put(True)
                else:
                    playing -= 1
                check()
                served += 1
                if ready.empty() or served == len(players):
                    meanwhile()
                    served = 0
        finally:
            for queue in has_sent.values():
                queue.put(False)

    def wait_for(player: Player) -> None:
        try:
            while has_sent[player].get():
                player.wait()
                ready.put(player)
        finally:
            ready.put(None)  # If this worker has failed, the server must not wait for it.

    def work(worker: int) -> None:
        if worker == 0:
            serve()
        else:
            wait_for(players[worker - 1])

    workers.run(work, 1 + len(players))
