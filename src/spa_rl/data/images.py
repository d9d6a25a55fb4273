"""Images in text. Each stands there as `<image:HASH>`, so whatever compares or stores text tells images apart too.

Pillow is imported only when an image is opened.
"""

import base64
import hashlib
import io
import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from spa_rl.runtime.errors import UserError
from spa_rl.runtime.files import atomic_file

FOLDER = "images"
# As task files have it, with the image in another column.
BARE_MARK = "<image>"
MARK = re.compile(r"<image:([0-9a-f]{32})>")
USUAL_MOST_PIXELS = 50_000_000
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
# Qwen's processors refuse a longer strip.
_MOST_ASPECT = 200


@dataclass(frozen=True)
class Image:
    hash: str
    # Such as "png".
    kind: str = field(compare=False)
    source: bytes | Path = field(compare=False, repr=False)

    @classmethod
    def of(cls, source: bytes | Path, most_pixels: int = USUAL_MOST_PIXELS) -> Self:
        """Raises `ValueError` for one that would stop a run later."""
        import PIL.Image

        try:
            data = source if isinstance(source, bytes) else source.read_bytes()
            with PIL.Image.open(io.BytesIO(data), formats=_FORMATS) as opened:
                width, height = opened.size
                if width * height > most_pixels:
                    raise ValueError(f"has {width} by {height} pixels, more than tasks.largest_image ({most_pixels:,})")
                if max(width, height) > _MOST_ASPECT * min(width, height):
                    raise ValueError(f"has {width} by {height} pixels, too thin a strip for a model")
                opened.load()
                kind = "jpeg" if opened.format == "MPO" else str(opened.format).lower()
        except PIL.Image.UnidentifiedImageError as error:
            raise ValueError(f"is none of {', '.join(_FORMATS)}") from error
        except (OSError, SyntaxError, PIL.Image.DecompressionBombError) as error:
            raise ValueError(f"cannot be read ({error})") from error
        return cls(_hash(data), kind, source)

    @property
    def mark(self) -> str:
        return f"<image:{self.hash}>"

    @property
    def data(self) -> bytes:
        if isinstance(self.source, bytes):
            return self.source
        if not self.source.is_file() or _hash(data := self.source.read_bytes()) != self.hash:
            raise UserError(f"The image {self.source} has changed, or is gone. Restore it.")
        return data

    @property
    def data_url(self) -> str:
        return data_url(self.data, self.kind)

    def open(self) -> Any:
        """A Pillow image in RGB, as a viewer shows it: upright, and white where it is transparent."""
        import PIL.Image
        from PIL import ImageOps

        upright: Any = PIL.Image.open(io.BytesIO(self.data))
        with suppress(Exception):  # A viewer ignores broken EXIF, for which Pillow has many kinds of error.
            upright = ImageOps.exif_transpose(upright)
        if upright.mode.startswith(("I", "F")):
            upright = _with_8_bits(upright)
        paper = PIL.Image.new("RGBA", upright.size, "white")
        return PIL.Image.alpha_composite(paper, upright.convert("RGBA")).convert("RGB")


def _with_8_bits(picture: Any) -> Any:
    """Floats and 32-bit levels have no fixed white. It is the first of 1, 255 and 65,535 that holds them all."""
    levels = picture.convert("F")
    highest = levels.getextrema()[1]
    white = next((top for top in (1, 255, 65_535) if highest <= top), highest)
    scale = 255 / (65_535 if picture.mode.startswith("I;16") else white)
    return levels.point(lambda level: level * scale).convert("L")


def padded(picture: Any) -> Any:
    """A Pillow image that is too thin a strip for a model is put on white paper that is just wide enough."""
    import PIL.Image

    least = max(math.ceil(max(picture.size) / _MOST_ASPECT), 1)
    if min(picture.size) >= least:
        return picture
    paper = PIL.Image.new("RGB", (max(picture.width, least), max(picture.height, least)), "white")
    paper.paste(picture)
    return paper


# By their hashes.
Images = Mapping[str, Image]


class Content(str):
    """An observation with marks in it, and the images that they and its task's earlier messages stand for."""

    images: Images
    # If it answers tool calls, the result of each.
    tool_results: Sequence[str]

    def __new__(cls, text: str, images: Images | None = None, tool_results: Sequence[str] = ()) -> Self:
        content = super().__new__(cls, text)
        content.images = images or {}
        content.tool_results = tool_results
        return content


def content_of(parts: Any) -> Content:
    """Make content from an image, or a list of texts and images. An image is Pillow's, an array, a `Path` or bytes."""
    texts = []
    images = {}
    for part in parts if isinstance(parts, list | tuple) and parts else [parts]:
        if not isinstance(part, str):
            try:
                image = Image.of(_file_of(part))
            except ValueError as error:
                raise ValueError(f"as an image, it {error}") from error
            images[image.hash] = image
        texts.append(part if isinstance(part, str) else image.mark)
    return Content("".join(texts), images)


def is_image(part: Any) -> bool:
    """Whether `content_of` would take it for one."""
    return isinstance(part, bytes | Path) or len(getattr(part, "shape", ())) > 1 or hasattr(part, "getbands")


def _file_of(part: Any) -> bytes:
    """Copy an image's data now. An environment may draw over its array, or its file, in the next step."""
    import PIL.Image

    if isinstance(part, bytes):
        return part
    try:
        if isinstance(part, Path):
            return part.read_bytes()
        return as_png(padded(part if isinstance(part, PIL.Image.Image) else PIL.Image.fromarray(part)))
    except (AttributeError, TypeError, OSError, IndexError) as error:
        raise ValueError("is no Pillow image, array of bytes in rows of RGB, or file") from error


def images_in(texts: Iterable[str], known: Images) -> list[Image]:
    """Return the images in the order in which the texts show them, with repeats."""
    hashes = [found for text in texts for found in MARK.findall(text)]
    if missing := set(hashes) - known.keys():
        raise UserError(f"An episode shows the image {min(missing)}, which is not in the {FOLDER} folder beside it.")
    return [known[found] for found in hashes]


def with_marks(text: str, marks: Iterator[str]) -> str:
    """Replace each bare image mark with the next of these marks."""
    return re.sub(BARE_MARK, lambda _: next(marks), text)


def without_false_marks(text: str, images: Images) -> str:
    """Escape text that looks like an image's mark.

    A user's text may happen to look like a mark. A space after the colon keeps it text.
    """
    return MARK.sub(lambda found: found[0] if found[1] in images else f"<image: {found[1]}>", text)


def with_bare_marks(text: str) -> str:
    return MARK.sub(BARE_MARK, text)


def as_png(picture: Any) -> bytes:
    """Encode a Pillow image as PNG."""
    stream = io.BytesIO()
    picture.save(stream, "PNG", compress_level=1)
    return stream.getvalue()


def data_url(data: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(data).decode()}"


def store_images(folder: Path, images: Images) -> None:
    """Store images in the folder that holds a file of episodes."""
    for image in images.values():
        path = folder / FOLDER / f"{image.hash}.{image.kind}"
        if not path.exists():
            # Several ranks may write one image at once, so each needs a draft of its own.
            with atomic_file(path, draft_name=f".{os.urandom(8).hex()}") as draft:
                draft.write_bytes(image.data)


def stored_images(folder: Path) -> dict[str, Image]:
    paths = (folder / FOLDER).glob("[0-9a-f]" * 32 + ".*")
    return {path.stem: Image(path.stem, path.suffix[1:], path) for path in paths}


def _hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]
