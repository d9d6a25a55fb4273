"""math-verify, less the answers that it wrongly calls equal. Only a worker imports this, since it is slow to load."""

import logging
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import Any

from math_verify import LatexExtractionConfig, parse, verify

from spa_rl.envs.verifiable.maths.quantities import qualifies

logging.disable()

# Its own removal of units drops any last word, and takes `2t` for 2.
_READING = LatexExtractionConfig(
    boxed_match_priority=0, normalization_config=replace(LatexExtractionConfig().normalization_config, units=False)
)
_COMMAND = re.compile(r"\\(?:begin|end)\{\w+\}(?:\{\w+\})?|\\[A-Za-z]+|\b(?:and|or|sqrt|inf|infinity)\b")
_NAME = re.compile(r"[A-Z]{2,}|(?<![^ ,])[A-Za-z]{3,}(?![^ ,])")
_BASE = re.compile(r"(?<![\w\\])\d[\dA-F.]*_\{? ?(\d+)")
_SPARE_LETTERS = (r"\xi ", r"\zeta ", r"\chi ", r"\upsilon ", r"\kappa ")


@lru_cache(maxsize=10_000)  # The rollouts of a task often give the same answer.
def equal(answer: str, truth: str) -> bool:
    if _differ_in_what_it_ignores(answer, truth) or not (_has_names_of(answer, truth) and _has_names_of(truth, answer)):
        return False
    given, wanted = map(_parse, _with_capitals_apart(answer, truth))
    if given is None or wanted is None:
        return False
    if _same_float(given, wanted):
        return True
    # Its tolerances are absolute, so they must shrink with the numbers.
    zeros = max([0, *_leading_zeros(given), *_leading_zeros(wanted)])
    if not verify(wanted, given, max(6, zeros + 4), 15 + 2 * zeros, timeout_seconds=None):
        return False
    sides = given.args if getattr(given, "is_Equality", False) else ()
    return not _differ(given, wanted) and not (sides and _differ(*sides))


def _differ_in_what_it_ignores(answer: str, truth: str) -> bool:
    """A number's base, primes and dots. It also reads `1 2` as a sum."""
    bases = [set(_BASE.findall(text)) for text in (answer, truth)]
    marks = [
        (text.rpartition("=")[2].count("'"), bool(re.search(r"\\[lc]?dots|\.\.\.", text))) for text in (answer, truth)
    ]
    apart = re.search(r"(?<![\^_\d])\d+ \d", _COMMAND.sub("_", answer))
    return bool(apart) or marks[0] != marks[1] or (all(bases) and bases[0] != bases[1])


def _parse(text: str) -> Any:
    text = re.sub(r"(?<![\^_\w])(\d+) ?\(", r"\1 \\cdot (", text)  # It would read `2(3)` as a mixed number.
    text = re.sub(r"\\?\$", "", text).replace("°", r"^\circ").replace("%", r"\%")
    found = parse(rf"\boxed{{{text}}}", [_READING], "no_fallback", "first_match", parsing_timeout=None)
    return found[0] if found else None


def _has_names_of(text: str, other: str) -> bool:
    """Words, and names such as `ABC`, would be read as products, whose letters may come in any order."""
    names = _NAME.findall(_COMMAND.sub(" ", other))
    if "=" in other and "=" not in text and not qualifies(other.rpartition("=")[0]):
        names = _NAME.findall(_COMMAND.sub(" ", other.rpartition("=")[2]))
    return all(name.lower() in text.lower().replace(" ", "") for name in names)


def _with_capitals_apart(*texts: str) -> list[str]:
    """Rename a capital whose small letter is also in the formula, since math-verify takes R and r for one variable."""
    letters = [set(_COMMAND.sub("", text)) for text in texts]
    capitals = sorted({one for used in letters for one in used if one.isupper() and one.lower() in used})
    names = dict(zip(capitals, _SPARE_LETTERS, strict=False))
    return [re.sub(r"\\[A-Za-z]+|[A-Z]", lambda token: names.get(token[0], token[0]), text) for text in texts]


def _leading_zeros(formula: Any) -> Iterator[int]:
    """Count the zeros after the decimal point of each number in a formula."""
    if getattr(formula, "is_number", False):
        with suppress(Exception):  # sympy has many ways to say that a number has no size.
            size = abs(formula.evalf(5, strict=True))
            if 0 < size < 1:
                yield -int(f"{size:.3e}".partition("e")[2]) - 1
    for part in formula if getattr(formula, "is_Matrix", False) else getattr(formula, "args", ()):
        yield from _leading_zeros(part)


def _same_float(one: Any, other: Any) -> bool:
    """Whether a product with a decimal in it differs from a number only by the error of floats."""
    with suppress(Exception):
        inexact = one.is_number and other.is_number and any(atom.is_Float for atom in one.atoms() | other.atoms())
        return inexact and bool(abs((one - other).evalf()) < 1e-14 * abs(other.evalf()))
    return False


def _differ(one: Any, other: Any) -> bool:
    """Whether they are exact numbers, and unequal. It overlooks a small difference between large ones."""
    with suppress(Exception):
        difference = (one.doit() - other.doit()).doit() if one.is_number and other.is_number else None
        return difference is not None and bool(difference.is_Rational) and difference != 0
    return False
