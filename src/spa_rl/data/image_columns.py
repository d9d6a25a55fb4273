"""Records with a column of images, and an `<image>` in their text for each, as EasyR1, verl and LLaMA-Factory have."""

import base64
import re
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import unquote

from spa_rl.data.images import (
    BARE_MARK,
    FOLDER,
    MARK,
    USUAL_MOST_PIXELS,
    Image,
    stored_images,
    with_marks,
    without_false_marks,
)
from spa_rl.data.records import files_in, read_records
from spa_rl.runtime.errors import UserError

Item = TypeVar("Item")

_COLUMNS = ("images", "image")
# Where Hugging Face's datasets, verl and OpenAI's messages put the image itself, with the likeliest first.
_KEYS = ("bytes", "image", "path", "image_url", "url")


class ImageColumn:
    """The reader of one file's images. A relative path starts from `folder`, or else from the file's folder."""

    def __init__(self, file: Path, folder: Path | None = None, most_pixels: int = USUAL_MOST_PIXELS) -> None:
        self._file = file
        self._folder = folder or file.parent
        self._most_pixels = most_pixels
        # In a file with no image at all, `<image>` is only text.
        self._has_images = False
        self._first_bare = 0
        # Of the record in hand.
        self.number = 0

    def fill_marks(self, record: dict[str, Any], texts: Sequence[str]) -> tuple[list[str], dict[str, Image]]:
        """The texts with each mark naming its image, and those images. Raises `ValueError`."""
        if record.get("videos"):
            raise ValueError("it has videos, which are not supported")
        entries: Any = next((record[column] for column in _COLUMNS if record.get(column)), [])
        entries = entries if isinstance(entries, list) else [entries]
        n_marks = sum(text.count(BARE_MARK) for text in texts)
        if len(entries) != n_marks and (entries or self._has_images):
            raise ValueError(
                f"it has {len(entries)} images, and {n_marks} {BARE_MARK} marks. Each image needs one mark in the text"
            )
        if not entries:
            self._first_bare = self._first_bare or (self.number if n_marks else 0)
            if "turns" not in record:  # Only our own episodes have marks that name stored images.
                texts = [without_false_marks(text, self._stored) for text in texts]
            return list(texts), self._named_in(texts)
        self._has_images = True
        if self._first_bare:
            # No `ValueError`, which `skip_bad_records` would hold against this record.
            raise UserError(
                f"{self._file}, record {self._first_bare}: its text has marks for images, but it has no images. "
                "Correct it."
            )
        images = [self._read(entry, number) for number, entry in enumerate(entries, 1)]
        marks = (image.mark for image in images)
        filled = [with_marks(text, marks) for text in texts]
        return filled, {image.hash: image for image in images}

    @cached_property
    def _stored(self) -> dict[str, Image]:
        return stored_images(self._file.parent)

    def _named_in(self, texts: Sequence[str]) -> dict[str, Image]:
        """Return the images that the texts name. Our own episodes keep their images in a folder beside them."""
        hashes = {found for text in texts for found in MARK.findall(text)}
        if hashes and (missing := hashes - self._stored.keys()):
            raise ValueError(f"it shows the image {min(missing)}, which is not in {self._file.parent / FOLDER}")
        return {found: self._stored[found] for found in hashes}

    def _read(self, entry: Any, number: int) -> Image:
        try:
            return Image.of(self._source(entry), self._most_pixels)
        except ValueError as error:
            raise ValueError(f"its image {number} {error}") from error

    def _source(self, entry: Any) -> bytes | Path:
        if isinstance(entry, dict):
            return self._source(next((entry[key] for key in _KEYS if entry.get(key)), None))
        if isinstance(entry, bytes):
            return entry
        if not isinstance(entry, str):
            raise ValueError("is neither bytes, a path nor a data URL")
        entry = entry.strip()
        if entry.startswith("data:"):
            try:
                return base64.b64decode(entry.partition(",")[2])
            except ValueError as error:
                raise ValueError("is a data URL with broken base 64") from error
        if entry.startswith("file://"):
            entry = unquote(entry.removeprefix("file://"))
        elif re.match(r"\w+://", entry):
            raise ValueError(f"is the address {entry:.80}, and nothing is fetched. Download it, and give its path")
        path = self._folder / entry.replace("\\", "/")
        if not path.is_file():
            raise ValueError(f"is not at {path!s:.300}. tasks.image_folder says where a relative path starts")
        return path.resolve()


def read_with_images(
    path: Path,
    convert: Callable[[dict[str, Any], ImageColumn], Item],
    skipped: list[str] | None = None,
    folder: Path | None = None,
    most_pixels: int = USUAL_MOST_PIXELS,
) -> Iterator[Item]:
    """Read records as `read_records` does, and give `convert` the file's image column with each record."""
    for file in files_in(path):
        column = ImageColumn(file, folder, most_pixels)
        yield from read_records(file, partial(_given, convert, column), skipped)


def _given(convert: Callable[[dict[str, Any], ImageColumn], Item], column: ImageColumn, record: Any) -> Item:
    column.number += 1
    return convert(record, column)
