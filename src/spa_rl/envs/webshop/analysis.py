"""Text to search terms, as Lucene's English analyser does it."""

from functools import lru_cache
from itertools import chain

import regex

from spa_rl.envs.webshop.stemmer import stem

_STOP_WORDS = frozenset(
    "a an and are as at be but by for if in into is it no not of on or such that the their then there "
    "these they this to was will with".split()
)
_LONGEST_TOKEN = 255

# Unicode word segmentation (UAX 29), reduced to the segments that Lucene keeps.
_MARKS = r"[\p{WB=Extend}\p{WB=Format}\p{WB=ZWJ}]*"
_LETTER = rf"(?:[\p{{WB=ALetter}}\p{{WB=Hebrew_Letter}}]{_MARKS})"
_DIGIT = rf"(?:\p{{WB=Numeric}}{_MARKS})"
_IN_WORD = rf"[\p{{WB=MidLetter}}\p{{WB=MidNumLet}}']{_MARKS}"
_IN_NUMBER = rf"[\p{{WB=MidNum}}\p{{WB=MidNumLet}}']{_MARKS}"
_JOINER = rf"(?:\p{{WB=ExtendNumLet}}{_MARKS})"
_RUN = (
    rf"(?:(?:{_LETTER}+(?:{_IN_WORD}{_LETTER}+)*|{_DIGIT}+(?:{_IN_NUMBER}{_DIGIT}+)*)+"
    rf"|(?:\p{{WB=Katakana}}{_MARKS})+)"
)
# Lucene's Unicode version counted most of the Miscellaneous Symbols, such as ★ and ♬, as pictographs.
_PICTOGRAPH = (
    r"[\p{Extended_Pictographic}\u2388\u2600-\u2605\u2607-\u2612\u2614-\u2685\u2690-\u2705\u2708-\u2712\u2763-\u2767]"
    r"[\p{WB=Extend}\p{WB=Format}]*"
)
_TOKEN = regex.compile(
    "|".join(
        [
            rf"{_JOINER}*{_RUN}(?:{_JOINER}+{_RUN})*{_JOINER}*",
            rf"[\p{{Script=Han}}\p{{Script=Hiragana}}]{_MARKS}",
            rf"(?:\p{{Line_Break=Complex_Context}}{_MARKS})+",
            rf"{_PICTOGRAPH}(?:\u200d{_PICTOGRAPH})*",
            r"\p{WB=Regional_Indicator}{2}",
            r"[#*]\ufe0f?\u20e3",
            # Passes over a row of underscores once, not once from each of them.
            rf"{_JOINER}++(*SKIP)(*FAIL)",
        ]
    )
)


def analyse(text: str) -> list[str]:
    # No token holds a space, so the work on each word can be remembered.
    return list(chain.from_iterable(map(_terms_of_word, text.lower().split(" "))))


@lru_cache(maxsize=1 << 17)
def _terms_of_word(word: str) -> tuple[str, ...]:
    tokens = [word] if word.isascii() and word.isalnum() else _TOKEN.findall(word)
    if len(word) > _LONGEST_TOKEN:
        tokens = [token[at : at + _LONGEST_TOKEN] for token in tokens for at in range(0, len(token), _LONGEST_TOKEN)]
    return tuple(filter(None, map(_term, tokens)))


def _term(token: str) -> str:
    if token.endswith(("'s", "\u2019s", "\uff07s")):
        token = token[:-2]
    return "" if token in _STOP_WORDS else stem(token)
