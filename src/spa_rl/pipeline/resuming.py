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
from spa_rl.runtime.damage import require_whole
from spa_rl.runtime.files import read_json, write_json
from spa_rl.runtime.folders import RESUME, atomic_folder

_FINGERPRINT_FILE = "made_from.json"


@contextmanager
def resumable_folder(path: Path, fingerprint: dict[str, Any]) -> Iterator[Path]:
    """As `atomic_folder`. What an interrupted block saved under `RESUME` is still there, if its fingerprint fits."""
    with atomic_folder(path, partial(_resumes, fingerprint)) as scratch:
        if not (scratch / RESUME).exists():
            write_json(scratch / RESUME / _FINGERPRINT_FILE, fingerprint)
        try:
            yield scratch
        except BaseException:
            if not _has_saved_work(scratch):
                shutil.rmtree(scratch / RESUME, ignore_errors=True)
            raise


def _resumes(fingerprint: dict[str, Any], scratch: Path) -> bool:
    record = scratch / RESUME / _FINGERPRINT_FILE
    if not record.is_file() or not _has_saved_work(scratch):
        return False
    require_whole(record.parent, {}, f"Restore it from a copy, or delete {scratch} to start the stage again.")
    if changed := changed_keys(read_json(record), json.loads(json.dumps(fingerprint)), finished=False):
        say(f"  {scratch} was begun before a change to {changed}, so it starts again.")
    return not changed


def _has_saved_work(scratch: Path) -> bool:
    return any(path.name != _FINGERPRINT_FILE for path in (scratch / RESUME).glob("*"))
