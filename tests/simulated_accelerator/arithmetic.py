"""A GPU's products: operands in tf32 or bfloat16, and sums in float32."""

import torch

from .trees import mapped

aten = torch.ops.aten

CONVOLUTIONS = (aten.convolution.default, aten.convolution_backward.default)
_MATRIX_PRODUCTS = (aten.mm.default, aten.addmm.default)
_DROPPED_BITS = 13  # tf32 keeps 10 of float32's 23.


def compute(op, args, kwargs):
    if op not in (*CONVOLUTIONS, *_MATRIX_PRODUCTS):
        return op(*args, **kwargs)
    if len({arg.dtype for arg in args if isinstance(arg, torch.Tensor)}) > 1:
        return op(*args, **kwargs)  # Which raises, as on a GPU.
    if args[0].dtype == torch.bfloat16:
        result = op(*mapped(torch.Tensor, torch.Tensor.float, args), **kwargs)
        return mapped(torch.Tensor, torch.Tensor.bfloat16, result)
    switches = torch.backends.cudnn.conv if op in CONVOLUTIONS else torch.backends.cuda.matmul
    if switches.fp32_precision == "tf32":
        args = mapped(torch.Tensor, _as_tf32, args)
    return op(*args, **kwargs)


def _as_tf32(tensor):
    """Truncated, which is the rougher of the two ways that GPUs have."""
    return (tensor.view(torch.int32) >> _DROPPED_BITS << _DROPPED_BITS).view(torch.float32)


def autocast_kernel(op, device_type):
    def kernel(*args, **kwargs):
        dtype = torch.get_autocast_dtype(device_type)
        with torch.autocast(device_type, dtype, enabled=False):
            return op(*mapped(torch.Tensor, lambda tensor: tensor.to(dtype), args), **kwargs)

    return kernel
