"""The networks, by the names that --network takes."""

from collections.abc import Callable
from functools import partial

from ppo_atari.config import RunConfig
from ppo_atari.definitions.shipped import is_shipped
from ppo_atari.envs.base import Spaces
from ppo_atari.errors import Refused
from ppo_atari.networks.base import Architecture, NetworkFactory, constructor_of
from ppo_atari.networks.models import NatureCnn, ResNet
from ppo_atari.networks.screening import screened

NETWORKS: dict[str, Callable[[RunConfig], NetworkFactory]] = {
    "nature": lambda _: NatureCnn,
    "resnet": lambda config: partial(ResNet, width=config.network_width),
}


def find_architecture(
    config: RunConfig, spaces: Spaces, custom: NetworkFactory | None = None
) -> Architecture:
    """Return the run's network. Any but a shipped one is screened first."""
    if custom is not None:
        return screened(Architecture(custom, spaces, is_custom=True))
    if config.network not in NETWORKS:
        raise Refused(
            f"--network {config.network} is a caller's own: pass network= to the Python API"
        )
    factory = NETWORKS[config.network](config)
    if is_shipped(constructor_of(factory)):
        return Architecture(factory, spaces, is_shipped=True)
    return screened(Architecture(factory, spaces))
