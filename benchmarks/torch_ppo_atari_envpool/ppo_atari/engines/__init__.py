"""How a run is computed, by the names that --engine takes."""

from ppo_atari.engines.base import Engine, EngineSpec
from ppo_atari.engines.fast.engine import FastEngine
from ppo_atari.engines.reference import ReferenceEngine

ENGINES: dict[str, type[Engine]] = {"fast": FastEngine, "reference": ReferenceEngine}


def build_engine(spec: EngineSpec) -> Engine:
    return ENGINES[spec.config.engine](spec)
