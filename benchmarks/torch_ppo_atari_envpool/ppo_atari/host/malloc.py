"""Tuning glibc's memory allocator for training."""

import ctypes

# The numbers of mallopt's parameters, from malloc.h.
_TRIM_THRESHOLD = -1
_TOP_PAD = -2
_MMAP_THRESHOLD = -3

_MEGABYTE = 1 << 20


def keep_freed_memory() -> None:
    """Tell glibc to keep freed memory, so that each minibatch does not fault its pages in again."""
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    if mallopt is None:  # This is another C library.
        return
    mallopt(_MMAP_THRESHOLD, 32 * _MEGABYTE)
    mallopt(_TRIM_THRESHOLD, 512 * _MEGABYTE)
    mallopt(_TOP_PAD, 64 * _MEGABYTE)
