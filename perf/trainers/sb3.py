"""Stable-Baselines3's PPO. Its CnnPolicy is the Nature CNN, with our initial gains and Adam."""

from typing import Any

import envpool
import numpy as np
from stable_baselines3 import PPO
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecEnv
from torch import Tensor, nn

from ppo_atari.config import ResolvedConfig
from ppo_atari.networks.models import RESNET_HIDDEN, ResNet

from . import env_settings, read_config, tick


class Pool(VecEnv):
    def __init__(self, config: ResolvedConfig) -> None:
        self._pool = envpool.make(
            config.env_id, env_type="gymnasium", num_envs=config.num_envs, **env_settings(config)
        )
        super().__init__(config.num_envs, self._pool.observation_space, self._pool.action_space)

    def reset(self) -> Any:
        return self._pool.reset()[0]

    def step_async(self, actions: Any) -> None:
        self._pool.send(actions)

    def step_wait(self) -> tuple[Any, ...]:
        frames, reward, terminated, truncated, _ = self._pool.recv()
        return frames, reward, np.logical_or(terminated, truncated), [{} for _ in reward]

    def get_attr(self, attr_name: str, indices: Any = None) -> list[None]:
        return [None] * self.num_envs

    def env_is_wrapped(self, wrapper_class: Any, indices: Any = None) -> list[bool]:
        return [False] * self.num_envs

    def _unsupported(self, *_: Any, **__: Any) -> Any:
        raise NotImplementedError("envpool's envs have no Python side")

    set_attr = env_method = close = _unsupported


class ResNetFeatures(BaseFeaturesExtractor):
    """Our ResNet without its heads, for which the policy has its own."""

    def __init__(self, frames: Any, width: int) -> None:
        super().__init__(frames, RESNET_HIDDEN)
        network = ResNet(frames.shape, actions=1, width=width)
        self.layers = nn.Sequential(
            network.stages, nn.ReLU(), nn.Flatten(), network.hidden, nn.ReLU()
        )

    def forward(self, frames: Tensor) -> Tensor:
        return self.layers(frames)


def policy_settings(config: ResolvedConfig) -> dict[str, Any]:
    if config.network != "resnet":
        return {}
    return {
        "features_extractor_class": ResNetFeatures,
        "features_extractor_kwargs": {"width": config.network_width},
        "net_arch": [],
    }


def train(config: ResolvedConfig) -> None:
    model = PPO(
        "CnnPolicy",
        Pool(config),
        learning_rate=lambda left: left * config.learning_rate,
        n_steps=config.num_steps,
        batch_size=config.minibatch_size,
        n_epochs=config.update_epochs,
        gamma=config.gamma,
        gae_lambda=config.gae_lambda,
        clip_range=config.clip_coef,
        clip_range_vf=config.clip_coef,
        ent_coef=config.ent_coef,
        vf_coef=config.vf_coef / 2,  # Its value loss is the whole squared error.
        max_grad_norm=config.max_grad_norm,
        seed=config.seed,
        device=config.device or "cpu",
        policy_kwargs=policy_settings(config),
    )
    for _ in range(config.num_iterations):
        model.learn(config.batch_size, reset_num_timesteps=False)
        tick()


if __name__ == "__main__":
    train(read_config())
