"""In place of `python -m ppo_atari bench`, in a job: it does what plan.json says for that job."""

import json
import os
import sys
import time
from pathlib import Path

from fleets import RATE, process

flags = dict(word.partition("=")[::2] for word in sys.argv)
job = flags["--run-name"].rpartition(".")[0]
what = json.loads(Path("plan.json").read_text()).get(job)
if what == "crash":
    sys.exit("error: the driver is gone")
while what == "wait" and not Path("go").exists():
    Path("started").touch()
    time.sleep(0.05)
load = {"cpus_used_by_others": 9, "contended": what == "contended", "throttled_share": 0}
folder, day = Path(flags["--base"], "runs", flags["--run-name"]), int(job[-1]) / 100
process(
    folder,
    os.environ["SLURMD_NODENAME"],
    0,
    [RATE] * (3 if what == "contended" else 12),
    day=day,
    contention=load,
)
