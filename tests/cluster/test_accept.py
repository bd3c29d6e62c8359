"""`accept` under a real Slurm. A job delivers a made-up run, in place of measuring one."""

import json
import os
import shutil
import signal
import sys
import time
from datetime import timedelta
from pathlib import Path

import pytest

import cluster
import fleets
from ppo_atari.cluster import jobs, scheduling
from ppo_atari.cluster.slurm import NodeState, QueuedJob
from support import ROOT, strict

pytestmark = cluster.MARKS

# It stands in for `python -m ppo_atari bench --base=BASE --run-name=HOST.N.K`.
BENCH = """#!/bin/sh
base=${4#--base=} name=${5#--run-name=}
job=${name%.*}
env > "$job.env"
if [ -e "$job.crashes" ]; then echo "error: the driver is gone" >&2; exit 1; fi
while [ -e "$job.waits" ]; do touch started; sleep 0.05; done
mkdir -p "$base/runs" && mv "fleet/staged/$name" "$base/runs/"
"""


@pytest.fixture
def accept(slurm, monkeypatch):
    """Return `accept`'s words. `plan` has, by job, "crashes", "waits" or the options of its run."""
    script = Path("python").absolute()
    script.write_text(BENCH)
    script.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(script))
    monkeypatch.setattr(jobs, "SECONDS_UNTIL_STUCK", 0)
    today = (time.time() - fleets.JUNE_1) / 86_400

    def accept(hosts, *more, **plan):
        shutil.rmtree("fleet", ignore_errors=True)
        for host in cluster.NODES:
            for number in (1, 2, 3):
                job = f"{host}.{number}"
                options = plan.get(job, {})
                if isinstance(options, str):
                    Path(f"{job}.{options}").touch()
                    options = {}
                place = {"folder": "staged", "run": f"{job}.1", "day": today + number / 1440}
                fleets.node(host, gpus=1, name=f"{fleets.NAME}-fixed", **place, **options)
        return ["accept", f"--hosts={hosts}", "--workloads=fixed", "--json", *more]

    return accept


FLOOR = "--min-rate=19000"


def nodes_in(said):
    return {node["host"]: node for node in strict(said[said.index("{") :])["nodes"]}


def kinds(said):
    return fleets.kinds(nodes_in(said))


def jobs_that_ran(base="acceptance"):
    return sorted(log.stem for log in Path(base, "logs").iterdir())


def test_faults_are_named_and_an_inconclusive_host_runs_once_more(slurm, accept, run):
    slurm.set_state("node04", "drain")
    plan = {"node02.1": {"contention": fleets.CONTENDED, "speed": 0.5}, "node03.1": "crashes"}
    command = accept("node[01-04]", FLOOR, "--exp-name=$(touch ran) 'a'", **plan)
    said = run(*command, status=1).out
    assert kinds(said) == {"node03": {"failed"}, "node04": {"missing_node"}}
    assert "a broken fan" in said
    assert "the driver is gone" in said
    assert jobs_that_ran() == ["node01.1", "node02.1", "node02.2", "node03.1"]
    assert not Path("ran").exists()
    assert not slurm.jobs("pending,running")
    assert nodes_in(run("fleet", "acceptance", "--json", status=1).out) == nodes_in(said)


def test_a_second_call_measures_again_and_no_old_pass_stands_in(slurm, accept, run):
    run(*accept("node[01-02]", FLOOR))
    slurm.set_state("node02", "down")
    said = run(*accept("node[01-02]", **{"node01.2": {"speed": 0.9}}), status=1).out
    assert kinds(said) == {"node01": {"slow"}, "node02": {"missing_node"}}
    slurm.restore()
    said = run(*accept("node02"), status=1).out
    assert kinds(said) == {"node01": {"slow"}}
    assert nodes_in(said)["node02"]["earlier_failures"][0]["kind"] == "missing_node"
    run(*accept("node01", "--min-rate=1"))


def test_hosts_get_slurms_names_and_an_unknown_one_counts_only_in_its_call(slurm, accept, run):
    plan = {"node01.1": {"speed": 0.5}}
    said = run(*accept("NODE01.cluster,node99", FLOOR, **plan), status=1).out
    assert "no such node" in said
    assert strict(said)["failing_hosts"] == "node[01,99]"
    assert list(nodes_in(run(*accept("node01")).out)) == ["node01"]


def test_a_job_inherits_nothing_of_the_callers_allocation(slurm, accept, run, monkeypatch):
    inherited = {"SLURM_CPUS_PER_TASK": "1", "SLURM_STEP_ID": "0", "CUDA_VISIBLE_DEVICES": "3"}
    for name, value in inherited.items():
        monkeypatch.setenv(name, value)
    run(*accept("node01", FLOOR))
    variables = {line.partition("=")[0] for line in Path("node01.1.env").read_text().splitlines()}
    assert "SLURMD_NODENAME" in variables
    assert variables.isdisjoint(inherited)


def test_a_floor_is_for_the_selected_workload(slurm, accept, run, refused):
    command = [word for word in accept("node01", FLOOR) if word != "--workloads=fixed"]
    assert "one floor" in refused(*command)
    run(*command, "--select=fixed")
    run("fleet", "acceptance", "--select=fixed")
    assert [path.name for path in Path("acceptance/runs").iterdir()] == ["node01.1.1"]


@pytest.mark.parametrize(
    ("sbatch", "reason"),
    [
        ("--partition=short", "reason: Partition"),
        ("--partition=closed", "PartitionDown"),
        ("--partition=new", "ReqNodeNotAvail"),
    ],
)
def test_it_does_not_wait_for_a_job_that_cannot_start(slurm, accept, run, sbatch, reason):
    if "new" in sbatch:
        slurm.reserve("others", "node01")
    said = run(*accept("node01", FLOOR, f"--sbatch={sbatch}"), status=1).out
    assert (kinds(said), strict(said)["failing_hosts"]) == ({"node01": {"interrupted"}}, "")
    assert reason in said
    assert not slurm.jobs("pending,running")


@pytest.mark.parametrize(
    ("state", "is_down", "is_stuck"),
    [
        ("idle%", False, False),
        ("reboot^", False, False),
        ("draining@", False, False),
        ("allocated", False, False),
        ("maint", False, True),
        ("drained", True, True),
        ("down*", True, False),
    ],
)
def test_a_node_that_is_on_its_way_back_is_waited_for(state, is_down, is_stuck):
    node, job = (
        NodeState(state, "none"),
        QueuedJob("1", "PENDING", "ReqNodeNotAvail, UnavailableNodes:n1"),
    )
    assert (node.is_down, job.is_stuck(node)) == (is_down, is_stuck)


def test_jobs_that_slurm_refuses_are_submitted_as_places_come_free(slurm, accept, run, monkeypatch):
    """Slurm's own limit for each user needs its accounting database, so a script sets one."""
    Path("bin").mkdir()
    Path("bin/sbatch").write_text(
        "#!/bin/sh\n"
        'case "$*" in *--nodelist=node04*) echo "node is powering down" >&2; exit 1;; esac\n'
        '[ "$(squeue --noheader | wc -l)" -lt 2 ] || { echo "job submit limit" >&2; exit 1; }\n'
        f'exec {shutil.which("sbatch")} "$@"\n'
    )
    Path("bin/sbatch").chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path('bin').absolute()}:{os.environ['PATH']}")
    said = run(*accept("node[01-04]", FLOOR), status=1).out
    assert kinds(said) == {"node04": {"interrupted"}}
    assert "powering down" in said


class _WithPython:
    def __init__(self, path):
        self.path = path

    def __call__(self):
        sys.executable = self.path
        jobs.SECONDS_UNTIL_STUCK = 0


def start(fork, command):
    """Start `accept` in a process of its own, and return once a job waits."""
    child = fork(*command, first=_WithPython(sys.executable))
    child.until(Path("started").exists)
    return child


@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGKILL], ids=lambda n: n.name)
def test_after_a_lost_terminal_the_same_command_picks_up(slurm, accept, fork, run, refused, number):
    command = accept("node[01-02]", FLOOR, **{"node01.1": "waits"})
    child = start(fork, command)
    assert "in use" in refused(*command)
    child.until(Path("acceptance/runs/node02.1.1").exists)
    child.signal(number)
    child.wait()
    said = run("fleet", "acceptance", FLOOR, "--json", status=1).out
    assert kinds(said)["node01"] == {"interrupted"}
    Path("node01.1.waits").unlink()
    run(*command)
    assert jobs_that_ran() == ["node01.1", "node02.1"]
    assert "other runs" in refused(*command, "--num-envs=2")


def test_ctrl_c_cancels_its_own_jobs_and_one_that_had_not_started_changes_nothing(
    slurm, accept, fork, run, monkeypatch
):
    run(*accept("node[01-03]", FLOOR))
    blocker = ["--nodelist=node02", "--exclusive", "--output=/dev/null", "--wrap=sleep 999"]
    other = slurm("sbatch", "--parsable", *blocker)
    command = accept("node[01-03]", **{"node01.2": "waits"})
    child = start(fork, command)
    child.until(
        lambda: Path("acceptance/runs/node03.2.1").exists() and len(slurm.jobs("r,cg")) == 2
    )
    child.signal(signal.SIGINT)
    assert child.wait() == 130
    slurm.until(lambda: slurm.jobs("pending,running") == {other: "RUNNING"})
    said = run("fleet", "acceptance", "--json", status=1).out
    assert kinds(said) == {"node01": {"interrupted"}}

    slurm.clear()
    monkeypatch.setattr(scheduling, "PICKED_UP_WITHIN", timedelta(0))  # A week has passed.
    run(*command)
    assert "node03.3" in jobs_that_ran()


def test_a_preempted_job_runs_once_more_and_a_lost_node_fails(slurm, accept, fork):
    plan = {"node01.1": "waits", "node02.1": "waits"}
    child = start(fork, accept("node[01-02]", FLOOR, **plan))
    child.until(lambda: Path("node01.1.env").exists() and Path("node02.1.env").exists())
    slurm("sbatch", "--partition=urgent", "--nodelist=node01", "--output=/dev/null", "--wrap=true")
    slurm.set_state("node02", "down")
    assert child.wait() == 1
    assert kinds(child.output) == {"node02": {"failed"}}
    assert "ended as NODE_FAIL" in child.output
    assert "node01.2" in jobs_that_ran()
    assert not nodes_in(child.output)["node01"]["earlier_failures"]


@pytest.mark.parametrize(
    ("last_line", "verdict"),
    [
        (
            "*** JOB 7 ON node01 CANCELLED AT 2026-06-01T12:00:00 DUE TO TIME LIMIT ***",
            "inconclusive",
        ),
        (
            "*** JOB 7 ON node01 CANCELLED AT 2026-06-01T12:00:00 DUE TO PREEMPTION ***",
            "inconclusive",
        ),
        ("*** JOB 7 ON node01 CANCELLED AT 2026-06-01T12:00:00 ***", "inconclusive"),
        ("The job's status is 1", "fail"),
        ("iteration 3/33", "inconclusive"),
        ("The job's status is 0", "inconclusive"),  # And yet its run is gone.
    ],
)
def test_the_log_tells_how_a_job_ended_that_slurm_has_forgotten(run, last_line, verdict):
    shutil.copytree(ROOT / "tests/fixtures/e8e3888/accept", "old")
    Path("old/logs/node01.2.log").write_text(f"slurmstepd: error: \n{last_line}\n")
    said = run("fleet", "old", "--min-rate=1", "--json", status=1).out
    assert nodes_in(said)["node01"]["verdict"] == verdict


def test_compare_does_not_let_an_older_pass_stand_in_either(refused):
    shutil.copytree(
        ROOT / "tests/fixtures/e8e3888/accept", "old", ignore=shutil.ignore_patterns("node0[23]*")
    )
    record = json.loads(Path("old/accept.json").read_text())
    Path("old/accept.json").write_text(json.dumps(record | {"endings": {"node01.2": "NODE_FAIL"}}))
    assert "NODE_FAIL" in refused("compare", "old", "old", "--fail-below=0.9")


def test_a_process_that_slurm_killed_for_another_job_has_not_failed(run):
    shutil.copytree(ROOT / "tests/fixtures/e8e3888/accept", "old")
    record = json.loads(Path("old/accept.json").read_text())
    record["endings"]["node01.1"] = "PREEMPTED"
    Path("old/accept.json").write_text(json.dumps(record))
    for log in Path("old/runs/node01.1.1").glob("*.data"):
        log.write_text("".join(log.read_text().splitlines(keepends=True)[:-1]))
    said = run("fleet", "old", "--min-rate=1", "--json", status=1).out
    assert kinds(said)["node01"] == {"interrupted"}


def test_a_folder_of_release_0_1_0_is_continued(slurm, accept, run):
    shutil.copytree(ROOT / "tests/fixtures/e8e3888/accept", "acceptance")
    (stored,) = json.loads(Path("acceptance/accept.json").read_text())["commands"]
    command = accept("node03", *stored[1:], **{"node03.2": "crashes"})
    said = run(*command, "--min-rate=1600", "--since=2026-01-01", status=1).out
    assert kinds(said) == {"node01": {"unchecked"}, "node02": {"unchecked"}, "node03": {"failed"}}
    assert nodes_in(said)["node03"]["earlier_failures"][0]["kind"] == "slow"
    assert list(nodes_in(said)) == ["node01", "node02", "node03"]


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        (["--sbatch", "--partition=absent"], "nvalid partition"),
        (["--sbatch", "--array=1-9"], "drop it"),
        (["--sbatch", "--arr=1-9"], "drop it"),
        (["--sbatch", "--test"], "drop it"),
        (["--sbatch", "--usage"], "drop it"),
        (["--base=a\\b"], "backslash"),
        (["--sbatch", "'"], "cannot be split"),
        (["--sbatch", "; touch ran"], "sbatch failed"),
        (["--hosts=$(touch ran)"], "not a host's name"),
        (["--workloads=nodes"], "one node"),
        (["--workloads=absent"], "one of"),
        (["--select=impala"], "none of the workloads"),
        (["--num-env=3"], "try --num-envs"),
        (["--baseline=absent.json"], "cannot be read"),
        (["--baseline=contract.json", "--workloads=fixed"], "the baseline needs resnet"),
    ],
    ids=str,
)
def test_bad_input_is_refused_before_any_job(slurm, refused, more, cause):
    Path("contract.json").write_text('{"workloads": [{"name": "resnet", "rate": 1}]}')
    before = slurm.jobs().keys()
    assert cause in refused("accept", "--hosts=node01", *more)
    assert slurm.jobs().keys() == before
    assert not Path("ran").exists()
    assert not Path("acceptance/accept.json").exists()


def test_without_slurm_it_says_what_to_use(refused, monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert "`ppo-atari bench` on each node" in refused("accept", "--hosts=node01")


def test_each_workload_keeps_its_floor_and_a_later_call_hides_no_failure(
    slurm, accept, run, refused
):
    run(*accept("node01", "--select=fixed", "--min-rate=25000"), status=1)
    place = {"folder": "staged", "run": "node01.2.1", "day": (time.time() - fleets.JUNE_1) / 86_400}
    shutil.rmtree("fleet")
    fleets.node("node01", gpus=1, name=f"{fleets.NAME}-resnet", **place)
    command = ["accept", "--hosts=node01", "--workloads=resnet", "--select=resnet", "--json"]
    assert "would also loosen the terms of fixed" in refused(*command, "--tolerance=0.5")
    said = run(*command, "--min-rate=7000", status=1).out
    assert [baseline["min_rate"] for baseline in strict(said)["yardsticks"]] == [25000, 7000]
    assert kinds(said) == kinds(run("fleet", "acceptance", "--json", status=1).out)
    assert kinds(said) == {"node01": {"slow"}}
    run("fleet", "acceptance", "--select=resnet")


def test_a_node_that_was_drained_is_measured_when_the_call_is_picked_up(slurm, accept, fork, run):
    slurm.set_state("node02", "drain")
    command = accept("node[01-02]", FLOOR, **{"node01.1": "waits"})
    child = start(fork, command)
    child.until(lambda: "NODE_DOWN" in Path("acceptance/accept.json").read_text())
    child.signal(signal.SIGINT)
    assert child.wait() == 130
    slurm.clear()
    slurm.restore()
    assert kinds(run(*command).out) == {}
    assert "node02.2" in jobs_that_ran()


def test_a_node_outside_the_partition_is_inconclusive_in_sbatchs_words(slurm, accept, run):
    said = run(*accept("node[01-02]", FLOOR, "--sbatch=--partition=part"), status=1).out
    assert kinds(said) == {"node02": {"interrupted"}}
    (reason,) = nodes_in(said)["node02"]["reasons"]
    assert "Requested node configuration is not available" in reason["text"]


@pytest.mark.parametrize("job", ["waits", "runs"])
def test_a_reservation_that_ends_is_no_fault_of_the_node(slurm, accept, fork, job):
    slurm.reserve("delivery", "node01")
    if job == "waits":
        blocker = ["--reservation=delivery", "--exclusive", "--output=/dev/null"]
        slurm("sbatch", *blocker, "--wrap=sleep 999")
    command = accept("node01", FLOOR, "--sbatch=--reservation=delivery", **{"node01.1": "waits"})
    child = fork(*command, first=_WithPython(sys.executable))
    slurm.until(lambda: len(slurm.jobs("pending,running")) == (2 if job == "waits" else 1))
    slurm.until(lambda: slurm.jobs("running"))
    slurm("scontrol", "update", "ReservationName=delivery", "EndTime=now+1")
    assert child.wait() == 1
    assert kinds(child.output) == {"node01": {"interrupted"}}
    first = strict(Path("acceptance/accept.json").read_text())["jobs"]["node01.1"]
    assert ("RESV_DEL_HOLD" if job == "waits" else "of its 2:00:00") in first["reason"]


@pytest.mark.parametrize(
    ("used", "limit", "is_whole"),
    [
        ("2:00:09", "2:00:00", True),
        ("1:27", "1:00", True),
        ("0:27", "2:00:00", False),
        ("23:00:00", "1-00:00:00", False),
        ("5:00", "UNLIMITED", False),
    ],
)
def test_a_time_out_counts_only_if_the_job_had_its_whole_limit(used, limit, is_whole):
    assert QueuedJob("1", "TIMEOUT", "TimeLimit", "n1", used, limit).had_all_its_time == is_whole


def test_a_state_that_we_do_not_know_is_not_waited_on():
    assert QueuedJob("1", "A_NEW_STATE", "None").is_stuck(NodeState("idle", "none"))


def test_a_reason_of_two_lines_and_an_empty_partition_are_read(slurm, accept, run):
    slurm("scontrol", "update", "NodeName=node04", "State=drain", "Reason=a fan\nand | a cable")
    Path("hosts.txt").write_text(slurm("sinfo", "--partition=part,empty"))
    assert "n/a" in Path("hosts.txt").read_text()
    assert list(nodes_in(run(*accept("hosts.txt", FLOOR)).out)) == ["node01"]
    assert "(a fan and | a cable)" in run(*accept("node04"), status=1).out


def test_a_retired_node_is_dropped_as_its_message_says(slurm, accept, run):
    month_ago = (time.time() - fleets.JUNE_1) / 86_400 - 31
    command = accept("node02", FLOOR)
    shutil.rmtree("fleet/staged/node02.1.1")
    place = {"folder": "staged", "run": "node02.1.1", "day": month_ago}
    fleets.node("node02", gpus=1, name=f"{fleets.NAME}-fixed", **place)
    run(*command)
    said = run(*accept("node01", FLOOR), status=1).out
    assert kinds(said) == {"node02": {"stale"}}
    assert "If it is retired, give `accept` the other hosts and a new --base" in said
    run(*accept("node01", FLOOR, "--base=new"))
