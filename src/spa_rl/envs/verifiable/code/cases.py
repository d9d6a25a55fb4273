"""A code task's tests, and when a result is the expected one."""

import json
import math
import re
from contextlib import suppress
from decimal import Decimal
from fractions import Fraction
from typing import Any, Self

from pydantic import AliasChoices, BaseModel, Field, field_validator, model_validator

from spa_rl.data.message_layouts import without_nulls

_DECIMAL = re.compile(r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d{1,3})?")
_MILLIONTH = Decimal("1e-6")


class Tests(BaseModel):
    inputs: list[Any] = []
    outputs: list[Any] = []
    function: str | None = Field(None, validation_alias=AliasChoices("fn_name", "entry_point"))
    checker: str | None = Field(None, validation_alias=AliasChoices("checker", "test"))

    @classmethod
    def of(cls, ground_truth: Any) -> "Tests":
        return cls.model_validate(
            without_nulls(json.loads(ground_truth) if isinstance(ground_truth, str) else ground_truth)
        )

    @field_validator("function")
    @classmethod
    def _bare(cls, function: str | None) -> str | None:
        return function and function.removeprefix("Solution().")

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if self.checker and not self.function:
            raise ValueError("a checker needs the fn_name that it calls")
        if not self.checker and (not self.inputs or len(self.inputs) != len(self.outputs)):
            raise ValueError("tests need as many outputs as inputs, and at least one, or else a checker")
        if self.function and not self.checker:
            # APPS and LiveCodeBench write a call as text, with one JSON argument a line.
            cases = [
                ([json.loads(line) for line in given.splitlines()], json.loads(wanted))
                if isinstance(given, str) and isinstance(wanted, str)
                else (given, wanted)
                for given, wanted in zip(self.inputs, self.outputs, strict=True)
            ]
            self.inputs, self.outputs = map(list, zip(*cases, strict=True))
            if not all(isinstance(arguments, list) for arguments in self.inputs):
                raise ValueError("each input of a function must be a list of its arguments")
        return self

    @property
    def needs_pytest(self) -> bool:
        return bool(re.search(r"(?m)^\s*(?:import (?:\w+, *)*|from )pytest\b", self.checker or ""))

    def readings(self, source: str) -> list[list[Any]]:
        """The outputs. APPS and TACO wrap those of some functions in lists of one, and do not say which."""
        wrapped = re.search("apps|taco", source.lower()) and all(
            isinstance(wanted, list) and len(wanted) == 1 for wanted in self.outputs
        )
        return [[wanted[0] for wanted in self.outputs], self.outputs] if wrapped else [self.outputs]


def same_value(got: Any, wanted: Any) -> bool:
    """`wanted` came through JSON, which has no tuples and only text for keys."""
    got = got.tolist() if hasattr(got, "tolist") else got
    if isinstance(got, list | tuple) and isinstance(wanted, list):
        return len(got) == len(wanted) and all(map(same_value, got, wanted))
    if isinstance(got, dict) and isinstance(wanted, dict):
        named = {json.dumps(key) if key is None or type(key) is bool else str(key): got[key] for key in got}
        return len(got) == len(wanted) and all(key in named and same_value(named[key], wanted[key]) for key in wanted)
    if isinstance(got, int | float | Fraction | Decimal) and isinstance(wanted, float):
        with suppress(OverflowError, ValueError):  # It has no float.
            close = math.isclose(got, wanted, rel_tol=1e-6, abs_tol=1e-15 if wanted else 1e-9)
            return close or (math.isnan(got) and math.isnan(wanted))
        return False
    if isinstance(got, float) and isinstance(wanted, int) and math.isfinite(got):
        return abs(Fraction(got) - wanted) <= _MILLIONTH
    return got == wanted


def same_output(got: str, wanted: str) -> bool:
    lines = [[line.split() for line in text.strip().splitlines()] for text in (got, wanted)]
    if list(map(len, lines[0])) != list(map(len, lines[1])):
        return False
    return all(map(_same_word, got.split(), wanted.split()))


def as_text(value: Any) -> str:
    return "\n".join(map(str, value)) if isinstance(value, list) else str(value)


def _same_word(got: str, wanted: str) -> bool:
    """Compare a printed word with the expected one.

    A whole number is exact. A decimal may be off by a millionth, but with under six places not in its last digit.
    """
    if got == wanted or not (_DECIMAL.fullmatch(got) and _DECIMAL.fullmatch(wanted) and re.search(r"\.|e-", wanted)):
        return got == wanted
    number = Decimal(wanted)
    places = -int(number.as_tuple().exponent)
    rounding = Decimal("0.5").scaleb(-places)
    share = abs(number) * _MILLIONTH
    return abs(Decimal(got) - number) <= max(min(rounding, _MILLIONTH), share if places >= 6 else min(share, rounding))
