"""Once this is imported, a process spends less of a short run's time on what no test can see.

Slow steps that always give the same result are taken once, and nothing waits for the disk.
"""

import gc
import importlib
import os
import sys

import torch

from ppo_atari.training.self_check import whole_device

# The server that forks the children may start during a test that has asked for the toy game.
for name in ("envpool", "envpool.registration"):
    sys.modules.pop(name, None)
registry = importlib.import_module("envpool.registration").registry

_make_spec, _factorise = registry._make_env_spec, torch.linalg.qr
_specs, _factors = {}, {}


def _remembered_spec(*arguments, **settings):
    """envpool starts an emulator just to learn the game's actions."""
    key = repr((arguments, settings))
    if key not in _specs:
        _specs[key] = _make_spec(*arguments, **settings)
    return _specs[key]


def _remembered_factors(matrix):
    """For orthogonal weights."""
    known = _factors.get(matrix.shape)
    if known is None or known[0].dtype != matrix.dtype or not torch.equal(known[0], matrix):
        known = _factors[matrix.shape] = matrix.clone(), _factorise(matrix)
    return tuple(factor.clone() for factor in known[1])


registry._make_env_spec, torch.linalg.qr = _remembered_spec, _remembered_factors
# On a simulated device each pass is slow. The test of faults that come and go has them all.
ALL_CALLS, whole_device.FEWEST_CALLS, whole_device.SECONDS = whole_device.FEWEST_CALLS, 1, 0
os.fsync = lambda descriptor: None
gc.set_threshold(100_000)
