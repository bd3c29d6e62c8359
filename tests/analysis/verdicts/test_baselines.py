"""What a node is held to: a contract that a person wrote, or the fleet's own baseline."""

import csv
import json
import re
import shutil
import stat
from pathlib import Path

import pytest

from fleets import CONTENDED, NAME, RATE, kinds, node, nodes
from ppo_atari.commands.fleet import command
from support import strict

FIXED, RESNET = {"name": f"{NAME}-fixed"}, {"name": f"{NAME}-resnet", "run": "resnet"}


def contract(*workloads):
    Path("contract.json").write_text(json.dumps({"workloads": workloads}))
    return "--baseline=contract.json"


def test_a_contract_of_only_names_and_rates(fleet):
    terms = contract({"name": "fixed", "min_rate": 19_000}, {"name": "resnet", "rate": 8000})
    for host, speed in (("a", 1), ("b", 1), ("under", 0.94)):
        node(host, gpus=2, noise=0, speed=speed, **FIXED)
        node(host, gpus=2, noise=0, speed=0.385, **RESNET)
    assert kinds(fleet(terms)) == {"under": {"slow"}}
    node("b", gpus=2, day=1, run="again", config={"update_epochs": 1}, **FIXED)
    node("a", gpus=1, day=1, run="again", **FIXED)
    assert kinds(fleet(terms)) == {
        "a": {"missing_device"},
        "b": {"other_workload"},
        "under": {"slow"},
    }


def test_a_shipped_name_gives_the_flags_even_if_the_whole_fleet_ran_others(fleet):
    nodes(3, gpus=1, config={"update_epochs": 1}, **FIXED)
    verdicts = fleet(contract({"name": "fixed", "min_rate": 1}))
    assert all(own == {"other_workload"} for own in kinds(verdicts).values())


def test_every_workload_of_the_file_must_have_been_run_unless_it_is_left_out(fleet, refused):
    terms = contract({"name": "fixed", "rate": RATE}, {"name": "resnet", "rate": 8000})
    nodes(2, gpus=1, **FIXED)
    assert kinds(fleet(terms)) == {"node01": {"missing_node"}, "node02": {"missing_node"}}
    fleet(terms, "--select=fixed", status=0)
    nodes(2, gpus=1, run="single")
    assert "has only fixed and resnet" in refused("fleet", "fleet", terms, "--select=single")


def test_one_floor_for_two_workloads_is_refused_with_a_baseline_that_works(fleet, refused):
    nodes(2, gpus=1, **FIXED)
    nodes(2, gpus=1, **RESNET)
    message = refused("fleet", "fleet", "--min-rate=19000")
    Path("contract.json").write_text(re.search(r"\{.*\}", message)[0])
    fleet("--baseline=contract.json", status=0)


def test_an_upgrade_of_the_whole_fleet_is_one_note(run, fleet):
    nodes(6, gpus=2)
    fleet("--save-baseline=b.json", status=0)
    shutil.rmtree("fleet")
    upgraded = {"gpu": {"driver": "590.2"}, "machine": {"kernel": "6.9.0"}}
    nodes(4, gpus=2, **upgraded)
    node("node05", gpus=2, odd={1: {"speed": 0.8}}, **upgraded)
    node("node06", gpus=2)
    assert kinds(fleet("--baseline=b.json")) == {"node05": {"slow"}, "node06": {"other_software"}}
    said = run("fleet", "fleet", "--baseline=b.json", status=1).out
    assert said.count("driver from 580.1 to 590.2") == 1
    assert "590.2 (node[01-05]); 580.1 (node06)" in said


def far_socket(speed):
    return {6: {"speed": speed}, 7: {"speed": speed}}


def test_each_slot_is_held_to_its_own_rate(run, fleet):
    nodes(4, odd=far_socket(0.92))
    fleet("--save-baseline=b.json", status=0)
    assert "slots 6 and 7 are usually up to" in run("fleet", "fleet", "--baseline=b.json").out
    node("slow", odd=far_socket(0.92) | {6: {"speed": 0.82}})
    for terms in ([], ["--baseline=b.json"]):
        verdicts = fleet(*terms)
        assert kinds(verdicts) == {"slow": {"slow"}}
        assert {reason["device"] for reason in verdicts["slow"]["reasons"]} == {"6"}
    assert len(kinds(fleet(contract({"name": "single", "rate": RATE, "flags": {}})))) == 5


def test_a_slot_that_is_far_slower_is_inconclusive_and_is_not_saved(run, fleet):
    nodes(3, odd=far_socket(0.8))
    assert all(own == {"very_slow_slot"} for own in kinds(fleet()).values())
    assert "is not written" in run("fleet", "fleet", "--save-baseline=b.json", status=1).err


@pytest.mark.parametrize(
    ("trouble", "note"),
    [
        ({"gpu": {"corrected_ecc_errors": 1}}, "1 corrected"),
        ({"contention": CONTENDED}, "contended"),
        ({"limit": {"gflops": 368_000}}, "368,000 GFLOP/s"),
    ],
)
def test_what_no_vendor_would_accept_as_a_failure_is_a_note(run, trouble, note):
    nodes(3, gpus=2)
    node("a", gpus=2, **trouble)
    assert note in run("fleet", "fleet").out


@pytest.mark.parametrize(
    ("trouble", "kind"),
    [
        ({"gpu": {"corrected_ecc_errors": 1001}}, "hardware_error"),
        ({"contention": CONTENDED, "speed": 0.8}, "contended"),
        ({"machine": {"memory_bytes": 47 * 2**35}}, "other_hardware"),
        ({"workload_changes": {"definitions": ["shipped", "Ppo edited"]}}, "other_workload"),
    ],
)
def test_beyond_their_limits_they_count(fleet, trouble, kind):
    nodes(3, gpus=2)
    node("a", gpus=2, **trouble)
    assert kinds(fleet()) == {"a": {kind}}


def test_what_every_node_has_is_a_note(run):
    nodes(3, gpus=1, gpu={"ecc_enabled": False, "pcie_width": 8})
    said = run("fleet", "fleet").out
    assert "ECC is off on every node" in said
    assert "8 of 16 PCIe lanes" in said


def test_a_slow_majority_is_inconclusive_and_is_not_saved(run, fleet):
    nodes(5, gpus=2, speed=0.87)
    nodes(3, first=6, gpus=2)
    assert kinds(fleet()) == {f"node0{number}": {"no_yardstick"} for number in range(1, 6)}
    assert "does not agree" in run("fleet", "fleet", "--save-baseline=b.json", status=1).err
    assert not Path("b.json").exists()


def test_no_baseline_is_saved_if_every_node_failed(run):
    nodes(3, gpus=1)
    words = ["fleet", "fleet", f"--min-rate={2 * RATE}", "--save-baseline=b.json"]
    assert "every node failed" in run(*words, status=1).err
    assert not Path("b.json").exists()


def test_of_two_commands_that_save_one_baseline_the_later_is_refused(run, monkeypatch):
    nodes(3, gpus=1)
    load = command.load_attempts

    def load_while_another_saves(*arguments):
        Path("b.json").write_text("the other's")
        return load(*arguments)

    monkeypatch.setattr(command, "load_attempts", load_while_another_saves)
    assert "never replaced" in run("fleet", "fleet", "--save-baseline=b.json", status=2).err
    assert Path("b.json").read_text() == "the other's"


def test_the_page_says_what_was_held_to_what(run):
    nodes(8, speed=0.98, noise=0.003, **FIXED)
    said = run("fleet", "fleet", contract({"name": "fixed", "rate": RATE}), "--csv=a.csv").out
    assert "The runs of 2026-06-01 were held to the baseline in contract.json" in said
    assert re.search(r"fixed +20,000 +- +19,\d\d\d +-2\.0% .* 0\.1%", said)
    assert "8 x NVIDIA H100" in said
    assert "Not tested: the links between GPUs" in said
    first = next(csv.DictReader(Path("a.csv").read_text().splitlines()))
    assert (float(first["clock_mhz"]), float(first["max_temperature"])) == (1755, 71)


@pytest.mark.parametrize("row", [1, 2])
def test_a_sheet_with_a_remark_is_kept(run, refused, row):
    nodes(3, gpus=1)
    run("fleet", "fleet", "--csv=a.csv")
    rows = list(csv.reader(Path("a.csv").read_text().splitlines()))
    rows[row][-1] += "RMA 4711"
    with Path("a.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    assert "was edited" in refused("fleet", "fleet", "--csv=a.csv")
    assert "RMA 4711" in Path("a.csv").read_text()


def test_a_sheet_keeps_its_mode_and_its_link(run):
    nodes(3, gpus=1)
    run("fleet", "fleet", "--csv=real.csv")
    Path("real.csv").chmod(0o600)
    Path("a.csv").symlink_to("real.csv")
    node("later", gpus=1)
    run("fleet", "fleet", "--csv=a.csv")
    assert Path("a.csv").is_symlink()
    assert "later" in Path("real.csv").read_text()
    assert stat.S_IMODE(Path("real.csv").stat().st_mode) == 0o600


def test_what_differs_between_three_offers_is_in_every_form(run):
    tuned = {"gpu": {"ecc_enabled": False, "power_limit_watts": 750}, "versions": {"torch": "9.9"}}
    offers = [node("a", gpus=2), node("b", gpus=2), node("c", gpus=2, speed=1.1, **tuned)]
    said = run("compare", *offers, "--html=a.html", "--csv=a.csv").out
    assert said.startswith("single: C (c) is the fastest")
    for text in (said, Path("a.html").read_text(), Path("a.csv").read_text()):
        assert all(word in text for word in ("ECC", "off", "750", "9.9"))
    differences = strict(run("compare", *offers, "--json").out)["differences"]
    assert differences["ecc_enabled"] == [True, True, False]


@pytest.mark.parametrize(("speed", "answer"), [(1.009, "are level"), (1.03, "is the fastest")])
def test_under_two_percent_is_no_lead(run, speed, answer):
    offers = [node("a", gpus=2, noise=0), node("b", gpus=2, noise=0, speed=speed)]
    assert answer in run("compare", *offers).out.splitlines()[0]


def test_min_rate_does_not_lower_a_contracts_floor(fleet, refused):
    node("a", gpus=1, speed=0.8, **FIXED)
    terms = contract({"name": "fixed", "min_rate": 19_000})
    assert kinds(fleet(terms, "--min-rate=10000")) == {"a": {"slow"}}
    assert "a rate or a min_rate" in refused("fleet", "fleet", contract({"name": "fixed"}))


def test_a_row_names_only_the_nodes_with_its_fault_and_gives_the_worst_shortfall(run):
    terms = contract({"name": "fixed", "min_rate": 19_000}, {"name": "resnet", "min_rate": 8000})
    node("a", gpus=2, noise=0, odd={1: {"speed": 0.8}}, **FIXED)
    node("b", gpus=2, noise=0, **FIXED)
    for host in "ab":
        node(host, gpus=2, noise=0, speed=0.399, **RESNET)
    said = run("fleet", "fleet", terms, status=1).out
    assert re.search(r"^a .* in fixed, 16,000.0 steps/s", said, re.MULTILINE)
    assert re.search(r"^b .* in resnet, 7,980.0 steps/s", said, re.MULTILINE)


WITH_GRAPHS = {"resources": {"cudagraphs": True}}


@pytest.mark.parametrize("release", ["0.2.0", "this"])
def test_a_rate_that_was_saved_without_graphs_is_no_yardstick_for_a_run_with_them(fleet, release):
    nodes(3, gpus=1)
    fleet("--save-baseline=saved.json", status=0)
    content = json.loads(Path("saved.json").read_text())
    (saved,) = content["workloads"]
    if release == "0.2.0":
        saved["software"] = {"ppo_atari": release}
        del saved["measured_with"]
    Path("saved.json").write_text(json.dumps(content))
    nodes(3, gpus=1, run="later", day=1, speed=1.3, **WITH_GRAPHS)
    judged = fleet("--baseline=saved.json")
    assert kinds(judged) == {host: {"no_yardstick"} for host in judged}
    assert "save the baseline again" in judged["node01"]["reasons"][0]["text"]
    assert kinds(fleet("--baseline=saved.json", "--min-rate=1e6"))["node01"] == {"slow"}


@pytest.mark.parametrize("term", ["rate", "min_rate"])
def test_a_written_contract_holds_for_runs_with_graphs(fleet, term):
    nodes(3, gpus=1, name=f"{NAME}-fixed", **WITH_GRAPHS)
    Path("contract.json").write_text(json.dumps({"workloads": [{"name": "fixed", term: 19000}]}))
    assert kinds(fleet("--baseline=contract.json", status=0)) == {}


def test_offers_with_and_without_graphs_compare_and_the_graphs_are_listed(run):
    offers = [node("nvidia", gpus=1, **WITH_GRAPHS), node("amd", gpus=1), node("intel", gpus=1)]
    compared = strict(run("compare", *offers, "--json").out)
    assert compared["differences"]["cudagraphs"] == [True, False, False]
