"""Tells glibc to keep freed memory, so that each minibatch doesn't fault its pages in again."""

import ctypes

_TRIM_THRESHOLD, _TOP_PAD, _MMAP_THRESHOLD = -1, -2, -3
_MEGABYTE = 1 << 20


def keep_freed_memory() -> None:
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_MMAP_THRESHOLD, 32 * _MEGABYTE)
        mallopt(_TRIM_THRESHOLD, 512 * _MEGABYTE)
        mallopt(_TOP_PAD, 64 * _MEGABYTE)
