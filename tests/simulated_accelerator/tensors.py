"""A device's tensor wraps a CPU tensor, its memory. Every operation on one comes through here."""

import torch
from torch.utils._python_dispatch import return_and_correct_aliasing

from . import arithmetic, copies
from .streams import Allocation, Fault, current_stream, index_of, launch, lock, thread, traffic
from .trees import leaves, mapped

NAME = "cudasim"
aten = torch.ops.aten


class DeviceTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, memory, device, allocation=None):
        tensor = cls._make_wrapper_subclass(
            cls,
            memory.shape,
            memory.stride(),
            memory.storage_offset(),
            dtype=memory.dtype,
            device=torch.device(NAME, index_of(device)),
        )
        tensor.memory, tensor.allocation = memory, allocation or Allocation()
        if thread.capture and not allocation:
            thread.capture.adopt(tensor.allocation)
        return tensor

    def __repr__(self):
        return f"{self.memory!r} on {self.device}"

    @classmethod
    def __torch_dispatch__(cls, op, _types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if op.is_view or op is aten._unsafe_view.default:
            return _view(op, args, kwargs)
        with lock:
            if op is aten._to_copy.default and kwargs.get("device") == torch.device("cpu"):
                host = torch.empty_like(args[0].memory, dtype=kwargs.get("dtype"))
                non_blocking = kwargs.get("non_blocking", False)
                return _cross(copies.pin(host) if non_blocking else host, args[0], non_blocking)
            if op is aten.copy_.default and args[0].is_cpu != args[1].is_cpu:
                return _cross(*args, **kwargs)
            return _kernel(op, args, kwargs)


def uninitialised(like, device):
    memory = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype)
    return DeviceTensor(copies.fill_with_junk(memory), device)


def _memory_of(tree):
    return mapped(DeviceTensor, lambda tensor: tensor.memory, tree)


def _view(op, args, kwargs):
    base = args[0]
    views = mapped(
        torch.Tensor,
        lambda memory: DeviceTensor(memory, base.device, base.allocation),
        op(*_memory_of(args), **kwargs),
    )
    return return_and_correct_aliasing(op, args, kwargs, views) if op.is_view else views


def _cross(target, source, non_blocking=False):
    host, on_device = (source, target) if source.is_cpu else (target, source)
    copies.copy(host, on_device, source.is_cpu, non_blocking)
    return target


def _kernel(op, args, kwargs):
    tensors = [leaf for leaf in leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    operands = [tensor for tensor in tensors if tensor.dim() or not tensor.is_cpu]
    if len({tensor.device for tensor in operands}) > 1:
        raise Fault(f"{op} mixes the tensors of different devices")
    device, changed = operands[0].device, _changed_by(op, args, kwargs)
    if _depends_on_values(op, tensors):
        current_stream(device).synchronize()
    # The host's scalars go by value, so a graph keeps those of its capture.
    given = mapped(torch.Tensor, lambda t: t.clone() if t.is_cpu else t, (args, kwargs))
    args, kwargs = _memory_of(given)
    kwargs = kwargs | {"device": "cpu"} if kwargs.get("device") else kwargs
    read, written = ([tensor.allocation for tensor in some] for some in (operands, changed))
    if thread.capture:
        return _record(op, args, kwargs, device, read, changed)

    traffic["kernels"] += 1
    result = arithmetic.compute(op, args, kwargs)
    if op.namespace == "c10d":
        result[-1].wait()
    in_place = {id(tensor.memory): tensor for tensor in changed}

    def wrap(memory):
        if id(memory) in in_place:
            return in_place[id(memory)]
        made = DeviceTensor(memory, device)
        written.append(made.allocation)
        return made

    result = mapped(torch.Tensor, wrap, result)
    launch(current_stream(device), read, written)
    return result


def _record(op, args, kwargs, device, read, changed):
    """The outputs get their shapes from the meta device, and their values from each replay."""
    if changed:
        node = lambda _stream: arithmetic.compute(op, args, kwargs)  # noqa: E731
        thread.capture.record(node, read, [tensor.allocation for tensor in changed])
        return changed[0] if op._schema.returns else None
    meta_args, meta_kwargs = mapped(torch.Tensor, lambda t: t.to("meta"), (args, kwargs))
    meta_kwargs = meta_kwargs | {"device": "meta"} if kwargs.get("device") else meta_kwargs
    shapes = op(*meta_args, **meta_kwargs)
    result = mapped(torch.Tensor, lambda like: uninitialised(like, device), shapes)
    outputs = leaves(result)

    def fill(_stream):
        values = leaves(arithmetic.compute(op, args, kwargs))
        for output, value in zip(outputs, values, strict=True):
            if output is not None and value is not None:
                output.memory.copy_(value)

    thread.capture.record(fill, read, [one.allocation for one in outputs if one is not None])
    return result


def _changed_by(op, args, kwargs):
    if op.namespace == "c10d":  # Its schemas do not say.
        return list(args[0])
    arguments = op._schema.arguments
    given = dict(zip((argument.name for argument in arguments), args, strict=False)) | kwargs
    names = [one.name for one in arguments if one.alias_info and one.alias_info.is_write]
    return leaves([given[name] for name in names])


def _depends_on_values(op, tensors):
    """Whether the host has to read the device for the result, or for its shape."""
    if op is aten.index.Tensor:
        return any(index.dtype == torch.bool for index in tensors[1:])
    return torch.Tag.data_dependent_output in op.tags or torch.Tag.dynamic_output_shape in op.tags
