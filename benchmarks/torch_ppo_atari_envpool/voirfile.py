"""Gives voir our options. voir cannot read postponed annotations, so they stay off here."""

from collections.abc import Iterator
from typing import Any

from voir import configurable
from voir.instruments import dash

from ppo_atari.config.config import VoirOptions


@configurable
def instrument_main(overseer: Any, options: VoirOptions) -> Iterator[Any]:
    if options.dash:
        overseer.require(dash)
    yield overseer.phases.run_script
