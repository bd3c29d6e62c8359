"""What both install routes share. It runs before anything is installed, also on an old Python."""

from __future__ import annotations

import hashlib
import os
import platform
import re
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

PACK = Path(__file__).resolve().parents[1]
TORCH_VARIABLE = "PPO_ATARI_TORCH"

_MACHINES = ("x86_64", "aarch64")
_OLDEST_PYTHON = (3, 11)
_OLDEST_GLIBC = (2, 28)

# A module or a vendor's image sets these for its own Python. With them, pip would count packages
# outside our environment as installed, put ours elsewhere, or hold them to the image's versions.
# An index and a wheelhouse still apply.
_IGNORED = (
    *("PYTHONPATH", "PYTHONHOME", "PIP_USER", "PIP_TARGET", "PIP_PREFIX", "PIP_ROOT"),
    *("PIP_CONSTRAINT", "PIP_NO_DEPS"),
)
# Python and pip take an empty value for none. pip.conf can ask for a user install too.
_CLEAN = {**dict.fromkeys(_IGNORED, ""), "PIP_USER": "0"}


class InstallError(Exception):
    pass


def check_platform() -> None:
    if sys.version_info < _OLDEST_PYTHON:
        raise InstallError(
            f"Python 3.11 or later is needed, and this is {platform.python_version()}, for which "
            "envpool is too old: use `make PYTHON=python3.12`, or a milabench on a newer Python"
        )
    library, version = platform.libc_ver()
    has_glibc = library == "glibc" and tuple(map(int, version.split(".")[:2])) >= _OLDEST_GLIBC
    if platform.system() != "Linux" or platform.machine() not in _MACHINES or not has_glibc:
        raise InstallError(
            "the benchmark needs envpool's wheels for Linux on x86-64 or aarch64 with glibc 2.28 "
            f"or later, and this is {platform.platform()}: use such a machine or container"
        )


def ignored_variables() -> list[str]:
    """Return a notice of the user's variables that the install ignores, if any is set."""
    names = [name for name in _IGNORED if os.environ.get(name)]
    return [f"The install ignores {', '.join(names)}."] if names else []


def refuse_a_url(folder: Path) -> None:
    """Refuse gs://bucket and its like, which become a local folder with the name `gs:`."""
    for part in folder.parts:
        if re.fullmatch(r"[A-Za-z][A-Za-z0-9+.-]+:", part):
            raise InstallError(f"MILABENCH_BASE is a URL, {part}//...: give a local folder")


class PipStep(NamedTuple):
    words: list[str]
    """Arguments for `python -m pip`."""
    variables: dict[str, str]


def _choice_of_torch(text: str) -> tuple[str, str | None]:
    """Read a choice of torch, and return the text to remember it by, and its index URL if any.

    A URL may hold a token, so the text has only a digest of it, as in "2.11.0 from 0123456789ab".
    """
    pattern = r"(\d[\w.+*]*)?\s*(?:((?:https?|file)://\S+)|from [0-9a-f]{12})?"
    choice = re.fullmatch(pattern, text.strip())
    if not choice:
        raise InstallError(f"{TORCH_VARIABLE}: give a torch version, an index URL, or both")
    version, index = choice.groups()
    if not index:
        return text.strip(), None
    place = re.sub(r"//[^/]*@|\?.*", "", index)  # A new password does not make it another index.
    digest = hashlib.sha256(place.encode()).hexdigest()[:12]
    return f"{version or _tested_torch()} from {digest}", index


def _tested_torch() -> str:
    constraints = (PACK / "constraints.txt").read_text()
    return str(re.findall(r"(?m)^torch==(\S+)", constraints)[0])


class Environment:
    """A virtual environment, and the notes in it of which phases have succeeded there."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.python = str(folder / "bin" / "python")
        self._notes = folder / "ppo_atari_notes"
        self._index: str | None = None
        self._installed_torch, _ = _choice_of_torch(self.read("torch"))
        self.torch = self._installed_torch
        """The user's choice of torch, which is remembered until the variable is set again."""
        if TORCH_VARIABLE in os.environ:
            self.torch, self._index = _choice_of_torch(os.environ[TORCH_VARIABLE])

    def note_path(self, note: str) -> Path:
        return self._notes / note

    def read(self, note: str) -> str:
        path = self.note_path(note)
        return path.read_text() if path.exists() else ""

    def write(self, note: str, text: str) -> None:
        self._notes.mkdir(exist_ok=True)
        self.note_path(note).write_text(text)

    def has(self, phase: str) -> bool:
        """Tell whether the phase has succeeded here, with the present requirements."""
        return Path(self.python).exists() and self.read(phase) == self._fingerprint()

    def mark(self, phase: str, succeeded: bool) -> None:
        if os.access(self.folder, os.W_OK):  # A compute node may see it read-only.
            self.write(phase, self._fingerprint() if succeeded else "")

    @contextmanager
    def noting(self, phase: str) -> Iterator[None]:
        """Note the phase as failed, unless the block ends without an error."""
        self.mark(phase, False)
        yield
        self.mark(phase, True)

    def pip_steps(self, *requirements: str, requirements_file: bool = True) -> list[PipStep]:
        """Return the pip commands of an install. pip, unlike uv, honours a site's wheelhouse."""
        version = self.torch.partition(" ")[0] or _tested_torch()
        torch = f"torch=={version}"
        constraints = (PACK / "constraints.txt").read_text()
        self.write("constraints.txt", re.sub(r"(?m)^torch==.*$", torch, constraints))
        install = ["install", "-c", str(self.note_path("constraints.txt"))]
        steps = []
        if self.torch != self._installed_torch:  # pip takes one build of a version for any other.
            steps.append(PipStep(["uninstall", "--yes", "torch"], _CLEAN))
        if self._index:  # Off the command line, and quiet, or pip would print it.
            from_the_index = {**_CLEAN, "PIP_INDEX_URL": self._index}
            steps.append(PipStep(["install", "--quiet", torch], from_the_index))
        if requirements_file:
            install += ["-r", str(PACK / "requirements.in")]
        return [*steps, PipStep([*install, *requirements], _CLEAN)]

    def add_the_command(self) -> None:
        """Add `ppo-atari` and its package by hand, since pip cannot install a lone pack."""
        for site_packages in self.folder.glob("lib/python*/site-packages"):
            (site_packages / "ppo_atari.pth").write_text(f"{PACK}\n")
        command = self.folder / "bin" / "ppo-atari"
        command.write_text(f'#!/bin/sh\nexec {shlex.quote(self.python)} -P -m ppo_atari "$@"\n')
        command.chmod(0o755)

    def installed(self) -> None:
        self._installed_torch = self.torch
        self.write("torch", self.torch)
        self.mark("install", True)

    def _fingerprint(self) -> str:
        files = [(PACK / name).read_text() for name in ("requirements.in", "constraints.txt")]
        inputs = [*files, self.torch, str(self.folder.resolve())]
        return hashlib.sha256(repr(inputs).encode()).hexdigest()
