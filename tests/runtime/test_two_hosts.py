"""Two hosts, as network namespaces that are joined to each other and to nothing else."""

import ctypes
import shutil
import socket
import subprocess
import time
from functools import partial
from pathlib import Path

import pytest

from support import SHORT, result_in, words

pytestmark = pytest.mark.toy_atari

NEW_NETWORK, NEW_HOST_NAME = 0x40000000, 0x04000000
OWN_NAME = "127.0.1.1"  # What Debian's and Ubuntu's /etc/hosts make of a host's own name.


def become_a_host(name):
    assert ctypes.CDLL(None).unshare(NEW_NETWORK | NEW_HOST_NAME) == 0
    socket.sethostname(OWN_NAME)
    Path(f"{name} is made").touch()
    while not Path("linked").exists():
        time.sleep(0.02)


def can_make_hosts():
    trial = ["unshare", "--net", "--uts", "ip", "link", "add", "type", "veth"]
    has_tools = all(map(shutil.which, ("unshare", "nsenter", "ip")))
    return has_tools and subprocess.run(trial, capture_output=True, check=False).returncode == 0


def ip(host, words):
    subprocess.run(
        ["nsenter", "--net", f"--target={host.popen.pid}", "ip", *words.split()], check=True
    )


def test_hosts_whose_own_names_are_loopback_train_together_with_nothing_set(fork):
    if not can_make_hosts():
        pytest.skip("network namespaces cannot be made here")
    flags, hosts = words(SHORT, output_dir="out", cpus=1), []
    # Both are given the first host's name, which that host itself takes for loopback.
    for rank, master in enumerate([OWN_NAME, "192.0.2.1"]):
        variables = {
            "RANK": str(rank),
            "WORLD_SIZE": "2",
            "MASTER_ADDR": master,
            "MASTER_PORT": "29400",
        }
        hosts.append(fork("train", *flags, first=partial(become_a_host, rank), variables=variables))
        hosts[-1].until(Path(f"{rank} is made").exists)
    ip(hosts[0], f"link add wire type veth peer name wire netns {hosts[1].popen.pid}")
    for number, host in enumerate(hosts, start=1):
        for command in (
            f"address add 192.0.2.{number}/24 dev wire",
            "link set wire up",
            "link set lo up",
        ):
            ip(host, command)
    Path("linked").touch()
    for host in hosts:
        host.succeeds()
    assert result_in("out")["resources"]["world_size"] == 2
