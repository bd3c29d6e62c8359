"""One trial of the self-check: a short rollout and one optimiser step, in the real shapes."""

import math
from functools import partial

import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import NDArray
from torch import Tensor

from ppo_atari.algorithms.base import Targets, Trajectory
from ppo_atari.engines.base import Engine
from ppo_atari.networks.base import Weights, forward
from ppo_atari.training.self_check.inputs import ScriptedPool, clear_frames, differentiate, optimise
from ppo_atari.training.self_check.tolerances import Comparisons, tolerances_for

CHECKED_ROWS = 16
_NEIGHBOURS = 4  # Where a loss joins rows, up to so many checked rows lie side by side.
# The learning rate is lowered until a step changes a few rows' outputs by no more than this.
_LARGEST_CHANGE = 1.5
_PROBED_ROWS = 2
_MOST_TRIES = 8


class Trial:
    """A trial starts from the engine's present state, so its error does not carry into the next."""

    def __init__(self, engine: Engine, generator: Generator, comparisons: Comparisons) -> None:
        self._engine = engine
        self._config = engine.config
        self._spaces = engine.architecture.spaces
        self._generator = generator
        self._compare = comparisons.add
        self._state = engine.state()
        self._network = engine.architecture.with_weights(self._state.weights)
        self._tolerances = tolerances_for(self._network, engine.config.precision)

        envs = self._config.num_envs
        self._steps = min(self._config.num_steps, max(2, math.ceil(CHECKED_ROWS / envs)))
        count = min(self._steps * envs, max(CHECKED_ROWS, len(engine.pools)))
        # Spread evenly over the envs, so that every pool has one, and in turn over the steps.
        row = torch.arange(count)
        step_of_row = row % self._steps
        env_of_row = row * envs // count
        self._samples = step_of_row * envs + env_of_row
        self._frames = clear_frames(self._network, self._spaces, count, generator)
        with torch.no_grad():
            self._logits, self._values = forward(self._network, self._frames)

    def act(self) -> None:
        """Check a rollout on scripted frames."""
        pools, noise = self._script()
        played, _ = self._engine.play(pools, noise)
        self._compare_rollout(played, pools, noise)

    def learn(self, highest_rate: float) -> float:
        """Check a step on the frames that `act` left in the engine. Return its learning rate."""
        engine = self._engine
        algorithm = engine.algorithm
        places = self._places()
        checked = slice(len(places))
        rows = algorithm.check_targets(
            self._logits[checked], self._values[checked], places, self._generator
        )
        batch, samples = self._one_minibatch(self._samples[checked], rows, places)
        expected = differentiate(
            self._network,
            self._frames[checked],
            places,
            batch.select(samples),
            algorithm,
            engine.ranks,
        )
        gentle_rate = self._gentle_rate(expected.gradient, highest_rate)
        learning_rate = min(engine.ranks.gather(gentle_rate))
        losses = self._take_step(batch, samples, learning_rate)
        gradient = engine.last_gradient()

        self._compare_outputs("losses", losses[0], expected.losses)
        for name, part in expected.gradient.items():
            least_norm = max(expected.uncancelled_norms[name] / 2, 1e-6)
            tolerance = self._tolerances.gradient
            self._compare(f"gradient of {name}", gradient[name], part, tolerance, least_norm)
        self._compare_step(gradient, learning_rate)
        return learning_rate

    def _script(self) -> tuple[list[ScriptedPool], NDArray[np.float32]]:
        """Return pools that show the checked frames among random ones, and the actions' noise."""
        spaces = self._spaces
        steps = self._steps
        envs = self._config.num_envs
        script = self._generator.integers(
            256, size=(steps + 1, envs, *spaces.frame_shape), dtype=np.uint8
        )
        script[1:, :, :-1] = script[:-1, :, 1:]  # As in a stack, the first screen was there before.
        frames_by_sample = script.reshape(-1, *spaces.frame_shape)
        frames_by_sample[self._samples.numpy()] = self._frames.numpy()
        noise = self._generator.gumbel(size=(steps, envs, spaces.actions)).astype(np.float32)
        pools = [ScriptedPool(pool.envs, script[:, pool.envs]) for pool in self._engine.pools]
        return pools, noise

    def _compare_rollout(
        self, played: Trajectory, pools: list[ScriptedPool], noise: NDArray[np.float32]
    ) -> None:
        shown = np.concatenate([pool.script[:-1] for pool in pools], axis=1)
        stored = self._engine.played_frames(self._steps)
        self._compare_exactly("stored frames", stored, torch.from_numpy(shown))
        logits = played.logits.cpu()
        values = played.values.cpu()
        self._compare_outputs("logits", logits.flatten(0, 1)[self._samples], self._logits)
        self._compare_outputs("values", values.flatten()[self._samples], self._values)
        # From the engine's own logits, which have just been checked: rounding may break a tie.
        best = torch.from_numpy((logits.numpy() + noise).argmax(-1))
        sent = torch.from_numpy(np.concatenate([pool.actions for pool in pools], axis=1))
        self._compare_exactly("chosen actions", sent, best)
        self._compare_exactly("stored actions", played.actions, sent)

    def _take_step(self, batch: Targets, samples: Tensor, learning_rate: float) -> Tensor:
        """Have the engine take one optimiser step, and return its losses."""
        engine = self._engine
        batch = batch.to(engine.device)
        minibatches = samples[None, None].to(engine.device)  # One epoch of one minibatch.
        if not self._config.overlap:
            return engine.learn(batch, minibatches, learning_rate)
        # A rollout runs beside the step, and must still see the weights from before it.
        pools, noise = self._script()
        overlap = engine.learn_while_playing(batch, minibatches, learning_rate, pools, noise)
        self._compare_rollout(overlap.trajectory, pools, noise)
        return overlap.losses

    @torch.no_grad()
    def _gentle_rate(self, gradient: Weights, rate: float) -> float:
        """Lower a learning rate until a step changes the outputs only a little.

        A wide network's outputs would leap, and with them the next trial's rounding errors.
        """
        before = torch.column_stack([self._logits, self._values])[:_PROBED_ROWS]
        for _ in range(_MOST_TRIES):
            stepped = optimise(self._state, gradient, rate, self._engine.algorithm).weights
            network = self._engine.architecture.with_weights(self._state.weights | stepped)
            after = torch.column_stack(forward(network, self._frames[:_PROBED_ROWS]))
            change = float((after - before).square().mean().sqrt())
            if change <= _LARGEST_CHANGE or not math.isfinite(change):
                break
            rate /= min(change, 8)
        return rate

    def _places(self) -> Tensor:
        """Return the checked rows' places in a minibatch, in blocks that are spread evenly."""
        algorithm = self._engine.algorithm
        block = min(algorithm.inseparable_rows, _NEIGHBOURS)
        blocks = algorithm.minibatch_rows // block
        count = min(blocks, math.ceil(len(self._samples) / block))
        starts = block * torch.linspace(0, blocks - 1, count).round().long()
        places = (starts[:, None] + torch.arange(block)).flatten()
        return places[: len(self._samples)]

    def _one_minibatch(
        self, checked: Tensor, rows: Targets, places: Tensor
    ) -> tuple[Targets, Tensor]:
        """Return a batch in which only these samples have weight, and a minibatch with them."""
        algorithm = self._engine.algorithm

        def spread_over_the_batch(column: Tensor) -> Tensor:
            return column.new_zeros(algorithm.batch_rows).index_copy_(0, checked, column)

        batch = rows.map(spread_over_the_batch)
        is_checked = torch.zeros(algorithm.minibatch_rows, dtype=torch.bool)
        is_checked[places] = True
        weightless = (batch.weight == 0).nonzero()[:, 0]
        samples = torch.empty(algorithm.minibatch_rows, dtype=torch.int64)
        samples[is_checked] = checked
        samples[~is_checked] = weightless[: len(samples) - len(checked)]
        return batch, samples

    def _compare_step(self, gradient: Weights, learning_rate: float) -> None:
        """Check the optimiser on the engine's own gradient, so that the tolerance can be tight."""
        actual = self._engine.state()
        expected = optimise(self._state, gradient, learning_rate, self._engine.algorithm)
        compare = partial(self._compare, tolerance=self._tolerances.optimiser)
        for name in gradient:
            before = self._state.weights[name]
            compare(
                f"optimiser's step of {name}",
                actual.weights[name] - before,
                expected.weights[name] - before,
                least_norm=1e-4 * float(before.norm()),  # float32 blurs a step that is smaller.
            )
        for part, tensors in expected.optimiser.tensors.items():
            for name, tensor in tensors.items():
                compare(f"{part.replace('_', ' ')} of {name}", actual.tensors[part][name], tensor)

    def _compare_outputs(self, tensor: str, actual: Tensor, expected: Tensor) -> None:
        typical_norm = math.sqrt(expected.numel()) / 2
        self._compare(tensor, actual, expected, self._tolerances.outputs, typical_norm)

    def _compare_exactly(self, tensor: str, actual: Tensor, expected: Tensor) -> None:
        """Compare for equality. The error is the root of the share of elements that differ."""
        differing = (actual.cpu() != expected).sum().sqrt()
        self._compare(tensor, differing, torch.zeros(()), 0, math.sqrt(expected.numel()))
