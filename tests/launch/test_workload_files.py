import os
from pathlib import Path

import pytest

from ppo_atari.errors import Refused
from ppo_atari.launch.workloads import find_workload, read_workload
from ppo_atari.util.folders import PACK

ENTRY = (PACK / "dev.yaml").read_text()


@pytest.mark.parametrize(
    "saved",
    [
        ENTRY.replace("\n", "\r\n").encode(),
        ENTRY.encode("utf-8-sig"),
        ENTRY.encode("utf-16"),
        ENTRY.replace(": 33", ': "33"').replace(": 1.0", ": '1.0'").encode(),
    ],
    ids=["CRLF", "byte-order mark", "UTF-16", "quoted numbers"],
)
def test_yaml_saved_another_way_reads_as_the_clean_file(saved):
    Path("a.yaml").write_bytes(saved)
    assert read_workload(Path("a.yaml")) == read_workload(PACK / "dev.yaml")


BAD_YAML = {
    "not valid YAML": ENTRY + "  [",
    "'--prob' is not a flag": ENTRY.replace("--probe", "--prob"),
    "write null": ENTRY.replace("--probe: true", "--probe: false"),
    "'skipp', which would be ignored: try skip": ENTRY + "  voir: {options: {skipp: 1}}",
    "'--env-id', which would be ignored: indent it under argv": ENTRY.replace("    --", "  --"),
    "'args', which would be ignored: try argv": ENTRY.replace("argv:", "args:"),
    "'stop', which would be ignored: put it under options": ENTRY + "  voir: {stop: 5}",
    "'methods', which would be ignored": ENTRY.replace("method:", "methods:"),
    "'matrix', which would be ignored": ENTRY + "  matrix: {seed: [1, 2]}",
    "the plan has n: 2": ENTRY.replace("per_gpu", "njobs\n    n: 2"),
    "'argv' is given twice": ENTRY + "  argv: {--seed: 2}",
    "'--probe' is given twice": ENTRY + "    --probe: null",
    "'--seed' has no value": ENTRY + "    --seed:",
    "'--sead' is not a flag": ENTRY + "    --sead: null",
    "'argv' is outside any entry": ENTRY.replace("  argv:", "argv:"),
    "'--seed' is outside any entry": ENTRY + "--seed: 2",
    "holds the mapping": ENTRY + "    --exp-name:\n      --seed: 2",
    "has enabled: 'nope'": ENTRY.replace("enabled: true", "enabled: nope"),
    "num_machines is 0": ENTRY + "  num_machines: 0",
    "only milabench can fill in ${.name}": ENTRY + "    --exp-name: ${.name}",
    "stop is 'many'": ENTRY + "  voir: {options: {stop: many}}",
    "weight is True": ENTRY.replace("weight: 1.0", "weight: true"),
    "plan is 'njobs': give a mapping": ENTRY.replace("plan:\n    method: per_gpu", "plan: njobs"),
    "cannot be put together": ENTRY + "'*': {plan: [njobs]}",
    "holds no milabench entry": "",
    "includes itself": "include: [a.yaml]",
    "nested more than 50": "[" * 10_000,
    "the limit is 1,000,000": "#" * 2_000_000,
    "more than 100,000 values": "a0: &a0 [1]\n"
    + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40)),
}


@pytest.mark.parametrize("cause", [*BAD_YAML, "No such file"])
def test_a_bad_config_names_the_file_and_the_cause(refused, cause):
    if cause in BAD_YAML:
        Path("a.yaml").write_text(BAD_YAML[cause])
    line = refused("bench", "--config", "a.yaml")
    assert "a.yaml" in line
    assert cause in line


def test_a_pipe_is_not_waited_for(refused):
    os.mkfifo("pipe")
    assert "is not a file" in refused("bench", "--config", "pipe")


def read_with(lines):
    Path("a.yaml").write_text(ENTRY + lines)
    return read_workload(Path("a.yaml"), "torch_ppo_atari_envpool")


def test_milabenchs_own_keys_and_other_packs_entries_are_none_of_our_business():
    more = "  url: x\n  pip: {args: [--pre]}\n  requires_capabilities: []\n"
    other = "other:\n  client: {argv: {--a: }}\n  weight: 1\n  weight: 2"
    assert read_with(more + other) == read_workload(PACK / "dev.yaml")


def test_included_and_inherited_entries_are_merged_key_by_key():
    Path("base.yaml").write_text(ENTRY + "  voir: {options: {stop: 1e1, dash: 'no'}}\n  env:")
    Path("a.yaml").write_text("""
include: [base.yaml]
torch_ppo_atari_envpool: {enabled: false, argv: {--seed: 2, --gamma: 0.5}}
ours:
  inherits: torch_ppo_atari_envpool
  enabled: true
  _note: anything
  argv: {--seed: 3, --probe: null, --exp-name: 2026-06-01}
  env: {OMP_NUM_THREADS: 1}
'*': {voir: {options: {skip: 1}}}
""")
    workload, expected = read_workload(Path("a.yaml")), read_workload(PACK / "dev.yaml").flags
    del expected["probe"]
    changes = {"seed": 3, "gamma": 0.5, "exp_name": "2026-06-01", "warmup_iterations": 1}
    assert (workload.name, workload.flags) == ("ours", expected | changes)
    assert (workload.voir.stop, workload.variables) == (10, {"OMP_NUM_THREADS": "1"})


@pytest.mark.parametrize(
    ("inherited", "later"), [("{--gamma: 0.5}", "[--seed=2]"), ("[--gamma=0.5]", "{--seed: 2}")]
)
def test_an_argv_of_the_other_form_replaces_the_inherited_one(inherited, later):
    text = f"_base: {{argv: {inherited}}}\nours: {{inherits: _base, argv: {later}}}"
    Path("a.yaml").write_text(text)
    assert read_workload(Path("a.yaml")).flags == {"seed": 2}


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ("auto({cpu_per_gpu}, 8)", 8),
        ("auto({n_worker}, 0x10)", 16),
        ("auto_batch(16)", 16),
        ("{cpu_per_gpu}", 48),
        ("{n_worker}", 16),
        ("expr({cpu_count} // 4 + 2 ** 3)", 20),
        ("expr(max(2, {gpu_count}) * auto_batch(3))", 6),
    ],
)
def test_milabenchs_expressions_give_its_default_results(monkeypatch, written, expected):
    monkeypatch.setattr(os, "cpu_count", lambda: 48)
    assert read_with(f"    --num-envs: '{written}'").flags["num_envs"] == expected
    assert read_with(f"    --: ['--num-envs={written}']").flags["num_envs"] == expected


@pytest.mark.parametrize(
    "written",
    ["auto(8)", "auto({cpus}, 8)", "expr(1 / 0)", "expr(9 ** 9 ** 9)", 'expr(open("ran", "w"))'],
)
def test_other_expressions_are_refused_and_never_run(written):
    with pytest.raises(Refused, match="cannot be worked out"):
        read_with(f"    --num-envs: '{written}'")
    assert not Path("ran").exists()


@pytest.mark.parametrize("name", ["dev", "fixed", "resnet", "impala", "gpus", "nodes"])
def test_the_suites_entries_are_the_packs_own_workloads(name):
    own = find_workload(None if name == "dev" else Path(name), None)
    in_suite = read_workload(PACK / "suite.yaml", own.name + "-single" * (name == "dev"))
    assert (in_suite.flags, in_suite.per_gpu, in_suite.machines) == (
        own.flags,
        own.per_gpu,
        own.machines,
    )
