"""Without graphs a GPU waits for each launch, so their count must not creep up."""

from contextlib import closing
from typing import Any

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from support import Trainee

pytestmark = pytest.mark.toy_atari

aten = torch.ops.aten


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


def launches_of(call, *arguments):
    with _Counter() as counter:
        call(*arguments)
    return counter.launches


@torch.no_grad()
def launches_of_one_more_step(flags):
    """Return what a pool's step and an optimiser step add, without what is done once for many."""
    made = Trainee(on="cudasim", num_envs=1, num_steps=4, cudagraphs=False, **flags)
    with closing(made.engine) as engine:
        made.collect()
        noise = made.seeds.action_noise(1, 4, made.actions)
        targets = made.batch().to(engine.device)
        samples = torch.arange(4, device=engine.device).view(1, 2, 2)
        playing = [launches_of(engine.play, engine.pools, noise[:steps]) for steps in (1, 2)]
        learning = [launches_of(engine.learn, targets, samples[:, :n], 0.0) for n in (1, 2)]
    return playing[1] - playing[0], learning[1] - learning[0]


@pytest.mark.parametrize(
    ("flags", "launches"),
    [({}, (21, 68)), ({"network": "resnet", "precision": "bf16"}, (66, 233))],
    ids=["Nature CNN", "ResNet in bf16"],
)
def test_the_launches_of_a_pools_step_and_of_an_optimiser_step(simulator, flags, launches):
    assert simulator(launches_of_one_more_step, flags) == launches
