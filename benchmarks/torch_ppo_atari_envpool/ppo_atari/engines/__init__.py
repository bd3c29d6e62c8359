"""How a run is computed, by the names that --engine takes."""

import logging
from dataclasses import replace
from typing import Any

from ppo_atari.algorithms.base import Algorithm
from ppo_atari.config import ResolvedConfig
from ppo_atari.config.flags import Needs, flags_marked
from ppo_atari.config.options import flag
from ppo_atari.engines.base import Engine, EngineSpec
from ppo_atari.engines.fast.engine import FastEngine
from ppo_atari.engines.fast.obstacles import find_obstacle
from ppo_atari.engines.reference import ReferenceEngine
from ppo_atari.envs.base import Spaces
from ppo_atari.errors import Refused

log = logging.getLogger(__name__)

ENGINES: dict[str, type[Engine]] = {"fast": FastEngine, "reference": ReferenceEngine}


def build_engine(spec: EngineSpec) -> Engine:
    return ENGINES[spec.config.engine](spec)


def choose_engine(algorithm: Algorithm[Any], spaces: Spaces) -> ResolvedConfig:
    """Return the algorithm's flags, with the reference engine if the fast one cannot train it."""
    config = algorithm.config
    if config.engine != "fast":
        return config
    obstacle = find_obstacle(algorithm, spaces.actions)
    if obstacle is None:
        return config
    switches = [flag(name) for name in flags_marked(Needs.FAST_ENGINE) if getattr(config, name)]
    if switches:
        raise Refused(f"{obstacle}: use --engine reference, without {' and '.join(switches)}")
    log.warning("This run uses --engine reference, because %s", obstacle)
    return replace(config, engine="reference")
