"""The verdicts as a whole: the policy, what may never change one, and how often they are wrong."""

import random
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from fleets import CONTENDED, RATE, WRONG_RESULTS, node
from folders import steady
from perf import verdicts
from ppo_atari.analysis.reading.loading import load
from ppo_atari.analysis.verdicts.attempts import attempts_in
from ppo_atari.analysis.verdicts.findings import POLICY, Kind
from ppo_atari.analysis.verdicts.fleet import Fleet, Terms
from support import ROOT, strict

OWN_TROUBLES = [
    {},
    {"speed": 0.85},
    {"contention": CONTENDED, "speed": 0.5},
    {"status": "failed"},
    {"status": "interrupted"},
    {"count": 3},
    {"odd": {1: {"rates": [*steady(RATE, 12), RATE / 10]}}},
    {"odd": {1: {"gpu": {"uncorrected_ecc_errors": 1}}}},
    {"odd": {0: WRONG_RESULTS}},
]
TROUBLES = [
    *[{}] * 4,
    *({"speed": speed} for speed in (0.8, 0.93, 0.945, 1.1)),
    {"gpus": 1},
    {"day": -30},
    {"contention": CONTENDED},
    {"status": "failed"},
    {"machine": {"accelerator": "A100"}},
    {"versions": {"torch": "3"}},
    {"config": {"num_envs": 4}},
    {"gpu": {"power_limit_watts": 300}},
]


def test_every_kind_has_a_row_in_the_policy_and_in_the_manual():
    assert set(POLICY) == set(Kind)
    manual = (ROOT / "docs/rules.md").read_text()
    for kind, verdict in POLICY.items():
        assert f"| `{kind}` | {'a note' if verdict == 'pass' else verdict} |" in manual


@given(st.lists(st.sampled_from(OWN_TROUBLES), min_size=1, max_size=3), st.randoms())
@settings(max_examples=25, suppress_health_check=list(HealthCheck))
def test_fleet_compare_and_report_give_one_rate_and_the_same_findings(
    run, tmp_path_factory, monkeypatch, troubles, generator
):
    monkeypatch.chdir(tmp_path_factory.mktemp("attempts"))
    days = generator.sample(range(3), len(troubles))
    folders = []
    for number, (trouble, day) in enumerate(zip(troubles, days, strict=True)):
        node("a", gpus=2, run=f"run{number}", day=day, repeat=0, **trouble)
        folders.append(node("a", gpus=2, run=f"run{number}", day=day, repeat=1, **trouble))
    generator.shuffle(folders)

    report = strict(run("report", "fleet/a", "--json").out)
    side = strict(run("compare", "fleet/a", "fleet/a", "--json").out)["b"]
    # No contended run meets this floor, so that the baseline excuses nothing.
    judged = run("fleet", *folders, "--json", f"--min-rate={0.6 * RATE}", status=None)
    (only,) = strict(judged.out)["nodes"]

    newest = troubles[days.index(max(days))]
    if newest.keys() <= {"speed", "contention"}:
        assert report["steps_per_second"] == pytest.approx(RATE * newest.get("speed", 1), rel=0.03)
    fleets_rate = sum(gpu["rate"] for gpu in only["devices"]) / 2
    assert report["steps_per_second"] == side["steps_per_second"] == pytest.approx(fleets_rate)
    assert report["warnings"] == side["warnings"]
    warnings = [warning for warning in report["warnings"] if warning["verdict"] != "pass"]
    texts = {warning["message"].partition(": ")[2] or warning["message"] for warning in warnings}
    assert {warning["kind"] for warning in warnings} == {one["kind"] for one in only["reasons"]}
    assert all(any(text in one["text"] for one in only["reasons"]) for text in texts)
    assert report["verdict"] == only["verdict"]


@pytest.fixture(scope="module")
def hosts(tmp_path_factory):
    """Return each host's rows, of two repeats on two GPUs."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("fleet"))
        for number, trouble in enumerate(TROUBLES):
            for repeat in (0, 1):
                node(f"n{number}", **{"gpus": 2, "noise": 0.03, "repeat": repeat} | trouble)
        return [load([Path("fleet", f"n{number}")]) for number in range(len(TROUBLES))]


def outcomes(rows):
    return {
        judged.machine.host: (judged.verdict, {finding.kind for finding in judged.findings})
        for judged in Fleet(attempts_in(rows), Terms()).nodes
    }


@given(st.sets(st.integers(0, len(TROUBLES) - 1), min_size=2, max_size=7), st.integers(0, 999))
@settings(max_examples=60)
def test_order_names_and_earlier_attempts_change_no_verdict(hosts, chosen, seed):
    generator = random.Random(seed)
    rows = [row for number in chosen for row in hosts[number]]
    expected = outcomes(rows)
    assert outcomes(generator.sample(rows, len(rows))) == expected

    names = dict(zip(expected, generator.sample("abcdefgh", len(expected)), strict=True))
    renamed = [replace(row, host=names[row.host], run=Path(names[row.host])) for row in rows]
    assert outcomes(renamed) == {names[host]: outcome for host, outcome in expected.items()}

    busy = generator.choice(sorted(expected))
    earlier = [
        replace(row, run=Path(f"earlier{hours}"), started=row.started - timedelta(hours=hours))
        for row in rows
        for hours in (1, 2, 3)
        if row.host == busy
    ]
    assert outcomes(rows + earlier) == expected


@given(st.integers(0, 3), st.integers(0, 11), st.floats(1, 1000))
@settings(max_examples=40)
def test_a_slow_node_never_passes_because_an_iteration_is_slower_still(hosts, at, nth, factor):
    healthy = [row for host_rows in hosts[:4] for row in host_rows]
    for rows in (list(hosts[4]), list(hosts[5])):
        before, _ = outcomes(healthy + rows)[rows[0].host]
        iterations = list(rows[at].iterations)
        iterations[nth] = replace(iterations[nth], seconds=factor * iterations[nth].seconds)
        rows[at] = replace(rows[at], iterations=iterations)
        after, _ = outcomes(healthy + rows)[rows[0].host]
        assert "pass" not in (before, after)


def test_healthy_fleets_pass_and_a_gpu_that_delivers_12_percent_less_does_not():
    """`make perf-verdicts` does this on hundreds of fleets."""
    rates = verdicts.error_rates(verdicts.NOISES["1.5%"], fleets=1, bad_fleets=1, wide_fleets=1)
    assert rates["bad GPUs that fail, slow steadily"] == 1
    assert rates["fleets with 3% of spread that are told so"] == 1
    errors = [rate for name, rate in rates.items() if "healthy" in name or "that pass" in name]
    assert errors == [0] * 7
