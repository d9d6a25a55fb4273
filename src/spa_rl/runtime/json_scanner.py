"""JSON values that lines do not separate, read one at a time.

ijson cannot do this job: it refuses the bare `NaN` that a catalogue may hold.
"""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

# A real record has some 10,000 characters, and is 4 deep.
LONGEST_RECORD = 64_000_000
DEEPEST_RECORD = 64
_BLOCK = 1 << 16
_SPACE = re.compile(r"[ \t\r\n]*")
_PLAIN = json.JSONDecoder()


class Scanner:
    """`start` is what was already read of the text, past the bracket of an array or of `entries`."""

    def __init__(self, text: TextIO, start: str, longest: float, decoder: json.JSONDecoder = _PLAIN) -> None:
        self._text = text
        self._held = start
        self._at = 0
        self._longest = longest
        self._decoder = decoder

    def passes(self, bracket: str) -> bool:
        """Whether this bracket comes next. If so, it is read."""
        return self._peek() == bracket and bool(self._take())

    def array(self) -> Iterator[Any]:
        mark = self._take() if self._peek() == "]" else ","
        while mark == ",":
            yield self._value()
            mark = self._take()
        if mark != "]" or self._peek():
            raise ValueError("the JSON array is cut off, lacks a comma, or has text after it")

    def entries(self) -> Iterator[tuple[str, Any]]:
        mark = self._take() if self._peek() == "}" else ","
        while mark == "," and isinstance(key := self._value(), str) and self._take() == ":":
            yield key, self._value()
            mark = self._take()
        if mark != "}" or self._peek():
            raise ValueError("the JSON object is cut off, lacks a comma, or has text after it")

    def sequence(self) -> Iterator[Any]:
        while self._peek():
            yield self._value()

    def _value(self) -> Any:
        self._peek()
        while True:
            try:
                value, end = self._decoder.raw_decode(self._held, self._at)
            except (ValueError, RecursionError) as error:
                near_end = getattr(error, "pos", 0) > len(self._held) - 16 or "Unterminated" in str(error)
                if not (near_end and self._read_more()):
                    raise ValueError(complaint(error)) from error
            else:
                if end - self._at > self._longest:
                    raise ValueError(too_long(self._longest))
                # A number that ends with the text held may go on.
                if end < len(self._held) or not self._read_more():
                    self._at = end
                    return value

    def _peek(self) -> str:
        while True:
            self._at = _SPACE.match(self._held, self._at).end()  # type: ignore[union-attr]
            if self._at < len(self._held) or not self._read_more():
                return self._held[self._at : self._at + 1]

    def _take(self) -> str:
        mark = self._peek()
        self._at += len(mark)
        return mark

    def _read_more(self) -> bool:
        unused = len(self._held) - self._at
        if unused > self._longest:
            raise ValueError(too_long(self._longest))
        if more := self._text.read(max(unused, _BLOCK)):
            self._held = self._held[self._at :] + more
            self._at = 0
        return bool(more)


def complaint(error: Exception) -> str:
    if isinstance(error, RecursionError):
        return f"it is nested deeper than the limit of {DEEPEST_RECORD}"
    return f"it is not valid JSON ({getattr(error, 'msg', error)})"


def too_long(longest: float) -> str:
    return f"it is longer than the limit of {longest:,} characters"
