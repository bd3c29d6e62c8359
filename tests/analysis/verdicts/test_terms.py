"""A term that is written is enforced, and belongs to its folder."""

import json
import resource
import shutil
import tempfile
from contextlib import chdir
from functools import partial
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fleets import NAME, kinds, node, nodes
from ppo_atari.cluster import slurm
from ppo_atari.commands import accept
from support import strict

FIXED = {"gpus": 1, "name": f"{NAME}-fixed"}


def contract(file="contract.json", name="fixed", **terms):
    Path(file).write_text(json.dumps({"workloads": [{"name": name, "min_rate": 19000} | terms]}))
    return f"--baseline={file}"


def test_a_run_on_a_gpu_without_a_self_check_is_unchecked(run, fleet):
    folder = node("a", self_check=None, **FIXED)
    assert strict(run("report", folder, "--json").out)["verdict"] == "inconclusive"
    assert kinds(fleet(contract())) == {"a": {"unchecked"}}


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize(
    ("terms", "kind"),
    [
        ({"software": {"driver": "590.10"}}, "other_software"),
        ({"software": {"cuda": "13.0"}}, "unchecked"),
        ({"hardware": {"ecc_enabled": True}}, "unchecked"),
    ],
    ids=str,
)
def test_a_term_fails_or_is_inconclusive_and_is_never_dropped(fleet, terms, kind, count):
    nodes(count, gpu={"ecc_enabled": None}, **FIXED)
    assert list(kinds(fleet(contract(**terms))).values()) == [{kind}] * count


def test_the_node_that_has_the_contracts_driver_passes_against_the_majority(fleet):
    nodes(3, **FIXED)
    node("right", gpu={"driver": "590.10"}, **FIXED)
    assert set(kinds(fleet(contract(software={"driver": "590.10"})))) == {
        "node01",
        "node02",
        "node03",
    }


def test_saved_versions_are_only_a_record(fleet):
    node("a", **FIXED)
    fleet("--min-rate=1", "--save-baseline=saved.json", status=0)
    (saved,) = strict(Path("saved.json").read_text())["workloads"]
    assert (saved["software"], saved["measured_with"]["driver"]) == ({}, "580.1")
    node("a", run="later", day=1, gpu={"driver": "590.10"}, **FIXED)
    fleet("--baseline=saved.json", status=0)


MORE_CPUS = {
    "workload_changes": {"cpus": [None, 200]},
    "config": {"cpus": 200},
    "resources": {"cpu_budget": 200},
}


def test_a_changed_run_meets_only_a_file_that_states_its_changes(fleet):
    node("a", **MORE_CPUS, **FIXED)
    assert kinds(fleet(contract())) == {"a": {"other_workload"}}
    fleet("--min-rate=1", "--save-baseline=saved.json", status=0)
    fleet("--baseline=saved.json", status=0)
    node("b", **FIXED)
    assert kinds(fleet("--baseline=saved.json")) == {"b": {"other_workload"}}


def test_a_folder_named_after_a_workload_does_not_hide_it(run, fleet):
    Path("fixed").mkdir()
    node("a", **FIXED)
    fleet(contract(), status=0)
    assert "--num-envs" in run("prepare", "--config=fixed", "--num-envs=0", status=2).err


@pytest.mark.parametrize("flag", ["--csv=out.csv", "--html=out.html", "--save-baseline=new.json"])
def test_a_full_disk_leaves_the_old_file_and_no_stub(run, fork, flag):
    nodes(3, gpus=1)
    run("fleet", "fleet", "--csv=out.csv", "--html=out.html")
    before = {path: path.read_bytes() for path in Path().iterdir() if path.is_file()}
    limit = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (500, 500))
    assert fork("fleet", "fleet", flag, first=limit).wait() == 1
    assert {path: path.read_bytes() for path in Path().iterdir() if path.is_file()} == before
    run("fleet", "fleet", flag)


class InstantJobs:
    """Stands in for Slurm and the nodes: each job at once delivers runs of 20,000 steps/s."""

    def __init__(self, folder, lock, *_):
        self.folder, self.lock = folder, lock

    def save(self):
        self.lock.write("accept.json", self.folder.record.as_bytes())

    def measure(self, call, hosts):
        for host in hosts:
            number = 1 + sum(job.host == host for job in self.folder.record.jobs.values())
            job = self.folder.find_or_add_job(f"{host}.{number}")
            job.ending = "COMPLETED"
            for place, name in enumerate(call.workloads, start=1):
                where = {"folder": self.folder.path / "runs", "run": f"{job.name}.{place}"}
                node(host, gpus=1, name=name, day=number / 24, **where)
        self.save()

    def refresh(self):
        pass

    def check_options(self, call):
        pass


@pytest.fixture
def accepted(run, monkeypatch):
    monkeypatch.setattr(accept, "Jobs", InstantJobs)
    monkeypatch.setattr(slurm, "require", lambda: None)
    monkeypatch.setattr(slurm, "nodes", dict)
    monkeypatch.setattr(
        "ppo_atari.analysis.documents.page.picture", lambda *_: b""
    )  # Drawing takes seconds.

    def accepted(base, hosts, *words, status=None):
        return run("accept", f"--base={base}", f"--hosts={hosts}", *words, status=status)

    return accepted


@pytest.mark.parametrize("paths", ["rack1 rack2", ".", "rack1/runs rack2/runs/b1.1.1"])
def test_racks_that_fail_their_contract_fail_together(run, accepted, paths):
    for rack, hosts in (("rack1", "a[1-2]"), ("rack2", "b1")):
        accepted(rack, hosts, contract(min_rate=25000), status=1)
    assert "0 of 3 nodes passed; 3 failed (3 slow)" in run("fleet", *paths.split(), status=1).out


def test_folders_with_different_terms_are_refused_unless_a_flag_gives_them(run, refused, accepted):
    accepted("rack1", "a", "--workloads=fixed", "--min-rate=25000", status=1)
    accepted("rack2", "b", "--workloads=fixed", "--min-rate=15000", status=0)
    assert "different terms: judge each by itself, or give --min-rate" in refused("fleet", ".")
    run("fleet", ".", "--min-rate=15000")


def test_a_folder_in_which_no_job_ran_is_not_overlooked(run, accepted):
    accepted("rack1", "a", "--workloads=fixed", "--min-rate=1", status=0)
    accepted("rack2", "b", "--workloads=fixed", "--min-rate=1", status=0)
    shutil.rmtree("rack2/runs")
    assert "1 of 2 nodes passed" in run("fleet", ".", status=1).out


FAILED_TERMS = {
    "a floor": lambda: "--min-rate=25000",
    "a contract's floor": lambda: contract(min_rate=25000),
    "a contract's rate": lambda: contract(min_rate=None, rate=25000),
    "a driver": lambda: contract(software={"driver": "590.10"}),
}
LATER_CALLS = {
    "no terms": lambda: [],
    "a floor": lambda: ["--min-rate=7000"],
    "a contract": lambda: [contract("other.json", "resnet", min_rate=7000)],
    "a wide tolerance": lambda: ["--tolerance=0.9"],
}
WITH_THE_FAILURE = ["rack", "rack/runs", "rack/runs/bad.1.1", ".", "link", "rack/logs/../runs"]
OTHER_PATHS = ["other", "rack/runs/good.1.1", "fleet"]


@settings(max_examples=25)
@given(
    term=st.sampled_from(list(FAILED_TERMS)),
    later=st.lists(st.tuples(st.sampled_from(list(LATER_CALLS)), st.booleans()), max_size=2),
    path=st.sampled_from(WITH_THE_FAILURE),
    others=st.sets(st.sampled_from(OTHER_PATHS)),
    comes_first=st.booleans(),
)
def test_no_paths_and_no_call_for_another_workload_make_a_failed_term_pass(
    run, accepted, term, later, path, others, comes_first
):
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        accepted("rack", "bad,good", "--workloads=fixed", FAILED_TERMS[term](), status=1)
        for call, selects in later:
            words = ["--workloads=resnet", *["--select=resnet"] * selects, *LATER_CALLS[call]()]
            assert accepted("rack", "bad,good", *words).status != 0
        if "other" in others:
            accepted("other", "c[1-3]", "--workloads=fixed")
        if "fleet" in others:
            nodes(3, **FIXED)
        Path("link").symlink_to("rack/runs/bad.1.1")

        paths = [path, *sorted(others)][:: 1 if comes_first else -1]
        outcome = run("fleet", *paths, "--json", status=None)
        if outcome.status == 2:
            assert "different terms" in outcome.err
        else:
            verdicts = {found["host"]: found["verdict"] for found in strict(outcome.out)["nodes"]}
            assert verdicts["bad"] == "fail", outcome.out
