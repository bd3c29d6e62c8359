"""The make targets, through milabench if there is one, and through .venv if not."""

from __future__ import annotations

import os
import platform
import runpy
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

from installing import (
    PACK,
    Environment,
    InstallError,
    check_platform,
    ignored_variables,
    refuse_a_url,
)

NAME = "torch_ppo_atari_envpool"
BENCH_ONLY_FLAGS = ("--base", "--run-name", "--processes", "--repeat")
WHICH_RATE = (
    "Quote the steps/s of this last report. milabench's train rate is one iteration's, its perf "
    "leaves out the slowest and the fastest, and its score adds up the GPUs."
)
STOP_SIGNALS = runpy.run_path(str(PACK / "ppo_atari" / "errors.py"))["STOP_SIGNALS"]
ROOT = PACK.parents[1] if PACK.parent.name == "benchmarks" else PACK.parent


def call(*command: str | Path, **variables: str) -> int:
    """Run a command to its end, passing stop signals on to it, and return its exit status."""
    process = subprocess.Popen([str(word) for word in command], env={**os.environ, **variables})

    def pass_on(number: int, _frame: object) -> None:
        if number != signal.SIGINT:  # The terminal sends that to the command itself.
            process.send_signal(number)

    for number in STOP_SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, pass_on)
    return process.wait()


def must(what: str, *command: str | Path, **variables: str) -> None:
    """Run a command, and raise an error that names it as `what` if it fails."""
    if call(*command, **variables):
        raise InstallError(f"{what} failed: see above")


def typed_flags() -> list[str]:
    try:
        return shlex.split(os.environ.get("PPO_ATARI_ARGS", ""))
    except ValueError as error:
        raise InstallError(f"ARGS cannot be split into words: {error}") from None


def split_flags(names: tuple[str, ...]) -> tuple[dict[str, str], list[str]]:
    """Split ARGS into the values of these flags, by flag, and all its other words."""
    taken = {}
    others = []
    words = iter(typed_flags())
    for word in words:
        name, equals_sign, value = word.partition("=")
        name = name.replace("_", "-")
        if name in names:
            taken[name] = value if equals_sign else next(words, "")
        else:
            others.append(word)
    return taken, others


def base_folder() -> Path:
    asked = os.environ.get("MILABENCH_BASE")
    if asked:
        return Path(asked).expanduser().absolute()
    try:
        (ROOT / "base").mkdir(exist_ok=True)
        (ROOT / "base" / ".gitignore").write_text("*\n")  # The pack may be in another repository.
    except OSError as error:
        raise InstallError(
            f"{ROOT / 'base'} cannot be written ({error.strerror}): set MILABENCH_BASE"
        ) from None
    return ROOT / "base"


class Alone:
    """The route without milabench: pip installs into .venv, and `ppo-atari bench` runs."""

    description = "Running without milabench, from .venv. MILABENCH=path runs through one."

    def __init__(self) -> None:
        check_platform()
        if not (ROOT / "pyproject.toml").exists() or (ROOT / "milabench").is_dir():
            raise InstallError("the pack alone needs milabench: put it on PATH, or set MILABENCH")
        self.environment = Environment(ROOT / ".venv")

    def install(self, extra: str = "") -> None:
        environment = self.environment
        if not (environment.folder / "pyvenv.cfg").exists():
            must("creating .venv", sys.executable, "-I", "-m", "venv", environment.folder)
        self._refuse_an_unusable_venv()
        for notice in ignored_variables():
            print(notice, flush=True)
        for phase in ("install", "prepare"):
            environment.mark(phase, False)
        project = f"{ROOT}[{extra}]" if extra else str(ROOT)
        for words, variables in environment.pip_steps("-e", project):
            must("pip", environment.python, "-m", "pip", *words, **variables)
        environment.installed()

    def _refuse_an_unusable_venv(self) -> None:
        """It may be the user's own, as uv makes one, so it is neither changed nor deleted."""
        python = self.environment.python
        check = "import sys, pip; sys.exit(sys.version_info < (3, 11))"
        command = [python, "-I", "-c", check]
        if not Path(python).exists() or subprocess.run(command, capture_output=True).returncode:
            raise InstallError(
                f"{self.environment.folder} has no pip, or its Python is gone or older than 3.11: "
                "delete that folder, and run this again"
            )

    def ensure_extra(self, extra: str) -> None:
        if not (self.environment.has("install") and self.environment.has(extra)):
            print(f"Installing the benchmark and its {extra} extra into .venv", flush=True)
            self.install(extra)
            self.environment.mark(extra, True)

    def prepare(self, config: Path) -> None:
        _, training_flags = split_flags(BENCH_ONLY_FLAGS)
        flags = ["--config", str(config), *training_flags]
        must("prepare", self.environment.python, PACK / "prepare.py", *flags)
        self.environment.mark("prepare", True)

    def run(self, config: Path) -> int:
        bench = [self.environment.python, "-m", "ppo_atari", "bench"]
        return call(*bench, "--config", config, "--base", base_folder(), *typed_flags())


class Milabench:
    """The route through milabench.

    milabench exits 0 after most failures, so each phase is judged by what it left behind.
    """

    def __init__(self, executable: str) -> None:
        program = shutil.which(str(Path(executable).expanduser()))
        if not program:
            raise InstallError(
                f"MILABENCH={executable} is not a program: correct it, or set MILABENCH="
            )
        self._executable = program
        self._base = base_folder()
        self.description = f"Running through {program}. MILABENCH= runs without it."
        self.environment = Environment(self._base / "venv" / NAME)
        taken, others = split_flags(("--run-name", "--repeat"))
        os.environ["PPO_ATARI_ARGS"] = shlex.join(others)
        self._repeat = [f"--repeat={taken['--repeat']}"] if "--repeat" in taken else []
        # Nodes that start together on one file system can have the same time and process id.
        unique = f"{platform.node()}.{time.strftime('%Y-%m-%d_%H-%M-%S')}.{os.getpid()}"
        self._name = taken.get("--run-name", unique)
        self._folder = self._base / "runs" / self._name
        if self._folder.name != self._name or self._folder.exists():
            raise InstallError(f"--run-name {self._name!r}: give a new name, without a slash")

    def install(self) -> None:
        self._checked("install", PACK / "dev.yaml")

    def prepare(self, config: Path) -> None:
        self._checked("prepare", config)

    def run(self, config: Path) -> int:
        system = os.environ.get("MILABENCH_SYSTEM")
        if config.stem == "nodes" and not system:
            raise InstallError("name the nodes in a system file: MILABENCH_SYSTEM=system.yaml")
        nodes = ["--system", str(Path(system).expanduser().absolute())] if system else []
        self._phase("run", config, f"--run-name={self._name}", *self._repeat, *nodes)
        print(flush=True)
        report = [self.environment.python, "-m", "ppo_atari", "report", "--short", "--check"]
        status = call(*report, self._folder, PYTHONPATH=str(PACK))
        if status == 0:
            print(f"\n{WHICH_RATE}")
        return status

    def _phase(self, phase: str, config: Path, *more: str) -> None:
        selection = ["--config", str(config), "--select", PACK.name, "--base", str(self._base)]
        call(self._executable, phase, *selection, *more, PPO_ATARI_MAKE="1")

    def _checked(self, phase: str, config: Path) -> None:
        self.environment.mark(phase, False)
        self._phase(phase, config)
        if not self.environment.has(phase):
            raise InstallError(f"milabench {phase} failed: see above")


def export_line(environment: Environment) -> str:
    """Return a shell line that adds the environment to the PATH, last, so it hides no Python."""
    base = shlex.quote(str(base_folder()))
    commands = shlex.quote(str(environment.folder / "bin"))
    return f'export MILABENCH_BASE={base} PATH="$PATH":{commands}'


def main(target: str, *extras: str) -> int:
    if target == "extra":
        Alone().ensure_extra(*extras)
        return 0
    refuse_a_url(Path(os.environ.get("MILABENCH_BASE", "")))
    milabench = os.environ.get("MILABENCH", shutil.which("milabench"))
    route = Milabench(milabench) if milabench else Alone()
    print(route.description, flush=True)
    config = PACK / "configs" / f"{target}.yaml"
    if not config.exists():
        config = PACK / "dev.yaml"
    if target == "install" or not route.environment.has("install"):
        print(f"Installing into {route.environment.folder}", flush=True)
        route.install()
    if target == "install":
        print("\nInstalled. Paste this line to use `ppo-atari` and milabench's own commands:")
        print(export_line(route.environment))
        return 0
    typed = typed_flags()
    if "--help" in typed or "-h" in typed:
        return call(route.environment.python, PACK / "main.py", "--help")
    if target == "prepare":
        route.prepare(config)
        return 0
    # Flags are tried first, or a mistyped one would stay among milabench's runs as a failure.
    if not route.environment.has("prepare") or (milabench and typed):
        route.prepare(config)
    return route.run(config)


if __name__ == "__main__":
    try:
        sys.exit(main(*sys.argv[1:]))
    except (InstallError, OSError) as error:
        sys.exit(f"error: {error}")
