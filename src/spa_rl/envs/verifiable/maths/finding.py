"""Finding the answer in a reply. The ground truth is not used, so a reply gains nothing by offering several answers."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from spa_rl.envs.replies import without_thinking

_BOX = re.compile(r"\\(?:boxed|fbox)(?:\s*\{| +(-?[\w.]*\w))")
_BRACE = re.compile(r"(?<!\\)[{}]")
_BETWEEN_BOXES = re.compile(r"(?:[\s$,]|\\[()[\],; ]|\\q?quad|\\text\{|\}|\b(?:and|or)\b|\b[a-z](?:_\d)? ?=)+")
_TAGS = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL)
_LABEL = r"(?:(?:so|thus|therefore|the|my|final|correct),? ){0,4}answer(?: is)?\b|(?:最终)?答案[是为]?"
_MARK = re.compile(
    rf"(?P<hashes>#{{4,}})|(?:^|(?<=[.!?。>]))[ \t#*_>-]{{0,12}}+(?:{_LABEL})[*_ ]{{0,4}}[:\uff1a]",
    re.IGNORECASE | re.MULTILINE,
)
_LEADING_LABELS = re.compile(rf"(?:[\s*_]*(?:{_LABEL})[*_ ]*[:\uff1a]?)*[\s*_]*", re.IGNORECASE)
_LINE = re.compile(r"\\\[.*?\\\]|\$\$.*?\$\$|[^\n]*", re.DOTALL)
_TITLE = re.compile(r"(?:\d+[.)] +\**)?(?:[A-Za-z]{2}|[\u4e00-\u9fff])|[^\w\s\\$(\[{<>|.+-] +[A-Za-z]{2}")
_SENTENCE = re.compile(r"(?<![\\\w])[A-Za-z]{2,} +[A-Za-z]{2,}")
# No answer is this long, and a reply that repeats a mark for ever must not take long to read.
_LONGEST = 2000
_MOST_MARKS = 50


class _Found(NamedTuple):
    # False for what may as well be a heading or a closing sentence.
    sure: bool
    start: int
    text: str | None


def find_answer(reply: str) -> str | None:
    """The last box, `<answer>`, `####` line or `Answer:` line. A line of words counts only if there is no other."""
    text = without_thinking(reply)
    found = [*_last_boxes(text), *_lines(text)]
    for tags in _TAGS.finditer(text):
        if (inner := tags[1].strip()) and not _MARK.search(inner):
            found.append(_Found(not _SENTENCE.search(inner), tags.start(), inner))
    return max(found, key=lambda one: one[:2]).text if found else None


def _last_boxes(text: str) -> Iterator[_Found]:
    """Boxes in a list, such as two roots or two guesses, are one answer."""
    contents: list[str] = []
    start = len(text)
    for box in reversed(list(_BOX.finditer(text))[-_MOST_MARKS:]):
        end = box.end() if box[1] else _closing(text, box.end())
        if contents and not (end and _lists(text[end:start])):
            break
        if not end:
            yield _Found(True, box.start(), None)
            return
        if content := box[1] or text[box.end() : end - 1].strip():
            contents = [content, *contents]
            start = box.start()
    if contents:
        yield _Found(True, start, ", ".join(dict.fromkeys(contents)))


def _closing(text: str, start: int) -> int | None:
    depth = 1
    for brace in _BRACE.finditer(text, start):
        depth += 1 if brace[0] == "{" else -1
        if not depth:
            return brace.end()
    return None


def _lists(between: str) -> bool:
    return bool(_BETWEEN_BOXES.fullmatch(between) and re.search(r"(?<!\\),|and|or", between))


def _lines(text: str) -> Iterator[_Found]:
    for mark in list(_MARK.finditer(text))[-_MOST_MARKS:]:
        # Hashes that close a line, as in `#### 18 ####`, open nothing.
        before = text[: mark.start()].rpartition("\n")[2]
        after = text[mark.end() :].partition("\n")[0]
        if mark["hashes"] and "####" in before and not after.strip():
            continue
        rest = _LEADING_LABELS.sub("", text[mark.end() : mark.end() + _LONGEST], count=1)
        line = _LINE.findall(rest)[0].partition("</answer>")[0].strip(" \t\r*#")
        if line := line.removesuffix("I hope it is correct.").strip():
            wordy = _TITLE.match(line) or (not mark["hashes"] and _SENTENCE.search(line))
            yield _Found(not wordy, mark.start(), line)
