"""What a training flag is part of. Every list of flags is derived from these marks."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Annotated, TypeVar

T = TypeVar("T")


class Role(Enum):
    WORKLOAD = auto()
    """What is computed. Rates compare only where these, and the number of ranks, are equal."""
    LEARNING = auto()
    """What is learned. It leaves the work of an iteration as it is."""
    PROCEDURE = auto()
    """How the ranks go about the run together."""
    LOCAL = auto()
    """How one process computes, and what it keeps."""


SAME_ON_ALL_RANKS = (Role.WORKLOAD, Role.LEARNING, Role.PROCEDURE)
FREE_ON_RESUME = (Role.PROCEDURE, Role.LOCAL)


class Needs(Enum):
    """What a flag has no meaning without."""

    ENVPOOL = auto()
    FAST_ENGINE = auto()
    PPO = auto()


@dataclass(frozen=True)
class Hides:
    """The flag with this mark settles what the flag of this name would."""

    name: str


Workload = Annotated[T, Role.WORKLOAD]
Learning = Annotated[T, Role.LEARNING]
Procedure = Annotated[T, Role.PROCEDURE]
Local = Annotated[T, Role.LOCAL]
EnvpoolOnly = Annotated[T, Needs.ENVPOOL]
FastOnly = Annotated[T, Needs.FAST_ENGINE]
PpoOnly = Annotated[T, Needs.PPO]
