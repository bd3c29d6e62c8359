import os
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pynvml
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ppo_atari import Config, Refused
from ppo_atari.config.config import BatchShape
from ppo_atari.config.launch_protocol import LauncherInfo
from ppo_atari.engines.fast.engine import FastEngine
from ppo_atari.envs.base import Spaces
from ppo_atari.host import memory
from ppo_atari.host.cpus import find_budget
from ppo_atari.host.gpus import gpu_node
from ppo_atari.networks.base import Costs
from ppo_atari.runtime.device import free_memory
from ppo_atari.runtime.launcher_variables import read_launcher
from support import SHORT, result_in, words

pytestmark = pytest.mark.toy_atari

V2 = {"proc/self/cgroup": "0::/job/step"}
V1 = {"proc/self/cgroup": "5:memory:/job/step\n4:cpu,cpuacct:/job/step"}
V1_JOB = "sys/fs/cgroup/cpu,cpuacct/job"


def tree(root, files):
    for name, text in files.items():
        Path(root, name).parent.mkdir(parents=True, exist_ok=True)
        Path(root, name).write_text(f"{text}\n")
    return Path(root)


def machine(sockets, cores, threads, gpu_nodes=()):
    """Numbered as Linux does: all first threads, and then all second threads."""
    files, total = {}, sockets * cores
    for socket in range(sockets):
        firsts = [socket * cores + thread * total for thread in range(threads)]
        spans = ",".join(f"{first}-{first + cores - 1}" for first in firsts)
        files[f"sys/devices/system/node/node{socket}/cpulist"] = spans
    for cpu in range(total * threads):
        twins = ",".join(str(cpu % total + thread * total) for thread in range(threads))
        files[f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"] = twins
    for gpu, node in enumerate(gpu_nodes):
        files[f"dev/dri/renderD{128 + gpu}"] = ""
        files[f"sys/class/drm/renderD{128 + gpu}/device/numa_node"] = node
    return files


def budgets(root, mask, devices=("0",), **environ):
    return [
        find_budget(None, devices, index, mask=mask, environ=environ, root=root)
        for index in range(len(devices))
    ]


@pytest.fixture(autouse=True)
def no_real_gpus(monkeypatch):
    monkeypatch.setattr("pynvml.nvmlInit", Mock(side_effect=pynvml.NVMLError_DriverNotLoaded))


@pytest.mark.parametrize(
    ("files", "count"),
    [
        (V2 | {"sys/fs/cgroup/job/step/cpu.max": "400000 100000"}, 4),
        (V2 | {"sys/fs/cgroup/job/step/cpu.max": "50000 100000"}, 1),
        (
            V2 | {"sys/fs/cgroup/job/step/cpu.max": "max 1000", "sys/fs/cgroup/job/cpu.max": "3 1"},
            3,
        ),
        (V2 | {"sys/fs/cgroup/cpu.max": "250000 100000"}, 2),
        (V1 | {f"{V1_JOB}/cpu.cfs_quota_us": 400000, f"{V1_JOB}/cpu.cfs_period_us": 100000}, 4),
    ],
)
def test_a_quota_bounds_the_budget(tmp_path, files, count):
    (budget,) = budgets(tree(tmp_path, files), range(64))
    assert (budget.count, budget.source) == (count, "cgroup")


@pytest.mark.parametrize("devices", [("0", "1"), ("1", "2"), ("7", "3")])
def test_a_mask_is_cut_into_whole_cores(tmp_path, devices):
    found = budgets(tree(tmp_path, machine(2, 8, 2)), {4, 5, 20, 21}, devices)
    assert [(budget.count, budget.cpus) for budget in found] == [(2, [4, 20]), (2, [5, 21])]


def test_each_process_gets_cpus_on_its_gpus_node(tmp_path):
    root = tree(tmp_path, machine(2, 2, 2, gpu_nodes=[0, 1, 0, 1]))
    assert [b.cpus for b in budgets(root, range(8), ("1", "2"))] == [[2, 3, 6, 7], [0, 1, 4, 5]]


@pytest.mark.parametrize("devices", ["01234567", "4567", "45"])
def test_a_dgx_a100s_gpus_get_cpus_of_their_own_socket_while_it_has_any(tmp_path, devices):
    files = machine(8, 16, 2, gpu_nodes=[3, 3, 1, 1, 7, 7, 5, 5])
    for node in range(8):
        row = (10 if other == node else 12 if other // 4 == node // 4 else 32 for other in range(8))
        files[f"sys/devices/system/node/node{node}/distance"] = " ".join(map(str, row))
    for device, budget in zip(
        devices, budgets(tree(tmp_path, files), range(256), devices), strict=True
    ):
        near = [cpu for cpu in budget.cpus if cpu % 128 // 64 == int(device) // 4]
        assert (budget.count, len(near)) == (256 // len(devices), 128 // min(4, len(devices)))
        assert {cpu % 128 + 128 for cpu in budget.cpus} <= set(budget.cpus)


def test_an_mi300s_numa_node_is_that_of_its_own_render_node(tmp_path):
    files = {f"dev/dri/renderD{minor}": "" for minor in range(128, 128 + 8 * 10)}
    files["sys/class/kfd/kfd/topology/nodes/0/properties"] = "simd_count 0\ndrm_render_minor 0"
    for gpu in range(10):
        minor = 128 + 8 * gpu
        files[f"sys/class/kfd/kfd/topology/nodes/{gpu + 1}/properties"] = (
            f"drm_render_minor {minor}"
        )
        files[f"sys/class/drm/renderD{minor}/device/numa_node"] = gpu // 5
    assert [gpu_node(str(gpu), tree(tmp_path, files)) for gpu in (1, 4, 5, 9)] == [0, 0, 1, 1]


@pytest.mark.parametrize(
    "more",
    [
        {"SLURM_TASKS_PER_NODE": "4"},
        {"SLURM_TASKS_PER_NODE": "1", "SLURM_JOB_CPUS_PER_NODE": "48"},
        {"SLURM_CPUS_ON_NODE": "48"},
    ],
)
def test_a_salloc_shell_holds_all_the_jobs_cpus(tmp_path, more):
    shell = {
        "SLURM_STEP_ID": "4294967290",
        "SLURM_STEP_TASKS_PER_NODE": "1",
        "SLURM_CPUS_PER_TASK": "12",
    }
    assert [budget.count for budget in budgets(tmp_path, range(48), "0123", **shell | more)] == [
        12
    ] * 4


@pytest.mark.parametrize("is_bound", [True, False])
def test_ranks_that_srun_starts_each_get_their_tasks_cpus(tmp_path, is_bound):
    for rank in range(4):
        environ = {
            "RANK": str(rank),
            "WORLD_SIZE": "8",
            "SLURM_LOCALID": str(rank),
            "SLURM_STEP_ID": "0",
        }
        environ |= {"SLURM_STEP_TASKS_PER_NODE": "4(x2)", "SLURM_CPUS_PER_TASK": "12"}
        own, launcher = range(12 * rank, 12 * rank + 12), read_launcher(environ)
        mask = own if is_bound else range(48)
        budget = find_budget(
            None, launcher.devices, launcher.local_index, mask=mask, environ=environ, root=tmp_path
        )
        assert (budget.count, budget.cpus) == (12, list(own))


def test_with_fewer_cpus_than_gpus_they_share(tmp_path):
    found = budgets(tmp_path, {2, 3}, "0123")
    assert [(b.count, b.cpus, b.shared) for b in found] == [(1, [2], True), (1, [3], True)] * 2


@pytest.mark.parametrize(
    ("slurm", "mask", "count", "source"),
    [
        ({"CPUS_PER_TASK": "4", "STEP_ID": "0", "STEP_TASKS_PER_NODE": "2"}, 4, 4, "affinity"),
        ({"CPUS_PER_TASK": "4", "NTASKS_PER_NODE": "2"}, 64, 4, "slurm"),
        ({"CPUS_PER_TASK": "8"}, 8, 4, "affinity"),
        ({"JOB_CPUS_PER_NODE": "8(x2),12", "NODEID": "2"}, 64, 6, "slurm"),
    ],
    ids=["already cut for one task", "batch script", "one task for both", "uneven nodes"],
)
def test_slurm_with_two_processes(tmp_path, slurm, mask, count, source):
    environ = {f"SLURM_{name}": value for name, value in slurm.items()}
    for budget in budgets(tmp_path, range(mask), "01", **environ):
        assert (budget.count, budget.source) == (count, source)


def test_the_overrides(tmp_path):
    assert budgets(tmp_path, range(64), "01", MILABENCH_CPU_TOTAL_COUNT="12")[0].count == 6
    assert budgets(tmp_path, range(64), "01", MILABENCH_CPU_RESERVED_CORES="4")[0].count == 30
    assert find_budget(3, "01", mask=range(64), environ={}, root=tmp_path).count == 3


def test_a_broken_source_gives_a_warning_and_the_next_one(tmp_path, caplog):
    root = tree(
        tmp_path, V2 | {"sys/fs/cgroup/job/cpu.max": "?", "sys/fs/cgroup/job/step/cpu.max/x": ""}
    )
    (budget,) = budgets(root, range(64), SLURM_CPUS_PER_TASK="many", SLURM_CPUS_ON_NODE="6")
    assert (budget.count, budget.source) == (6, "slurm")
    assert "SLURM_CPUS_PER_TASK='many'" in caplog.text
    assert caplog.text.count("ignoring the cpu limit") == 2


@given(st.integers(1, 3), st.integers(1, 6), st.sampled_from([1, 2, 4]), st.data())
def test_slices_are_equal_disjoint_and_inside_the_mask(sockets, cores, threads, data):
    mask = data.draw(st.sets(st.integers(0, sockets * cores * threads - 1), min_size=1))
    nodes = data.draw(st.lists(st.integers(-1, sockets - 1), min_size=1, max_size=8))
    with tempfile.TemporaryDirectory() as folder:
        root = tree(folder, machine(sockets, cores, threads, nodes))
        found = budgets(root, mask, [str(gpu) for gpu in range(len(nodes))])
    used = [cpu for budget in found for cpu in budget.cpus]
    assert set(used) <= mask
    assert {budget.count for budget in found} == {len(budget.cpus) for budget in found}
    assert len({budget.count for budget in found}) == 1
    assert (len(set(used)) < len(used)) == found[0].shared == (len(mask) < len(nodes))


def test_a_device_is_a_label_and_not_a_rank():
    assert [LauncherInfo(device=device, devices=["1", "2"]).stream for device in "12"] == [0, 1]


def test_the_env_count_and_the_threads_follow_the_budget(run, monkeypatch):
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "1")
    said = run("train", *words(SHORT, num_envs=None, envs_per_cpu=3, output_dir="out")).out
    result = result_in("out")
    counts = [result["resources"][name] for name in ("cpu_budget", "env_threads", "torch_threads")]
    assert (counts, result["config"]["num_envs"]) == ([1, 1, 1], 3)
    assert result["resources"]["cpus"] == sorted(os.sched_getaffinity(0))
    assert "slurm 1): 3 envs (3 for each CPU)" in said
    assert [Config().resolved(6, gpu, 1).num_envs for gpu in (False, True)] == [24, 48]


def test_a_rollout_must_fit_the_cgroup_and_the_device(tmp_path):
    batch = BatchShape(envs=128, steps=128, minibatches=16)
    spaces, costs = Spaces((4, 84, 84), 4), Costs(0, 0, activation_bytes=10**6)
    needed = FastEngine.bytes_needed(
        Config().with_defaults(), batch, spaces, costs, torch.device("cpu")
    )
    with pytest.raises(Refused, match=r"needs 0\.47 GB .* the device has 0\.10 GB"):
        memory.check_fits(batch, needed, 1, device_free=10**8, root=tmp_path)
    root = tree(tmp_path, V2 | {"sys/fs/cgroup/job/memory.max": 2 * 10**8})
    with pytest.raises(Refused, match=r"needs 0\.63 GB .* the cgroup has 0\.20 GB"):
        memory.check_fits(batch, needed, 1, device_free=None, root=root)


@pytest.mark.parametrize(("is_integrated", "free"), [(1, None), (0, 1000)])
def test_a_gpu_that_shares_the_hosts_memory_is_judged_by_the_hosts(
    monkeypatch, is_integrated, free
):
    properties = SimpleNamespace(is_integrated=is_integrated)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (1000, 10**11))
    assert free_memory(torch.device("cuda")) == free
