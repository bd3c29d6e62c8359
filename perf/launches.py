"""Prints, as JSON, the kernels that each engine launches on the simulated accelerator."""

import json
import subprocess
import sys
from collections.abc import Callable
from contextlib import closing
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ppo_atari.config import Config
from ppo_atari.engines import ENGINES
from ppo_atari.envs.atari import AtariFactory
from ppo_atari.training.loop import Seeds

from .engines import spec_for
from .timing import ROOT, environment

PLAIN, NATURE, RESNET = "plain PyTorch", "Nature CNN", "ResNet in bf16"
_CASES: dict[str, dict[str, Any]] = {
    PLAIN: {"engine": "reference"},
    NATURE: {},
    RESNET: {"network": "resnet", "precision": "bf16"},
}
aten = torch.ops.aten


class Launches(NamedTuple):
    pool_step: int
    optimiser_step: int


def count_launches(call: Callable[[], object]) -> int:
    with _Counter() as counter:
        call()
    return counter.launches


class _Counter(TorchDispatchMode):
    """One for each operation that is no view, except that cuDNN takes a convolution apart."""

    launches = 0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, op: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        tensors = [leaf for leaf in tree_leaves((args, result)) if isinstance(leaf, torch.Tensor)]
        if all(tensor.is_cpu for tensor in tensors):
            return result
        if op is aten.convolution.default:
            self.launches += 1 + (args[2] is not None)  # The bias.
        elif op is aten.convolution_backward.default:
            self.launches += sum(args[-1])  # Each gradient that is wanted.
        elif op is aten._foreach_copy_.default and not all(map(_are_laid_out_alike, *args[:2])):
            self.launches += len(args[0])
        elif op.namespace == "aten" and not (op.is_view or op is aten._unsafe_view.default):
            self.launches += 1
        return result


def _are_laid_out_alike(first: torch.Tensor, other: torch.Tensor) -> bool:
    """CUDA copies in one kernel only between tensors that are laid out alike."""
    axes = zip(first.shape, first.stride(), other.stride(), strict=True)
    return first.dtype == other.dtype and all(size == 1 or a == b for size, a, b in axes)


def counted_launches() -> dict[str, Launches]:
    """Count them in a process of its own, since the simulator cannot be uninstalled."""
    command = [sys.executable, "-m", "perf.launches"]
    output = subprocess.check_output(command, cwd=ROOT, env=environment(ROOT))
    return {name: Launches(*counts) for name, counts in json.loads(output).items()}


@torch.no_grad()
def launches_of(flags: dict[str, Any], device: torch.device) -> Launches:
    """What one more step adds, so that whatever is done once for many steps is left out."""
    config = Config(num_envs=1, num_steps=4, num_minibatches=2, **flags).resolved(1, True, 1)
    games = AtariFactory(config)
    noise = Seeds(config.seed, 1).action_noise(1, 4, games.spaces.actions)
    with closing(ENGINES[config.engine](spec_for(config, games, device, 1))) as engine:
        batch = engine.algorithm.targets(engine.play(engine.pools, noise)[0])
        targets, samples = batch.to(device), torch.arange(4, device=device).view(1, 2, 2)

        def play(steps: int) -> int:
            return count_launches(lambda: engine.play(engine.pools, noise[:steps]))

        def learn(steps: int) -> int:
            return count_launches(lambda: engine.learn(targets, samples[:, :steps], 0.0))

        learn(1)  # torch's optimiser makes its state.
        return Launches(play(2) - play(1), learn(2) - learn(1))


if __name__ == "__main__":
    backend = import_module("tests.simulated_accelerator.backend")
    backend.install()
    # As on CUDA, torch's optimiser and clipping then take all parameters in each call.
    for module in ("torch.optim.optimizer", "torch.utils._foreach_utils"):
        import_module(module)._foreach_supported_types.append(backend.DeviceTensor)
    simulated = torch.device("cudasim", 0)
    print(json.dumps({name: launches_of(flags, simulated) for name, flags in _CASES.items()}))
