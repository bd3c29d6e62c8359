"""TorchRL's PPO loss, advantages and collector, on our network."""

from typing import Any, cast

import envpool
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.collectors import Collector
from torchrl.data import Categorical, Composite, Unbounded
from torchrl.envs import EnvBase
from torchrl.modules import ActorValueOperator, ProbabilisticActor
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value import GAE

from ppo_atari.algorithms.ppo import Ppo
from ppo_atari.config import ResolvedConfig
from ppo_atari.envs.atari import AtariFactory
from ppo_atari.networks.base import Architecture
from ppo_atari.networks.models import NatureCnn

from . import env_settings, read_config, tick


class Pool(EnvBase):
    """TorchRL's own envpool wrapper needs the retired gym package."""

    def __init__(self, config: ResolvedConfig) -> None:
        envs = config.num_envs
        super().__init__(batch_size=[envs])
        self._pool = envpool.make(
            config.env_id, env_type="gymnasium", num_envs=envs, **env_settings(config)
        )
        frames = Unbounded((envs, *self._pool.observation_space.shape), dtype=torch.uint8)
        self.observation_spec = Composite(observation=frames, shape=[envs])
        self.reward_spec = Unbounded((envs, 1))
        self.action_spec = Categorical(int(self._pool.action_space.n), [envs])

    def _reset(self, _: Any) -> TensorDict:
        return TensorDict(observation=self._pool.reset()[0], batch_size=self.batch_size)

    def _step(self, state: TensorDict) -> TensorDict:
        frames, reward, terminated, truncated, _ = self._pool.step(state["action"].numpy())
        done = (terminated | truncated)[:, None]
        outcome = {"reward": reward[:, None], "done": done, "terminated": done}
        return TensorDict({"observation": frames, **outcome}, self.batch_size)

    def maybe_reset(self, state: TensorDict) -> TensorDict:
        return state  # envpool resets by itself.

    def _set_seed(self, seed: int | None) -> None:
        raise NotImplementedError("envpool is seeded when it is made")


class Trunk(nn.Module):
    def __init__(self, agent: NatureCnn) -> None:
        super().__init__()
        layers = [agent.conv1, agent.conv2, agent.conv3, nn.Sequential(nn.Flatten(), agent.hidden)]
        self.layers = nn.Sequential(*(part for layer in layers for part in (layer, nn.ReLU())))

    def forward(self, frames: torch.Tensor) -> torch.Tensor:
        return self.layers(frames.flatten(0, -4) / 255).unflatten(0, frames.shape[:-3])


def build_model(config: ResolvedConfig) -> ActorValueOperator:
    spaces = AtariFactory(config).spaces
    agent = cast(NatureCnn, Architecture(NatureCnn, spaces).initial(config.seed))
    policy = ProbabilisticActor(
        TensorDictModule(agent.policy, ["features"], ["logits"]),
        in_keys=["logits"],
        distribution_class=torch.distributions.Categorical,
        return_log_prob=True,
    )
    return ActorValueOperator(
        TensorDictModule(Trunk(agent), ["observation"], ["features"]),
        policy,
        TensorDictModule(agent.value, ["features"], ["state_value"]),
    )


def train(config: ResolvedConfig) -> None:
    device = torch.device(config.device or "cpu")
    model = build_model(config).to(device)
    rollouts = Collector(
        Pool(config),
        model,
        frames_per_batch=config.batch_size,
        total_frames=config.total_timesteps,
        env_device="cpu",
        policy_device=device,
        storing_device=device,
    )
    # The rollout's own values are reused, and the trunk runs once a minibatch, as in ours.
    estimate = GAE(gamma=config.gamma, lmbda=config.gae_lambda, value_network=None, device=device)
    objective = ClipPPOLoss(
        model.get_policy_operator(),
        model.get_value_head(),
        clip_epsilon=config.clip_coef,
        clip_value=True,
        entropy_coeff=config.ent_coef,
        critic_coeff=config.vf_coef / 2,
        loss_critic_type="l2",
        normalize_advantage=True,
        functional=False,
    ).to(device)
    optimizer = torch.optim.Adam(
        model.parameters(), config.learning_rate, eps=Ppo.optimiser.epsilon
    )
    for rollout in rollouts:
        with torch.no_grad():
            last = model.get_value_operator()(rollout["next"][:, -1:].clone())["state_value"]
            rollout["next", "state_value"] = torch.cat([rollout["state_value"][:, 1:], last], 1)
            batch = estimate(rollout).exclude("next", "features").reshape(-1)
        for _ in range(config.update_epochs):
            for samples in torch.randperm(config.batch_size).split(config.minibatch_size):
                losses = objective(batch[samples])
                optimizer.zero_grad()
                (
                    losses["loss_objective"] + losses["loss_critic"] + losses["loss_entropy"]
                ).backward()
                nn.utils.clip_grad_norm_(model.parameters(), config.max_grad_norm)
                optimizer.step()
        tick()


if __name__ == "__main__":
    train(read_config())
