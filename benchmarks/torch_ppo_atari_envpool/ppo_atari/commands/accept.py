"""`ppo-atari accept`: measure these hosts through Slurm, and then judge all hosts in the folder."""

import shlex
import signal
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

from ppo_atari.analysis.reading.workload_names import (
    OUR_NAME,
    full_name,
    is_selected,
    shipped_file,
    short_name,
)
from ppo_atari.analysis.verdicts.accept_folder import (
    AcceptFolder,
    Call,
    StoredTerms,
)
from ppo_atari.analysis.verdicts.attempts import ACCEPT_LOGS
from ppo_atari.analysis.verdicts.fleet import Terms, refuse_one_floor_for_several
from ppo_atari.cluster import slurm
from ppo_atari.cluster.hosts import read_hosts
from ppo_atari.cluster.jobs import Jobs
from ppo_atari.cluster.scheduling import begin_or_pick_up, measure_and_judge
from ppo_atari.commands.fleet.command import (
    JudgingOptions,
    checked_outputs,
    conclude,
    given_terms,
    terms_from,
)
from ppo_atari.config import Config, command_line
from ppo_atari.config.flags import override
from ppo_atari.envs.game_names import resolve_game
from ppo_atari.errors import Interrupted, Refused
from ppo_atari.launch.workloads import find_workload
from ppo_atari.runtime.stopping import stop_on_signals
from ppo_atari.util.folders import LockedFolder, default_parent, make_folder
from ppo_atari.util.hostlist import HostNames
from ppo_atari.util.text import listed
from ppo_atari.util.validation import Range

_DEFAULT_WORKLOADS = (Path("fixed"), Path("resnet"))


@dataclass(frozen=True, kw_only=True)
class AcceptOptions(JudgingOptions):
    """Measure hosts through Slurm, and judge all hosts in the folder. Other flags go to `train`.

    The folder remembers --baseline, --min-rate, --tolerance and --since. Ctrl-C cancels the jobs.
    If a call ends before its verdict, the same command picks up where it was.
    """

    workloads: tuple[Path, ...] = ()
    """The pack's workloads, or YAML files. Left out: the folder's, else fixed and resnet."""
    repeat: Annotated[int, Range(1, 1000)] = 3
    """Runs of each workload in a job."""
    processes: Annotated[int, Range(1, 256)] | None = None
    """Processes on each host. Left out: one for each GPU that voir lists."""
    base: Path | None = None
    """A folder that all hosts can write, for the runs, logs and verdict. Left out: ./acceptance."""
    sbatch: str | None = None
    """More options for sbatch, in one pair of quotes, such as "--partition=new --time=30"."""


def run(words: Sequence[str]) -> None:
    command_line.show_help_if_asked(AcceptOptions, words, "ppo-atari accept")
    typed: list[str] = []
    options = AcceptOptions(**command_line.read(AcceptOptions, _with_sbatch_attached(words), typed))
    if not options.hosts:
        raise Refused("--hosts is missing: give the hosts to measure, such as 'node[01-64]'")
    hosts = read_hosts(options.hosts)
    sbatch = slurm.sbatch_options(options.sbatch)
    base = (options.base or default_parent("acceptance")).absolute()
    if "\\" in str(base):
        raise Refused(f"--base {base}: Slurm drops a backslash from a log's path; choose another")
    page, sheet = options.html or base / "fleet.html", options.csv or base / "fleet.csv"
    outputs = checked_outputs(replace(options, html=page, csv=sheet))
    slurm.require()
    slurms_names = HostNames(slurm.nodes())
    hosts = list(dict.fromkeys(map(slurms_names.known_as, hosts)))

    with closing(LockedFolder(base, "--base")) as lock, stop_on_signals() as stop:
        folder = AcceptFolder(base)
        given = given_terms(options)
        _add_baseline(folder.record.terms, given)
        commands = _commands(options, typed, folder)
        terms = _updated_terms(folder, given, options, list(commands))
        jobs = Jobs(folder, lock, sbatch, stop)
        jobs.refresh()
        call = Call(hosts, list(commands.values()), list(commands), time.time())
        jobs.check_options(call)

        make_folder(base / ACCEPT_LOGS, "--base")
        call = begin_or_pick_up(folder.record, call)
        jobs.save()
        try:
            fleet = measure_and_judge(folder, jobs, call, terms)
        except Interrupted as interruption:
            if interruption.signal_number == signal.SIGINT:
                jobs.cancel_all()
            raise
        folder.record.unfinished_call = None
        jobs.save()
    note = f"The page is {page}, and the spreadsheet {sheet}."
    conclude(fleet, outputs, options.save_baseline, [note])


def _commands(
    options: AcceptOptions, typed: list[str], folder: AcceptFolder
) -> dict[str, list[str]]:
    """Return `bench`'s words by the name of each workload to run, and add them to the record."""
    record = folder.record
    stored = {words[0]: words for words in record.commands}
    files = list(options.workloads) or record.workload_files
    if not options.workloads:
        of_the_contract = terms_from(record.terms, options.select).workloads_of_the_file()
        for name in of_the_contract:
            file = shipped_file(name)
            if file and name != OUR_NAME:  # The default workload has no name in configs/.
                file = Path(short_name(name))
            if file and file not in files:
                files.append(file)

    commands = {}
    for file in files or _DEFAULT_WORKLOADS:
        words = [f"--config={file}", f"--repeat={options.repeat}", *typed]
        if options.processes:
            words.append(f"--processes={options.processes}")
        name = _checked_workload(file, typed)
        if not is_selected(name, options.select):
            continue
        if _flags_in(stored.get(words[0], words)) != _flags_in(words):
            raise Refused(
                f"--base {folder.path} holds other runs ({shlex.join(stored[words[0]])}): give "
                "the same flags, or choose another folder"
            )
        commands[name] = stored[words[0]] = words
    if not commands:
        raise Refused(f"--select {options.select} is none of the workloads: give it in --workloads")
    record.commands = list(stored.values())
    return commands


def _flags_in(words: list[str]) -> list[str]:
    """Return the words after --config and --repeat, which may not change between calls."""
    return words[2:]


def _checked_workload(file: Path, typed: list[str]) -> str:
    """Return the workload's name. What every job would refuse is refused here."""
    workload = find_workload(file, None)
    config = Config(**override(workload.flags, command_line.read(Config, typed))).with_defaults()
    resolve_game(config.env_id, quiet=True)
    if workload.machines > 1 or config.output_dir or config.resume:
        raise Refused(
            f"{file}: each run needs one node, and a folder of its own: give no workload for "
            "several nodes, no --output-dir and no --resume"
        )
    return full_name(workload.name)


def _add_baseline(stored: StoredTerms, given: StoredTerms) -> None:
    """Store a baseline's workloads. Those of earlier files that it does not name still hold."""
    if given.baseline is None:
        return
    named = {full_name(workload["name"].strip()) for workload in given.baseline["workloads"]}
    earlier = stored.baseline["workloads"] if stored.baseline else []
    kept = [workload for workload in earlier if full_name(workload["name"].strip()) not in named]
    stored.baseline = given.baseline | {"workloads": [*kept, *given.baseline["workloads"]]}
    files = str(stored.baseline_file).split(" and ") if kept else []
    stored.baseline_file = " and ".join(dict.fromkeys([*files, str(given.baseline_file)]))


def _updated_terms(
    folder: AcceptFolder, given: StoredTerms, options: AcceptOptions, to_run: list[str]
) -> Terms:
    """Store the call's other terms, and return all. Any that no node could meet are refused."""
    stored = folder.record.terms
    had_run = {name for job in folder.record.jobs.values() for name in job.workloads}
    left_out = sorted(had_run - set(to_run))
    if given.tolerance is not None:
        if left_out and given.tolerance > terms_from(stored, None).tolerance:
            raise Refused(
                f"--tolerance {given.tolerance:g} would also loosen the terms of "
                f"{listed([short_name(name) for name in left_out])}, which this call does not run: "
                "run all the workloads, or choose another --base"
            )
        stored.tolerance = given.tolerance
    stored.since = given.since or stored.since
    if options.min_rate:
        refuse_one_floor_for_several(to_run, options.min_rate)
        stored.min_rates[to_run[0]] = options.min_rate

    terms = terms_from(stored, options.select)
    known = {*to_run, *had_run}
    lacking = [short_name(name) for name in terms.workloads_of_the_file() if name not in known]
    if lacking:
        raise Refused(
            f"the baseline needs {listed(lacking)}: add that to --workloads, or give --select"
        )

    # The verdict replaces the folder's page, so it must not drop a term that a node has failed.
    contracts = [contract for contract in terms.contracts if contract.stated.name in known]
    with_terms = {*terms.floors, *(contract.stated.name for contract in contracts)}
    if with_terms.intersection(left_out):
        return replace(terms, select=None, contracts=contracts)
    return terms


def _with_sbatch_attached(words: Sequence[str]) -> list[str]:
    """Its value starts with dashes, and would be taken for a flag of ours."""
    remaining = iter(words)
    return [f"{word}={next(remaining, '')}" if word == "--sbatch" else word for word in remaining]
