from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ppo_atari.engines.fast.frames import SharedScreens
from ppo_atari.engines.fast.worker_threads import even_slices
from ppo_atari.envs.base import Spaces


def store_for(frames):
    steps, envs, *shape = frames.shape
    config = SimpleNamespace(num_steps=steps - 1, num_envs=envs)
    return SharedScreens(
        SimpleNamespace(config=config, envs=SimpleNamespace(spaces=Spaces(shape, 2)))
    )


def stacks(generator, shape, broken=0.0):
    """Each env's stack moves on by one screen, and then a share of them have one pixel changed."""
    frames = generator.integers(256, size=shape, dtype=np.uint8)
    for step in range(1, len(frames)):
        frames[step, :, :-1] = frames[step - 1, :, 1:]
        for env in np.flatnonzero(generator.random(shape[1]) < broken):
            frames[step, env].flat[generator.integers(frames[step, env].size)] ^= 1
    return frames


def play(store, frames, pools=1):
    for step, own in enumerate(frames):
        for envs in reversed(even_slices(len(own), min(pools, len(own)))):
            store.put(step, envs, own[envs])


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    shape=st.tuples(*[st.integers(1, 5)] * 5),
    pools=st.integers(1, 3),
    broken=st.sampled_from([0, 0.3, 1]),
)
def test_every_frame_comes_back_as_it_was_put_also_from_a_copy(shape, pools, broken):
    generator = np.random.default_rng(0)
    first, second, third = (stacks(generator, shape, x) for x in (1 - broken, broken, broken))
    store, copy = store_for(first), store_for(first)
    for frames in (first, second):
        play(store, frames, pools)
        copy.copy_from(store)
    play(store, third, pools)
    for holder, frames in ((store, third), (copy, second)):
        expected = torch.from_numpy(frames).flatten(0, 1).permute(0, 2, 3, 1)
        for count in (1, len(expected)):
            samples = torch.from_numpy(generator.permutation(len(expected))[:count])
            assert torch.equal(holder.take(samples), expected[samples])
            assert holder.take(samples).is_contiguous()


@pytest.mark.parametrize(("broken", "screens"), [(0, 3 * (4 + 8)), (1, 3 * 4 * 9)])
def test_a_screen_that_moves_down_a_stack_is_written_once(broken, screens):
    frames = stacks(np.random.default_rng(0), (9, 3, 4, 6, 6))
    frames[1:, :, 0, 0, 0] ^= broken
    store = store_for(frames)
    play(store, frames, pools=2)
    assert int(store._screens.flatten(1).any(1).sum()) == screens
