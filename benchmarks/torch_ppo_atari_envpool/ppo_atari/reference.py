"""PPO in plain eager PyTorch, to be read from top to bottom. The fast engine is tested on it."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from . import ppo
from .engine import Engine, EngineState, Setup
from .model import Weights, initial_agent
from .stopwatch import Stopwatch


class ReferenceEngine(Engine):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        plan, spaces = setup.plan, setup.source.spaces
        self.torch_threads = torch.get_num_threads()
        self.env_threads = min(setup.cpu_budget, plan.num_envs)
        self.pools = [setup.source.open(slice(0, plan.num_envs), setup.env_seeds, self.env_threads)]
        self.agent = initial_agent(spaces, plan.seed, plan.precision).to(self.device)
        self.optimizer = torch.optim.Adam(
            self.agent.parameters(), betas=ppo.ADAM_BETAS, eps=ppo.ADAM_EPSILON
        )
        shape = (plan.num_steps, plan.num_envs, *spaces.frame_shape)
        self.frames = torch.zeros(shape, device=self.device)

    @torch.no_grad()
    def collect(self, noise: NDArray[np.float32]) -> dict[str, float]:
        (pool,) = self.pools
        watch = Stopwatch()
        decisions, outcomes = [], []
        for step, step_noise in enumerate(torch.from_numpy(noise).to(self.device)):
            self.ranks.check()
            self.frames[step] = torch.from_numpy(pool.frames).to(self.device)
            watch.lap("transfer")

            logits, value = self.agent(self.frames[step])
            action = (logits + step_noise).argmax(-1)
            decisions.append((action, ppo.log_prob(logits, action), value))
            action_on_host = action.cpu().numpy()
            watch.lap("inference")

            outcome = pool.step(action_on_host)
            outcomes.append((outcome.reward, outcome.terminated, outcome.truncated, outcome.live))
            watch.lap("emulation")

        action, log_prob, value = (torch.stack(column) for column in zip(*decisions, strict=True))
        reward, terminated, truncated, live = (
            torch.from_numpy(np.stack(column)).to(self.device)
            for column in zip(*outcomes, strict=True)
        )
        _, final_value = self.agent(torch.from_numpy(pool.frames).to(self.device).float())
        values = torch.cat([value, final_value[None]])
        advantage = ppo.advantages(reward.float(), values, terminated, truncated, self.plan)
        columns = (action, log_prob, value, value + advantage, advantage, live.float())
        self.batch = ppo.Targets(*(column.flatten() for column in columns))
        watch.lap("inference")
        return watch.seconds

    def update(self, orders: NDArray[np.int64], learning_rate: float) -> dict[str, float]:
        self.optimizer.param_groups[0]["lr"] = learning_rate
        minibatches = self.plan.num_minibatches
        history = []
        for order in torch.from_numpy(orders).to(self.device):
            for minibatch in range(minibatches):
                self.ranks.check()
                losses = self._learn(order[minibatch::minibatches])
                history.append(torch.stack(losses).detach())
            if self._kl_is_spent(losses.approx_kl):
                break
        return self._summarise(torch.stack(history), self.batch, list(self.agent.parameters()))

    def _learn(self, samples: Tensor) -> ppo.Losses:
        rows = ppo.Targets(*(column[samples] for column in self.batch))
        rows = ppo.weigh(rows, self.plan, self.ranks.sum)
        logits, value = self.agent(self.frames.flatten(0, 1)[samples])
        losses = ppo.losses(logits, value, rows, self.plan)

        self.optimizer.zero_grad()
        losses.total(self.plan).backward()
        self.ranks.sum_each([p.grad for p in self.agent.parameters() if p.grad is not None])
        torch.nn.utils.clip_grad_norm_(self.agent.parameters(), self.plan.max_grad_norm)
        self.optimizer.step()
        return losses

    def state(self) -> EngineState:
        adam = {name: self.optimizer.state.get(p, {}) for name, p in self.agent.named_parameters()}
        weights = {name: w.to("cpu", copy=True) for name, w in self.agent.state_dict().items()}

        def moments(key: str) -> Weights:
            return {
                name: adam[name].get(key, torch.zeros_like(weight)).to("cpu", copy=True)
                for name, weight in weights.items()
            }

        return EngineState(
            weights=weights,
            first_moments=moments("exp_avg"),
            second_moments=moments("exp_avg_sq"),
            optimizer_steps=int(adam["value.bias"].get("step", 0)),
        )

    def load(self, state: EngineState) -> None:
        self.agent.load_state_dict(state["weights"])
        for name, parameter in self.agent.named_parameters():
            self.optimizer.state[parameter] = {
                "step": torch.tensor(float(state["optimizer_steps"])),
                "exp_avg": state["first_moments"][name].to(self.device, copy=True),
                "exp_avg_sq": state["second_moments"][name].to(self.device, copy=True),
            }
