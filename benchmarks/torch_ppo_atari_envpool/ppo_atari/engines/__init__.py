"""How a run is computed, by the names that --engine takes."""

import logging
from dataclasses import replace

from ppo_atari.algorithms import ALGORITHMS
from ppo_atari.config import ResolvedConfig
from ppo_atari.config.flags import Needs, flags_marked
from ppo_atari.config.options import flag
from ppo_atari.engines.base import Engine, EngineSpec
from ppo_atari.engines.fast.engine import FastEngine
from ppo_atari.engines.fast.shortcuts import obstacle
from ppo_atari.engines.reference import ReferenceEngine
from ppo_atari.envs.base import Spaces
from ppo_atari.errors import Refused

log = logging.getLogger(__name__)

ENGINES: dict[str, type[Engine]] = {"fast": FastEngine, "reference": ReferenceEngine}


def build_engine(spec: EngineSpec) -> Engine:
    return ENGINES[spec.config.engine](spec)


def true_to_the_definitions(config: ResolvedConfig, spaces: Spaces) -> ResolvedConfig:
    """With the reference engine, if the fast one would train something else than was written."""
    algorithm = ALGORITHMS[config.algorithm](config)
    if config.engine != "fast" or not (reason := obstacle(algorithm, spaces.actions)):
        return config
    if switches := [flag(x) for x in flags_marked(Needs.FAST_ENGINE) if getattr(config, x)]:
        raise Refused(f"{reason}: use --engine reference, without {' and '.join(switches)}")
    log.warning("This run uses --engine reference, because %s", reason)
    return replace(config, engine="reference")
