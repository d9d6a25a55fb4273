"""Running a reply's program against a task's tests. Expected answers never enter its sandbox."""

import reprlib
import threading
from typing import Any

from spa_rl.config.tasks import TaskConfig
from spa_rl.envs.verifiable.code.cases import Tests, as_text, same_output, same_value
from spa_rl.envs.verifiable.code.finding import find_given
from spa_rl.envs.verifiable.code.inside.values import decode, encode
from spa_rl.envs.verifiable.code.packages import find_packages
from spa_rl.envs.verifiable.code.sandbox import Failed, require_sandbox, sandboxed
from spa_rl.envs.verifiable.task_files import Task
from spa_rl.runtime.cores import own_cores


class Tester:
    def __init__(self, settings: TaskConfig, needs_pytest: bool) -> None:
        packages = find_packages(settings.packages)
        require_sandbox(settings, packages)
        self._settings = settings
        self._packages = packages.paths
        self._pytest = find_packages(["pytest"], "A task's checker").paths if needs_pytest else []
        self._cores = threading.Semaphore(own_cores())

    def test(self, code: str, tests: Tests, task: Task) -> None:
        """Raise `Failed` unless the program passes every test."""
        with self._cores:
            if not tests.function:
                return self._by_streams(code, tests)
            given = find_given(task.prompt[-1].content, tests.function)
            job = {"function": tests.function, "given": given.statements, "asked": given.asked}
            if tests.checker:
                return self._by_checker(code, tests, job)
            self._by_calls(code, tests, job, tests.readings(task.data_source))

    def _by_streams(self, code: str, tests: Tests) -> None:
        for number, (given, wanted) in enumerate(zip(tests.inputs, map(as_text, tests.outputs), strict=True), 1):
            with sandboxed({"code": code}, self._settings, self._packages, as_text(given)) as program:
                if not same_output(printed := program.output(), wanted):
                    raise Failed("wrong answer", f"test {number} printed {printed[:80]!r}, and not {wanted[:80]!r}")

    def _by_calls(self, code: str, tests: Tests, job: dict[str, Any], readings: list[list[Any]]) -> None:
        with sandboxed(job | {"code": code}, self._settings, self._packages) as program:
            for number, arguments in enumerate(tests.inputs):
                got = _returned(program.ask(encode([tests.function, arguments, {}])))
                wanted = readings[0][number]
                if not (readings := [outputs for outputs in readings if same_value(got, outputs[number])]):
                    raise Failed("wrong answer", f"test {number + 1} returned {_brief(got)}, and not {_brief(wanted)}")

    def _by_checker(self, code: str, tests: Tests, job: dict[str, Any]) -> None:
        """Test a program with a checker.

        The checker has a sandbox of its own. We carry its calls across, and it alone can say that they passed.
        """
        checking = job | {"checker": tests.checker, "pytest": tests.needs_pytest}
        with (
            sandboxed(job | {"code": code}, self._settings, self._packages) as program,
            sandboxed(checking, self._settings, sorted({*self._packages, *self._pytest})) as checker,
        ):
            message = checker.answer()
            while message.startswith("call "):
                message = checker.ask(program.ask(message.removeprefix("call ")))
        verdict, detail = decode(message)
        if verdict != "passed":
            raise Failed(verdict, detail)


def _returned(line: str) -> Any:
    try:
        answer = decode(line)
        if "returned" in answer:
            return answer["returned"]
        raised = f"{answer['raised']}: {answer['message']:.200}"
    except Exception as error:  # The program may have written anything.
        raise Failed("wrong answer", "its answer could not be read") from error
    raise Failed("error", raised)


def _brief(value: Any) -> str:
    try:
        return reprlib.repr(value)
    except ValueError:
        return "a very long number"
