"""The fast engine: how its parts are arranged on a CPU and on an accelerator."""

import numpy as np
import torch
from numpy.typing import NDArray

from ..engine import Engine, EngineState, Setup
from ..envs import even_slices
from ..host.allocator import keep_freed_memory
from ..model import initial_agent
from .graph_learner import GraphLearner
from .lane_learner import LaneLearner
from .lanes import Lanes, split_budget
from .layout import Layout
from .learner import Learner
from .network import Network
from .rollout import Rollout


class FastEngine(Engine):
    @torch.no_grad()
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        plan, source, budget = setup.plan, setup.source, setup.cpu_budget
        self.layout = Layout(source.spaces)
        weights = self.layout.pack(initial_agent(source.spaces, plan.seed).state_dict())
        self.network = Network(self.layout, weights.to(self.device), plan.precision, plan.compile)

        if self.device.type != "cpu":
            # The CPUs emulate. Either pool may use them all while the other waits for actions.
            lanes, kernel_threads, pools, pool_threads = 1, 1, 2, budget
        elif plan.compile:
            lanes, kernel_threads, pools, pool_threads = 1, budget, 1, budget
        else:
            lanes, kernel_threads = split_budget(budget)
            pools, pool_threads = lanes, kernel_threads
        keep_freed_memory()
        torch.set_num_threads(kernel_threads)
        self.torch_threads = lanes * kernel_threads

        self.pools, self.env_threads = [], 0
        for envs in even_slices(
            plan.num_envs, 1 if source.fixed_count else min(pools, plan.num_envs)
        ):
            self.ranks.check()
            seeds = setup.env_seeds[envs]
            threads = min(pool_threads, len(seeds))
            self.pools.append(source.open(envs, seeds, threads))
            self.env_threads += threads

        self._lanes = Lanes(lanes)
        try:
            self.rollout = Rollout(setup, self.network, self.pools, self._lanes)
            self.learner = self._build_learner(setup)
        except BaseException:
            self.close()
            raise

    @torch.no_grad()
    def collect(self, noise: NDArray[np.float32]) -> dict[str, float]:
        return self.rollout.collect(noise)

    @torch.no_grad()
    def update(self, orders: NDArray[np.int64], learning_rate: float) -> dict[str, float]:
        self.learner.adam.learning_rate.fill_(learning_rate)
        batch = self.rollout.batch()
        history = []
        for order in torch.from_numpy(orders).to(self.device):
            losses = self.learner.epoch(batch, order)
            history.append(torch.stack(losses, dim=1))
            if self._kl_is_spent(losses.approx_kl[-1]):
                break
        return self._summarise(torch.cat(history), batch, [self.network.weights])

    def state(self) -> EngineState:
        adam = self.learner.adam
        return EngineState(
            weights=self.layout.unpack(self.network.weights),
            first_moments=self.layout.unpack(adam.first_moments),
            second_moments=self.layout.unpack(adam.second_moments),
            optimizer_steps=int(adam.steps),
        )

    def load(self, state: EngineState) -> None:
        adam = self.learner.adam
        self.network.weights.copy_(self.layout.pack(state["weights"]))
        self.network.working_weights.copy_(self.network.weights)
        adam.first_moments.copy_(self.layout.pack(state["first_moments"]))
        adam.second_moments.copy_(self.layout.pack(state["second_moments"]))
        adam.steps.fill_(state["optimizer_steps"])

    def close(self) -> None:
        self._lanes.close()
        super().close()

    def _build_learner(self, setup: Setup) -> Learner:
        if self.device.type == "cpu" and not self.plan.compile:
            return LaneLearner(setup, self.network, self.rollout.frames, self._lanes)
        return GraphLearner(setup, self.network, self.rollout.frames)
