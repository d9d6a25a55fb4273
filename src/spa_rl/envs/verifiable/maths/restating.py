"""An answer that only repeats the question has the truth's value, and must still earn nothing."""

import math
import re

from spa_rl.envs.verifiable.maths.spelling import tidy

_PLAIN_SPELLINGS = [
    (r"\\(?:times|cdot|ast)|\b(?:times|multiplied by)\b|(?<=\d) x (?=\d)", "*"),
    (r"\\div|\bdivided by\b", "/"),
    (r"\bplus\b", "+"),
    (r"\bminus\b", "-"),
    (r"\\frac ?(\d)(\d)", r"\1/\2"),
    (r"\\frac ?\{([^{}]*)\} ?\{([^{}]*)\}", r"\1/\2"),
    (r"(?<=\d),(?=\d{3})", ""),
    (r"(?<=[\d)]) ?\((?=\d)", "*("),
    (r"[\s{}()$]", ""),
]
_OPERATION = re.compile(r"(?<=[\w!])[-+*/^]|\d!|\\(?:sqrt|binom|frac|log|ln|sin|cos|tan|sum|prod|int|lim|gcd|lfloor)")
_NUMBER = re.compile(r"\d+(?:\.\d+)?")
_ARITHMETIC = re.compile(r"[-+*/^!\d.]+")
_LONGEST_QUESTION = 20_000


def restates(answer: str, truth: str, question: str) -> bool:
    if len(answer) > _LONGEST_QUESTION:
        return False
    answer, truth = tidy(answer), tidy(truth)
    if "=" not in answer and not _OPERATION.search(_plain(answer)):
        return False
    question = tidy(question[-_LONGEST_QUESTION:])
    if "=" in answer and "=" not in truth:
        if _is_unsolved(answer.partition("=")[0], question):
            return True
        answer = answer.rpartition("=")[2]
    given, wanted = _plain(answer), _plain(truth.rpartition("=")[2] if "=" not in answer else truth)
    if given == wanted or not _OPERATION.search(given):
        return False
    if re.fullmatch(r"-?\d+", wanted) and _ARITHMETIC.fullmatch(given):
        # The question's own numbers in any order, perhaps with `+ 0` or `* 1` to disguise them.
        numbers = set(_NUMBER.findall(given)) - {"0", "1"}
        if numbers and numbers <= set(_NUMBER.findall(re.sub(r"(?<=\d),(?=\d{3})", "", question))):
            return True
    if _is_in_lowest_terms(given) and not re.search("decimal|percent|mixed number", question, re.IGNORECASE):
        return False
    return bool(re.search(rf"(?<![\d.^*/+-]){re.escape(given)}(?![\d^*/+-])", _plain(question)))


def _plain(text: str) -> str:
    for pattern, replacement in _PLAIN_SPELLINGS:
        text = re.sub(pattern, replacement, text)
    return text


def _is_unsolved(left_side: str, question: str) -> bool:
    """`x = 5` and `f(2) = 5` name their value. `x + 1 = 5` does so only if the question asks for `x + 1`."""
    outside_brackets = re.sub(r"(?<=[A-Za-z'])\([^()]*\)|_\{[^{}]*\}|_\w|\^\{?-1\}?|\\[A-Za-z]+", "", left_side)
    has_variable = re.search(r"(?<![A-Za-z])[A-Za-z](?![A-Za-z])", outside_brackets)
    if not has_variable or not re.search(r"[-+*/^\d]", outside_brackets):
        return False
    return not re.search(rf"(?<![\d^*/+=-]){re.escape(_plain(left_side))}(?![\d^*/+-]|=(?!\?|$))", _plain(question))


def _is_in_lowest_terms(text: str) -> bool:
    """Such a fraction is worked out, even if the question happens to have it too."""
    fraction = re.fullmatch(r"-?(\d{1,50})/(\d{1,50})", text)
    return fraction is not None and math.gcd(int(fraction[1]), int(fraction[2])) == 1 and fraction[2] != "1"
