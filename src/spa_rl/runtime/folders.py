"""Folders that appear whole or not at all, and whose unfinished work a later command can take up."""

import errno
import fcntl
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from spa_rl.runtime.console import say
from spa_rl.runtime.errors import UserError

# Inside a folder that is being made: checkpoints and finished episodes. It goes when the folder is whole.
RESUME = "resume"
_RUN_LOCK = "run.lock"


@contextmanager
def atomic_folder(path: Path, resumes: Callable[[Path], bool] = lambda scratch: False) -> Iterator[Path]:
    """A scratch folder that replaces `path` only when the block ends without an error.

    What an interrupted block left in it stays for the user to read, and for the next block if that `resumes`.
    """
    path = path.resolve()  # A link to a larger disk stays a link.
    scratch = unfinished_folder(path)
    replaced = path.with_name(f"{path.name}.replaced")
    with locked(path, path.with_name(f"{path.name}.lock")):
        if not resumes(scratch):
            shutil.rmtree(scratch, ignore_errors=True)
            scratch.mkdir()
        try:
            yield scratch
        except BaseException:
            if not any(scratch.iterdir()):
                scratch.rmdir()
            raise
        flush(scratch)
        shutil.rmtree(replaced, ignore_errors=True)
        if path.exists():
            path.rename(replaced)
        scratch.rename(path)
        tidy(path)


def unfinished_folder(path: Path) -> Path:
    """Return the folder in which `atomic_folder` makes this one."""
    folder = path.resolve() if path.is_symlink() else path
    return folder.with_name(f"{folder.name}.partial")


def tidy(finished: Path) -> None:
    for spent in (finished / RESUME, finished.with_name(f"{finished.name}.replaced")):
        shutil.rmtree(spent, ignore_errors=True)
    finished.with_name(f"{finished.name}.lock").unlink(missing_ok=True)


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Work as `atomic_folder` does, but refuse to replace anything."""
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise UserError(f"{path} already exists. Choose another --out, or delete it.")
    with atomic_folder(path) as folder:
        yield folder


@contextmanager
def locked(folder: Path, lock_file: Path | None = None) -> Iterator[None]:
    """Let one process at a time use the folder. The system frees the lock when its holder dies, even by a kill."""
    lock_file = lock_file or folder / _RUN_LOCK
    is_new = not lock_file.parent.exists()
    lock = FileLock(lock_file, blocking=False)
    try:
        lock.acquire()
    except Timeout as error:
        raise UserError(
            f"Another process is working in {folder}. Wait for it, stop it, or choose another --out."
        ) from error
    except OSError as error:
        if error.errno not in (errno.ENOLCK, errno.EOPNOTSUPP):
            raise UserError(f"Cannot make the folder {folder}: {error.strerror}. Choose another --out.") from error
        say(f"The disk of {folder} has no locks. Do not run two commands on it at once.")
    try:
        yield
    finally:
        lock_file.unlink(missing_ok=True)
        lock.release()
        if is_new and not any(lock_file.parent.iterdir()):
            lock_file.parent.rmdir()


def is_locked(folder: Path) -> bool:
    """Whether a command is working in this run's folder. It needs no right to write there."""
    try:
        with (folder / _RUN_LOCK).open("rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def flush(folder: Path) -> None:
    """A machine that loses power can keep a rename and lose the files that were written before it."""
    for path in folder.rglob("*"):
        if path.is_file():
            with suppress(PermissionError), path.open("rb") as stream:
                os.fsync(stream.fileno())
