"""Finding out whether ale-py's vector env clips its rewards, which it does by default.

It clips inside the emulator and gives no unclipped reward, so no wrapper can recover the scores.
"""

import logging

import numpy as np

from ppo_atari.envs.description import ALE_CLASS, AnyVectorEnv
from ppo_atari.errors import Refused

log = logging.getLogger(__name__)

_TRIAL_STEPS = 500
_ADVICE = 'make it with reward_clipping=False, as under "Your own envs" in docs/training.md'


def check_ale_clipping(env: AnyVectorEnv) -> None:
    """Refuse ale-py's envs if they say that they clip, and warn if they might. This plays them."""
    games = env.unwrapped
    class_names = [cls.__name__ for cls in type(games).__mro__]
    if ALE_CLASS not in class_names:
        return
    if games.spec is not None:  # Only `gymnasium.make_vec` keeps the constructor's arguments.
        if games.spec.kwargs.get("reward_clipping", True):
            raise Refused(f"envs clips its rewards, so its scores would be wrong: {_ADVICE}")
    elif not _gives_a_reward_beyond_1(games):
        log.warning(
            "The scores may be clipped: ale-py's env clips rewards by default, and it gave none "
            "beyond 1 in %d random steps. Unless you have already, %s",
            _TRIAL_STEPS,
            _ADVICE,
        )


def _gives_a_reward_beyond_1(games: AnyVectorEnv) -> bool:
    """Play at random until a reward proves that the envs do not clip."""
    generator = np.random.default_rng(0)
    action_count = games.single_action_space.n  # type: ignore[attr-defined]
    games.reset(seed=0)
    for _ in range(_TRIAL_STEPS):
        actions = generator.integers(action_count, size=games.num_envs)
        _, rewards, *_ = games.step(actions)
        if np.abs(rewards).max() > 1:
            return True
    return False
