"""Finding files that a full disk or a broken copy has cut short, before anything is built on them."""

import json
import zipfile
from collections.abc import Container, Mapping
from pathlib import Path

from safetensors import SafetensorError, safe_open

from spa_rl.runtime.errors import UserError

# People edit or delete these, and nothing reads them back.
_PROSE = (".md", ".log")


def lengths_in(folder: Path, without: Container[str] = ()) -> dict[str, int]:
    """Return each file's length, for `require_whole`. `without` names subfolders to leave out."""
    names = (path.relative_to(folder) for path in sorted(folder.rglob("*")) if path.is_file())
    return {str(name): _length(folder / name) for name in names if name.parts[0] not in without and _matters(name)}


def require_whole(folder: Path, lengths: Mapping[str, int], remedy: str) -> None:
    """Refuse a missing or cut file.

    If its length is not the recorded one, a file whose format marks its end is judged by that mark.
    """
    for name in sorted({*lengths, *(path.name for path in folder.iterdir() if path.is_file())}):
        path = folder / name
        if not path.is_file():
            raise UserError(f"{path} is missing. {remedy}")
        if _matters(Path(name)) and _is_cut(path, lengths.get(name)):
            raise UserError(f"{path} is cut short or damaged. {remedy}")


def _matters(name: Path) -> bool:
    return name.suffix not in _PROSE and not name.name.startswith(".")


def _length(path: Path) -> int:
    """Return a file's length in bytes. JSON Lines are counted in lines, so that a record may be edited."""
    if path.suffix != ".jsonl":
        return path.stat().st_size
    with path.open("rb") as lines:
        return sum(line.endswith(b"\n") for line in lines)


def _is_cut(path: Path, recorded: int | None) -> bool:
    length = _length(path)
    if length == recorded:
        return False
    try:
        if path.suffix == ".json":
            json.loads(path.read_bytes())
        elif path.suffix == ".safetensors":
            safe_open(path, "numpy")
        elif path.suffix == ".pt":
            return not zipfile.is_zipfile(path)
        else:
            return length < (recorded or 0)
    except (ValueError, SafetensorError):
        return True
    return False
