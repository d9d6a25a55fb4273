"""Folders that appear whole or not at all, and whose unfinished work a later command can take up."""

import fcntl
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from spa_rl.config.fingerprints import changed_keys
from spa_rl.runtime.console import say
from spa_rl.runtime.damage import require_whole
from spa_rl.runtime.errors import UserError

# Inside a folder that is being made: checkpoints and finished episodes. It goes when the folder is whole.
RESUME = "resume"
_MADE_FROM_FILE = "made_from.json"


@contextmanager
def atomic_folder(path: Path, made_from: dict[str, Any] | None = None) -> Iterator[Path]:
    """A scratch folder that replaces `path` only when the block ends without an error.

    What an interrupted block saved for resuming is still there, if `made_from` is given and is the same.
    """
    path = path.resolve()  # A link to a larger disk stays a link.
    scratch, replaced = (path.with_name(f"{path.name}.{state}") for state in ("partial", "replaced"))
    with locked(path, path.with_name(f"{path.name}.lock")):
        if not _resumes(scratch, made_from):
            shutil.rmtree(scratch, ignore_errors=True)
            scratch.mkdir()
            if made_from is not None:
                (scratch / RESUME).mkdir()
                (scratch / RESUME / _MADE_FROM_FILE).write_text(json.dumps(made_from), encoding="utf-8")
        try:
            yield scratch
        except BaseException:
            # Whatever was written, such as a training log, stays for the user to read.
            if not _has_saved_work(scratch):
                shutil.rmtree(scratch / RESUME, ignore_errors=True)
            if not any(scratch.iterdir()):
                scratch.rmdir()
            raise
        flush(scratch)
        shutil.rmtree(replaced, ignore_errors=True)
        if path.exists():
            path.rename(replaced)
        scratch.rename(path)
        tidy(path)


def tidy(finished: Path) -> None:
    for spent in (finished / RESUME, finished.with_name(f"{finished.name}.replaced")):
        shutil.rmtree(spent, ignore_errors=True)
    finished.with_name(f"{finished.name}.lock").unlink(missing_ok=True)


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """As `atomic_folder`, but it never replaces anything."""
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise UserError(f"{path} already exists. Choose another --out, or delete it.")
    with atomic_folder(path) as folder:
        yield folder


@contextmanager
def locked(folder: Path, lock: Path | None = None) -> Iterator[None]:
    """One process at a time. The system frees the lock when its holder dies, however that happens."""
    lock = lock or folder / "run.lock"
    is_new = not lock.parent.exists()
    try:
        lock.parent.mkdir(parents=True, exist_ok=True)
        holder = lock.open("a")
    except OSError as error:
        raise UserError(f"Cannot make the folder {folder}: {error.strerror}. Choose another --out.") from error
    with holder:
        try:
            fcntl.flock(holder, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # The last holder removes the file, perhaps just after we opened it.
            ours = os.path.samestat(os.fstat(holder.fileno()), lock.stat())
        except (BlockingIOError, FileNotFoundError):
            ours = False
        except OSError:
            say(f"The disk of {folder} has no locks. Do not run two commands on it at once.")
            ours = True
        if not ours:
            raise UserError(f"Another process is working in {folder}. Wait for it, stop it, or choose another --out.")
        try:
            yield
        finally:
            lock.unlink(missing_ok=True)
            if is_new and not any(lock.parent.iterdir()):
                lock.parent.rmdir()


def flush(folder: Path) -> None:
    """A machine that loses power can keep a rename and lose the files that were written before it."""
    for path in folder.rglob("*"):
        if path.is_file():
            with suppress(PermissionError), path.open("rb") as stream:
                os.fsync(stream.fileno())


def _resumes(scratch: Path, made_from: dict[str, Any] | None) -> bool:
    before = _made_from(scratch)
    if before is None or made_from is None:
        return False
    if changed := changed_keys(before, json.loads(json.dumps(made_from))):
        say(f"  {scratch} was begun before a change to {changed}, so it starts again.")
    return not changed


def _made_from(scratch: Path) -> Any:
    record = scratch / RESUME / _MADE_FROM_FILE
    if not record.is_file() or not _has_saved_work(scratch):
        return None
    require_whole(record.parent, {}, f"Restore it from a copy, or delete {scratch} to start the stage again.")
    return json.loads(record.read_bytes())


def _has_saved_work(scratch: Path) -> bool:
    return any(path.name != _MADE_FROM_FILE for path in (scratch / RESUME).glob("*"))
