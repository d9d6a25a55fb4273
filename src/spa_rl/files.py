"""Reading and writing JSON, with errors that name the file and the place."""

import codecs
import hashlib
import json
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import ijson
from pydantic import BaseModel, ValidationError

from spa_rl.errors import UserError, describe_invalid

Record = TypeVar("Record", bound=BaseModel)


def open_input(path: Path) -> BinaryIO:
    """Open a user's file, past any UTF-8 byte-order mark."""
    try:
        stream = path.open("rb")
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    head = stream.peek(len(codecs.BOM_UTF8))
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        stream.close()
        raise UserError(f"{path} is UTF-16. Save it as UTF-8.")
    if head.startswith(codecs.BOM_UTF8):
        stream.read(len(codecs.BOM_UTF8))
    return stream


def read_text(path: Path) -> str:
    with open_input(path) as stream:
        try:
            return stream.read().decode()
        except UnicodeDecodeError as error:
            raise UserError(f"{path} is not UTF-8 at byte {error.start}. Save it as UTF-8.") from error


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise UserError(f"{path} is not valid JSON: {error}. Repair or replace it.") from error


def stream_records(path: Path, model: type[Record]) -> Iterator[Record]:
    """The records of a JSON array or of JSON Lines, told apart by content, one at a time."""
    with open_input(path) as stream:
        start = stream.tell()
        is_array = stream.read(4096).lstrip().startswith(b"[")
        stream.seek(start)
        if is_array:
            values = ijson.items(stream, "item", use_float=True)
        else:
            values = (json.loads(line.decode()) for line in stream if line.strip())
        number = 1
        try:
            for value in values:
                yield validate(model, value, f"{path}, record {number}")
                number += 1
        except (ijson.JSONError, ValueError) as error:
            raise UserError(
                f"{path}, record {number}: not valid UTF-8 JSON ({str(error).splitlines()[0]}). "
                "The file must be a whole JSON array, or hold one JSON object a line."
            ) from error


def validate(model: type[Record], value: Any, place: str) -> Record:
    try:
        return model.model_validate(value)
    except ValidationError as error:
        raise UserError(f"{place}: {describe_invalid(error)}. Correct or remove it.") from error


def write_json(path: Path, value: Any) -> None:
    path.write_text(json.dumps(value, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def write_json_whole(path: Path, value: Any) -> None:
    """Compact, and under its name only when complete."""
    draft = path.with_name(path.name + ".partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with draft.open("w", encoding="utf-8") as stream:
            json.dump(value, stream, ensure_ascii=False)
        draft.replace(path)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}. Free some space, or choose another path.") from error


def write_records(path: Path, records: Iterable[BaseModel]) -> None:
    with path.open("w", encoding="utf-8") as stream:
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


@contextmanager
def whole_folder(path: Path) -> Iterator[Path]:
    """A scratch folder that replaces `path` only when the block ends without an error."""
    path = path.resolve()  # A link to a larger disk stays a link.
    scratch = path.with_name(path.name + ".partial")
    shutil.rmtree(scratch, ignore_errors=True)
    try:
        scratch.mkdir(parents=True)
    except OSError as error:
        raise UserError(f"Cannot make the folder {path}: {error.strerror}. Choose another --out.") from error
    try:
        yield scratch
    except BaseException:
        # Whatever was written, such as a training log, stays for the user to read.
        if not any(scratch.iterdir()):
            scratch.rmdir()
        raise
    if path.exists():
        shutil.rmtree(path)
    scratch.rename(path)
