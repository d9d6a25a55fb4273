"""Finding a held-out question in a text that may have an instruction around it."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

from spa_rl.data.images import MARK

# A shorter question, such as "2 + 2", may be a part of many others. Only an equal text counts as asking it.
SHORTEST_CONTAINED = 12
_SHORTEST_PART = 20
_FIRST_WORDS = 2
_UP_TO_A_SENTENCES_END = re.compile(r".*(?:[.:?!]\s|[\n\u3002\uff1a])", re.DOTALL)
_A_SENTENCES_START = re.compile(r"\n|(?<=[.?!])\s|(?<=[\u3002\uff1f])|\s(?=[A-Z])")
# Chinese has no spaces, so each of its characters is a word.
_WORD = re.compile(r"[\u3000-\u9fff\uff00-\uffef]|[^\s\u3000-\u9fff\uff00-\uffef]+")
_WRAPPER = re.compile(r'</?[A-Za-z_]{2,}>|<\|\w+\|>|\[/?[A-Z_]{3,}\]|(?<!\w)\*\*|\*\*(?![\w(])|["`\u201c\u201d]')

Words = tuple[str, ...]


def words_of(text: str) -> Words:
    """Spacing, letter case, tags, quotes and the marks that end a sentence do not count."""
    words = _WORD.findall(_WRAPPER.sub(" ", MARK.sub(r" \g<0> ", text)).casefold())
    return tuple(word.strip("'").rstrip(".?") or word for word in words)


def without_shared_instruction(prompts: Sequence[str]) -> list[str]:
    """Remove the whole sentences that all these prompts begin or end with."""
    if len(set(prompts)) < 2:
        return list(prompts)
    opening = _UP_TO_A_SENTENCES_END.match(_shared_start(prompts))
    rests = [prompt[opening.end() if opening else 0 :] for prompt in prompts]
    ending = _shared_start([rest[::-1] for rest in rests])[::-1]
    closing = _A_SENTENCES_START.search(ending)
    n_closing = len(ending) - closing.start() if closing else 0
    questions = [rest[: len(rest) - n_closing].strip() for rest in rests]
    # "Double this: 5" and "Halve this: 5" differ in their instruction alone.
    return [
        question if len(question) >= SHORTEST_CONTAINED else prompt
        for question, prompt in zip(questions, prompts, strict=True)
    ]


def _shared_start(texts: Sequence[str]) -> str:
    first, last = min(texts), max(texts)
    return next((first[:at] for at, character in enumerate(first) if character != last[at]), first)


class QuestionFinder:
    def __init__(self, questions: Mapping[int, str]) -> None:
        """`questions` has the text of each task that is to be found."""
        self._tasks: dict[Words, list[int]] = defaultdict(list)
        self._lengths_by_start: dict[Words, set[int]] = defaultdict(set)
        for task, question in questions.items():
            words = words_of(question)
            self._tasks[words].append(task)
            if len(question) >= SHORTEST_CONTAINED:
                self._lengths_by_start[words[:_FIRST_WORDS]].add(len(words))

    def asked_in(self, text: str) -> list[int]:
        words = words_of(text)
        found = set(self._tasks.get(words, ()))
        for start in range(len(words)):
            for n_first in range(1, _FIRST_WORDS + 1):
                for length in self._lengths_by_start.get(words[start : start + n_first], ()):
                    found.update(self._tasks.get(words[start : start + length], ()))
        return sorted(found)


class PromptFinder:
    """The other way round: it finds a bare question in held-out prompts, whose instructions may all differ."""

    def __init__(self, prompts: Mapping[int, str]) -> None:
        self._tasks = list(prompts)
        self._lines = "\n".join(map(_as_line, prompts.values()))

    def holding(self, question: str) -> list[int]:
        """The first task whose prompt has this whole question in it."""
        found = self._lines.find(_as_line(question)) if len(question) >= _SHORTEST_PART else -1
        return [] if found < 0 else [self._tasks[self._lines.count("\n", 0, found)]]


def _as_line(text: str) -> str:
    return f" {' '.join(words_of(text))} "
