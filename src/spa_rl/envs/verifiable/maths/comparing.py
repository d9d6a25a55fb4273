"""Whether an answer equals the truth: as text, a time of day, a plain number, or else a formula."""

import re
from decimal import Decimal
from fractions import Fraction

from spa_rl.envs.verifiable.maths.quantities import Quantity, qualifies, read_quantity, units_agree
from spa_rl.envs.verifiable.maths.spelling import squeezed, tidy
from spa_rl.envs.verifiable.worker import Worker

_SECONDS = 10
_LONGEST = 1000
_NUMBER = re.compile(r"[-+]?(?:(?:[1-9]\d{0,2}(?:,\d\d)*(?:,\d{3})+|\d+)(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d{1,3})?")
_CLOCK = re.compile(r"([01]?\d|2[0-3])(?::([0-5]\d))?")
_WORDS_ONLY = re.compile(r"(?:[^\W\d_]|[ ,.']|(?<=[a-z]{2})-(?=[a-z]{2}))+")
_OPTION = re.compile(r"(?:(?i:option|choice) )?\(? ?([A-Ja-j]) ?(?:\)|[.:](?= )|$)(.*)")


class Comparer:
    def __init__(self) -> None:
        # sympy can take for ever over a short formula, such as a tower of powers.
        self._formulas = Worker("The comparison of formulas", _formulas, _SECONDS)

    def equal(self, answer: str, truth: str) -> bool:
        """`TimeoutError` if the answer is too costly to work out."""
        if len(answer) > _LONGEST + len(truth):
            return False
        answer = tidy(answer)
        truth = tidy(truth)
        if squeezed(answer) == squeezed(truth):
            return bool(truth)
        if (option := _OPTION.fullmatch(truth)) and not option[2] and (chosen := _option(answer)):
            return chosen == option[1].upper()
        given = read_quantity(answer)
        wanted = read_quantity(truth)
        if (times := _same_time(given, wanted)) is not None:
            return times
        if units_agree(given.unit, wanted.unit) and self._same_amount(given, wanted):
            return True
        # A lone letter that was taken for a unit may be a variable.
        lone_letter = any(
            one.unit and re.search(r" [A-Za-z]$", text) for one, text in ((given, answer), (wanted, truth))
        )
        return lone_letter and self._formulas.call("equal", answer, truth)

    def _same_amount(self, given: Quantity, wanted: Quantity) -> bool:
        """50% is both 50 and 0.5, since the question may have asked for either."""
        ratio = Fraction(given.scale, wanted.scale)
        percent = Fraction(100) ** (("%" in wanted.unit) - ("%" in given.unit))
        ratios = [ratio] if percent == 1 else [ratio, ratio * percent]
        return any(self._same_value(given.value, wanted.value, one) for one in ratios)

    def _same_value(self, answer: str, truth: str, ratio: Fraction) -> bool:
        """Whether `answer` times `ratio` is `truth`."""
        given = _number(answer)
        wanted = _number(truth)
        if given is not None and wanted is not None:
            rounded = ratio == 1 and (_rounds(given, wanted) or _rounds(wanted, given))
            return rounded or Fraction(given) * ratio == Fraction(wanted)
        if _WORDS_ONLY.fullmatch(answer) and _WORDS_ONLY.fullmatch(truth):
            return _items(answer) == _items(truth)
        answer = answer if given is None else f"{given:f}"
        truth = truth if wanted is None else f"{wanted:f}"
        if ratio != 1:
            answer = rf"({answer}) \cdot \frac{{{ratio.numerator}}}{{{ratio.denominator}}}"
        return squeezed(answer) == squeezed(truth) or self._formulas.call("equal", answer, truth)


def _formulas() -> object:
    from spa_rl.envs.verifiable.maths import formulas

    return formulas


def _number(text: str) -> Decimal | None:
    text = squeezed(text) if ", " not in text else text
    return Decimal(text.replace(",", "")) if _NUMBER.fullmatch(text) else None


def _rounds(short: Decimal, full: Decimal) -> bool:
    """Whether `short` is `full` to six places or more, of which four are significant."""
    _, digits, exponent = short.as_tuple()
    unit = Fraction(10) ** int(exponent)
    return int(exponent) <= -6 and len(digits) >= 4 and abs(Fraction(short) - Fraction(full)) <= unit / 2


def _items(words: str) -> list[str]:
    """Split an answer into its items. A list may come in any order, but the letters of a word may not."""
    return sorted(re.sub(r"[ .'-]", "", item) for item in re.split(r",? and |,", words.casefold()))


def _option(answer: str) -> str | None:
    """The letter of `(B)` or `B. 42`, unless more letters or doubts follow."""
    option = _OPTION.fullmatch(answer)
    if not option or qualifies(option[2]) or re.search(r"\b[A-J]\b|\([a-j]\)", option[2]):
        return None
    return option[1].upper()


def _same_time(given: Quantity, wanted: Quantity) -> bool | None:
    """Compare two times of day, or return None for other answers. As ratios, 7:15 and 14:30 would be equal."""
    minutes = []
    for value, _, unit in (given, wanted):
        clock = _CLOCK.fullmatch(value.replace(" ", ""))
        if not clock or unit not in ((), ("am",), ("pm",)) or not (unit or clock[2]):
            return None
        hour = int(clock[1]) % 12 + 12 * (unit == ("pm",)) if unit else int(clock[1])
        minutes.append(60 * hour + int(clock[2] or 0))
    if given.unit and not wanted.unit and squeezed(given.value) == squeezed(wanted.value):
        return True
    return minutes[0] == minutes[1]
