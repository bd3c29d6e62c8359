import math
from dataclasses import dataclass, field
from typing import Annotated

import pytest

from ppo_atari.errors import Refused
from ppo_atari.util.validation import Range, parsed, stored_as, to_json


@dataclass(frozen=True)
class Lap:
    seconds: Annotated[float, Range(0, 60), stored_as("time/s")]
    note: str | None = None


@dataclass(frozen=True)
class Race:
    laps: list[Lap]
    places: dict[str, int] = field(default_factory=dict)


def test_a_record_is_written_and_read_back_and_other_keys_are_ignored():
    race = Race([Lap(1.5, None)], {"a": 1})
    assert to_json(race) == {"laps": [{"time/s": 1.5, "note": None}], "places": {"a": 1}}
    assert parsed(to_json(race) | {"later": 1}, Race, "a.json") == race
    written_by_hand = {"laps": [{"time/s": 1}], "places": {"a": 2.0}}
    assert parsed(written_by_hand, Race, "a.json") == Race([Lap(1, None)], {"a": 2})


@pytest.mark.parametrize(
    ("content", "said"),
    [
        ([], "its content is not valid"),
        ({}, "'laps' is missing"),
        ({"laps": [{"time/s": 61}]}, r"'time/s' is not valid \(61\)"),
        ({"laps": [{"time/s": math.nan}]}, "'time/s' is not valid"),
        ({"laps": [], "places": {"a": True}}, "'a' is not valid"),
        ({"laps": [], "places": {"a": 1.5}}, "'a' is not valid"),
    ],
)
def test_a_mismatch_names_the_file_and_the_innermost_key(content, said):
    with pytest.raises(Refused, match=f"a.json is damaged.*{said}"):
        parsed(content, Race, "a.json")
