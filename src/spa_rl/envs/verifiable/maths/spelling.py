"""Normalising the many ways in which Markdown, LaTeX and Unicode can write one answer."""

import re
import unicodedata
from fractions import Fraction

_SIGNS = {"\u2212": "-", "\u2013": "-", "\u00d7": r"\times ", "·": r"\cdot ", "⋅": r"\cdot ", "÷": "/", "π": r"\pi "}
_SIGNS |= {"∞": r"\infty ", "≤": r"\le ", "≥": r"\ge ", "≠": r"\ne ", "±": r"\pm ", "\u222a": r"\cup "}
_SIGNS |= {"≈": r"\approx ", "∅": r"\emptyset ", "。": ".", "\u2019": "'", "\u2044": "/", "\u200b": ""}
_TEXT = r"\\(?:text(?:bf|it|rm|normal|sf|tt)?|math(?:rm|bf|it|sf)|mbox|boldsymbol|boxed)"
_REWRITES = [
    (r"\\left\b\.?|\\right\b\.?|\\[bB]igg?[lr]?\b|\\displaystyle|\\(?:rm|bf)\b", ""),
    (r"\\[dtc]frac", r"\\frac"),
    (r"(?<=\d)(?:\{,\}|,\\!) ?(?=\d{3}(?!\d))", ""),
    (r"(?<=\d)\{,\}(?=\d)", "."),
    (r"^~", r"\\approx "),
    (r"(?<!\\)\\[,;:! ]|\\q?quad|\\thinspace|~", " "),
    # Twice, for one inside another.
    *[(_TEXT + r" ?\{((?:[^{}]|\{[^{}]*\})*)\}", r" \1 ")] * 2,
    (r"\^ ?\{? ?\\circ ?\}|\^ ?\\circ|\\degree|\\textdegree", "°"),
    (r"\\%", "%"),
    (r"(?<!\\)\\[()[\]]|`|^[\s*_]+|[\s*_]+$|\*\*(?![\d(-])|(?<![\w)])\*\*", " "),
    (r"\*\*", "^"),
    (r"^[ (]*\$\$?([^$]*)\$\$?", lambda math: math[0].replace("$", " ")),
    (r"\s+", " "),
    (r"^ |(?<!\.)\. ?$| $", ""),
    (r" $", ""),
    (r"""^(["'])(.*)\1$|^\{([^{},]*)\}$""", r"\2\3"),
    (r"(?<![\d.])\d{1,3}(?: \d{3})+(?![\d/])", lambda number: number[0].replace(" ", "")),
    (r"(?<![\d./])(\d+) (\d+)/(\d+)", r"\1\\frac{\2}{\3}"),
    (r"(\d*)\.(\d*)\\(?:overline|bar) ?\{(\d{1,50})\}", lambda parts: _repeating(*parts.groups())),
    (r"(?<=\d) ?x ?(?=10 ?\^)", r"\\times "),
    (r"√ ?(\d+|[a-z])", r"\\sqrt{\1}"),
    (r"√", "sqrt"),
    (r"(?<![\\a-zA-Z])(pi|sin|cos|tan|log|ln|exp)(?![a-zA-Z])", r"\\\1"),
    (r"^(?:negative|minus) (?=\d)", "-"),
    (r"<=", r"\\le "),
    (r">=", r"\\ge "),
    (r"(?<= )!=|(?<=^\w)!=", r"\\ne "),
]


def tidy(text: str) -> str:
    # Unicode's own normal form would turn both 2² and 2½ into more digits.
    text = re.sub("[⁰¹²³⁴-⁹⁻]+", lambda power: f"^{{{power[0]}}}", text)
    text = re.sub("[¼-¾⅐-⅞]", r" \g<0>", text)
    text = unicodedata.normalize("NFKC", text).translate(str.maketrans(_SIGNS))
    for pattern, replacement in _REWRITES:
        text = re.sub(pattern, replacement, text)  # type: ignore[call-overload]
    return text


def squeezed(text: str) -> str:
    """Remove all spaces except those between digits."""
    return re.sub(r"(?<!\d) | (?!\d)", "", text)


def _repeating(whole: str, once: str, again: str) -> str:
    value = Fraction(int(whole + once + again) - int(f"0{whole}{once}"), 10 ** len(once) * (10 ** len(again) - 1))
    return rf"\frac{{{value.numerator}}}{{{value.denominator}}}"
