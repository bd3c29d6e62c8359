"""Python runs this in each process that a test starts, since this folder is on PYTHONPATH."""

import os

import stand_in_clock

stand_in_clock.install()
if "STAND_IN_GPUS" in os.environ:
    import stand_in_gpus  # noqa: F401
