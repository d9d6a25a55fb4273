"""The one reader of files of episodes and tasks. It streams, and tells a format by its bytes."""

import gzip
import io
import json
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from pathlib import Path
from typing import Any, TextIO, TypeVar

from pydantic import ValidationError

from spa_rl.runtime.console import warn
from spa_rl.runtime.errors import NewerFormatError, NotHereError, UserError, describe_invalid
from spa_rl.runtime.files import as_text
from spa_rl.runtime.json_scanner import DEEPEST_RECORD, LONGEST_RECORD, Scanner, complaint, too_long

Item = TypeVar("Item")

EPISODES_FILE = "episodes.jsonl"
_BLOCK = 1 << 16
_ROWS_AT_ONCE = 64
# A compressed file may unpack to this many bytes, and to so many more for each byte of its own. Real ones reach 30.
_FREELY_UNPACKED = 256_000_000
_MOST_EXPANSION = 500
_MOST_BLANK_LINES = 100_000
# What datasets, the manual and we ourselves put beside records.
_NOT_RECORDS = re.compile(
    r"\..*|logs|LICEN[CS]E|.*\.(?i:md|txt|log|png|jpe?g|webp|gif|bmp|tiff?)|"
    r"(dataset_info|dataset_infos|dataset_dict|state|metrics|stage|summary)\.json"
)


class _Unreadable(ValueError):
    """A line that is no record. The lines after it may be."""


class _BoundedGzip(gzip.GzipFile):
    def read(self, size: int | None = -1) -> bytes:
        block = super().read(size)
        _require_usual_expansion(self.tell(), self.fileobj.tell())  # type: ignore[union-attr]
        return block


def _require_usual_expansion(unpacked: int, packed: int) -> None:
    if unpacked > _FREELY_UNPACKED + _MOST_EXPANSION * packed:
        raise ValueError(f"it unpacks to more than the limit of {_MOST_EXPANSION} times its own size")


def read_records(
    path: Path, convert: Callable[[Any], Item], skipped: list[str] | None = None, longest: float | None = None
) -> Iterator[Item]:
    """`convert` raises `ValueError` for a bad record. That stops the reading, unless there is a list for `skipped`."""
    for file in files_in(path):
        number = 0
        try:
            for number, value in enumerate(_values(file, longest or LONGEST_RECORD), 1):
                try:
                    item = convert(_checked(value))
                except ValueError as error:
                    reason = describe_invalid(error) if isinstance(error, ValidationError) else error
                    if skipped is None:
                        raise UserError(f"{file}, record {number}: {reason}. Correct or remove it.") from error
                    skipped.append(f"{file}, record {number}: {reason}")
                else:
                    yield item
        except NewerFormatError as error:
            raise UserError(f"{file}, record {number}: {error}. Upgrade spa-rl.") from error
        except (ValueError, OSError, EOFError, zlib.error) as error:
            reason = getattr(error, "strerror", None) or str(error).partition("\n")[0].rstrip(".")
            if isinstance(error, FileNotFoundError | PermissionError):
                raise NotHereError(f"Cannot read {file}: {reason}. Check the path.") from error
            raise UserError(f"{file}, record {number + 1}: {reason}. Repair or replace the file.") from error


@contextmanager
def skipping(allowed: bool) -> Iterator[list[str] | None]:
    """The list for `read_records`, and afterwards a warning that counts it."""
    skipped: list[str] = []
    yield skipped if allowed else None
    if skipped:
        warn(f"{len(skipped)} bad records were skipped. The first is {skipped[0]}.")


def files_in(path: Path) -> list[Path]:
    """A folder's files in natural order, so that 2 comes before 10."""
    if not path.is_dir():
        return [path]
    if (path / EPISODES_FILE).is_file() and any((path / name).exists() for name in ("metrics.json", "stage.json")):
        return [path / EPISODES_FILE]
    entries = [entry for entry in path.iterdir() if not _NOT_RECORDS.fullmatch(entry.name)]
    entries.sort(key=lambda entry: re.sub(r"\d+", lambda digits: digits[0].zfill(20), entry.name))
    return [file for entry in entries for file in files_in(entry)]


def _values(path: Path, longest: float) -> Iterator[Any]:
    with ExitStack() as stack:
        stream: Any = stack.enter_context(path.open("rb"))
        if stream.peek(2).startswith(b"\x1f\x8b"):
            stream = io.BufferedReader(stack.enter_context(_BoundedGzip(fileobj=stream)))
        head = stream.peek(8)[:8]
        if head.startswith((b"PAR1", b"ARROW1", b"\xff\xff\xff\xff")):
            yield from _rows(stream, head, longest, path.stat().st_size)
        elif head.startswith((b"\x80", b"PK\x03\x04")):
            raise ValueError("it is a pickle or a zip, and neither is opened")
        elif path.suffix.lower() in (".csv", ".tsv") and not head.lstrip(b"\xef\xbb\xbf \r\n").startswith((b"{", b"[")):
            raise ValueError("CSV is not read. Save the table as JSON lines or Parquet")
        else:
            yield from _json_values(as_text(stream, "surrogateescape"), longest)


def _rows(stream: Any, head: bytes, longest: float, packed: int) -> Iterator[Any]:
    import pyarrow
    from pyarrow import ipc, parquet

    try:
        if head.startswith(b"PAR1"):
            file = parquet.ParquetFile(stream, pre_buffer=False, buffer_size=_BLOCK)
            sizes = [file.metadata.row_group(number).total_byte_size for number in range(file.num_row_groups)]
            _require_usual_expansion(sum(sizes), packed)
            # Parquet stores a repeated value once, so each row may be as large as its whole group.
            batches = file.iter_batches(max(min(_ROWS_AT_ONCE, _FREELY_UNPACKED // max([1, *sizes])), 1))
        elif head.startswith(b"ARROW1"):
            file = ipc.open_file(stream)
            batches = map(file.get_batch, range(file.num_record_batches))
        else:
            batches = ipc.open_stream(stream)
        unpacked = 0
        for batch in batches:
            unpacked += batch.nbytes
            _require_usual_expansion(unpacked, packed)
            batch.validate(full=True)
            for row in (batch.slice(number, 1) for number in range(len(batch))):
                yield _without_filler(row.to_pylist()[0]) if row.nbytes <= longest else _Unreadable(too_long(longest))
    except pyarrow.ArrowException as error:
        raise ValueError(f"it is damaged Parquet or Arrow ({str(error).splitlines()[0]})") from error


def _without_filler(row: dict[str, Any]) -> dict[str, Any]:
    """Parquet gives every call the arguments of all the others, as nulls. It does the same to the tools' schemas."""

    def present(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: present(inner) for key, inner in value.items() if inner is not None}
        return list(map(present, value)) if isinstance(value, list) else value

    return row | {key: present(row[key]) for key in ("messages", "conversations", "tools", "functions") if key in row}


def _json_values(text: TextIO, longest: float) -> Iterator[Any]:
    # A whole array may be on one line, so only the start of the first line is read.
    start = next((line.lstrip() for line in _lines(text, _BLOCK) if line.strip()), "")
    if start.startswith("["):
        yield from Scanner(text, start[1:], longest).array()
    elif start.strip() == "{":
        yield from Scanner(text, start, longest).sequence()
    else:
        limit = int(min(longest + 1, sys.maxsize))
        first = start if start.endswith("\n") else start + text.readline(limit)
        for line in chain([first], _lines(text, limit)):
            if len(line) > longest:
                raise ValueError(too_long(longest))
            try:
                yield from [json.loads(line)] if line.strip() else []
            except (ValueError, RecursionError) as error:
                yield _Unreadable(complaint(error))


def _lines(text: TextIO, limit: int) -> Iterator[str]:
    """The lines of the text. A line of more than `limit` characters comes in several pieces."""
    n_blank = 0
    while line := text.readline(limit):
        n_blank = n_blank + 1 if line.isspace() else 0
        if n_blank > _MOST_BLANK_LINES:
            raise ValueError(f"it has more than the limit of {_MOST_BLANK_LINES:,} blank lines in a row")
        yield line


def _checked(value: Any) -> dict[str, Any]:
    if isinstance(value, _Unreadable):
        raise value
    if not isinstance(value, dict):
        raise ValueError("it is not an object with named fields")
    level: list[Any] = [value]
    for _ in range(DEEPEST_RECORD):
        members = (member for whole in level for member in (whole.values() if type(whole) is dict else whole))
        level = [member for member in members if type(member) in (dict, list) or _is_broken_text(member)]
        if any(type(member) is str for member in level):
            raise ValueError("it holds bytes that are neither UTF-8 nor UTF-16")
        if not level:
            return value
    raise ValueError(complaint(RecursionError()))


def _is_broken_text(value: Any) -> bool:
    return type(value) is str and not value.isascii() and bool(re.search("[\ud800-\udfff]", value))
