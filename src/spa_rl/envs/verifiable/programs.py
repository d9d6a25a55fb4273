"""The code reward: 1 if the reply's program passes every test. Expected answers never enter its sandbox."""

import ast
import json
import math
import os
import re
import textwrap
import threading
from typing import Any, Self

from pydantic import AliasChoices, BaseModel, Field, model_validator

from spa_rl.config import TaskSettings
from spa_rl.envs.replies import without_thinking
from spa_rl.envs.verifiable.sandbox import Failed, sandboxed
from spa_rl.formats.dialogues import without_nulls

# A program that must share a core would run out of time unfairly.
_CORES = threading.Semaphore(os.cpu_count() or 1)
_FENCE = re.compile(r"^[ \t]*```[ \t]*(\w*)[ \t\r]*$", re.MULTILINE)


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


def find_code(reply: str) -> str | None:
    """The last closed block that is Python, or names no language."""
    parts = _FENCE.split(without_thinking(reply))
    blocks = [
        parts[at + 1] for at in range(1, len(parts) - 2, 4) if parts[at].lower() in ("", "python", "py", "python3")
    ]
    return textwrap.dedent(blocks[-1]) if blocks else None


def first_failure(code: str, tests: Tests, settings: TaskSettings) -> str | None:
    run = _by_checker if tests.checker else _by_calls if tests.function else _by_streams
    try:
        with _CORES:
            return None if run(code, tests, settings) else "wrong answer"
    except Failed as failure:
        return str(failure)


def _by_streams(code: str, tests: Tests, settings: TaskSettings) -> bool:
    for given, wanted in zip(tests.inputs, tests.outputs, strict=True):
        with sandboxed({"code": code}, settings, _as_text(given)) as program:
            if _words(program.output()) != _words(_as_text(wanted)):
                return False
    return True


def _by_calls(code: str, tests: Tests, settings: TaskSettings) -> bool:
    with sandboxed({"code": code, "function": tests.function}, settings) as program:
        return all(
            _same(_literal(program.ask(ascii((arguments, {})))), wanted)
            for arguments, wanted in zip(tests.inputs, tests.outputs, strict=True)
        )


def _by_checker(code: str, tests: Tests, settings: TaskSettings) -> bool:
    """The checker has a sandbox of its own. We carry its calls across, and it alone can say that they passed."""
    with (
        sandboxed({"code": code, "function": tests.function}, settings) as program,
        sandboxed({"checker": tests.checker, "function": tests.function}, settings) as checker,
    ):
        result = None
        while True:
            try:
                message = checker.answer() if result is None else checker.ask(result)
            except Failed:
                return False
            if not message.startswith("call "):
                return message == "passed"
            result = program.ask(message.removeprefix("call "))


def _literal(text: str) -> Any:
    try:
        # Parsing takes hundreds of bytes a character, and this process has no limit.
        return ast.literal_eval(text if len(text) < 1 << 21 else "")
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError) as error:
        raise Failed("wrong answer") from error


def _same(got: Any, wanted: Any) -> bool:
    """`wanted` came through JSON, which has no tuples and only text for keys."""
    if isinstance(got, list | tuple) and isinstance(wanted, list):
        return len(got) == len(wanted) and all(map(_same, got, wanted))
    if isinstance(got, dict) and isinstance(wanted, dict):
        named = {str(key): value for key, value in got.items()}
        return named.keys() == wanted.keys() and all(_same(named[key], wanted[key]) for key in wanted)
    if isinstance(got, float) and isinstance(wanted, int | float):
        return math.isclose(got, wanted, rel_tol=1e-6, abs_tol=1e-9)
    return got == wanted


def _as_text(value: Any) -> str:
    return "\n".join(map(str, value)) if isinstance(value, list) else str(value)


def _words(text: str) -> list[list[str]]:
    return [line.split() for line in text.strip().splitlines()]
