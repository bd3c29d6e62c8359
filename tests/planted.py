"""Faults to plant, by name: in the simulated device, in torch, or around an engine's verbs."""

import functools
import itertools
from unittest.mock import patch

import torch

from ppo_atari.engines import ENGINES
from simulated_accelerator import arithmetic, copies, streams

aten = torch.ops.aten


def plant(fault):
    """A context manager."""
    return FAULTS[fault]()


def wrapping(owner, name):
    """Makes a fault of a function, which gets the real one before its arguments."""

    def as_a_fault(wrapper):
        def fault():
            real = getattr(owner, name)
            return patch.object(owner, name, lambda *given, **by: wrapper(real, *given, **by))

        return fault

    return as_a_fault


kernel, upload = wrapping(arithmetic, "compute"), wrapping(copies, "upload")
play, learn, overlap = (
    wrapping(ENGINES["fast"], verb) for verb in ("play", "learn", "learn_while_playing")
)


# In the device


def events_that_do_not_wait():
    return patch.multiple(streams.Event, synchronize=lambda _: None, elapsed_time=lambda *_: 0)


def streams_that_do_not_wait():
    return patch.object(streams.Stream, "wait_stream", lambda *_: None)


def one_pinned_buffer_for_each_shape():
    zeros = torch.zeros
    shared = functools.cache(zeros)
    return patch.object(
        torch,
        "zeros",
        lambda *size, **kind: (shared if "pin_memory" in kind else zeros)(*size, **kind),
    )


def frames_become(change):
    @upload
    def changed(real, host, memory, stream):
        real(host, memory, stream)
        if memory.dtype == torch.uint8:
            memory.copy_(change(memory))

    return changed


def logits_become(change):
    @kernel
    def changed(real, op, args, kwargs):
        result = real(op, args, kwargs)
        return change(result) if op is aten.addmm.default and 1 < result.shape[1] < 18 else result

    return changed


@kernel
def samples_that_are_not_copied(real, op, args, kwargs):
    is_lost = op is aten.copy_.default and (args[0].dtype, args[0].dim()) == (torch.int64, 1)
    return args[0] if is_lost else real(op, args, kwargs)


@kernel
def a_blind_policy(real, op, args, kwargs):
    if op is aten.convolution.default and not torch.is_grad_enabled():
        args = (args[0] * 0, *args[1:])
    return real(op, args, kwargs)


def no_weight_gradient(in_every_layer):
    @kernel
    def lost(real, op, args, kwargs):
        result = real(op, args, kwargs)
        if op is aten.convolution_backward.default and (in_every_layer or result[0] is None):
            result[1].zero_()
        return result

    return lost


@kernel
def clipping_by_a_constant(real, op, args, kwargs):
    if kwargs.get("grad_scale") is not None:
        kwargs = kwargs | {"grad_scale": torch.tensor(2.0)}
    return real(op, args, kwargs)


def a_dead_sm(every=1, rows=slice(None)):
    """One in 132 runs of 128 elements of a convolution's backward results is lost."""

    def fault():
        calls = itertools.count(1)

        @kernel
        def lossy(real, op, args, kwargs):
            result = real(op, args, kwargs)
            if op is aten.convolution_backward.default and next(calls) % every == 0:
                for tensor in result[:2] if rows == slice(None) else result[:1]:
                    if tensor is not None:
                        part = tensor[rows]
                        part *= (torch.arange(part.numel()) // 128 % 132 != 0).view(part.shape)
            return result

        return lossy()

    return fault


def a_flipped_low_bit():
    calls = itertools.count(1)

    @kernel
    def flips(real, op, args, kwargs):
        result = real(op, args, kwargs)
        if op is aten.convolution.default and next(calls) % 50 == 0:
            result[0, 0, 0, 0] *= 1 + 2**-20
        return result

    return flips()


def products_with_a_lost_tile():
    @kernel
    def lossy(real, op, args, kwargs):
        result = real(op, args, kwargs)
        if op is aten.mm.default:
            result[-1, -128:] = 0
        return result

    return lossy()


def rough_convolutions():
    """No fault: as cuDNN's Winograd and FFT kernels, with an error of 1e-4 of the output's size."""
    generator = torch.Generator().manual_seed(0)

    def roughen(tensor):
        if tensor is None:
            return None
        if torch.backends.cudnn.deterministic:
            generator.manual_seed(0)
        noise = torch.randn(tensor.shape, generator=generator).to(tensor)
        return tensor + 1e-4 * tensor.std() * noise

    @kernel
    def rough(real, op, args, kwargs):
        result = real(op, args, kwargs)
        if op not in arithmetic.CONVOLUTIONS:
            return result
        return roughen(result) if torch.is_tensor(result) else tuple(map(roughen, result))

    return rough()


def partial_sums_in_bfloat16(parts):
    """No fault: a kernel that cuts the rows into parts, and adds their weight gradients so."""

    @kernel
    def split(real, op, args, kwargs):
        result = real(op, args, kwargs)
        if op is aten.convolution_backward.default and len(args[0]) >= parts:
            total = result[1].zero_()
            for pull, rows in zip(*(x.tensor_split(parts) for x in args[:2]), strict=True):
                total += real(op, (pull, rows, *args[2:]), kwargs)[1]
        return result

    return split


# In torch


@wrapping(torch.linalg, "vector_norm")
def a_norm_that_the_host_reads(real, *given, **options):
    result = real(*given, **options)
    result.item()
    return result


@learn
def a_cpu_gradient_that_is_off(real, *arguments):
    @wrapping(aten.convolution_backward, "default")
    def off(backward, *given, **options):
        of_input, of_weight, of_bias = backward(*given, **options)
        return of_input, of_weight * 1.1 if of_input is None else of_weight, of_bias

    with off():
        return real(*arguments)


# Around the engine's verbs


@play
def always_action_0(real, engine, pools, noise):
    noise = noise.copy()
    noise[..., 0] = 1e9
    return real(engine, pools, noise)


@learn
def a_frozen_learning_rate(real, engine, batch, minibatches, _learning_rate):
    return real(engine, batch, minibatches, 1e-4)


@learn
def a_rebound_learning_rate(real, engine, *arguments):
    engine.learner.optimiser.learning_rate = torch.zeros((), device=engine.device)
    return real(engine, *arguments)


@learn
def a_gradient_that_is_not_summed(real, engine, *arguments):
    with patch.object(engine.ranks, "sum_gradient"):
        return real(engine, *arguments)


@learn
def stale_bfloat16_weights(real, engine, *arguments):
    with patch.object(engine.network, "refresh"):
        return real(engine, *arguments)


@overlap
def an_actor_on_the_learners_weights(real, engine, *arguments):
    for actor in engine.rollout.actors:
        actor.network = engine.network
    return real(engine, *arguments)


@overlap
def an_actor_that_keeps_its_weights(real, engine, *arguments):
    with patch.object(engine, "actors_network", engine.network):  # So nothing is copied.
        return real(engine, *arguments)


@overlap
def a_learner_on_the_actors_frames(real, engine, *arguments):
    engine.learner.frames = engine.rollout.frames
    return real(engine, *arguments)


@overlap
def an_update_before_the_rollout(real, engine, batch, minibatches, learning_rate, *rollout):
    engine.hand_over()
    losses = engine.learn(batch, minibatches, learning_rate)
    with patch.object(engine, "learn", return_value=losses):
        return real(engine, batch, minibatches, learning_rate, *rollout)


FAULTS = {
    "actions read without waiting": events_that_do_not_wait,
    "two pools sharing a staging slice": one_pinned_buffer_for_each_shape,
    "transposed frames": frames_become(lambda frames: frames.mT.clone()),
    "frozen frames": frames_become(lambda frames: torch.full_like(frames, 7)),
    "graph inputs not copied": samples_that_are_not_copied,
    "a missing stream wait": streams_that_do_not_wait,
    "streams that start too early": streams_that_do_not_wait,
    "a host read inside a capture": a_norm_that_the_host_reads,
    "a lost gradient": no_weight_gradient(in_every_layer=True),
    "no gradient for the first layer": no_weight_gradient(in_every_layer=False),
    "a policy with frozen inputs": a_blind_policy,
    "all-zero logits": logits_become(lambda logits: logits * 0),
    "outputs that are not finite": logits_become(lambda logits: logits / 0),
    "no clipping": clipping_by_a_constant,
    "a CPU gradient 10% off": a_cpu_gradient_that_is_off,
    "a reference that keeps its gradient": lambda: patch.object(torch.nn.Module, "zero_grad"),
    "always action 0": always_action_0,
    "a frozen learning rate": a_frozen_learning_rate,
    "a rebound learning rate": a_rebound_learning_rate,
    "a gradient that is not summed": a_gradient_that_is_not_summed,
    "stale bfloat16 weights": stale_bfloat16_weights,
    "an actor that reads the learner's weights": an_actor_on_the_learners_weights,
    "an actor that keeps its first weights": an_actor_that_keeps_its_weights,
    "a learner that reads the actor's frames": a_learner_on_the_actors_frames,
    "an update before the rollout": an_update_before_the_rollout,
    "a dead SM": a_dead_sm(),
    "a dead SM in the last row": a_dead_sm(rows=slice(-1, None)),
    "a dead SM in one call of fifty": a_dead_sm(every=50),
    "a flipped low bit": a_flipped_low_bit,
    "products with a lost tile": products_with_a_lost_tile,
    "128 partial sums": partial_sums_in_bfloat16(128),
    "256 partial sums": partial_sums_in_bfloat16(256),
    "rough convolutions": rough_convolutions,
}
