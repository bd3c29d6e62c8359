"""Playing a rollout: an actor and a player for each pool, and the threads that serve them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from queue import SimpleQueue

import numpy as np
import torch
from numpy.typing import NDArray

from ppo_atari.algorithms.base import Trajectory
from ppo_atari.engines.base import EngineSpec, RolloutTimes, Stopwatch
from ppo_atari.engines.fast.frames import FrameStore, SharedScreens, WholeFrames, channels_last
from ppo_atari.engines.fast.network import Network
from ppo_atari.engines.fast.streams import prepared
from ppo_atari.engines.fast.workers import Workers
from ppo_atari.envs.base import Frames, Pool
from ppo_atari.runtime.device import URGENT, DeviceSpan, is_accelerator, pinned_buffer
from ppo_atari.runtime.stopping import Check


class Actor(ABC):
    """It stores one pool's frames, and runs the network on them."""

    def __init__(self, network: Network) -> None:
        self.network = network
        self._device_seconds = 0.0

    def take_device_seconds(self) -> float:
        """How long an accelerator has worked for it since the last call."""
        seconds, self._device_seconds = self._device_seconds, 0.0
        return seconds

    @abstractmethod
    def observe(self, step: int, frames: Frames) -> None: ...

    @abstractmethod
    def infer(self) -> NDArray[np.float32]:
        """The network's outputs for the frames last observed. The next call may overwrite them."""


class CpuActor(Actor):
    def __init__(
        self, spec: EngineSpec, network: Network, pool: Pool, store: SharedScreens
    ) -> None:
        super().__init__(network)
        self._envs, self._store = pool.envs, store
        self.observe(0, pool.frames)
        prepared(self.infer, (), (), spec.config)

    def observe(self, step: int, frames: Frames) -> None:
        self._store.put(step, self._envs, frames)
        self._frames = channels_last(torch.from_numpy(frames))

    def infer(self) -> NDArray[np.float32]:
        return self.network.infer(self._frames).numpy()


class DeviceActor(Actor):
    """A step goes from pinned memory to pinned memory, so that it can be one graph."""

    def __init__(self, spec: EngineSpec, network: Network, pool: Pool, store: WholeFrames) -> None:
        super().__init__(network)
        storage = self._storage = store.by_step[:, pool.envs]
        self._span = DeviceSpan(spec.device)
        spaces, envs = spec.envs.spaces, storage.shape[1]
        self._step = _Upload((1,), torch.int64, spec.device)
        self._frames = _Upload((envs, *spaces.frame_shape), torch.uint8, spec.device)
        self._transposed = self._frames.on_device.permute(0, 2, 3, 1)
        self._channels_last = storage.new_zeros((1, *storage.shape[1:]))
        self._inputs = self._channels_last[0]
        self._outputs = pinned_buffer((envs, spaces.actions + 1), torch.float32)
        self._outputs_array = self._outputs.numpy()
        self._launch = prepared(self._launch_kernels, (), (), spec.config, URGENT)
        torch.accelerator.synchronize(spec.device)  # Preparing it has used the pinned buffers.

    def observe(self, step: int, frames: Frames) -> None:
        self._step.array[0] = step
        self._frames.array[:] = frames

    def infer(self) -> NDArray[np.float32]:
        with self._span:
            self._launch()
        self._device_seconds += self._span.wait()
        return self._outputs_array

    def _launch_kernels(self) -> None:
        self._step.launch()
        self._frames.launch()
        self._inputs.copy_(self._transposed)
        self._storage.index_copy_(0, self._step.on_device, self._channels_last)
        self._outputs.copy_(self.network.infer(self._inputs), non_blocking=True)


class _Upload:
    """A pinned array, and its place on the device."""

    def __init__(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> None:
        self._pinned = pinned_buffer(shape, dtype)
        self.array = self._pinned.numpy()
        self.on_device = torch.zeros(shape, dtype=dtype, device=device)

    def launch(self) -> None:
        self.on_device.copy_(self._pinned, non_blocking=True)


# Which thread takes which pool's steps. No pool waits for another pool's emulators.


Floats = NDArray[np.float32]
Chore = Callable[[], None]
"""Other work for the calling thread, at moments when the emulators are busy."""


class Player:
    """One pool's part of a rollout. `act` and `wait` take turns, until `act` returns False.

    The arrays are by step and env. `outcomes` has five such: action, reward, terminated, truncated
    and mask.
    """

    def __init__(
        self, pool: Pool, actor: Actor, noise: Floats, outputs: Floats, outcomes: Floats
    ) -> None:
        self._pool, self._actor = pool, actor
        self._noise, self._outputs, self._outcomes = noise, outputs, outcomes
        self._step, self._watch = 0, Stopwatch()
        self.seconds = self._watch.seconds
        self._observe()

    def act(self) -> bool:
        """Runs the network, and starts the envs' next step if the rollout has one."""
        step = self._step
        outputs = self._outputs[step] = self._actor.infer()
        if step == len(self._noise):
            self._watch.lap("inference")
            return False
        actions = self._outcomes[0, step] = (outputs[:, :-1] + self._noise[step]).argmax(1)
        self._watch.lap("inference")  # Before the envs start, since they may take this CPU.
        self._pool.send(actions)
        return True

    def wait(self) -> None:
        """For the envs. It makes no call to an accelerator."""
        self._outcomes[1:, self._step] = self._pool.receive()[1:]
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
        while players[worker].act():
            check()
            if worker == 0:
                meanwhile()
            players[worker].wait()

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
        playing, served = len(players), 0
        try:
            while playing and (player := ready.get()):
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

    workers.run(
        lambda worker: wait_for(players[worker - 1]) if worker else serve(), 1 + len(players)
    )


# Playing a rollout into preallocated storage.
#
# The actor's weights don't change during a rollout. A pool's batch and noise are its own, so the
# order in which the pools are served changes no result.


class Rollout:
    frames: FrameStore
    actors: list[Actor]

    def __init__(
        self, spec: EngineSpec, network: Network, pools: Sequence[Pool], workers: Workers
    ) -> None:
        self._ranks, self._network, self._workers = spec.ranks, network, workers
        if accelerated := is_accelerator(spec.device):
            self.frames = whole = WholeFrames(spec)
            self.actors = [DeviceActor(spec, network, pool, whole) for pool in pools]
        else:
            self.frames = screens = SharedScreens(spec)
            self.actors = [CpuActor(spec, network, pool, screens) for pool in pools]
        self._play_all = serve_when_ready if accelerated and len(pools) > 1 else play_side_by_side

    def play(
        self, pools: Sequence[Pool], noise: NDArray[np.float32], meanwhile: Chore = lambda: None
    ) -> tuple[Trajectory, RolloutTimes]:
        watch = Stopwatch()
        self._network.freeze(max(len(pool.frames) for pool in pools))
        watch.lap("inference")
        steps, envs, actions = noise.shape
        outputs = np.empty((steps + 1, envs, actions + 1), np.float32)
        outcomes = np.empty((5, steps, envs), np.float32)
        players = [
            Player(
                pool, actor, noise[:, pool.envs], outputs[:, pool.envs], outcomes[..., pool.envs]
            )
            for pool, actor in zip(pools, self.actors, strict=True)
        ]
        self._play_all(players, self._workers, self._ranks.check, meanwhile)

        # The rollout lasts as long as its slowest pool, so that pool's times explain it.
        slowest = max((player.seconds for player in players), key=lambda own: sum(own.values()))
        phases = {phase: seconds + watch.seconds[phase] for phase, seconds in slowest.items()}
        device_seconds = sum(actor.take_device_seconds() for actor in self.actors)
        return self._trajectory(outputs, outcomes), RolloutTimes(phases, device_seconds)

    def _trajectory(
        self, outputs: NDArray[np.float32], outcomes: NDArray[np.float32]
    ) -> Trajectory:
        actions, rewards, terminated, truncated, mask = torch.from_numpy(outcomes)
        return Trajectory(
            logits=torch.from_numpy(outputs[:-1, :, :-1]),
            values=torch.from_numpy(outputs[:, :, -1]),
            actions=actions.long(),
            rewards=rewards,
            terminated=terminated > 0,
            truncated=truncated > 0,
            mask=mask > 0,
        )
