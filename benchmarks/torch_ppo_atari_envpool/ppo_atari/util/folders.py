"""Where the pack's files are, where new output goes, and a folder that one process locks."""

import fcntl
import logging
import os
import re
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path

from ppo_atari.errors import Refused, RunFailed
from ppo_atari.util.writing import Log, is_open_as, write_whole, writing

log = logging.getLogger(__name__)


_PACKAGE = Path(__file__).resolve().parents[1]

# A wheel carries the pack's files inside the package; a checkout has them beside it.
PACK = _PACKAGE / "pack" if (_PACKAGE / "pack" / "main.py").exists() else _PACKAGE.parent


def default_parent(name: str) -> Path:
    """Return ./NAME, or a folder outside the pack if that would put output among its source."""
    here = Path.cwd()
    if here.is_relative_to(PACK):
        here = PACK.parents[1] if PACK.parent.name == "benchmarks" else PACK.parent
    return here / name


def refuse_a_url(path: Path, label: str) -> None:
    """Refuse s3://bucket and its like, which would become a local folder with the name `s3:`."""
    url = re.fullmatch(r"([A-Za-z][A-Za-z0-9+.-]+):/(.*)", str(path))
    if url:
        raise Refused(
            f"{label} {url[1]}://{url[2]} is a URL: give a local path, such as where it is mounted"
        )


def new_folder(parent: Path, label: str, flag: str) -> Path:
    """Make a folder that no other process has, named after the label and the time."""
    make_folder(parent, flag)
    stem = re.sub(r"[^\w.-]+", "_", label)[:50] + time.strftime(".%Y-%m-%d_%H-%M-%S")
    folder = parent / stem
    attempt = 1
    while True:
        try:
            folder.mkdir()
            return folder
        except FileExistsError:
            attempt += 1
            folder = parent / f"{stem}.{attempt}"
        except OSError as error:
            raise unwritable(flag, folder, error) from None


def make_folder(folder: Path, flag: str) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise unwritable(flag, folder, error) from None


def check_writable(file: Path, flag: str) -> None:
    """Refuse now what could not be written later. Nothing is created."""
    try:
        nearest = next(folder for folder in file.absolute().parents if folder.exists())
        with tempfile.TemporaryFile(dir=nearest):
            pass
    except OSError as error:
        raise unwritable(flag, file, error) from None


def unwritable(flag: str, path: Path, error: OSError) -> Refused:
    return Refused(f"{flag} {path} cannot be written ({error.strerror}): choose another place")


class FolderInUse(Refused):
    """Another process holds the folder's lock."""


class LockedFolder:
    """A folder that one process has to itself.

    Writes go through its descriptor, so they never reach another folder that has taken its path.
    """

    def __init__(self, path: Path, flag: str) -> None:
        self.path = path
        make_folder(path, flag)
        try:
            self._descriptor = os.open(path, os.O_RDONLY)
        except OSError as error:
            raise unwritable(flag, path, error) from None
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self.close()
            raise FolderInUse(
                f"{flag} {path} is in use by a running process: wait for it, or choose another"
            ) from None
        except OSError:
            pass  # Some cluster file systems have no locks.

    def write(self, name: str, content: bytes | memoryview, durable: bool = True) -> None:
        with writing(self.path / name):
            write_whole(Path(f"/proc/self/fd/{self._descriptor}", name), content, durable)

    def is_at_its_path(self) -> bool:
        return is_open_as(self.path, self._descriptor)

    def verify(self, logs: Iterable[Log] = ()) -> None:
        """Raise if the folder, or one of these logs in it, is no longer at its path."""
        gone = [log.path for log in logs if not log.is_at_its_path()]
        if not self.is_at_its_path():
            gone.insert(0, self.path)
        if gone:
            raise RunFailed(f"{gone[0]} was removed or moved while this run was writing to it")

    def close(self) -> None:
        os.close(self._descriptor)
