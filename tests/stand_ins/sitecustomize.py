"""Python runs this in each process that a test starts, since this folder is on PYTHONPATH."""

import gc
import os
import sys

import stand_in_clock

gc.set_threshold(100_000)  # Collections are a quarter of the time that torch takes to load.
stand_in_clock.install(float(os.environ.get("STAND_IN_TICK", stand_in_clock.TICK)))
if "STAND_IN_ATARI" in os.environ:
    import stand_in_atari

    stand_in_atari.install()
if "PRETEND_NODE" in os.environ:
    import pretend_node

    pretend_node.install()
if "STAND_IN_GPU_USER" in os.environ and sys.orig_argv[1].endswith("/milabench"):
    from benchmate import warden

    user = warden.ProcessInfo(pid=int(os.environ["STAND_IN_GPU_USER"]))
    warden.backends["cpu"] = lambda: [user]
