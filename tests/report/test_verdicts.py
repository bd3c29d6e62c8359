"""The verdicts as a whole: the policy, what may never change one, and how often they are wrong."""

import random
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fleets import RATE, node
from perf import verdicts
from ppo_atari.commands.fleet.judging import Terms, judge
from ppo_atari.commands.fleet.nodes import nodes_of
from ppo_atari.commands.fleet.yardstick import yardsticks_of
from ppo_atari.measurements.findings import POLICY, Kind
from ppo_atari.measurements.loading import load
from ppo_atari.measurements.rows import IDENTITIES, Unlike, pool
from support import ROOT

CONTENDED = {"cpus_used_by_others": 9, "contended": True, "throttled_share": 0}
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
    manual = "".join(page.read_text() for page in ROOT.glob("docs/*.md"))
    for kind, verdict in POLICY.items():
        assert f"| `{kind}` | {'a note' if verdict == 'pass' else verdict} |" in manual


@pytest.mark.parametrize(
    ("other", "identity"),
    [
        ({"gpu": {"uuid": "another"}}, "gpu"),
        ({"config": {"num_envs": 4}}, "workload"),
        ({"config": {"engine": "reference"}}, "engine"),
        ({"config": {"gamma": 0.5}}, "experiment"),
        ({"config": {"seed": 9}}, "seed"),
        ({"machine": {"hostname": "b"}}, "host"),
        ({"machine": {"cpu": "another"}}, "hardware"),
        ({"versions": {"torch": "3"}}, "software"),
        ({}, "repeat"),
    ],
)
def test_unlike_rows_are_averaged_only_if_that_is_asked_for_by_name(other, identity):
    node("a", gpus=1, noise=0), node("a", gpus=1, noise=0, run="again", speed=0.5, **other)
    rows = load([Path("fleet")])
    with pytest.raises(Unlike):
        pool(rows, IDENTITIES - {identity})
    mean = 0.75 if identity == "gpu" else 2 / 3
    assert pool(rows, {"repeat", identity}).rate == pytest.approx(mean * RATE)


@pytest.fixture(scope="module")
def hosts(tmp_path_factory):
    """Each one's rows, with two runs on two GPUs."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("fleet"))
        for number, trouble in enumerate(TROUBLES):
            for repeat in (0, 1):
                node(f"n{number}", **{"gpus": 2, "noise": 0.03, "repeat": repeat} | trouble)
        return [load([Path("fleet", f"n{number}")]) for number in range(len(TROUBLES))]


def outcomes(rows, baseline=None):
    fleet = nodes_of(rows)
    found = judge(fleet, baseline or yardsticks_of(fleet), Terms(has_baseline=bool(baseline)))
    return {one.host: (one.verdict, {reason.kind for reason in one.reasons}) for one in found}


@given(st.sets(st.integers(0, len(TROUBLES) - 1), min_size=2, max_size=7), st.integers(0, 999))
@settings(max_examples=150)
def test_order_names_and_another_nodes_duplicates_change_no_verdict(hosts, chosen, seed):
    generator, rows = random.Random(seed), [row for number in chosen for row in hosts[number]]
    expected = outcomes(rows)
    assert outcomes(generator.sample(rows, len(rows))) == expected

    names = dict(zip(expected, generator.sample("abcdefgh", len(expected)), strict=True))
    renamed = [replace(row, host=names[row.host], run=Path(names[row.host])) for row in rows]
    assert outcomes(renamed) == {names[host]: found for host, found in expected.items()}

    busy = generator.choice(sorted(expected))
    copies = [
        replace(row, run=Path(f"copy{n}"), started=row.started - timedelta(seconds=n))
        for row in rows
        for n in range(4)
        if row.host == busy
    ]
    assert outcomes(rows + copies) | {busy: None} == expected | {busy: None}


@given(st.integers(0, 3), st.integers(0, 11), st.floats(1, 1000))
def test_a_slow_node_never_passes_because_an_iteration_is_slower_still(hosts, at, nth, factor):
    baseline = yardsticks_of(nodes_of([row for own in hosts[:4] for row in own]))
    for rows in (list(hosts[4]), list(hosts[5])):
        before = outcomes(rows, baseline)[rows[0].host][0]
        iterations = list(rows[at].iterations)
        iterations[nth] = replace(iterations[nth], seconds=factor * iterations[nth].seconds)
        rows[at] = replace(rows[at], iterations=iterations)
        assert "pass" not in (before, outcomes(rows, baseline)[rows[0].host][0])


@pytest.mark.parametrize("noise", verdicts.NOISES)
def test_healthy_fleets_pass_and_a_gpu_that_delivers_12_percent_less_does_not(noise):
    """`make perf-verdicts` does this on hundreds of fleets."""
    found = verdicts.error_rates(verdicts.NOISES[noise], fleets=4, bad_fleets=2)
    assert found.pop("healthy nodes that are inconclusive") <= 0.01
    assert found.pop("bad GPUs that are inconclusive") < 0.5
    assert set(found.values()) == {0}
