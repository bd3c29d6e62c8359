"""What follows from a milabench entry. benchfile.py calls this, and tests need no milabench."""

from __future__ import annotations

import functools
import json
import os
import re
import runpy
import shlex
import subprocess
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

PACK = Path(__file__).absolute().parents[1]
# By its path, because milabench's interpreter does not have our package's dependencies.
protocol = runpy.run_path(str(PACK / "ppo_atari/config/launch_protocol.py"))

Entry = Mapping[str, Any]
Option = Callable[..., Any]
"""milabench's `option(name, type, default)`: a setting from its variable or the system file."""

OWN_GROUP = "torch_ppo_atari_envpool"
STARTED_BY_MAKE = "PPO_ATARI_MAKE"
_MILABENCHS_DEFAULTS = {"cpu.max": 16, "cpu.min": 2}
_FOR_EVERY_NODE = ("NCCL_", "TORCH_NCCL_", "RCCL_", "GLOO_", "MILABENCH_CPU_")


def spare_other_processes(commands: Any) -> None:
    """Stop milabench from killing whatever else uses a GPU, as it does around each command.

    It wraps our plan in one of its own, so the switch is reached where all commands are executed.
    Other packs' commands keep it, unless one of our make targets has started them.
    """
    execute = commands.execute_command

    @functools.wraps(execute)
    def sparing(command: Any, *arguments: Any, **options: Any) -> Any:
        is_ours = any(getattr(pack, "spares_other_processes", False) for pack in command.packs())
        if is_ours or STARTED_BY_MAKE in os.environ:
            options["with_gpu_warden"] = False
        return execute(command, *arguments, **options)

    if not hasattr(execute, "__wrapped__"):  # milabench makes a pack for each entry and each GPU.
        commands.execute_command = sparing


def has_own_environment(entry: Entry) -> bool:
    """Tell whether the entry has an unpinned virtual environment that no other pack shares.

    We install into such a one, with pip and the tested versions. milabench installs into any other.
    """
    group = entry["install_group"]
    venv_name = Path(entry["dirs"]["venv"]).name
    is_unshared = venv_name == group and group in (OWN_GROUP, entry["name"])
    return bool(is_unshared and entry["install_variant"] == "unpinned")


def site_pip_arguments(entry: Entry, option: Option, constraints_file: Path) -> list[str]:
    """Return pip's arguments from `pip.args` and the entry's `pip:`, writing any constraints."""
    site = entry.get("pip", {})
    arguments = [word for word in option("pip.args", str, "").split(",") if word]
    for line in site.get("args", []):
        arguments += line.split()
    if site.get("constraints"):
        constraints_file.parent.mkdir(exist_ok=True)
        constraints_file.write_text("\n".join(site["constraints"]))
        arguments += ["-c", str(constraints_file)]
    return arguments


def install_warnings(entry: Entry, option: Option) -> Iterator[str]:
    if not has_own_environment(entry):
        if os.environ.get("PPO_ATARI_TORCH"):
            yield "PPO_ATARI_TORCH applies only to the pack's own environment, unpinned"
    elif option("use_uv", int):
        yield "use_uv does not apply: the pack installs its own unpinned environment with pip"


def run_warnings(entry: Entry, option: Option, argv: str, gpus: Sequence[Entry]) -> Iterator[str]:
    """Yield a warning for each of milabench's settings that has no effect on this benchmark."""
    if option("cpu.enabled", bool) and "auto(" not in argv:
        yield "cpu.enabled changes nothing: the env count follows the CPU budget"
    for name in ("cpu.n_workers", "cpu.max", "cpu.min"):
        is_set = option(name, int) not in (None, _MILABENCHS_DEFAULTS.get(name))
        if is_set and "n_worker" not in argv:
            yield f"{name} does not apply: give cpu.total_count, or --cpus"
    if option("sizer.auto", int) and "auto_batch(" not in argv:
        yield "the sizer does not apply: this workload has no auto_batch(...)"
    voir = entry.get("voir") or {}
    voir_options = voir.get("options") or {}
    if voir_options.get("interval", "1s") != "1s":
        yield "voir's interval does not apply: each iteration gives a rate of its own"
    if any(os.environ.get(gpu.get("selection_variable", "")) == "" for gpu in gpus):
        yield f"{gpus[0]['selection_variable']} is empty, but milabench uses every GPU anyway"
    if gpus and os.environ.get("HIP_VISIBLE_DEVICES"):
        yield "milabench does not read HIP_VISIBLE_DEVICES: choose with ROCR_VISIBLE_DEVICES"
    if entry["plan"]["method"] != "njobs":
        if entry.get("num_machines", 1) > 1:
            yield "num_machines does not apply to the per_gpu plan, which runs on one node"
    elif option("torchrun.backend", str) not in (None, "c10d", "static"):
        yield "torchrun.backend does not apply: the ranks meet at the first node"


def typed_words() -> list[str]:
    """Return the flags of `make ARGS=...`, to follow the entry's on the command line."""
    return [_literal(word) for word in _typed_flags()]


def named_for_its_flags(entry: Entry, entry_flags: Sequence[str], has_gpus: bool) -> dict[str, Any]:
    """Return the entry, renamed and without weight if `make ARGS=...` or an edit changed it."""
    launcher = protocol["LauncherInfo"](
        gpu_assigned=has_gpus, typed_flags=_typed_flags(), workload_flags=list(entry_flags)
    )
    answer = subprocess.run(
        [_python(entry), "-m", "ppo_atari.launch.changes"],
        cwd=PACK,
        env=os.environ | launcher.as_variables(),
        capture_output=True,
        check=False,
    )
    if answer.returncode == 0:
        changes = json.loads(answer.stdout)
    else:
        # The flags were refused, so the run will fail. That must not count against the workload.
        changes = {"refused": launcher.typed_flags}
    if not changes:
        return dict(entry)
    return {**entry, "name": protocol["changed_name"](entry["name"], changes), "weight": 0.0}


def _python(entry: Entry) -> str:
    return str(Path(entry["dirs"]["venv"], "bin", "python").absolute())


def _typed_flags() -> list[str]:
    return shlex.split(os.environ.get("PPO_ATARI_ARGS", ""))


def _literal(word: str) -> str:
    """Escape a word for milabench, which fills in braces and evaluates auto... and expr..."""
    prefix = ""
    value = word
    if "=" in word:
        name, value = word.split("=", 1)
        prefix = f"{name}="
    if value.startswith(("auto", "expr")):
        value = f"expr({value!r})"
    return (prefix + value).replace("{", "{{").replace("}", "}}")


def launch_variables(
    entry: Entry,
    option: Option,
    entry_flags: Sequence[str],
    gpus: Sequence[Entry],
    run_folder: Path | None,
) -> dict[str, str]:
    """Return the variables that inform our process. `run_folder` is None outside phase `run`."""
    launcher: dict[str, Any] = {
        "name": protocol["MILABENCH"],
        "starts_ranks": entry["plan"]["method"] == "njobs",
        "gpu_assigned": bool(gpus),
        "listed_gpus": len(gpus),
        "slurm_gpus": protocol["slurm_gpus"](os.environ),
        "devices": [str(gpu["device"]) for gpu in gpus],
        "caller_dir": str(Path.cwd()),
        "typed_flags": _typed_flags(),
        "workload_flags": list(entry_flags),
    }
    if run_folder is not None:
        entry_name, *tags = entry["tag"]
        repeats = [tag for tag in tags if re.fullmatch(r"R\d+", tag)]
        output = Path(run_folder, ".".join([entry_name, *repeats])).absolute()
        launcher["output_dir"] = str(output)
        launcher["warnings"] = list(run_warnings(entry, option, " ".join(entry_flags), gpus))
        names = entry.get("env") or ()
        launcher["variables"] = [name for name in names if not protocol["selects_a_device"](name)]
        if "device" in entry or entry.get("num_machines", 1) == 1:
            launcher["launcher_pid"] = os.getpid()
        if "device" in entry:
            launcher["device"] = str(entry["device"])
            launcher["meeting"] = str(output / f".meeting.{os.getpid()}")
    variables = dict(protocol["LauncherInfo"](**launcher).as_variables())
    for name in ("total_count", "reserved_cores"):
        count = option(f"cpu.{name}", int)
        if count:
            variables[f"MILABENCH_CPU_{name.upper()}"] = str(count)
    return variables


def own_gpu(entry: Entry, gpus: Sequence[Entry]) -> dict[str, str]:
    """Return the variable that gives a process its GPU. milabench's own has NVML's number."""
    for gpu in gpus:
        is_cuda = gpu.get("selection_variable") == "CUDA_VISIBLE_DEVICES"
        if is_cuda and gpu["device"] == entry.get("device"):
            return dict(protocol["only_these"]([gpu], os.environ))
    return {}


def missing_install(entry: Entry) -> str | None:
    """Return what to tell a user who runs the benchmark where it has not been installed."""
    venv = Path(entry["dirs"]["venv"]).absolute()
    if (venv / "bin" / "voir").exists():
        return None
    return (
        f"error: {entry['name']} is not installed in {venv}: run `make install` with the same "
        "MILABENCH_BASE, or `milabench install` with the same --base"
    )


def torchrun(entry: Entry, option: Option, addresses: Sequence[str], node_rank: int) -> list[str]:
    """Return the torchrun words for one of the nodes at these addresses, with a rank per GPU."""
    rendezvous = protocol["ONE_NODE"]
    if len(addresses) > 1:
        port = option("torchrun.port", int, 29400)
        rendezvous = [f"--nnodes={len(addresses)}", f"--node-rank={node_rank}"]
        rendezvous += [f"--master-addr={addresses[0]}", f"--master-port={port}"]
        rendezvous.append("--rdzv-backend=static")
    ranks = max(1, len(entry.get("devices", [])))
    return list(protocol["torchrun"](_python(entry), ranks, rendezvous))


def self_contained(
    command: Sequence[object],
    entry: Entry,
    launcher_variables: Mapping[str, str],
    is_over_ssh: bool,
) -> list[str]:
    """Return the command with its directory and its variables, since ssh carries neither.

    milabench logs the command, so it reads any variable that may be a secret from `standard_input`.
    """
    variables = {"DATA_FD": "1", "PYTHONUNBUFFERED": "1", **launcher_variables}
    settings = [f"{name}={value}" for name, value in variables.items()]
    reader = ["sh", "-c", 'eval "$(cat)" && exec "$@"', "sh"]
    words = ["env", "-C", str(entry["definition"]), *settings, *reader]
    words += [str(word) for word in command]
    if is_over_ssh:  # A shell on the other node reads them.
        words = [shlex.quote(word) for word in words]
    return [_literal(word) for word in words]


def standard_input(entry: Entry) -> int:
    """Return the descriptor of a pipe that holds the user's variables as shell commands.

    milabench closes it, with all others that were opened during a run.
    """
    variables = {
        name: text for name, text in os.environ.items() if name.startswith(_FOR_EVERY_NODE)
    }
    reading, writing = os.pipe()
    with os.fdopen(writing, "w") as pipe:
        for name, value in (variables | (entry.get("env") or {})).items():
            print("export", shlex.quote(f"{name}={value}"), file=pipe)
    return reading
