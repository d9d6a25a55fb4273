"""Reading and writing JSON, with errors that name the file and the place."""

import codecs
import filecmp
import hashlib
import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from io import BufferedReader, TextIOWrapper
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from spa_rl.runtime.console import progress
from spa_rl.runtime.errors import NewerFormatError, NotHereError, UserError, describe_invalid
from spa_rl.runtime.json_scanner import LONGEST_RECORD, Scanner

Record = TypeVar("Record", bound=BaseModel)

MEGABYTE = 10**6
_GLANCE = 4096
_BLANK = b" \t\r\n\0" + codecs.BOM_UTF8 + codecs.BOM_UTF16
# Python and pandas write a missing value as a bare NaN.
_NAN_IS_NULL = json.JSONDecoder(parse_constant=lambda name: None if name == "NaN" else float(name))


def as_text(stream: BufferedReader, errors: str = "strict") -> TextIOWrapper:
    """Every reader's policy: UTF-8 or UTF-16, with or without a byte-order mark."""
    return TextIOWrapper(stream, json.detect_encoding(stream.peek(4)[:4]), errors)


def open_input(path: Path) -> BufferedReader:
    try:
        return path.open("rb")
    except OSError as error:
        raise NotHereError(f"Cannot read {path}: {error.strerror}. Check the path.") from error


def read_text(path: Path) -> str:
    try:
        with as_text(open_input(path)) as text:
            return text.read()
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 at byte {error.start}. Save it as UTF-8.") from error


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON: {error}. Repair or replace it.") from error


def stream_records(path: Path, model: type[Record], label: str | None = None) -> Iterator[Record]:
    """Stream the records of a JSON array or JSON Lines of any size, such as the catalogue, with a progress bar."""
    with open_input(path) as stream, as_text(stream) as text, progress(label, path.stat().st_size // MEGABYTE) as reach:
        scanner = Scanner(text, "", LONGEST_RECORD, _NAN_IS_NULL)
        number = 1
        try:
            for value in scanner.array() if scanner.passes("[") else scanner.sequence():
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
    with as_text(open_input(path)) as text:
        scanner = Scanner(text, "", LONGEST_RECORD, _NAN_IS_NULL)
        try:
            if not scanner.passes("{"):
                raise UserError(f"{path} must hold one JSON object. Repair or replace it.")
            for key, value in scanner.entries():
                yield key, validate(model, value, f"{path}, entry {key}")
        except ValueError as error:
            raise UserError(
                f"{path} is not valid UTF-8 JSON ({str(error).splitlines()[0]}). Repair or replace it."
            ) from error


def first_and_last(path: Path) -> bytes:
    """The two characters at a file's ends, less white space, a byte-order mark and the zeros of UTF-16."""
    with open_input(path) as stream:
        first = stream.read(_GLANCE).lstrip(_BLANK)[:1]
        stream.seek(max(path.stat().st_size - _GLANCE, 0))
        return first + stream.read().rstrip(_BLANK)[-1:]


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
def atomic_file(path: Path, draft_name: str | None = None) -> Iterator[Path]:
    """A draft, which takes the name only when it is complete.

    A file with the same content is left alone, so that later steps do not take it for a changed one.
    """
    draft = path.with_name(draft_name or f"{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield draft
        filecmp.clear_cache()
        if not (path.is_file() and filecmp.cmp(draft, path, shallow=False)):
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
        with open_input(path) as stream:
            while block := stream.read(1 << 20):
                combined.update(block)
    return combined.hexdigest()[:16]
