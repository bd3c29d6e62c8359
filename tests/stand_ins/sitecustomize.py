"""Python runs this in each process that a test starts, since this folder is on PYTHONPATH."""

import os
import sys

import stand_in_clock

stand_in_clock.install()
if "STAND_IN_GPUS" in os.environ:
    import stand_in_gpus  # noqa: F401
if "STAND_IN_GPU_USER" in os.environ and sys.orig_argv[1].endswith("/milabench"):
    from benchmate import warden

    user = warden.ProcessInfo(pid=int(os.environ["STAND_IN_GPU_USER"]))
    warden.backends["cpu"] = lambda: [user]
