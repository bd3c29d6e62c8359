"""Copies between the host and a device, and the pinned memory that lets them not block."""

import functools

import torch

from .streams import Fault, current_stream, launch, thread, traffic


def fill_with_junk(memory):
    junk = float("nan") if memory.is_floating_point() else 1 if memory.dtype == torch.bool else 99
    return memory.fill_(junk)


def pin(tensor):
    tensor.untyped_storage().is_pinned_by_us = True
    return tensor


def _is_pinned(host):
    return hasattr(host.untyped_storage(), "is_pinned_by_us")


def with_pin_memory(factory):
    @functools.wraps(factory)
    def make(*sizes, pin_memory=False, **options):
        made = factory(*sizes, **options)
        return pin(made) if pin_memory else made

    return make


def copy(host, on_device, is_upload, non_blocking):
    is_async = non_blocking and _is_pinned(host) and host.is_contiguous()
    memory, allocation = on_device.memory, on_device.allocation
    read, written = ([], [allocation]) if is_upload else ([allocation], [])
    start = functools.partial(upload if is_upload else download, host, memory)
    if thread.capture:
        if not is_async:
            raise Fault("a blocking or pageable copy during a capture")
        thread.capture.record(start, read, written)
        return
    traffic[
        ("async " if is_async else "blocking ") + ("uploads" if is_upload else "downloads")
    ] += 1
    stream = launch(current_stream(on_device.device), read, written)
    start(stream)
    if not is_async:
        stream.synchronize()


def upload(host, memory, stream):
    memory.copy_(host)
    sent = host.clone()

    def finish():
        if not torch.allclose(host, sent, rtol=0, atol=0, equal_nan=True):
            raise Fault("a pinned buffer changed while its upload could still be running")

    thread.unfinished.append((stream, stream.after[stream], finish))


def download(host, memory, stream):
    value = memory.clone()
    fill_with_junk(host)
    thread.unfinished.append((stream, stream.after[stream], lambda: host.copy_(value)))
