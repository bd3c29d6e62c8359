"""The names that people use for Atari games, and envpool's ids for them."""

import difflib
import logging
import re

from ppo_atari.errors import Refused

log = logging.getLogger(__name__)


_NAME = re.compile(
    r"(?P<ale>ale/)?(?P<game>.+?)(?P<variant>noframeskip|deterministic)?(-v(?P<version>[045]))?"
)


def atari_ids() -> list[str]:
    from envpool.registration import registry  # Loads all of envpool, so not at import.

    return sorted(name for name, spec in registry.specs.items() if spec[0] == "envpool.atari")


def resolve_game(name: str, quiet: bool = False, sticky: float = 0.0) -> str:
    """Return envpool's id for a game's name. `sticky` is the run's chance of a repeated action."""
    import envpool

    ids = {_plain(env_id.removesuffix("-v5")): env_id for env_id in atari_ids()}
    game = plain_game_name(name)
    if game in ids:
        if not quiet:
            _tell_how_it_runs(name, ids[game], sticky)
        return ids[game]
    if name in envpool.list_all_envs():
        raise Refused(f"--env-id {name!r} is not an Atari game: give one such as Breakout-v5")
    close = [ids[match] for match in difflib.get_close_matches(game, ids)]
    advice = f"try {' or '.join(close)}" if close else "give one such as Breakout-v5 or Pong-v5"
    raise Refused(f"--env-id {name!r} is not an Atari game that envpool knows: {advice}")


def plain_game_name(name: str) -> str:
    """Return the same text for every spelling of a game, such as ALE/MsPacman-v5 and ms_pacman."""
    parts = _NAME.fullmatch(name.strip().lower())
    return _plain(parts["game"]) if parts else ""


def _plain(game: str) -> str:
    return re.sub(r"[ _-]", "", game.lower())


def _tell_how_it_runs(name: str, env_id: str, sticky: float) -> None:
    differences = _differences(name, sticky)
    if differences:
        log.warning("--env-id %s runs as %s: %s", name, env_id, "; ".join(differences))
    elif name != env_id:
        log.info("--env-id %s runs as %s", name, env_id)


def _differences(name: str, sticky: float) -> list[str]:
    """Say how envpool's settings differ from those that Gymnasium gives this id."""
    parts = _NAME.fullmatch(name.strip().lower())
    if parts is None:
        return []
    differences = []
    id_is_sticky = parts["ale"] or parts["version"] == "0"
    if id_is_sticky and not sticky:
        differences.append(
            "sticky actions are off, where that id has --repeat-action-probability 0.25"
        )
    if parts["variant"] == "noframeskip":
        differences.append("the frame skip is 4, where that id has 1")
    elif parts["version"] in ("0", "4") and not parts["variant"]:
        differences.append("the frame skip is 4, where that id draws it from 2 to 4")
    return differences
