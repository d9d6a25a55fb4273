"""Taking up the work of an interrupted stage, if nothing that it was made from has changed."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from spa_rl.config.fingerprints import changed_keys
from spa_rl.runtime.console import say
from spa_rl.runtime.errors import UserError
from spa_rl.runtime.files import read_json, write_json
from spa_rl.runtime.folders import RESUME, atomic_folder, unfinished_folder
from spa_rl.runtime.integrity import require_whole

_FINGERPRINT_FILE = "made_from.json"


@contextmanager
def resumable_folder(path: Path, fingerprint: dict[str, Any], overwrite: bool = False) -> Iterator[Path]:
    """Work as `atomic_folder` does, but keep what an interrupted block saved under `RESUME`.

    Saved work with another fingerprint is deleted only with `overwrite`.
    """
    with atomic_folder(path, partial(_resumes, path, fingerprint, overwrite)) as scratch:
        if not (scratch / RESUME).exists():
            write_json(scratch / RESUME / _FINGERPRINT_FILE, fingerprint)
        try:
            yield scratch
        except BaseException:
            if not _has_saved_work(scratch):
                shutil.rmtree(scratch / RESUME, ignore_errors=True)
            raise


def begun_with(path: Path) -> dict[str, Any] | None:
    """The fingerprint of the stopped work for this folder, or None if no work was saved."""
    scratch = unfinished_folder(path)
    record = scratch / RESUME / _FINGERPRINT_FILE
    if not record.is_file() or not _has_saved_work(scratch):
        return None
    require_whole(record.parent, {}, f"Restore it from a copy, or delete {scratch} to start the stage again.")
    return dict(read_json(record))


def changes_since_begun(path: Path, fingerprint: dict[str, Any]) -> str:
    begun = begun_with(path)
    return "" if begun is None else changed_keys(begun, json.loads(json.dumps(fingerprint)), finished=False)


def require_resumable(path: Path, fingerprint: dict[str, Any], how_to_restart: str) -> None:
    if changes := changes_since_begun(path, fingerprint):
        begun = begun_with(path) or {}
        told = [
            f"{key} (it was {begun[key]!s:.80})" if key in begun and not key.startswith(("the ", "inputs.")) else key
            for key in changes.split(", ")
        ]
        raise UserError(
            f"{unfinished_folder(path)} holds stopped work, and this has changed since: {', '.join(told)}. "
            f"To go on with that work, repeat the command that began it. To start again, {how_to_restart}."
        )


def _resumes(path: Path, fingerprint: dict[str, Any], overwrite: bool, scratch: Path) -> bool:
    if not overwrite:
        require_resumable(path, fingerprint, "delete that folder, or choose another --out")
    if changes := changes_since_begun(path, fingerprint):
        say(f"  {scratch} was begun before a change to {changes}, so it starts again.")
    return not changes and begun_with(path) is not None


def _has_saved_work(scratch: Path) -> bool:
    return any(path.name != _FINGERPRINT_FILE for path in (scratch / RESUME).glob("*"))
