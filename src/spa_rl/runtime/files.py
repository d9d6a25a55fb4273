"""Reading and writing JSON, with errors that name the file and the place."""

import codecs
import hashlib
import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from io import BufferedReader, TextIOWrapper
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from pydantic import BaseModel, ValidationError

from spa_rl.runtime.console import progress
from spa_rl.runtime.errors import NewerFormatError, UserError, describe_invalid
from spa_rl.runtime.json_scanner import LONGEST_RECORD, Scanner

Record = TypeVar("Record", bound=BaseModel)

MEGABYTE = 10**6
_GLANCE = 4096
# Python and pandas write a missing value as a bare NaN.
_NAN_IS_NULL = json.JSONDecoder(parse_constant=lambda name: None if name == "NaN" else float(name))
_UTF_16 = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


def open_input(path: Path) -> BinaryIO:
    """Open a user's UTF-8 file, past any byte-order mark."""
    stream = _open(path)
    head = stream.peek(len(codecs.BOM_UTF8))
    if head.startswith(_UTF_16):
        stream.close()
        raise UserError(f"{path} is UTF-16. Save it as UTF-8.")
    if head.startswith(codecs.BOM_UTF8):
        stream.read(len(codecs.BOM_UTF8))
    return stream


def _open(path: Path) -> BufferedReader:
    try:
        return path.open("rb")
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path.") from error


def read_text(path: Path) -> str:
    with _open(path) as stream:
        content = stream.read()
    try:
        return content.decode("utf-16" if content.startswith(_UTF_16) else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 at byte {error.start}. Save it as UTF-8.") from error


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON: {error}. Repair or replace it.") from error


def stream_records(path: Path, model: type[Record], label: str | None = None) -> Iterator[Record]:
    """For the catalogue: a JSON array or JSON Lines of any size, with a progress bar."""
    with open_input(path) as stream, progress(label, path.stat().st_size // MEGABYTE) as reach:
        is_array = _passes(stream, b"[")
        scanner = _scanner(stream)
        values = scanner.array() if is_array else scanner.sequence()
        number = 1
        try:
            for value in values:
                yield validate(model, value, f"{path}, record {number}")
                number += 1
                reach(stream.tell() // MEGABYTE)
        except ValueError as error:
            raise UserError(
                f"{path}, record {number}: not valid UTF-8 JSON ({str(error).splitlines()[0]}). "
                "The file must be a whole JSON array, or hold one JSON object a line."
            ) from error


def stream_entries(path: Path, model: type[Record]) -> Iterator[tuple[str, Record]]:
    """The keys and values of one large JSON object."""
    with open_input(path) as stream:
        if not _passes(stream, b"{"):
            raise UserError(f"{path} must hold one JSON object. Repair or replace it.")
        scanner = _scanner(stream)
        try:
            for key, value in scanner.entries():
                yield key, validate(model, value, f"{path}, entry {key}")
        except ValueError as error:
            raise UserError(
                f"{path} is not valid UTF-8 JSON ({str(error).splitlines()[0]}). Repair or replace it."
            ) from error


def first_and_last(path: Path) -> bytes:
    """The two characters at a file's ends, less white space."""
    with open_input(path) as stream:
        first = stream.read(_GLANCE).lstrip()[:1]
        stream.seek(max(path.stat().st_size - _GLANCE, 0))
        return first + stream.read().rstrip()[-1:]


def _passes(stream: BinaryIO, mark: bytes) -> bool:
    """Whether it opens with the mark. If so, the stream then stands after it."""
    start = stream.tell()
    head = stream.read(_GLANCE)
    found = head.lstrip().startswith(mark)
    stream.seek(start + (head.index(mark) + 1 if found else 0))
    return found


def _scanner(stream: BinaryIO) -> Scanner:
    return Scanner(TextIOWrapper(stream, "utf-8"), "", LONGEST_RECORD, _NAN_IS_NULL)


def checked(model: type[Record], value: Any) -> Record:
    """Raises `ValueError`. A format's version is its model's `version`, and a newer one is refused by name."""
    ours = model.model_fields["version"].default if "version" in model.model_fields else None
    theirs = value.get("version") if isinstance(value, dict) else None
    if isinstance(ours, int) and isinstance(theirs, int) and theirs > ours:
        raise NewerFormatError(f"it has format version {theirs}, and this spa-rl reads {ours}")
    return model.model_validate(value)


def validate(model: type[Record], value: Any, place: str) -> Record:
    try:
        return checked(model, value)
    except NewerFormatError as error:
        raise UserError(f"{place}: {error}. Upgrade spa-rl.") from error
    except ValidationError as error:
        raise UserError(f"{place}: {describe_invalid(error)}. Correct or remove it.") from error


def write_json(path: Path, value: Any, indent: int | None = 2) -> None:
    with atomic_file(path) as draft, draft.open("w", encoding="utf-8") as stream:
        json.dump(value, stream, indent=indent, ensure_ascii=False)
        stream.write("\n")


def write_text(path: Path, text: str) -> None:
    with atomic_file(path) as draft:
        draft.write_text(text, encoding="utf-8")


@contextmanager
def atomic_file(path: Path) -> Iterator[Path]:
    """A draft, which takes the name only when it is complete."""
    draft = path.with_name(path.name + ".partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield draft
        draft.replace(path)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}. Free some space, or choose another path.") from error
    finally:
        with suppress(OSError):
            draft.unlink()


def write_records(path: Path, records: Iterable[BaseModel], mode: str = "w") -> None:
    with path.open(mode, encoding="utf-8") as stream:
        for record in records:
            stream.write(record.model_dump_json() + "\n")


def digest(*paths: Path) -> str:
    """A short hash of the files' contents."""
    combined = hashlib.sha256()
    for path in paths:
        with _open(path) as stream:
            while block := stream.read(1 << 20):
                combined.update(block)
    return combined.hexdigest()[:16]
