"""An answer as a value and a unit. Nouns may be any, so the words that are listed are those that are no unit."""

import math
import re
from string import ascii_lowercase
from typing import NamedTuple

_SCALES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "lakh": 10**5, "million": 10**6, "crore": 10**7}
_SCALES |= {"billion": 10**9, "bn": 10**9, "trillion": 10**12, "百": 100, "千": 10**3, "万": 10**4, "亿": 10**8}
_SMALL = "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen"
_NUMBERS = {word: number for number, word in enumerate(f"{_SMALL} seventeen eighteen nineteen".split())}
_NUMBERS |= {
    word: 20 + 10 * n for n, word in enumerate("twenty thirty forty fifty sixty seventy eighty ninety".split())
}
_FRACTIONS = "half halve third fourth fifth sixth seventh eighth ninth tenth hundredth thousandth millionth".split()
# They deny, doubt, bound or change the number beside them.
_QUALIFIERS = {word + plural for word in (*_SCALES, *_NUMBERS, *_FRACTIONS) for plural in ("", "s")} | set(
    """or and nor but if unless except not no never none cannot is are was were be would could might may seems
    wrong incorrect false invalid impossible mistake error maybe perhaps possibly probably guess unsure unknown
    least most than over under above below beyond upward upwards onward onwards minimum maximum max between almost
    nearly too plus minus negative squared cubed factorial root power divided multiplied doubled tripled halved
    quadrillion sqrt infinity inf mod theta alpha beta""".split()
)
_CHINESE_QUALIFIERS = re.compile("[或不没非错到至半负百千万亿]|以[上下内]|多$|左右|可能|分之")
# Each unit's spellings, in the singular. Two answers that name different ones of these differ.
_SPELLINGS = """
mm millimeter millimetre | cm centimeter centimetre 厘米 | dm | nm | m meter metre 米 | km kilometer kilometre 千米 公里
| inch inche | ft foot feet | yd yard | mi mile | mg milligram | g gram 克 | kg kilogram 千克 公斤 | lb pound £
| oz ounce | ml milliliter millilitre | l liter litre 升 | gal gallon | ms millisecond | s sec second 秒
| min minute 分钟 | h hr hour 小时 | day 天 | week | month | yr year | am | pm | bc bce | ad ce
| dollar $ usd | cent ¢ | euro € eur | yuan ¥ 元 | rupee ₹ rs | % percent percentage pct | ° degree deg 度 | rad radian
| c celsius | f fahrenheit | k kelvin | n newton | j joule | kj | w watt | kw | kwh | v volt | pa | kpa | hz | mol | ev
| kb | mb | gb | / per | ^2 square sq 平方 | ^3 cubic cu 立方
"""
_MEASURES = {spelling: unit.split()[0] for unit in _SPELLINGS.split("|") for spelling in unit.split()}
_SHORT_WORDS = set("a an of in on at to by as it he up".split())
# A value means something else without these.
_NEVER_OMITTED = {"am", "pm", "bc"}
_CURRENCY = re.compile(r"^(-?) ?(?:US ?)?\\?([$£€¥₹]) ?")
_ROUGHLY = re.compile(r"^(?:about|approximately|exactly|roughly|\\approx|=) ?", re.IGNORECASE)
_LABEL = re.compile(r"([A-Za-z][a-z]{2}[A-Za-z' ]*?|It) ?(?::|=| is | are ) ?(?=.*\d)")
_AFFIRMATION = re.compile(
    r" (?:is|are) (?:the )?(?:final |correct |right )?(?:answer|correct|left|needed)$| left over$"
)
_VALUE_END = re.compile(r"(?:[\d})\]]|\\pi)(?![\d.,]*\d)")
_CHINESE = "|".join(spelling for spelling in _MEASURES if spelling[0] >= "\u4e00")
_TOKEN = re.compile(rf"[A-Za-z]+(?:['-][A-Za-z]+)*|{_CHINESE}|\^-?\d|\S")


class Quantity(NamedTuple):
    value: str
    scale: int = 1
    unit: tuple[str, ...] = ()


def read_quantity(text: str) -> Quantity:
    """`text` is tidy. If what follows the value is more than a unit, it stays part of the value."""
    text = _AFFIRMATION.sub("", text)
    if (label := _LABEL.match(text)) and not qualifies(re.sub("(?i)m(ax|in)imum", "", label[1])):
        text = text[label.end() :]
    exact, _, rounded = _ROUGHLY.sub("", text).partition(r"\approx")
    text = exact.strip() if not rounded or re.search(r"\d|\\pi", exact) else f"{exact}={rounded}"
    money = _CURRENCY.match(text)
    text = _in_digits(_CURRENCY.sub(r"\1", text))
    unit = (_MEASURES[money[2]],) if money else ()
    for end in _VALUE_END.finditer(text):
        if suffix := _read_suffix(text[end.end() :]):
            return Quantity(text[: end.end()], suffix[0], unit + suffix[1])
    return Quantity(text, 1, unit)


def units_agree(answer: tuple[str, ...], truth: tuple[str, ...]) -> bool:
    """Whether the units agree. Either side may have no unit, and one side may describe its things more fully."""
    if not answer or not truth:
        return not _NEVER_OMITTED.intersection(truth)
    measures = [[word for word in dict.fromkeys(unit) if word in _MEASURES] for unit in (answer, truth)]
    powers_first = [sorted(words, key=lambda word: not word.startswith("^")) for words in measures]
    return powers_first[0] == powers_first[1] and (set(answer) <= set(truth) or set(truth) <= set(answer))


def qualifies(text: str) -> bool:
    words = re.findall("[a-z]+", text.lower().replace("n't", " not"))
    return not _QUALIFIERS.isdisjoint(words)


def _in_digits(text: str) -> str:
    words = re.match(r"([A-Za-z]+)(?:[- ](one|two|three|four|five|six|seven|eight|nine)\b)?", text)
    if (
        not words
        or "quarter" in text
        or (number := _NUMBERS.get(words[1].lower())) is None
        or (words[2] and number < 20)
    ):
        return text
    return f"{number + _NUMBERS.get(words[2], 0)}{text[words.end() :]}"


def _read_suffix(text: str) -> tuple[int, tuple[str, ...]] | None:
    if re.fullmatch(r" ?(?:\^\{? ?)?(?:st|nd|rd|th) ?\}?", text):
        return 1, ()
    # `2m` is a product and `2 m` a length. `2^2` is neither.
    if re.match(r"[A-Za-z](?![A-Za-z/.])| ?[\^/]", text) and not re.fullmatch(r" ?/ ?[a-z]{3,}", text):
        return None
    if text.startswith("."):  # As in the heading `2. Check the sum`.
        return None
    text = re.sub(r"(?i)\b([ap])\. ?m\b|\b(b)\. ?(?=c\b)", lambda dots: re.sub("[. ]", "", dots[0]), text)
    text = re.sub(r"\^ ?\{ ?(-?\d) ?\}", r"^\1", text).replace("mph", "mi/h").replace("kph", "km/h")
    tokens = _TOKEN.findall(re.sub(r"^ ?\((.{4,})\)$", r" \1", text).replace("\\$", "$").replace(".", " "))
    scales = []
    while tokens and (scale := _SCALES.get(tokens[0].lower().removesuffix("s"))):
        scales.append(scale)
        del tokens[0]
    if not (tokens or scales) or not all(map(_is_unit, tokens)):
        return None
    unit = tuple(
        _MEASURES.get(word) or _MEASURES.get(_singular(word), _singular(word)) for word in map(str.lower, tokens)
    )
    if unit and (unit[-1] == "/" or (unit[-1] in _SHORT_WORDS and unit[-1] not in ("in", "it", "up"))):
        return None
    if _CHINESE_QUALIFIERS.search("".join(unit)):
        return None
    return math.prod(scales), tuple("inch" if unit[-1] == word == "in" else word for word in unit)


def _is_unit(token: str) -> bool:
    word = token.lower()
    if word in _MEASURES or word in _SHORT_WORDS or (len(word) > 2 and _singular(word) in _MEASURES):
        return token not in list("cfknjwvMGSH")  # In this case they are variables, or stand for millions.
    if not word.isascii():
        return "\u4e00" <= word <= "\u9fff"
    is_word = len(word) > 2 and bool(re.search("[aeiou]|[^xz]y", word)) and word not in ascii_lowercase
    return (is_word and not qualifies(word)) or word.startswith("^-")


def _singular(word: str) -> str:
    return word.removesuffix("s") if len(word) > 2 else word
