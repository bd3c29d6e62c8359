"""Which runs count: the newest attempt decides, and history is never hidden."""

import shutil
from pathlib import Path

import pytest

from fleets import (
    CONTENDED,
    JUNE_1,
    MODEL,
    NAME,
    RATE,
    WRONG_RESULTS,
    kinds,
    node,
    nodes,
    write_lines,
)
from folders import data_file, steady
from ppo_atari.analysis.reading.workload_names import OUR_NAME
from support import strict

PAUSED = [*steady(RATE, 29), 16_384 / 6.8]
BAD_MEMORY = {"gpu": {"uncorrected_ecc_errors": 1}}


@pytest.mark.parametrize(
    "earlier",
    [
        {"contention": CONTENDED, "speed": 0.5},
        {"speed": 0.85},
        {"status": "interrupted"},
        {"status": "failed"},
    ],
    ids=str,
)
def test_a_clean_attempt_replaces_any_other_in_every_command(run, fleet, earlier):
    nodes(3, gpus=2)
    node("node03", gpus=2, run="before", day=-0.1, **earlier)
    assert fleet(status=0)["node03"]["devices"][0]["rate"] == pytest.approx(RATE, rel=0.02)
    offers = ["fleet/node01", "fleet/node03"]
    compared = strict(run("compare", *offers, "--fail-below=0.95", "--json").out)
    assert compared["b"]["steps_per_second"] == pytest.approx(RATE, rel=0.02)
    assert "are level" in run("compare", *offers, "fleet/node02").out


def test_a_bad_attempt_replaces_a_clean_one(fleet):
    nodes(4, gpus=1)
    node("node01", gpus=1, run="again", day=0.1, speed=0.5, contention=CONTENDED)
    assert kinds(fleet()) == {"node01": {"contended"}}


@pytest.mark.parametrize("day", [0.1, 3])
@pytest.mark.parametrize("repair", ["replaced", "reseated", "moved"])
def test_a_repaired_node_passes_after_an_earlier_failure(run, fleet, repair, day):
    nodes(3, gpus=3)
    node("node04", gpus=3, odd={1: BAD_MEMORY})
    uuid = {"replaced": "GPU-new", "reseated": "GPU-node04-1", "moved": "GPU-node03-1"}[repair]
    node("node04", gpus=3, run="again", day=day, odd={1: {"gpu": {"uuid": uuid}}})
    if repair == "moved":
        node("node03", gpus=3, run="again", day=day, odd={1: {"gpu": {"uuid": "GPU-node04-1"}}})
    repaired = fleet(status=0)["node04"]
    (failure,) = repaired["earlier_failures"]
    assert (failure["kind"], failure["device"]) == ("hardware_error", "1")
    assert repaired["measured_at"].startswith("2026-06-04" if day == 3 else "2026-06-01")
    said = run("fleet", "fleet").out
    assert said.startswith("4 of 4 nodes passed, 1 of them after an earlier failure.")
    assert ("node04 no longer has GPU-node04-1" in said) == (repair != "reseated")


def test_a_gpu_that_computed_wrong_results_stays_inconclusive_wherever_it_goes(fleet):
    nodes(3, gpus=2)
    node("node01", gpus=2, run="before", day=-1, odd={1: WRONG_RESULTS})
    assert kinds(fleet()) == {"node01": {"wrong_results_before"}}
    node("node01", gpus=2, run="again", day=1, odd={1: {"gpu": {"uuid": "GPU-new"}}})
    fleet(status=0)
    node("node02", gpus=2, run="again", day=1, odd={1: {"gpu": {"uuid": "GPU-node01-1"}}})
    assert kinds(fleet()) == {"node02": {"wrong_results_before"}}


def test_a_check_in_which_most_nodes_never_ran_does_not_pass(fleet):
    nodes(8, gpus=1, run="june")
    nodes(3, gpus=1, run="july", day=30)
    stale = {f"node0{number}": {"stale"} for number in range(4, 9)}
    verdicts = fleet()
    assert kinds(verdicts) == stale
    since = verdicts["node04"]["reasons"][0]["text"].rpartition("--since ")[2]
    fleet("--since", since, status=0)
    assert kinds(fleet("--since=2026-06-20")) == stale


def test_an_attempt_that_is_dated_in_the_future_replaces_nothing(fleet):
    nodes(3, gpus=1)
    node("a", gpus=1, run="future", day=36_500)
    assert kinds(fleet()) == {"a": {"misdated"}}
    node("a", gpus=1, speed=0.5)
    assert kinds(fleet()) == {"a": {"misdated", "slow"}}


def three_repeats(host, paused=(), **options):
    for repeat in range(3):
        rates = {"rates": PAUSED} if repeat in paused else {}
        node(host, gpus=2, repeat=repeat, **options, **rates)


def test_one_shared_pause_is_inconclusive_until_a_clean_rerun(run, fleet):
    for host in "abcd":
        three_repeats(host, paused=[1])
    verdicts = fleet()
    assert {one["verdict"] for one in verdicts.values()} == {"inconclusive"}
    assert kinds(verdicts) == {host: {"stalled"} for host in "abcd"}
    assert run("fleet", "fleet", status=1).out.count("the process stalled") == 1
    for host in "abcd":
        three_repeats(host, run="again", day=0.1)
    assert not any(one["earlier_failures"] for one in fleet(status=0).values())


def test_a_stall_fails_if_this_attempt_or_the_one_before_had_another(fleet):
    for host in "abc":
        three_repeats(host)
    three_repeats("twice", paused=[0, 2])
    three_repeats("again", paused=[0])
    three_repeats("again", paused=[2], run="second", day=0.1)
    three_repeats("once", paused=[0], run="first", day=-0.2)
    three_repeats("once", run="second", day=-0.1)
    three_repeats("once", paused=[2])
    verdicts = {host: one["verdict"] for host, one in fleet().items() if len(host) > 1}
    assert verdicts == {"twice": "fail", "again": "fail", "once": "inconclusive"}


def test_one_slower_repeat_is_inconclusive(fleet):
    for repeat in range(3):
        nodes(3, gpus=2, repeat=repeat)
        node("a", gpus=2, repeat=repeat, odd={1: {"speed": 0.85 if repeat == 1 else 1}})
    verdicts = fleet()
    assert (kinds(verdicts), verdicts["a"]["verdict"]) == ({"a": {"unstable"}}, "inconclusive")


def test_a_run_in_a_hidden_folder_is_read(fleet):
    nodes(3, gpus=1)
    node("node02", gpus=1, run=".retry", day=0.1, speed=0.5)
    assert kinds(fleet()) == {"node02": {"slow"}}


def test_a_whole_node_job_of_accept_replaces_one_on_other_gpus(fleet):
    nodes(3, gpus=1)
    Path("fleet/accept/runs").mkdir(parents=True)
    node("a", gpus=1, **BAD_MEMORY).rename("fleet/accept/runs/a.1.1")
    node("a", gpus=1, day=1, gpu={"uuid": "GPU-new"}).rename("fleet/accept/runs/a.2.1")
    assert kinds(fleet())["a"] == {"hardware_error"}  # As two jobs of one GPU each would be.
    Path("fleet/accept/logs").mkdir()
    Path("fleet/accept/logs/a.2.log").touch()
    fleet(status=0)


@pytest.mark.parametrize("name", ["a copy", "the copy"])
def test_a_copy_that_was_made_during_a_run_does_not_split_it(fleet, name):
    nodes(3, gpus=1)
    node("a", gpus=1, repeat=0, **BAD_MEMORY)
    copy = shutil.copytree(node("a", gpus=1, repeat=1), f"fleet/a/{name}")
    log = Path(copy, f"{NAME}.R1.D0.data")
    log.write_text("".join(log.read_text().splitlines(keepends=True)[:-1]))
    assert kinds(fleet()) == {"a": {"hardware_error"}}


def test_an_attempt_that_died_before_it_had_a_date_may_be_the_newest(fleet):
    nodes(3, gpus=1)
    Path("fleet/died").mkdir()
    entry = {"name": NAME, "tag": [NAME, "D0"], "device": 0, "hostname": "node01"}
    write_lines(f"fleet/died/{NAME}.D0.data", [{"event": "config", "data": entry}])
    assert kinds(fleet()) == {"node01": {"misdated"}}


def test_selecting_one_workload_hides_no_wrong_results_in_another(fleet):
    nodes(3, gpus=1)
    node("node01", gpus=1, run="resnet", name=f"{NAME}-resnet", **WRONG_RESULTS)
    assert kinds(fleet("--select=single")) == {"node01": {"wrong_results_before"}}


def test_a_workload_that_is_not_required_fails_a_node_only_while_it_is_recent(fleet):
    nodes(3, gpus=1)
    node("node01", gpus=1, run="old", day=-90, name=f"{NAME}-resnet", status="failed")
    node("node02", gpus=1, run="new", name=f"{NAME}-impala", status="failed")
    assert kinds(fleet()) == {"node02": {"failed"}}


def test_a_node_that_returns_late_is_still_held_to_the_fleets_hardware(fleet):
    nodes(3, gpus=2)
    node("node03", gpus=1, run="again", day=9, machine={"memory_bytes": 2**39})
    assert kinds(fleet("--min-rate=1"))["node03"] == {"missing_device", "other_hardware"}


def test_a_gpu_of_which_only_milabench_knew_the_uuid_is_the_same_in_a_later_run(fleet):
    gpus = {"GPU-1f": {"device": "0", "product": MODEL}}
    meta = "meta", {"os": {"nodename": "a"}, "accelerators": {"gpus": gpus}}
    node("a", gpus=1, gpu={"uuid": "1f"})
    data_file("fleet/crashed", 0, [], name=NAME, code=1, more=[meta])
    log = Path(f"fleet/crashed/{NAME}.D0.data")
    log.write_text(log.read_text().replace('"time": 0', f'"time": {JUNE_1 - 3600}'))
    assert fleet("--min-rate=1", status=0)["a"]["earlier_failures"]


def test_a_namesake_with_another_model_is_a_machine_of_its_own_and_hides_none(run):
    for number in range(4):
        other = {"speed": 0.25, "machine": {"accelerator": "Older"}} if number == 2 else {}
        odd = {slot: {"gpu": {"uuid": f"GPU-{number}-{slot}"}} for slot in range(2)}
        node("localhost", gpus=2, run=f"run{number}", day=number / 10, odd=odd, **other)
    said = run("fleet", "fleet", f"--min-rate={RATE / 2}", status=1).out
    assert said.startswith("3 of 4 nodes passed")


def test_a_run_on_another_gpu_does_not_clear_a_changed_runs_fault(fleet):
    changed = {"workload_changes": {"cpus": [None, 2]}}
    node("a", gpus=1, run="first", gpu={"uuid": "GPU-1"})
    faulty = {"uuid": "GPU-1", "uncorrected_ecc_errors": 3}
    node("a", gpus=1, run="second", day=1, gpu=faulty, **changed)
    node("a", gpus=1, run="third", day=2, gpu={"uuid": "GPU-0"})
    assert kinds(fleet("--min-rate=1")) == {"a": {"hardware_error"}}


def test_a_host_whose_gpus_were_all_replaced_long_ago_is_one_machine(run):
    for name, day in ((f"{OUR_NAME}-resnet", -90), (NAME, 0)):
        odd = {slot: {"gpu": {"uuid": f"GPU-{day}-{slot}"}} for slot in range(2)}
        node("a", gpus=2, run=name, name=name, day=day, odd=odd)
    node("b", gpus=2)
    run("compare", "fleet/a", "fleet/b")
