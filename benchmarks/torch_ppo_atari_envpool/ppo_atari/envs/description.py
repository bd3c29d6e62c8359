"""Telling one caller's envs from another's, by a text that a run stores.

The text says only what the envs say of themselves. So it is the same for every seed and env count.

| Envs | Description |
|---|---|
| Gymnasium's | `<TimeLimit<AtariEnv<ALE/Pong-v5>>>`: the first env's wrappers, class and id |
| envpool's | `envpool pong (settings 1a2b3c4d)` |
| ale-py's | `AtariVectorEnv 1a2b3c4d`, with a digest of its first frame, since it names no game |
| Any other | Its class, and its id if it has one |

Wrappers around the whole vector env follow, as in `... under ClipReward`, or else the words `under
no vector wrapper`. Only the descriptions that version 0.1.0 stored have neither.
"""

import re
import zlib
from collections.abc import Callable
from typing import Any

from gymnasium.vector import VectorEnv, VectorWrapper

from ppo_atari.envs.base import Frames
from ppo_atari.envs.game_names import plain_game_name

AnyVectorEnv = VectorEnv[Any, Any, Any]

ALE_CLASS = "AtariVectorEnv"
_UNDER = " under "
# These change neither what is learned nor a score.
_WRAPPERS_THAT_ONLY_WATCH = ("RecordVideo", "HumanRendering")
# Of envpool's settings, these change how it runs, and not the game.
_HOW_ENVPOOL_RUNS = (
    *("num_envs", "batch_size", "num_threads", "thread_affinity_offset"),
    *("base_path", "seed", "env_seed", "gym_reset_return_info"),
)

# Nor do these arguments of Gymnasium's `make` and `make_vec`.
_HOW_GYMNASIUM_RUNS = ("render_mode", "vectorization_mode", "vector_kwargs", "wrappers")

# Each named group is a fact about the game. The first pattern that fits a description applies.
_GAME_PATTERNS = (
    re.compile(r"^envpool (?P<atari_game>\w+) "),
    re.compile(r"<AtariEnv<(?P<atari_game>[^<> ]+)>>"),
    re.compile(r"<(?P<env_class>\w+)(?: instance|<(?P<env_id>[^<> ]+)>)>"),
    re.compile(rf"^{ALE_CLASS} (?P<first_frame>[0-9a-f]{{8}})\b"),
    re.compile(r"^(?P<vector_class>\w+)(?: for (?P<env_id>\S+))?"),
)


def describe_envs(env: AnyVectorEnv, as_frames: Callable[[Any], Frames]) -> str:
    """Return the envs' description. This resets ale-py's."""
    description = _describe_unwrapped(env, as_frames)
    class_names = [type(wrapper).__name__ for wrapper in reversed(_vector_wrappers(env))]
    wrappers = [name for name in class_names if name not in _WRAPPERS_THAT_ONLY_WATCH]
    if not wrappers:
        wrappers = ["no vector wrapper"]
    return _UNDER.join([description, *wrappers])


def describe_arguments(env: AnyVectorEnv) -> str:
    """Return the keyword arguments of the envs' spec, as in "reward=10".

    Anything but a number may be a secret, so only its digest is given.
    """
    unwrapped = env.unwrapped
    spec = unwrapped.call("spec")[0] if hasattr(unwrapped, "call") else unwrapped.spec
    arguments = []
    for name, value in sorted((getattr(spec, "kwargs", None) or {}).items()):
        if name in (*_HOW_ENVPOOL_RUNS, *_HOW_GYMNASIUM_RUNS):
            continue
        if value is not None and not isinstance(value, int | float):
            without_addresses = re.sub(r" at 0x\w+", "", repr(value))
            value = f"<{zlib.crc32(without_addresses.encode()):08x}>"
        arguments.append(f"{name}={value}")
    return " ".join(arguments)


def describe_atari_game(env_id: str) -> str:
    """Return a description that names the game of a run on our own envs, and nothing else."""
    return f"<AtariEnv<{env_id}>>"


def could_be_the_same_envs(stored: str, present: str, unwrapped_class: str) -> bool:
    """Return False if a stored description is of other envs, wrappers or settings."""
    if _UNDER in stored:
        return stored == present
    # Version 0.1.0 named no vector wrapper, and gave every other class a first frame's digest.
    if unwrapped_class != ALE_CLASS and re.fullmatch(rf"{unwrapped_class} [0-9a-f]{{8}}", stored):
        return True
    return _without_watchers(stored) == present.partition(_UNDER)[0]


def could_be_the_same_game(stored: str, present: str) -> bool:
    """Return False if the descriptions disagree about the game. Wrappers may differ."""
    stored_facts = _facts_about_the_game(stored)
    present_facts = _facts_about_the_game(present)
    for fact in stored_facts.keys() & present_facts.keys():
        if stored_facts[fact] != present_facts[fact]:
            return False
    return True


def envpool_atari_settings(env: AnyVectorEnv) -> dict[str, Any] | None:
    """Return the settings of one of envpool's Atari games, or None for any other envs."""
    if type(env.unwrapped).__name__ != "AtariGymnasiumEnvPool":
        return None
    return dict(env.unwrapped.config)  # type: ignore[attr-defined]


def _describe_unwrapped(env: AnyVectorEnv, as_frames: Callable[[Any], Frames]) -> str:
    unwrapped = env.unwrapped
    name = type(unwrapped).__name__
    if hasattr(unwrapped, "call"):
        return _without_watchers(str(unwrapped.call("__str__")[0]))
    settings = envpool_atari_settings(env)
    if settings is not None:
        for setting in _HOW_ENVPOOL_RUNS:
            settings.pop(setting, None)
        digest = zlib.crc32(repr(sorted(settings.items())).encode())
        return f"envpool {settings['task']} (settings {digest:08x})"
    if name == ALE_CLASS:  # Other classes may ignore this seed, and start on any frame.
        observations, _ = env.reset(seed=0)
        first_frame = as_frames(observations)[0]
        return f"{name} {zlib.crc32(first_frame.tobytes()):08x}"
    env_id = getattr(unwrapped.spec, "id", None)
    return f"{name} for {env_id}" if env_id else name


def _vector_wrappers(env: AnyVectorEnv) -> list[VectorWrapper]:
    """Return the wrappers around the whole vector env, from the outermost to the innermost."""
    wrappers = []
    while isinstance(env, VectorWrapper):
        wrappers.append(env)
        env = env.env
    return wrappers


def _without_watchers(description: str) -> str:
    for name in _WRAPPERS_THAT_ONLY_WATCH:
        if f"<{name}<" in description:
            description = description.replace(f"<{name}<", "<", 1).removesuffix(">")
    return description


def _facts_about_the_game(description: str) -> dict[str, str]:
    for pattern in _GAME_PATTERNS:
        match = pattern.search(description)
        if match is None:
            continue
        facts = {fact: text for fact, text in match.groupdict().items() if text}
        if "atari_game" in facts:
            facts["atari_game"] = plain_game_name(facts["atari_game"])
        return facts
    return {}
