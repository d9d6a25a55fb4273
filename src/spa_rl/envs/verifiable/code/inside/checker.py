"""A task's checker. Its calls go to the reply's sandbox, and its last line is the verdict."""

import builtins
import inspect
import os
import sys
import traceback
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn, TextIO

from .assertions import NOTE, compile_with_notes, has_assertion
from .values import CannotCross, decode, encode

_CANDIDATE_NAMES = {"candidate", "f", "fn", "func", "function", "solution"}


def run_checker(job: dict[str, Any], names: dict[str, Any], results: TextIO, calls: TextIO) -> None:
    program = _Program(results, calls)
    assertions: set[bool] = set()
    candidate = program.function(job["function"])
    # The ways in which checkers name the reply's code.
    solution = sys.modules["solution"] = ModuleType("solution")
    vars(solution).update({name: program.function(name) for name in job["asked"]})
    vars(solution).update({job["function"]: candidate, "Solution": lambda: solution})
    names |= {name: value for name, value in vars(solution).items() if not name.startswith("__")}
    vars(solution)["__getattr__"] = program.function
    names[NOTE] = assertions.add
    try:
        _run(compile_with_notes(job["checker"]), names, candidate, job["pytest"])
    except (SyntaxError, ImportError, NameError) as error:
        program.end("error" if error is program.raised else "faulty checker", repr(error))
    except BaseException as error:
        lines = [line for frame, line in traceback.walk_tb(error.__traceback__) if frame.f_globals is names]
        where = f", at `{job['checker'].splitlines()[lines[-1] - 1].strip()}`" if lines else ""
        program.end("error" if error is program.raised else "wrong answer", f"{error!r:.200}{where}")
    if not assertions and program.called and has_assertion(job["checker"]):
        # A reply must not escape its 0 by returning, say, an empty list for the checker to loop over.
        program.end("wrong answer", "its results reached no assertion")
    if not assertions:
        program.end("faulty checker", "it ran no assertion")
    if not program.called:
        program.end("faulty checker", f"it never called {job['function']}")
    program.end("passed", "")


class _Program:
    """The reply's program, at the far end of two pipes."""

    def __init__(self, results: TextIO, calls: TextIO) -> None:
        self._results = results
        self._calls = calls
        self.called = False
        self.raised: Exception | None = None

    def function(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return partial(self._call, name)

    def end(self, verdict: str, detail: str) -> NoReturn:
        """Exit at once with a verdict, so that a checker that expects an exception cannot catch it."""
        print(encode([verdict, detail]), file=self._calls, flush=True)
        os._exit(0)

    def _call(self, name: str, /, *arguments: Any, **options: Any) -> Any:
        self.called = True
        try:
            print("call", encode([name, list(arguments), options]), file=self._calls, flush=True)
        except CannotCross as error:
            self.end("faulty checker", str(error))
        try:
            answer = decode(self._results.readline())
            for mine, theirs in zip(arguments, answer.get("changed", ()), strict=False):
                if theirs is not None:
                    mine.clear()
                    (mine.extend if isinstance(mine, list) else mine.update)(theirs)
            if "returned" in answer:
                return answer["returned"]
            self.raised = _exception(answer["raised"], answer["message"])
        except Exception:
            self.end("wrong answer", "its answer could not be read")
        raise self.raised


def _exception(name: str, message: str) -> Exception:
    """Never `SystemExit`, with which a reply could end the checker early. Some kinds need more than a message."""
    kind = getattr(builtins, name)
    if not issubclass(kind, Exception):
        raise TypeError(name)
    return UnicodeError(message) if issubclass(kind, UnicodeError) else kind(message)


def _run(code: Any, names: dict[str, Any], candidate: Any, with_pytest: bool) -> None:
    """The checker's top level, then its `check`, then its tests."""
    given = dict(names)
    try:
        exec(code, names)
    except SystemExit as stop:  # As `unittest.main()` ends.
        if stop.code:
            raise
    own = {name: value for name, value in names.items() if given.get(name) is not value}
    # A `check` that needs more than the function is a helper. So is a test that needs anything else.
    if inspect.isfunction(check := own.get("check")) and len(_needed(check)) <= 1:
        _call_test(check, [candidate] if inspect.signature(check).parameters else [], names)
    if with_pytest:
        return _run_pytest(own)
    for name, value in own.items():
        if inspect.isfunction(value) and name.startswith("test") and set(_needed(value)) <= _CANDIDATE_NAMES:
            _call_test(value, [candidate] * len(_needed(value)), names)
        elif inspect.isclass(value) and value.__module__ == names["__name__"]:
            _run_class(value)


def _needed(function: Any) -> list[str]:
    every = inspect.signature(function).parameters.values()
    return [one.name for one in every if one.default is one.empty and one.kind < one.VAR_POSITIONAL]


def _call_test(test: Any, arguments: list[Any], names: dict[str, Any]) -> None:
    """Call a test. A test that returns its verdict counts as having asserted it."""
    if (verdict := test(*arguments)) is False:
        raise AssertionError(f"{test.__name__} returned False")
    if verdict is True:
        names[NOTE](True)


def _run_class(kind: type) -> None:
    import unittest

    if issubclass(kind, unittest.TestCase):
        result = unittest.TestResult()
        unittest.defaultTestLoader.loadTestsFromTestCase(kind).run(result)
        if not result.wasSuccessful():
            reports = [report for _, report in result.failures + result.errors]
            raise AssertionError(reports[0].strip().splitlines()[-1] if reports else "a test did not fail as it should")
    elif kind.__name__.startswith("Test"):
        for name in (name for name in dir(kind) if name.startswith("test")):
            test = kind()
            if setup := getattr(test, "setup_method", None):
                setup(*[getattr(test, name)] * len(_needed(setup)))
            getattr(test, name)()


def _run_pytest(own: dict[str, Any]) -> None:
    """pytest collects from files, so this one lends it the checker's names."""
    import pytest

    failures = []

    class Reporter:
        def pytest_exception_interact(self, call: Any) -> None:
            failures.append(call.excinfo.value)

    Path("test_checker.py").write_text(f"from checker import {', '.join(own)}")
    options = "-x -s --assert=plain --tb=no -p no:cacheprovider -p no:faulthandler -p no:logging --rootdir=."
    status = pytest.main([*options.split(), "test_checker.py"], [Reporter()])
    if status not in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED):
        raise failures[0] if failures else AssertionError(f"pytest ended with {status!r}")
