import json
import re
import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fleets import RATE, node, write_lines
from folders import data_file, gpu_reading, output_folder, steady
from support import FORMAT_1, lines_in, strict


@pytest.fixture
def report(run):
    return lambda folder: strict(run("report", folder, "--json").out)


def test_milabenchs_columns_of_an_old_run(report):
    readings = [gpu_reading(0, memory, 0.08) for memory in (500, 700, 900)]
    last_rate = "data", {"task": "train", "rate": 900}
    data_file("old", 0, [10, 100, 110, 120], code=-15, more=[*readings, last_rate, ("stop", None)])
    data_file("old", 1, [130, 140], code=1)
    found = report("old")
    # Kept of all: 100 to 140. Of device 0: 100 to 120. Of device 1: both.
    expected = {"fail": 1, "n": 2, "perf": 120, "std%": 11.785, "sem%": 5.270, "peak_memory": 900}
    assert {name: found[name] for name in expected} == pytest.approx(expected, abs=1e-3)
    assert found["score"] == (110 + 135) / 2
    assert found["workload"]["num_envs"] == 128
    assert "mean GPU load was 8%" in found["bottleneck"]


@pytest.mark.parametrize(
    ("rates", "more"), [([], []), ([5], [("data", {"task": "train", "loss": float("nan")})])]
)
def test_no_rate_or_a_nan_loss_is_a_failure(run, report, rates, more):
    data_file("old", 0, rates, more=more)
    assert report("old")["fail"] == 1
    run("report", "old", "--check", status=1)


def test_the_bottleneck_and_the_share_of_the_limit(run):
    limit = {"steps_per_second": 400, "emulator_steps_per_second": 900, "gflops": 150}
    said = run(
        "report", output_folder("a", steady(100), status="ok", limit=limit, flop_per_step=3e8)
    ).out
    assert "30.0 GFLOP/s, which is 20% of the device's best" in said
    assert "The bottleneck is emulation, with 60% of the time: more or faster CPUs" in said
    assert "25% of the hardware's limit" in said
    assert "Warning" not in said


def test_a_limit_that_the_run_has_beaten_is_not_shown(run, report):
    limit = {"steps_per_second": 67, "emulator_steps_per_second": 900, "gflops": 150}
    folder = output_folder("a", steady(100), status="ok", limit=limit, flop_per_step=3e8)
    assert "limit" not in run("report", folder).out.lower()
    assert (report(folder)["limit"], report(folder)["arithmetic"]["share"]) == (None, None)


def test_frames_are_four_times_the_steps_also_with_a_pause(report):
    found = report(output_folder("a", [*steady(100), 10], status="ok"))
    assert found["frames_per_second"] == 4 * found["steps_per_second"]


@pytest.mark.parametrize(
    "amd",
    [{"resources": {"convolution_precision": "fp32"}}, {"versions": {"torch": "2.13.0+rocm7.1"}}],
    ids=["stored", "from 0.1.0"],
)
def test_tf32_without_tf32_convolutions_is_called_so(run, amd):
    h100 = node("a", gpus=1, config={"precision": "tf32"})
    mi300 = node("b", gpus=1, config={"precision": "tf32"}, **amd)
    assert "convolutions in fp32" not in run("report", h100, "--short").out
    assert "tf32 with convolutions in fp32" in run("report", mi300, "--short").out
    assert "A ran tf32; B ran tf32 with convolutions in fp32" in run("compare", h100, mi300).out


def on_a_gpu(shares, busy, ranks=(), load=None, **config):
    resources = {"device": "cuda:0", "world_size": len(ranks) or 1}
    stored = {"resources": resources, "config": config, "gpus": [{"uuid": "0", "mean_load": load}]}
    folder = output_folder("a", [1000] * 12, status="ok", **stored)
    own = {"phases": shares, "device_seconds": busy, "rank_phases": ranks}
    write_lines(folder / "iterations.jsonl", [line | own for line in lines_in(folder)])
    return folder


ALL_SWITCHES = {"precision": "bf16", "compile": True, "cudagraphs": True}


@pytest.mark.parametrize(
    ("largest", "busy", "load", "config", "ending"),
    [
        ("update", 0.9, 0.8, {}, "so a faster GPU, a lower --precision or --compile would help."),
        ("inference", 0.99, 0.9, ALL_SWITCHES, "so a faster GPU would help."),
        ("update", 0.99, 0.7, {}, "so --cudagraphs or a faster CPU core would help."),
        ("update", 0.99, 0.7, ALL_SWITCHES, "so a faster CPU core would help."),
        ("update", 0.9, 0.7, {}, "so more CPUs for each GPU would help."),
        ("update", 0.99, None, {}, "The bottleneck is update, with 40% of the time."),
    ],
)
def test_the_advice_heeds_the_devices_load_and_the_runs_flags(
    report, largest, busy, load, config, ending
):
    shares = {"emulation": 0.3, "inference": 0.3, "update": 0.3} | {largest: 0.4}
    assert report(on_a_gpu(shares, busy, load=load, **config))["bottleneck"].endswith(ending)


def test_a_slow_rank_is_named_and_the_link_is_not_blamed(report):
    waits, late = {"emulation": 0.2, "update": 0.2, "communication": 0.6}, {"emulation": 0.8}
    found = report(on_a_gpu(waits, 0.3, [waits, waits, waits | late | {"communication": 0}, waits]))
    assert "rank 2 for 60% of the time, most for its emulation" in found["bottleneck"]
    assert "link" not in found["bottleneck"]


@pytest.mark.parametrize(
    ("trouble", "verdict"),
    [
        ({}, "pass"),
        ({"count": 3}, "inconclusive"),
        ({"resources": {"cpus_shared": True}}, "inconclusive"),
        ({"gpu": {"unread": "GPU is lost"}}, "inconclusive"),
        ({"gpu": {"uncorrected_ecc_errors": 3}}, "fail"),
        ({"gpu": {"throttled": True}}, "fail"),
        ({"gpu": {"uuid": "the same"}}, "fail"),
        ({"rates": steady(RATE, 22) + steady(0.7 * RATE, 8)}, "inconclusive"),
        ({"odd": {0: {"config": {"num_envs": 9}}}}, "fail"),
    ],
    ids=str,
)
def test_the_check_follows_the_one_policy(run, report, trouble, verdict):
    folder = node("a", gpus=2, **trouble)
    assert report(folder)["verdict"] == verdict
    said = run("report", folder, "--short", "--check", status=int(verdict == "fail")).out
    assert ("inconclusive" in said) == (verdict == "inconclusive")


def test_a_host_that_gets_busy_halfway_is_inconclusive_unless_it_happens_again(run, report):
    halved = steady(779, 15) + steady(516, 15)
    folder = node("a", gpus=1, rates=halved, repeat=0)
    assert "inconclusive" in run("report", folder, "--short", "--check", status=0).out
    node("a", gpus=1, rates=halved, repeat=1)
    assert report(folder)["verdict"] == "fail"


def test_the_short_form_gives_the_rate_once_in_about_ten_lines(run, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    shutil.copytree(FORMAT_1 / "run", "run")
    said = run("report", "run", "--short").out
    assert (said.count("steps/s"), len(said.splitlines()) <= 12) == (1, True)


def test_a_workloads_short_name_selects_it(run):
    for name in ("fixed", "resnet"):
        folder = node("a", gpus=1, name=f"torch_ppo_atari_envpool-{name}")
    assert strict(run("report", folder, "--select=fixed", "--json").out)["name"].endswith("fixed")


@pytest.mark.parametrize("timed", [True, False])
def test_energy_of_an_old_run_whose_rates_were_all_logged_at_its_end(report, timed):
    def at(seconds, event):
        return event[0], event[1] | {"time": 1000 + seconds} if timed else event[1]

    idle, busy = gpu_reading(0, 500, 0), gpu_reading(0, 500, 0.5)
    busy[1]["gpudata"]["0"]["power"] = 300
    rates = [at(60, ("data", {"task": "train", "rate": 16_384 / 3}))] * 9
    readings = [at(3 * n, busy if n > 10 else idle) for n in range(1, 21)]
    data_file("old", 0, [], more=[*readings, *rates])
    assert report("old")["energy"]["joules_per_step"] == pytest.approx(300 * 3 / 16_384)


LOAD = {"cpus_used_by_others": 0.9, "throttled_share": 0.4}


@pytest.mark.parametrize(
    ("rates", "changes", "kind", "evidence"),
    [
        (steady(100, 4), {}, "too_few_rates", "4, where 10"),
        (steady(100, 15) + steady(80, 15), {}, "drift", "-20%"),
        (steady(100), {"contention": LOAD | {"contended": True}}, "contended", "used 0.9"),
        (steady(100), {"contention": LOAD | {"throttled": True}}, "throttled", "40%"),
        (steady(100), {"status": "interrupted", "error": None}, "interrupted", "interrupted"),
        (steady(100), {"status": "failed", "error": "no disk"}, "failed", "no disk"),
        (steady(100), {"status": "failed", "error": "interrupted call"}, "failed", "call"),
        (steady(100), {"status": "running"}, "failed", "was killed"),
    ],
)
def test_each_warning_has_its_evidence(report, rates, changes, kind, evidence):
    (warning,) = report(output_folder("a", rates, **{"status": "ok"} | changes))["warnings"]
    assert warning["kind"] == kind
    assert evidence in warning["message"]


@pytest.mark.parametrize(
    ("usual", "long", "stalled"), [(0.1, 15, True), (2, 10.1, True), (0.1, 4, False), (2, 9, False)]
)
def test_an_iteration_of_5_times_the_median_and_5_s_more_is_a_stall(
    run, report, usual, long, stalled
):
    good = output_folder("good", [1000 / usual] * 20, status="ok")
    folder = output_folder("a", [1000 / usual] * 19 + [1000 / long], status="ok")
    assert [warning["kind"] for warning in report(folder)["warnings"]] == ["stalled"] * stalled
    assert report(folder)["verdict"] == ("inconclusive" if stalled else "pass")
    run("compare", good, folder, "--fail-below=0.1", status=int(stalled))


@pytest.mark.parametrize(
    ("name", "commands"),
    [
        ("a", [["python", "-m", "pip", "install"]] * 2),
        ("a", [["/pack/prepare.py"]]),
        ("install.2026-01-01", []),
    ],
)
def test_the_log_of_an_install_or_a_prepare_is_no_run(refused, name, commands):
    Path(name).mkdir()
    events = [
        ("config", {"name": "a", "tag": ["a"]}),
        *(("start", {"command": x}) for x in commands),
    ]
    write_lines(f"{name}/a.data", [{"event": event, "data": data} for event, data in events])
    assert "an install or a prepare phase" in refused("report", name)


def test_one_slow_gpu_is_named(report):
    for device, rate in enumerate([100, 101, 80, 99]):
        data_file("old", device, steady(rate))
    (warning,) = report("old")["warnings"]
    assert warning["message"].startswith("D2: 20% slower than its siblings")


def test_the_page_stands_alone_and_users_text_stays_text(run):
    name = "<script>$x^{$ \x1b[2J & 'é'"
    output_folder(Path(name, "D<b>$^{$"), steady(9), config={"env_id": name}, machine={"cpu": name})
    output_folder(Path(name, "D1"), steady(9))
    assert "\x1b" not in run("report", name, "--html", "page.html").out
    page = Path("page.html").read_text()
    assert "&lt;script&gt;" in page
    assert not re.search(r"<script|<b>|<link|https?:", page)


@pytest.mark.parametrize(("folder", "has_curve"), [("run", False), ("train", True)])
def test_the_page_has_a_learning_curve_only_for_a_run_of_many_games(run, folder, has_curve):
    run("report", FORMAT_1 / folder, "--html", "page.html")
    page = Path("page.html").read_text()
    assert page.count('src="data:image/svg+xml') == 3 + has_curve
    assert ("Learning curve" in page) == has_curve


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"schema": 2}', "newer than this release's 1"),
        ('{"accuracy": 0.9}', "from another program"),
        ('{"schema": 1, "stat', "cut short"),
        ("[" * 100_000, "recursion"),
        (" " * 5_000_000, "the limit is 4,000,000"),
    ],
    ids=lambda text: text[:12],
)
def test_a_bad_result_gets_its_cause(refused, text, cause):
    Path("result.json").write_text(text)
    assert cause in refused("report", ".")


def test_a_cut_last_line_is_skipped_with_a_warning(run):
    with (output_folder("a", steady(100)) / "iterations.jsonl").open("a") as log:
        log.write('{"iteration": 31, "st')
    outcome = run("report", "a", "--json")
    assert strict(outcome.out)["rates"] == 30
    assert "line 31, is cut short" in outcome.err


STORED = sorted(
    path.relative_to(FORMAT_1 / "run")
    for path in (FORMAT_1 / "run").rglob("*")
    if path.suffix in (".data", ".jsonl") or path.name == "result.json"
)


@given(st.sampled_from(STORED), st.integers(0, 999))
def test_any_prefix_of_a_file_is_read_or_gets_a_message(run, name, thousandths):
    shutil.copytree(FORMAT_1 / "run", "cut", dirs_exist_ok=True)
    content = Path("cut", name).read_bytes()
    Path("cut", name).write_bytes(content[: len(content) * thousandths // 1000])
    outcome = run("report", "cut", "--json", status=None)
    if outcome.status:
        assert outcome.status == 2
        assert name.name in outcome.err
    elif name.suffix == ".data":
        assert strict(outcome.out)["fail"] == 1


@given(st.sampled_from([None, "x", -1, 0, 1e308, float("nan"), [], {}, True]), st.data())
def test_any_value_in_a_result_is_read_or_gets_a_message(run, value, data):
    shutil.copytree(FORMAT_1 / "run", "odd", dirs_exist_ok=True)
    path = Path("odd/torch_ppo_atari_envpool/D0/result.json")
    place = result = json.loads(path.read_text())
    key = data.draw(st.sampled_from(sorted(place)))
    if isinstance(place[key], dict) and data.draw(st.integers(0, 5)):
        place, key = place[key], data.draw(st.sampled_from(sorted(place[key])))
    place[key] = value
    path.write_text(json.dumps(result))
    assert run("report", "odd", status=None).status in (0, 2)
    assert run("compare", "odd", FORMAT_1 / "run", "--json", status=None).status in (0, 2)


@pytest.mark.parametrize("reached", [True, False])
def test_a_missed_target_fails_the_check(run, reached):
    target = {"return": 6, "reached": reached, "steps": 9, "seconds": 1}
    folder = output_folder("out", steady(100), status="ok", target=target)
    said = run("report", folder, "--check", status=int(not reached)).err
    assert ("missed its target" in said) != reached
