"""Real processes, with their output in a file."""

import multiprocessing
import os
import signal
import socket
import subprocess
import time
from pathlib import Path

import psutil

import stand_in_atari
import stand_in_clock
from support import PATIENCE

# Importing these takes longer than most tests do. A forked child has them already.
FORK = multiprocessing.get_context("forkserver")
FORK.set_forkserver_preload(["economies", "scenarios", "torch._dynamo", "ppo_atari.training.run"])


def executed(command, log, **options):
    with log.open("w") as file:
        streams = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": subprocess.STDOUT}
        words = [str(word) for word in command]
        return Child(subprocess.Popen(words, start_new_session=True, **streams | options), log)


def forked(call, log, variables=()):
    log.touch()
    environment = os.environ | dict(variables)
    process = FORK.Process(target=_call_as_a_program, args=(call, log, Path.cwd(), environment))
    process.start()
    return Child(_AsPopen(process), log)


def _call_as_a_program(call, log, folder, environment):
    stand_in_clock.install()
    os.setsid()
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    with log.open("a") as file:
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)
    with stand_in_atari.installed_if_asked():
        call()


class _AsPopen:
    def __init__(self, process):
        self._process, self.pid = process, process.pid

    def poll(self):
        return self._process.exitcode

    def wait(self, seconds=None):
        self._process.join(seconds)
        assert self.poll() is not None, f"it still runs after {seconds} s"
        return self.poll()

    def send_signal(self, number):
        os.kill(self.pid, number)


def rank_variables(count):
    """Those that torchrun would set, for each rank."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    shared |= {"WORLD_SIZE": str(count), "LOCAL_WORLD_SIZE": str(count)}
    return [shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(count)]


class Child:
    def __init__(self, popen, log):
        self.popen, self.log, self._seen = popen, log, set()

    @property
    def output(self):
        return self.log.read_text()

    def until(self, condition):
        deadline = time.monotonic() + PATIENCE
        while not condition():
            assert self.popen.poll() is None, self.output
            assert time.monotonic() < deadline, self.output
            time.sleep(0.02)
        self.family()

    def family(self):
        if self.popen.poll() is None:
            self._seen.update(psutil.Process(self.popen.pid).children(recursive=True))
        return self.survivors()

    def trainers(self):
        """The descendants that have loaded torch and start no others, oldest first."""
        loaded = [p for p in self.family() if "libtorch" in Path(f"/proc/{p.pid}/maps").read_text()]
        return sorted((p for p in loaded if not p.children()), key=lambda process: process.pid)

    def survivors(self):
        return [p for p in self._seen if p.is_running() and p.status() != psutil.STATUS_ZOMBIE]

    def signal(self, number):
        self.popen.send_signal(number)

    def wait(self, seconds=PATIENCE):
        return self.popen.wait(seconds)

    def wait_for_family(self):
        deadline = time.monotonic() + PATIENCE
        while self.survivors() and time.monotonic() < deadline:
            time.sleep(0.05)

    def succeeds(self, seconds=PATIENCE):
        assert self.wait(seconds) == 0, f"status {self.popen.poll()}: {self.output}"
        return self.output

    def end(self):
        for process in self.family():
            process.kill()
        if self.popen.poll() is None:
            os.kill(self.popen.pid, signal.SIGKILL)
            self.popen.wait()
