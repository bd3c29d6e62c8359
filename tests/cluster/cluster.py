"""A real Slurm on loopback, run from one folder without privileges."""

import getpass
import itertools
import os
import re
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest

from support import PATIENCE, ROOT

NODES = ("node01", "node02", "node03", "node04")
_PATH = f"{os.environ['PATH']}:/usr/sbin"
IS_INSTALLED = all(shutil.which(x, path=_PATH) for x in ("slurmctld", "slurmd", "sbatch", "munged"))
MARKS = [
    pytest.mark.skipif(not IS_INSTALLED, reason="needs slurmctld, slurmd, sbatch and munged"),
    pytest.mark.xdist_group("slurm"),
]


def in_the_manual(phrase):
    """Return the one block of code that has this phrase."""
    pages = "".join(page.read_text() for page in ROOT.glob("docs/*.md"))
    (block,) = (code for code in re.findall(r"```sh\n(.*?)```", pages, re.S) if phrase in code)
    return block


def _settings(folder, ports):
    user = getpass.getuser()
    settings = {
        "ClusterName": "test",
        "SlurmctldHost": "localhost",
        "SlurmctldPort": ports[0],
        "SlurmUser": user,
        "SlurmdUser": user,
        # A requeued job cannot start again until its first credential has expired.
        "AuthInfo": f"socket={folder}/munge,cred_expire=10",
        "CommunicationParameters": "NoInAddrAny,NoCtldInAddrAny",
        "StateSaveLocation": folder,
        "SlurmdSpoolDir": f"{folder}/%n",
        "SlurmctldPidFile": f"{folder}/controller.pid",
        "SlurmdPidFile": f"{folder}/%n.pid",
        "ProctrackType": "proctrack/linuxproc",
        "SelectType": "select/cons_tres",
        "SelectTypeParameters": "CR_CPU",
        "SlurmdParameters": "config_overrides",
        "SchedulerParameters": "sched_interval=1,batch_sched_delay=0",
        "MpiDefault": "none",
        "MessageTimeout": 100,
        "KillWait": PATIENCE,
        "ReturnToService": 2,
        "PreemptType": "preempt/partition_prio",
        "PreemptMode": "CANCEL",
    }
    lines = [f"{name}={value}" for name, value in settings.items()]
    for node, port in zip(NODES, ports[1:], strict=True):
        lines.append(
            f"NodeName={node} NodeHostname=localhost NodeAddr=127.0.0.1 Port={port} CPUs=1"
        )
    lines.append("PartitionName=new Nodes=ALL Default=YES")
    lines.append("PartitionName=short Nodes=ALL MaxTime=10")
    lines.append("PartitionName=closed Nodes=ALL State=DOWN")
    lines.append("PartitionName=part Nodes=node01")
    lines.append("PartitionName=empty")
    lines.append("PartitionName=urgent Nodes=ALL PriorityTier=9")
    return "\n".join([*lines, ""])


class Cluster:
    def __init__(self, folder):
        self.variables = {"SLURM_CONF": str(folder / "slurm.conf"), "PATH": _PATH}

    def __call__(self, *words):
        """The output of one of Slurm's commands."""
        environment = os.environ | self.variables
        return subprocess.check_output(list(map(str, words)), text=True, env=environment).strip()

    def jobs(self, states="all"):
        """Each one's state, by its id."""
        lines = self("squeue", "--noheader", f"--states={states}", "--format=%i %T").splitlines()
        return dict(map(str.split, lines))

    def until(self, condition):
        deadline = time.monotonic() + PATIENCE
        while not condition():
            assert time.monotonic() < deadline, self("squeue", "--states=all")
            time.sleep(0.1)

    def set_state(self, node, state):
        self("scontrol", "update", f"NodeName={node}", f"State={state}", "Reason=a broken fan")

    def reserve(self, name, nodes):
        """Put the nodes into a reservation for maintenance."""
        terms = ["StartTime=now", "Duration=600", "Flags=maint", f"Users={getpass.getuser()}"]
        self("scontrol", "create", "reservation", f"Reservation={name}", f"Nodes={nodes}", *terms)

    def restore(self):
        """End all reservations, and bring every node back."""
        for name in re.findall(r"ReservationName=(\S+)", self("scontrol", "show", "reservations")):
            self("scontrol", "delete", f"ReservationName={name}")
        for node in self("sinfo", "--noheader", "--Node", "-pnew", "-tdown,drain", "-o%N").split():
            self("scontrol", "update", f"NodeName={node}", "State=resume")
        self.until(lambda: self("sinfo", "--noheader", "-pnew", "--format=%T") == "idle")

    def clear(self):
        self("scancel", f"--user={os.getuid()}")
        self.until(lambda: not self.jobs("pending,running,completing"))


@contextmanager
def running():
    with ExitStack() as stack:
        # A socket's path must be short, which pytest's are not.
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm")))
        cluster, log = Cluster(folder), stack.enter_context((folder / "daemons.log").open("w"))
        with ExitStack() as probes:
            free = [probes.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(5)]
            ports = [one.getsockname()[1] for one in free]
        (folder / "slurm.conf").write_text(_settings(folder, ports))

        def start(*words):
            streams = {"stdout": log, "stderr": log, "env": os.environ | cluster.variables}
            daemon = subprocess.Popen(list(map(str, words)), **streams)
            stack.callback(daemon.wait)
            stack.callback(daemon.terminate)

        cluster("mungekey", "--create", f"--keyfile={folder}/key")
        files = (f"--{x}-file={folder}/{x}" for x in ("key", "pid", "seed"))
        start("munged", "--foreground", "--force", f"--socket={folder}/munge", *files)
        cluster.until((folder / "munge").exists)
        start("slurmctld", "-D")
        # Left alone, every job of one CPU would pin itself to the same one.
        for node, cpu in zip(NODES, itertools.cycle(sorted(os.sched_getaffinity(0)))):
            start("taskset", "--cpu-list", cpu, "slurmd", "-D", "-N", node)

        idle = ["sinfo", "--noheader", "--partition=new", "--states=idle", "--format=%D"]

        def all_are_idle():
            with suppress(subprocess.CalledProcessError):
                return cluster(*idle) == str(len(NODES))
            return False

        cluster.until(all_are_idle)
        stack.callback(cluster.clear)
        yield cluster
