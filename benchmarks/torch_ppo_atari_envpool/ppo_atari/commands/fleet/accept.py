"""`ppo-atari accept`: `bench` on every host through Slurm, and then `fleet`.

A job is known by its name, HOST.N, and by its log. So the same command finds its jobs again,
however the last one ended.
"""

import shlex
import signal
import sys
import time
import uuid
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated

from ppo_atari.bench.workloads import find_workload
from ppo_atari.commands.fleet import slurm
from ppo_atari.commands.fleet.command import JudgingOptions, checked_outputs, conclude, read_terms
from ppo_atari.commands.fleet.hosts import read_hosts
from ppo_atari.config import Config, command_line
from ppo_atari.config.flags import override
from ppo_atari.envs.atari import resolve_game
from ppo_atari.errors import Interrupted, Refused, RunFailed
from ppo_atari.measurements.loading import load
from ppo_atari.results.records import SCHEMA
from ppo_atari.runtime.stopping import StopRequest, stop_on_signals
from ppo_atari.util.files import LockedFolder, default_parent, json_bytes, make_folder, read_record
from ppo_atari.util.hostlist import HostNames, for_slurm
from ppo_atari.util.records import Range, to_json
from ppo_atari.util.text import ProgressBar, counted
from ppo_atari.verdicts.attempts import attempts_in
from ppo_atari.verdicts.fleet import Fleet, Terms
from ppo_atari.verdicts.policy import Finding, Kind, Verdict

STATE_FILE = "accept.json"
WITHDRAWN = "WITHDRAWN"  # In place of Slurm's state: we cancelled the job, or it never started.
TIME_LIMIT = "2:00:00"
_LAST_WORDS = "The job's status is"
_NOT_FOR_SBATCH = (
    *("--array", "-a", "--clusters", "-M", "--wait", "-W", "--wrap", "--test-only"),
    *("--help", "-h", "--usage", "--version", "-V"),
)
_LOG_LINES = 3
_LONGEST_POLL, _MOST_MISSED_POLLS = 15.0, 20


@dataclass(frozen=True, kw_only=True)
class AcceptOptions(JudgingOptions):
    """Run workloads on every host through Slurm, and judge them. Other flags go to `train`.

    Ctrl-C cancels its jobs. After any other ending, the same command picks up where it was.
    """

    workloads: tuple[Path, ...] = (Path("fixed"), Path("resnet"))
    """Names of the pack's workloads, or YAML files."""
    repeat: Annotated[int, Range(1, 1000)] = 3
    """Runs of each workload in a job."""
    processes: Annotated[int, Range(1, 256)] | None = None
    """Processes on each host. Left out: one for each GPU that voir lists."""
    base: Path | None = None
    """A folder that all hosts can write, for the runs, logs and verdict. Left out: ./acceptance."""
    sbatch: str | None = None
    """More options for sbatch, in one pair of quotes, such as "--partition=new --time=30"."""


@dataclass
class _State:
    commands: list[list[str]]
    """`bench`'s words for each workload."""
    token: str = field(default_factory=lambda: uuid.uuid4().hex[:8])
    endings: dict[str, str] = field(default_factory=dict)
    """By job, since Slurm soon forgets."""


def run(words: Sequence[str]) -> None:
    command_line.show_help_if_asked(AcceptOptions, words, "ppo-atari accept")
    typed: list[str] = []
    options = AcceptOptions(**command_line.read(AcceptOptions, _with_sbatch_attached(words), typed))
    if not options.hosts:
        raise Refused("--hosts is missing: give the hosts to accept, such as 'node[01-64]'")
    commands = [_bench_words(workload, options.repeat, typed) for workload in options.workloads]
    if options.processes:
        commands = [[*words, f"--processes={options.processes}"] for words in commands]
    base = (options.base or default_parent("acceptance")).absolute()
    if "\\" in str(base):
        raise Refused(f"--base {base}: Slurm drops a backslash from a log's path; choose another")
    page, sheet = options.html or base / "fleet.html", options.csv or base / "fleet.csv"
    outputs = checked_outputs(replace(options, html=page, csv=sheet))
    hosts, terms = read_hosts(options.hosts), read_terms(options)
    sbatch = _sbatch_options(options.sbatch)
    slurm.require()
    with closing(LockedFolder(base, "--base")) as folder, stop_on_signals() as stop:
        acceptance = _Acceptance(folder, commands, sbatch, hosts, terms, stop)
        try:
            fleet = acceptance.carry_out()
        except Interrupted as interruption:
            if interruption.signal_number == signal.SIGINT:
                acceptance.withdraw()
            raise
    notes = [*acceptance.notes, f"The page is {page}, and the spreadsheet {sheet}."]
    conclude(fleet, outputs, options.save_baseline, notes)


def _with_sbatch_attached(words: Sequence[str]) -> list[str]:
    """Its value starts with dashes, and would be taken for a flag of ours."""
    left = iter(words)
    return [f"{word}={next(left, '')}" if word == "--sbatch" else word for word in left]


def _sbatch_options(text: str | None) -> list[str]:
    try:
        own = shlex.split(text or "")
    except ValueError as error:
        raise Refused(f"--sbatch {text!r} cannot be split into words: {error}") from None
    for word in own:
        # sbatch takes any start of a long option, and a short one's value may follow at once.
        name = word.partition("=")[0] if word.startswith("--") else word[:2]
        if name[1:] and any(refused.startswith(name) for refused in _NOT_FOR_SBATCH):
            raise Refused(
                f"--sbatch {word}: accept submits and follows one job for each host; drop it"
            )
    all_memory = [] if any(word.startswith("--mem") for word in own) else ["--mem=0"]
    return [f"--time={TIME_LIMIT}", *all_memory, *own]


def _bench_words(workload: Path, repeat: int, typed: list[str]) -> list[str]:
    """What every job would refuse is refused here."""
    found = find_workload(workload, None)
    config = Config(**override(found.flags, command_line.read(Config, typed)))
    resolve_game(config.env_id, quiet=True)
    if found.machines > 1 or config.output_dir or config.resume:
        raise Refused(
            f"{workload}: each run needs one node, and a folder of its own: give no workload for "
            "several nodes, no --output-dir and no --resume"
        )
    return [f"--config={workload}", f"--repeat={repeat}", *typed]


class _Acceptance:
    def __init__(
        self,
        folder: LockedFolder,
        commands: list[list[str]],
        sbatch: list[str],
        hosts: list[str],
        terms: Terms,
        stop: StopRequest,
    ) -> None:
        self._folder, self._sbatch, self._stop = folder, sbatch, stop
        self._hosts, self._terms = hosts, terms
        self.notes: list[str] = []
        self._logs, file = folder.path / "logs", folder.path / STATE_FILE
        self._state = read_record(file, _State, SCHEMA) if file.exists() else _State(commands)
        if self._state.commands != commands:
            had = "; ".join(map(shlex.join, self._state.commands))
            raise Refused(f"--base {folder.path} holds other runs ({had}): choose another folder")
        self._prefix = f"ppo-atari.{self._state.token}."
        self._active: dict[str, slurm.Job] = {}
        self._unavailable: dict[str, str] = {}
        self._slurm_names: dict[str, str] = {}

    def carry_out(self) -> Fleet:
        make_folder(self._logs, "--base")
        self._refresh()
        was_over = not self._active
        fresh = self._round([host for host in self._hosts if not self._jobs_of(host)])
        fleet = self._judge()
        # Another run cannot give a fleet that is too small its yardstick.
        doubtful = {
            node.machine.host
            for node in fleet.nodes
            if node.verdict == Verdict.INCONCLUSIVE
            and any(
                x.kind != Kind.NO_YARDSTICK and x.verdict != Verdict.PASS for x in node.findings
            )
        }
        again = [x for x in self._hosts if x in doubtful and len(self._jobs_of(x)) == 1]
        if self._round(again):
            return self._judge()
        if was_over and not fresh and self._state.endings:
            text = (
                f"No job was submitted: these are the runs that {self._folder.path} already held."
            )
            self.notes.append(f"{text} To measure again, give another --base.")
        return fleet

    def withdraw(self) -> None:
        self._refresh()
        self._withdraw(list(self._active))

    def _round(self, hosts: Sequence[str]) -> bool:
        """Submits a job for each that can run one, and waits for all. Says if it submitted any."""
        jobs = [self._next_job(host) for host in hosts if host not in self._unavailable]
        for host in set(hosts) & set(self._unavailable):
            print(f"{host} is left out: {self._unavailable[host]}", file=sys.stderr)
        for name in jobs:  # All are tried first, so that a refusal leaves no job behind.
            self._stop.check()
            try:
                self._submit(name, "--test-only")
            except RunFailed as refusal:
                raise Refused(f"for {_host_of(name)}, {refusal}: correct --sbatch") from None
        self._save()
        for name in jobs:
            self._stop.check()
            self._submit(name)
        self._wait()
        return bool(jobs)

    def _submit(self, name: str, *more: str) -> None:
        own = [
            *("--exclusive", "--nodes=1", "--ntasks=1", "--no-requeue"),
            f"--nodelist={self._slurm_names[_host_of(name)]}",
            f"--job-name={self._prefix}{name}",
            "--output=" + str(self._logs / f"{name}.log").replace("%", "%%"),
        ]
        bench = [sys.executable, "-m", "ppo_atari", "bench", f"--base={self._folder.path}"]
        runs = (
            shlex.join([*bench, f"--run-name={name}.{number}", *words]) + " || status=$?"
            for number, words in enumerate(self._state.commands, start=1)
        )
        # With a trap, the shell outlives a signal until `bench` has stored what it measured.
        lines = ["#!/bin/sh", "trap 'exit 143' TERM", "status=0", *runs]
        ending = [f'echo "{_LAST_WORDS} $status"', "exit $status", ""]
        slurm.submit([*self._sbatch, *own, *more], "\n".join([*lines, *ending]))

    def _wait(self) -> None:
        self._refresh()
        total, started, missed = len(self._active), time.monotonic(), 0
        with closing(ProgressBar("job", total, sys.stderr)) as bar:
            shown = None
            while self._active:
                if (note := self._progress()) != shown:
                    bar.show(total - len(self._active), shown := note, always=True)
                wake = time.monotonic() + min(
                    _LONGEST_POLL, 0.5 + (time.monotonic() - started) / 20
                )
                while time.monotonic() < wake:
                    time.sleep(0.1)
                    self._stop.check()
                try:
                    self._refresh()
                    missed = 0
                except RunFailed:  # A busy controller times out now and then.
                    if (missed := missed + 1) > _MOST_MISSED_POLLS:
                        raise

    def _progress(self) -> str:
        waiting = {name: job for name, job in self._active.items() if job.state == "PENDING"}
        note = f"{len(self._active) - len(waiting)} running"
        reasons = ", ".join(sorted({job.reason for job in waiting.values()}))
        return (
            f"{note}, {for_slurm(map(_host_of, waiting))} waiting ({reasons})" if waiting else note
        )

    def _refresh(self) -> None:
        nodes, jobs, endings = slurm.nodes(), slurm.jobs(self._prefix), self._state.endings
        names = HostNames(nodes)
        self._slurm_names = {host: names.known_as(host) for host in self._hosts}
        self._unavailable = {
            host: f"Slurm has it as {nodes[name]}" if name in nodes else "Slurm knows no such node"
            for host, name in self._slurm_names.items()
            if nodes.get(name, True)
        }
        before = dict(endings)
        for name, job in jobs.items():
            if job.has_ended:
                never_ran = job.state == "CANCELLED" and not (self._logs / f"{name}.log").exists()
                endings.setdefault(name, WITHDRAWN if never_ran else job.state)
        for name in {log.stem for log in self._logs.glob("*.log")} - {*jobs, *endings}:
            succeeded = self._end_of_log(name).endswith(f"{_LAST_WORDS} 0")
            endings[name] = "COMPLETED" if succeeded else "FAILED"
        self._active = {name: job for name, job in jobs.items() if name not in endings}
        if endings != before:
            self._save()
        pending = (name for name, job in self._active.items() if job.state == "PENDING")
        self._withdraw([name for name in pending if _host_of(name) in self._unavailable])

    def _withdraw(self, names: Sequence[str]) -> None:
        if names:
            slurm.cancel([self._active.pop(name).id for name in names])
            self._state.endings |= dict.fromkeys(names, WITHDRAWN)
            self._save()
            print(f"Cancelled {counted(len(names), 'job')}.", file=sys.stderr)

    def _jobs_of(self, host: str) -> list[str]:
        """Those that count, which a withdrawn one does not."""
        names = (name for name in (*self._state.endings, *self._active) if _host_of(name) == host)
        return [name for name in names if self._state.endings.get(name) != WITHDRAWN]

    def _next_job(self, host: str) -> str:
        return (
            f"{host}.{1 + sum(_host_of(x) == host for x in (*self._state.endings, *self._active))}"
        )

    def _judge(self) -> Fleet:
        known: dict[str, list[Finding]] = {}
        for host in self._hosts:
            if not (jobs := self._jobs_of(host)):
                kind = Kind.MISSING_NODE if host in self._unavailable else Kind.INTERRUPTED
                cancelled = "its job was cancelled: the same command submits another"
                known[host] = [Finding(kind, self._unavailable.get(host, cancelled))]
            for name in (name for name in jobs if self._state.endings[name] != "COMPLETED"):
                text = f"its job ended as {self._state.endings[name]}, and logs/{name}.log ends: "
                known.setdefault(host, []).append(
                    Finding(Kind.FAILED, text + self._end_of_log(name))
                )
        runs = self._folder.path / "runs"
        rows = load([runs], self._terms.select) if any(runs.glob("*/*.data")) else []
        fleet = Fleet(attempts_in(rows), self._terms, self._hosts)
        for node in fleet.nodes:
            if node.machine.label in known and not node.assessments:
                node.findings.clear()
            node.findings.extend(known.get(node.machine.label, []))
        return fleet

    def _end_of_log(self, name: str) -> str:
        with suppress(OSError):
            lines = (self._logs / f"{name}.log").read_text(errors="replace").splitlines()
            return " / ".join([line.strip() for line in lines if line.strip()][-_LOG_LINES:])
        return "(there is no log: can the node write to --base?)"

    def _save(self) -> None:
        self._folder.write(STATE_FILE, json_bytes({"schema": SCHEMA} | to_json(self._state)))


def _host_of(job: str) -> str:
    return job.rpartition(".")[0]
