"""Flags that know which of them were given, as a command line does."""

from collections.abc import Mapping
from dataclasses import InitVar, dataclass, field, fields
from typing import Any, Self

from tyro.conf import Suppress

from ppo_atari.config.training_flags import TrainingFlags, default_values


class _NotesArguments:
    __slots__ = ("_passed",)  # A slot, so that vars() holds the flags alone.
    _passed: set[str]

    def __new__(cls, *by_position: Any, **by_name: Any) -> Self:
        made = super().__new__(cls)
        object.__setattr__(made, "_passed", {*_POSITIONAL[: len(by_position)], *by_name})
        return made

    def __getnewargs_ex__(self) -> tuple[tuple[()], dict[str, None]]:
        return (), dict.fromkeys(self._passed)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self)


@dataclass(frozen=True)
class GivenFlags(TrainingFlags, _NotesArguments):
    """Flags that were not given take the algorithm's published values.

    Two kinds of call pass every flag, whether it is meant or not. `dataclasses.replace` counts as
    giving what the original was given, and what it changes. Any other, such as one from a stored
    dict, counts as giving the values that differ from the defaults.
    """

    _original: InitVar[Suppress[Any]] = field(default=None, kw_only=True)

    def __post_init__(self, _original: "GivenFlags | None") -> None:
        super().__post_init__()
        passed = self._passed
        if _original is not None:
            passed = {*_original.given, *self._differing_from(vars(_original))}
        elif passed.issuperset(_POSITIONAL):
            passed = self._differing_from(default_values(self.algorithm))
            if self.num_minibatches:  # A stored size only follows from the stored count.
                passed.discard("minibatch_size")
        object.__setattr__(self, "_passed", passed)
        for name, default in default_values(self.algorithm).items():
            if name not in passed:
                object.__setattr__(self, name, default)

    @property
    def given(self) -> dict[str, Any]:
        names = self._passed | self._differing_from(default_values(self.algorithm))
        return {name: value for name, value in vars(self).items() if name in names}

    def _differing_from(self, others: Mapping[str, Any]) -> set[str]:
        return {name for name, value in vars(self).items() if value != others.get(name)}


_POSITIONAL = [one.name for one in fields(TrainingFlags) if not one.kw_only]
# dataclasses.replace reads each argument back from the original, and so passes us the original.
GivenFlags._original = property(lambda self: self)  # type: ignore[attr-defined]
