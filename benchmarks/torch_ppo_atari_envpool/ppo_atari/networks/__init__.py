"""The networks, by the names that --network takes."""

from collections.abc import Callable
from functools import partial

from ppo_atari.config import RunConfig
from ppo_atari.envs.base import Spaces
from ppo_atari.errors import Refused
from ppo_atari.networks.base import Architecture, NetworkFactory
from ppo_atari.networks.models import NatureCnn, ResNet
from ppo_atari.networks.screening import screened

NETWORKS: dict[str, Callable[[RunConfig], NetworkFactory]] = {
    "nature": lambda _: NatureCnn,
    "resnet": lambda config: partial(ResNet, width=config.network_width),
}


def find_architecture(
    config: RunConfig, spaces: Spaces, custom: NetworkFactory | None = None
) -> Architecture:
    if custom is not None:
        return screened(custom, spaces)
    if config.network not in NETWORKS:
        raise Refused(
            f"--network {config.network} is a caller's own: pass network= to the Python API"
        )
    return Architecture(NETWORKS[config.network](config), spaces)
