import csv
import itertools
import json
import shutil
from pathlib import Path

import pytest

from fleets import CONTENDED, HEALTHY, MODEL, NAME, RATE, SMALL, kinds, node, nodes, write_lines
from folders import data_file, output_folder, steady
from support import FORMAT_1, strict

THROTTLED = {"throttled": True, "throttle_reasons": ["power brake"]}
FAULTS = {
    "node03": ("slow", None, {"speed": 0.88, "slow_phase": "emulation"}),
    "node04": ("slow", "5", {"odd": {5: {"speed": 0.7, "slow_phase": "update"}}}),
    "node05": ("missing_device", "7", {"gpus": 7}),
    "node06": ("other_device", "0", {"odd": {0: {"machine": {"accelerator": "A"}, "speed": 0.5}}}),
    "node07": ("other_software", None, {"versions": {"torch": "2.11.0"}}),
    "node08": ("failed", "2", {"odd": {2: {"status": "failed", "error": "out of memory"}}}),
    "node09": ("other_workload", None, {"config": {"num_envs": 64}, "speed": 0.5}),
    "node20": ("other_workload", "1", {"odd": {1: {"config": {"precision": "bf16"}}}}),
    "node21": ("other_software", None, {"config": {"engine": "reference"}}),
    "node22": ("stalled", "3", {"odd": {3: {"rates": [*steady(RATE, 200), RATE / 10]}}}),
    "node23": ("gpu_throttled", "4", {"odd": {4: {"gpu": THROTTLED}}}),
    "node24": (
        "hardware_error",
        "6",
        {"odd": {6: {"gpu": {"uncorrected_ecc_errors": 1}}}},
    ),
}


def test_each_fault_fails_its_node_under_its_own_kind_and_no_other_node(run, fleet):
    for number in range(1, 64):
        node(host := f"node{number:02}", **FAULTS.get(host, [{}])[-1])
    found = fleet("--hosts", "node[01-64]", "--csv", "a.csv", "--html", "a.html")
    expected = {host: {kind} for host, (kind, _, _) in FAULTS.items()}
    assert kinds(found) == expected | {"node64": {"missing_node"}}
    for host, (_, device, _) in FAULTS.items():
        assert device is None or [one["device"] for one in found[host]["reasons"]] == [device]
    assert "emulation takes" in found["node03"]["reasons"][0]["text"]
    assert found["node04"]["reasons"][0]["text"].endswith("points to the GPU")
    assert [one["passed"] for one in found["node04"]["devices"]].count(False) == 1

    rows = list(csv.DictReader(Path("a.csv").read_text().splitlines()))
    assert len(rows) == 63 * 8 + 1
    assert {row["host"] for row in rows if row["passed"] == "false"} == set(kinds(found))
    assert (rows[0]["name"], float(rows[0]["rate"])) == (MODEL, pytest.approx(RATE, rel=0.03))
    assert Path("a.html").read_text().count(">node01<") == 1

    said = run("fleet", "fleet", "--hosts=node[01-64]", status=1)
    assert said.out.startswith("51 of 64 nodes passed")
    assert said.out.splitlines()[-1] == "node[03-09,20-21,23-24,64]"
    assert "node01" not in said.out.partition("The terms of")[0]
    assert "run 63/63" in said.err


def test_noise_raises_no_false_alarm_and_lets_no_loss_pass(fleet):
    nodes(12, noise=0.025, count=30)
    fleet(status=0)
    node("erratic", odd={0: {"rates": [RATE * x for x in (0.7, 1.15, 0.72, 1.1) * 3]}})
    node("near", odd={0: {"rates": [0.94 * rate for rate in steady(RATE)]}})
    found = fleet()
    assert kinds(found) == {"erratic": {"slow"}, "near": {"within_noise"}}
    assert (found["erratic"]["verdict"], found["near"]["verdict"]) == ("fail", "inconclusive")


def test_steps_over_time_decide(fleet):
    node("a", gpus=1, rates=[16_384 / seconds for seconds in ([0.82] * 14 + [5.7]) * 2])
    found = fleet("--min-rate", 19_000)
    assert kinds(found) == {"a": {"slow"}}
    assert found["a"]["devices"][0]["rate"] == pytest.approx(14_305, abs=1)


@pytest.mark.parametrize("repeats", [3, 10])
def test_a_slow_repeat_or_a_drop_is_unstable_however_many_runs_dilute_it(fleet, repeats):
    for repeat in range(repeats):
        nodes(3, gpus=1, repeat=repeat)
        node("a", gpus=1, repeat=repeat, speed=0.75 if repeat == 1 else 1)
        drops = steady(RATE, 22) + steady(0.7 * RATE, 8)
        node("b", gpus=1, repeat=repeat, rates=steady(RATE) if repeat else drops)
    assert kinds(fleet()) == {"a": {"unstable"}, "b": {"unstable"}}


def test_a_drift_of_all_is_no_noise(fleet):
    for number in range(8):
        speed = 0.8 if number == 7 else 1
        node(f"n{number}", rates=[speed * RATE * (1 - 0.18 * at / 29) for at in range(30)])
    assert kinds(fleet()) == {"n7": {"slow"}}


def on_gpus(machine, **others):
    return {n: {"gpu": {"uuid": f"GPU-{machine}-{n}"}} | others.get(f"d{n}", {}) for n in range(8)}


def test_machines_that_share_a_name_are_judged_apart(fleet):
    for n in range(8):
        node("ubuntu", folder=str(n), odd=on_gpus(n), speed=0.9 if n == 3 else 1)
    found = fleet()
    assert (len(found), kinds(found)) == (8, {"ubuntu (GPU-3-0)": {"slow"}})


def test_jobs_of_one_gpu_each_are_judged_apart_and_counted(fleet):
    for host, n in itertools.product("abcd", range(8)):
        if (host, n) != ("d", 7):
            speed, gpu = 0.8 if (host, n) == ("b", 2) else 1, {"uuid": f"GPU-{host}-{n}"}
            node(host, gpus=1, run=str(n), gpu=gpu, speed=speed)
    found = fleet()
    assert kinds(found) == {"b": {"slow"}, "d": {"missing_device"}}
    assert [reason["device"] for reason in found["b"]["reasons"]] == ["GPU-b-2"]


def test_one_gpu_under_two_hosts_or_two_siblings_is_not_counted_twice(fleet):
    nodes(3)
    node("a"), node("b", odd=on_gpus("a")), node("c", odd={1: {"gpu": {"uuid": "GPU-c-0"}}})
    found = kinds(fleet())
    assert set(found) == {"a", "b", "c"}
    assert all("same_gpu_twice" in own for own in found.values())


def test_a_host_has_one_vote_however_often_it_ran(fleet):
    nodes(4, gpus=1)
    for n in range(5):
        node("old", gpus=1, run=str(n), machine={"accelerator": "A100"}, speed=0.5)
    assert kinds(fleet()) == {"old": {"other_device"}}


@pytest.mark.parametrize(
    ("fault", "kind"),
    [
        ({"machine": {"memory_bytes": 10**10}}, "other_hardware"),
        ({"machine": {"cpu": "another"}}, "other_hardware"),
        ({"gpu": {"power_limit_watts": 350}}, "other_hardware"),
        ({"gpu": {"memory_clock_mhz": 2000}}, "other_hardware"),
        ({"odd": {1: {"gpu": {"pcie_width": 8}}}}, "other_hardware"),
        ({"gpu": {"ecc_enabled": False}}, "other_hardware"),
        ({"gpu": {"earlier_uncorrected_ecc_errors": 1}}, "hardware_error"),
        ({"gpu": {"row_remap_pending": True}}, "hardware_error"),
        ({"gpu": {"row_remap_failed": True}}, "hardware_error"),
        ({"gpu": dict.fromkeys(HEALTHY)}, "health_unread"),
        ({"odd": {1: {"speed": 1 / 1.04, "slow_phase": "update"}}, "noise": 0}, "slow"),
    ],
    ids=str,
)
def test_whatever_is_recorded_is_held_to_the_fleets_and_to_a_baselines(fleet, fault, kind):
    nodes(3, gpus=2, noise=0.003)
    fleet("--save-baseline", "b.json", status=0)
    node("odd", gpus=2, **fault)
    assert kinds(fleet()) == {"odd": {kind}}
    for number in (1, 2, 3):
        shutil.rmtree(f"fleet/node0{number}")
    not_recorded = {"unchecked"} if kind == "health_unread" else set()
    assert kinds(fleet("--baseline", "b.json")) == {"odd": {kind} | not_recorded}


def test_under_three_nodes_are_no_yardstick_and_more_only_agree(run, fleet):
    nodes(2, gpus=2)
    assert kinds(fleet()) == {"node01": {"no_yardstick"}, "node02": {"no_yardstick"}}
    fleet("--min-rate=1", status=0)
    node("node03", gpus=2)
    assert "compared only with each other" in run("fleet", "fleet").out.splitlines()[0]


def test_runs_below_a_run_or_a_sweep_are_found(fleet):
    first = node("a", gpus=1)
    node("b", gpus=1).rename(first / "inside")
    Path("fleet/sweep.json").write_text("{}")
    assert list(fleet("--min-rate=1", status=0)) == ["a", "b"]


def test_a_third_of_the_nodes_slow_and_the_tolerance(fleet):
    nodes(4)
    nodes(2, first=5, speed=0.9)
    assert set(kinds(fleet())) == {"node05", "node06"}
    fleet("--tolerance", "0.15", status=0)


def test_two_nodes_are_too_few_for_one_to_fail_by_the_others_rate(fleet):
    node("a", gpus=3, speed=0.9)
    node("b", gpus=4)
    assert kinds(fleet()) == {
        "a": {"missing_device", "no_yardstick"},
        "b": {"no_yardstick"},
    }


def test_the_minimum_has_no_tolerance(fleet):
    nodes(2, gpus=2, noise=0)
    fleet("--min-rate", RATE, status=0)
    assert len(kinds(fleet("--min-rate", RATE + 1, "--tolerance=0.5"))) == 2


def test_a_baseline_holds_a_later_fleet_or_one_node_and_can_be_edited(fleet):
    nodes(3)
    fleet("--save-baseline", "b.json", status=0)
    shutil.rmtree("fleet")
    node("later", gpus=7, speed=0.85, versions={"torch": "3"})
    assert kinds(fleet("--baseline", "b.json")) == {"later": {"slow", "missing_device"}}
    edited = {"name": "single", "rate": 0.85 * RATE, "flags": SMALL}
    Path("b.json").write_text(json.dumps({"schema": 1, "_note": "", "workloads": [edited]}))
    fleet("--baseline", "b.json", status=0)
    edited |= {"rate": RATE, "device_name": ""}
    Path("b.json").write_text(json.dumps({"schema": 1, "workloads": [edited]}))
    assert kinds(fleet("--baseline", "b.json")) == {"later": {"slow"}}


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"schema": 1', '"schema": 2', "upgrade ppo-atari"),
        ('"rate"', '"rates"', "try rate"),
        ('"num_envs"', '"num_env"', "try num_envs"),
        ('"devices": 1', '"devices": -1', "'devices' is not valid"),
        ('"devices": 1', '"devices": 1, "devices": 2', "'devices' twice"),
        ('"schema": 1,', '"schema": 1', "is not JSON"),
    ],
)
def test_a_baseline_that_would_be_misread_is_refused(fleet, refused, old, new, cause):
    nodes(3, gpus=1)
    fleet("--save-baseline", "b.json", status=0)
    Path("b.json").write_text(Path("b.json").read_text().replace(old, new))
    assert cause in refused("fleet", "fleet", "--baseline", "b.json")
    assert "is never replaced" in refused("fleet", "fleet", "--save-baseline", "b.json")


def test_a_node_that_a_quota_slowed_needs_another_run(fleet):
    nodes(3, gpus=2)
    node("busy", gpus=2, speed=0.7, resources={"cpu_source": "cgroup"})
    node("unharmed", gpus=2, resources={"cpu_source": "cgroup"})
    assert kinds(fleet()) == {"busy": {"throttled"}}
    node("busy", gpus=2, run="again", day=0.1)
    fleet(status=0)


def test_replaced_runs_and_one_hosts_spread_hide_no_slow_node(run, fleet):
    nodes(5, gpus=1)
    node("node06", gpus=1, speed=0.85)
    nodes(6, gpus=1, speed=0.5, run="busy", day=-0.1, contention=CONTENDED)
    node("node01", gpus=1, speed=0.5, repeat=1)
    assert kinds(fleet()) == {"node01": {"unstable"}, "node06": {"slow"}}
    (yardstick,) = strict(run("fleet", "fleet", "--json", status=1).out)["yardsticks"]
    assert yardstick["rate"] == pytest.approx(RATE, rel=0.02)


def test_a_second_workload_that_half_of_the_hosts_lack_is_judged(fleet):
    nodes(4, gpus=1)
    nodes(2, gpus=1, run="wide", name=f"{NAME}-resnet", config={"network": "resnet"})
    assert kinds(fleet()) == {
        **{host: {"no_yardstick"} for host in ("node01", "node02")},
        **{host: {"missing_node"} for host in ("node03", "node04")},
    }
    assert list(fleet("--select=resnet")) == ["node01", "node02"]


def test_every_note_reaches_every_form_and_an_earlier_output_is_replaced(run):
    nodes(3, gpus=1)
    node("node01", gpus=1, run="a try", name=f"{NAME}-impala")
    stored = {"name": NAME, "rate": RATE, "flags": SMALL, "measured_with": {"torch": "2"}}
    Path("b.json").write_text(json.dumps({"schema": 1, "workloads": [stored]}))
    command = ["fleet", "fleet", "--baseline=b.json", "--csv=a.csv", "--html=a.html"]
    forms = [run(*command).out, run(*command, "--json").out]
    for text in (*forms, Path("a.csv").read_text(), Path("a.html").read_text()):
        assert "torch from 2 to 2.13.0" in text
        assert "impala ran on node01, and is not required" in text


def test_it_wraps_at_80_columns_and_loses_no_word(run, monkeypatch):
    nodes(3)
    good, bad = node("a"), node("slow", speed=0.8, slow_phase="update", gpu={"ecc_enabled": False})
    for command in (["fleet", "fleet"], ["report", bad], ["compare", good, bad, "--price=1,2"]):
        monkeypatch.setenv("COLUMNS", "1000")
        wide = run(*command, status=None).out
        monkeypatch.setenv("COLUMNS", "80")
        narrow = run(*command, status=None).out
        assert max(map(len, narrow.splitlines())) <= 80
        assert set(wide.replace(";", "").split()) <= set(narrow.replace(";", "").split())


def test_repeats_count_together_and_workloads_are_judged_apart(fleet):
    wide = {"run": "wide", "name": f"{NAME}-resnet"}
    nodes(5, gpus=2, day=-0.1)
    nodes(5, gpus=2, run="again", repeat=0)
    nodes(4, gpus=2, run="again", repeat=1)
    node("node05", gpus=1, run="again", repeat=1)
    nodes(2, gpus=2, speed=0.2, **wide)
    node("node03", gpus=2, speed=0.15, **wide)
    node("node05", gpus=2, speed=0.2, **wide)
    node("node01", gpus=1, run="a try", name=f"{NAME}-impala")
    found = fleet()
    expected = {"node03": {"slow"}, "node04": {"missing_node"}, "node05": {"missing_device"}}
    assert kinds(found) == expected
    assert sorted(one["runs"] for one in found["node02"]["devices"]) == [1, 1, 2, 2]


@pytest.mark.parametrize(
    ("file", "content"),
    [
        (f"{NAME}/D0/parts.jsonl", "a\nb\n"),
        (f"{NAME}/D0/iterations.jsonl", None),
        (f"{NAME}/D0/iterations.jsonl", "a\nb\n"),
        (f"{NAME}.D0.data", ""),
        (f"{NAME}.D1.data", "\0\n\0\n"),
    ],
)
def test_a_damaged_run_fails_its_node_and_stops_no_other(fleet, file, content):
    nodes(3, gpus=2)
    path = node("hurt", gpus=2).rename("fleet/elsewhere") / file
    path.unlink() if content is None else path.write_text(content)
    assert fleet()["hurt"]["verdict"] == "fail"
    assert kinds(fleet()) == {"hurt": {"failed"}}


def test_a_run_that_names_no_host_fails_alone_and_is_not_on_the_drain_line(fleet):
    nodes(3, gpus=1)
    Path("fleet/bench.node03").mkdir()
    Path("fleet/bench.node03", f"{NAME}.D0.data").touch()
    assert kinds(fleet("--hosts=node[01-03]")) == {"fleet/bench.node03/": {"failed"}}


def test_old_runs_are_judged_by_what_they_recorded(fleet):
    Path("fleet").mkdir()
    for host, rate, second_gpu in (("a", 100, "L40S"), ("b", 80, "L40S"), ("c", 100, "A10")):
        gpus = {"0": {"product": "L40S"}, "1": {"product": second_gpu}}
        meta = "meta", {"os": {"nodename": host}, "accelerators": {"gpus": gpus}}
        for device in (0, 1):
            data_file(f"fleet/{host}", device, steady(rate), code=-15, more=[meta, ("stop", None)])
        data_file(f"fleet/{host}", 0, [], name="bert", code=1)
    assert kinds(fleet()) == {"b": {"slow"}, "c": {"other_device"}}


def test_ranks_are_judged_for_each_gpu(fleet):
    for host, ranks in (("a", 4), ("b", 4), ("c", 4), ("d", 3)):
        changes = {"machine": {"hostname": host}, "resources": {"world_size": ranks}}
        output_folder(f"fleet/{host}", steady(100 * ranks), status="ok", **changes)
    found = fleet()
    assert kinds(found) == {"d": {"missing_device"}}
    assert found["a"]["devices"][0]["rate"] == pytest.approx(100, rel=1e-3)


def test_only_runs_are_found_and_each_once(fleet):
    shutil.copytree(FORMAT_1 / "run", "fleet/base/runs/a")
    Path("fleet/loop").symlink_to(Path("fleet").absolute())
    Path("fleet/iris.data").write_text("5.1,3.5\n4.9,3.0\n")
    Path("fleet/base/result.json").write_text("{}")
    Path("fleet/base/runs/install.1").mkdir()
    start = {"event": "start", "data": {"command": ["python", "-m", "pip"]}}
    write_lines(f"fleet/base/runs/install.1/{NAME}.data", [start])
    (only,) = fleet("fleet/base/runs/a", "--min-rate=1", status=0).values()
    assert [one["runs"] for one in only["devices"]] == [1]


def test_hosts_come_from_a_file_and_match_without_their_domain(fleet):
    node("gpu1.example.org", gpus=1)
    Path("hosts").write_bytes("# rack 1\r\nGPU1 slots=8\r\n\r\ngpu[2-3]\r\n".encode("utf-8-sig"))
    found = fleet("--hosts", "hosts", "--min-rate=1")
    assert (list(found), set(kinds(found))) == (["GPU1", "gpu2", "gpu3"], {"gpu2", "gpu3"})


def test_energy_counts_the_measured_iterations_and_is_absent_without_readings(run, fleet):
    folder = node("a", gpus=2, noise=0, odd={0: {"watts": 250}})
    with_readings, without = fleet()["a"]["devices"]
    assert with_readings["joules_per_step"] == pytest.approx(0.0125)
    assert without["joules_per_step"] is None
    assert "0.0125 J a step, at 250 W" in run("report", folder).out


def test_a_hosts_name_stays_text(run):
    for host in ("=1+1", "<b>", "$(a)"):
        node(host, gpus=1, status="failed", error='"><i>')
    said = run("fleet", "fleet", "--csv=a.csv", "--html=a.html", status=1).out
    assert said.splitlines()[-1] == "'$(a)','<b>',=1+1"
    rows = csv.DictReader(Path("a.csv").read_text().splitlines())
    assert [row["host"] for row in rows] == ["$(a)", "<b>", "'=1+1"]
    page = Path("a.html").read_text()
    assert ("<b>" in page, "<i>" in page, "&lt;b&gt;" in page) == (False, False, True)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ([], "PATH is missing"),
        (["fleet", "empty"], "empty holds no run"),
        (["absent"], "absent is not a folder"),
        (["fleet", "--select", "other"], "holds no run of other"),
        (["fleet", "--hosts", "node[4-1]"], "rising range"),
        (["fleet", "--hosts", "node[1-4"], "not a host's name"),
        (["fleet", "--hosts", "n[1-999]x[1-999]"], "more than 100,000"),
        (["fleet", "--hosts", "hosts.txt"], "cannot be read"),
        (["fleet", "--tolerance", "5"], "from 0 to 0.99"),
        (["fleet", "--csv", "notes.txt"], "taken by something else"),
        (["fleet", "--csv", "a", "--html", "fleet/../a"], "a file of their own"),
        (["fleet", "--csv", "own.csv"], "taken by something else"),
        (["fleet", "--hosts", "own.csv", "--csv", "own.csv"], "a file of their own"),
        (["fleet", "--html", "own.html"], "taken by something else"),
        (["fleet", "--hosts", "n" + "[1]" * 1000], "not a host's name"),
        (["fleet", "--hosts", "[" * 1000], "not a host's name"),
        (["fleet", "--since", "01/02/2026"], "such as 2026-06-01"),
        *((["fleet", x, "loop"], "symbolic links") for x in ("fleet", "--csv", "--baseline")),
        (["fleet", "--hosts", "loop"], "symbolic links"),
    ],
)
def test_refusals(refused, words, cause):
    node("a", gpus=1)
    Path("empty").mkdir()
    Path("notes.txt").touch()
    Path("own.csv").write_text("host\na\n")
    Path("own.html").write_text("<!doctype html>")
    Path("loop").symlink_to("loop")
    assert cause in refused("fleet", *words)


def test_a_node_that_only_joined_anothers_run_is_not_missing(fleet):
    config = {"name": NAME, "tag": [NAME, "1", "nolog"], "hostname": "b"}
    events = [{"event": "config", "data": config}, {"event": "end", "data": {"return_code": 0}}]
    write_lines(node("a", gpus=1) / f"{NAME}.1.nolog.data", events)
    assert kinds(fleet("--hosts=a,b", "--min-rate=1")) == {"b": {"no_yardstick"}}


def test_ranks_on_the_same_gpus_are_not_two_hosts(fleet):
    for host in "ab":
        node(host, gpus=1, resources={"world_size": 2}, gpu={"uuid": "GPU-0"})
    assert kinds(fleet("--min-rate=1")) == {host: {"same_gpu_twice"} for host in "ab"}


def test_a_baselines_hardware_is_read_as_it_was_meant(run, fleet, refused):
    nodes(3, gpus=1)
    run("fleet", "fleet", "--save-baseline=b.json")
    stored = json.loads(Path("b.json").read_text())
    hardware = stored["workloads"][0]["hardware"]
    stored["workloads"][0]["device_name"] = MODEL.replace(" ", "\xa0")
    hardware |= {"power_limit_watts": None, "_why": "the contract names none"}
    Path("b.json").write_text(json.dumps(stored))
    assert "_why" not in run("fleet", "fleet", "--baseline=b.json").out
    hardware["power_limit_watts"] = "700 W"
    Path("b.json").write_text(json.dumps(stored))
    assert "power_limit_watts" in refused("fleet", "fleet", "--baseline=b.json")


def test_another_commands_page_and_an_annotated_sheet_are_not_replaced(run, refused):
    made = node("a", gpus=1)
    run("fleet", "fleet", "--min-rate=1", "--csv=a.csv", "--html=a.html")
    assert "is taken" in refused("report", made, "--html=a.html")
    Path("a.csv").write_text(Path("a.csv").read_text().replace("notes", "notes,ticket", 1))
    assert "is taken" in refused("fleet", "fleet", "--csv=a.csv")
