"""SWE-bench's instances, whose tests run under pytest."""

import hashlib
import json
import re
import shlex
import subprocess
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, Field

from spa_rl.config.tasks import RepairConfig
from spa_rl.data.message_layouts import without_nulls
from spa_rl.envs.repair.boxes import Box, Container, Result
from spa_rl.envs.repair.task import PROTECTED, Grade, RepairTask, archive_of, folder_digest, must

_WORKDIR = "/testbed"
# pytest's own summary could be forged by printing. An exit before the end leaves no file, and so no test passed.
_RUN_TESTS = """
import json, sys
del sys.path[0]
import pytest
sys.path.insert(0, "")
outcomes = {}

class Outcomes:
    def pytest_runtest_logreport(self, report):
        if report.failed or report.when == "call":
            passed = report.passed or (report.skipped and hasattr(report, "wasxfail"))
            outcomes[report.nodeid] = passed and outcomes.get(report.nodeid, True)

options = ["-q", "-p", "no:cacheprovider", "--continue-on-collection-errors", "--tb=line", "--rootdir=."]
pytest.main(options + sys.argv[1:], plugins=[Outcomes()])
with open("/tmp/outcomes.json", "w") as file:
    json.dump(outcomes, file)
"""

_Tests = Annotated[list[str], BeforeValidator(lambda given: json.loads(given) if isinstance(given, str) else given)]


class Instance(BaseModel):
    instance_id: Annotated[str, Field(min_length=1)]
    repo: Annotated[str, Field(pattern=r"\w")]
    base_commit: Annotated[str, Field(pattern=r"^(\w[\w./-]*)?$")] = ""
    problem_statement: str
    patch: str
    test_patch: str = ""
    FAIL_TO_PASS: Annotated[_Tests, Field(min_length=1)]
    PASS_TO_PASS: _Tests = []
    image: str | None = None


class SweTask(RepairTask):
    def __init__(self, record: Any, beside: Path, settings: RepairConfig, packages: Sequence[Path]) -> None:
        super().__init__(settings, packages)
        self._instance = instance = Instance.model_validate(without_nulls(record))
        self.name = instance.instance_id
        self.statement = instance.problem_statement
        # SWE-bench's images are named so, since Docker allows no two underscores.
        self._image = instance.image or (settings.image or "").replace(
            "{id}", self.name.replace("__", "_1776_").lower()
        )
        described = instance.model_dump_json().encode()
        if not self._image:
            self._repository = _repository(settings.repositories or beside / "repositories", instance.repo)
            if not (instance.base_commit and (self._repository / ".git").exists()):
                described += _content_digest(self._repository)
        self.digest = hashlib.sha256(described).hexdigest()

    def clean_copy(self) -> Box:
        if self._image:
            return Container(self._image, _WORKDIR, self.settings)
        return self._sandbox_with(_snapshot(self._repository, self._instance.base_commit), _WORKDIR)

    def solve(self, box: Box) -> None:
        must(box, "git apply --whitespace=nowarn", _whole(self._instance.patch))

    def protected(self) -> list[str]:
        patched = re.findall(r"^(?:--- a|\+\+\+ b)/([^\t\r\n]+)", self._instance.test_patch, re.MULTILINE)
        return [*PROTECTED, *patched, *self._test_files]

    def test(self, box: Box) -> Grade:
        instance = self._instance
        if instance.test_patch.strip():
            applied = box.run("git apply --whitespace=nowarn", self.settings.test_seconds, _whole(instance.test_patch))
            if applied.status != 0:
                return Grade(0.0, "the hidden tests do not apply", applied.text)
        run, outcomes = run_tests(box, self._test_files, self.settings.test_seconds)
        if run.status is None:
            return Grade(0.0, "the tests ran out of time")
        if outcomes is None:
            return Grade(0.0, "the tests did not run to their end", run.text[-300:])
        # SWE-bench's lists have some names cut at their first space.
        passed = {short for name, has_passed in outcomes.items() if has_passed for short in (name, name.split()[0])}
        passed -= {name for name, has_passed in outcomes.items() if not has_passed}
        wanted = {"a test still fails": instance.FAIL_TO_PASS, "a test that passed now fails": instance.PASS_TO_PASS}
        for shortfall, tests in wanted.items():
            if failed := [test for test in tests if test not in passed]:
                return Grade(0.0, shortfall, f"{failed[0]}: {run.text.strip()[-300:]}")
        return Grade(1.0)

    @property
    def _test_files(self) -> list[str]:
        return sorted({test.partition("::")[0] for test in self._instance.FAIL_TO_PASS + self._instance.PASS_TO_PASS})


def run_tests(box: Box, files: Sequence[str], seconds: float) -> tuple[Result, dict[str, bool] | None]:
    """With whether each test passed, if pytest came to its end."""
    run = box.run(shlex.join(["python", "-c", _RUN_TESTS, *files]), seconds)
    try:
        return run, dict(json.loads(box.run("cat /tmp/outcomes.json && rm /tmp/outcomes.json", seconds).output))
    except (ValueError, TypeError):
        return run, None


def _repository(folder: Path, repo: str) -> Path:
    for path in (folder / repo.replace("/", "__"), folder / repo):
        if path.is_dir():
            return path
    raise ValueError(
        f"its repository is not at {folder / repo}. Clone it there, or set repair.repositories or repair.image"
    )


@lru_cache(32)
def _snapshot(repository: Path, commit: str) -> bytes:
    """A clone's files at the commit, or a plain folder's as they are."""
    if not (commit and (repository / ".git").exists()):
        return archive_of({repository: "."})
    done = subprocess.run(["git", "-C", repository, "archive", commit], capture_output=True)
    if done.returncode:
        raise OSError(f"{repository} has no commit {commit} ({done.stderr.decode(errors='replace').strip()})")
    return done.stdout


@lru_cache(32)
def _content_digest(repository: Path) -> bytes:
    return folder_digest(repository).encode()


def _whole(patch: str) -> bytes:
    """git takes a patch with no last newline for a broken one."""
    return patch.encode() + b"\n" * (not patch.endswith("\n"))
