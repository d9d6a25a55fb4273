"""Instances in SWE-bench's format: its own, SWE-Gym's, SWE-smith's, and a user's."""

import hashlib
import json
import re
import shlex
import subprocess
import tempfile
from collections.abc import Sequence
from contextlib import closing
from functools import cached_property, lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, Field

from spa_rl.config.section import matching
from spa_rl.config.tasks import RepairConfig
from spa_rl.data.message_layouts import without_nulls
from spa_rl.envs.repair import tricks
from spa_rl.envs.repair.boxes import Box, closing_on_error, must
from spa_rl.envs.repair.containers import Container, ContainerOptions
from spa_rl.envs.repair.patches import PLAIN_BYTES, apply_patch, paths_in
from spa_rl.envs.repair.running_tests import (
    ABSENT,
    FAILED,
    PASSED,
    SKIPPED,
    XFAIL,
    TestRun,
    is_a_test,
    run_as_swe_bench,
    run_under_pytest,
)
from spa_rl.envs.repair.task import ESCAPED, Grade, PatchTask, archive_of, folder_digest
from spa_rl.runtime.errors import NotHereError

_WORKDIR = "/testbed"
# The images of all three benchmarks keep a repository's packages in this conda environment.
_ACTIVATE = "if [ -d /opt/miniconda3/envs/testbed ]; then source /opt/miniconda3/bin/activate testbed; fi\n"
_REPOSITORIES_OF_SWE_BENCH = """astropy/astropy django/django matplotlib/matplotlib mwaskom/seaborn pallets/flask
    psf/requests pydata/xarray pylint-dev/pylint pytest-dev/pytest scikit-learn/scikit-learn sphinx-doc/sphinx
    sympy/sympy""".split()

_Tests = Annotated[list[str], BeforeValidator(lambda given: json.loads(given) if isinstance(given, str) else given)]


class Instance(BaseModel):
    instance_id: Annotated[str, Field(min_length=1)]
    repo: Annotated[str, Field(pattern=r"\w")]
    base_commit: Annotated[str, matching(r"(\w[\w./-]*)?", "a commit's hash, a tag or a branch")] = ""
    problem_statement: Annotated[str, Field(pattern=r"\S")]
    patch: str
    test_patch: str = ""
    FAIL_TO_PASS: Annotated[_Tests, Field(min_length=1)]
    PASS_TO_PASS: _Tests = []
    image: str | None = None


class _Extras(BaseModel):
    """The columns that only some benchmarks have."""

    # SWE-bench's.
    eval_script: str = ""
    log_parser: str = ""
    eval_type: str = "pass_and_fail"
    # SWE-smith's.
    image_name: str = ""


class SweTask(PatchTask):
    def __init__(self, record: Any, beside: Path, settings: RepairConfig, packages: Sequence[Path]) -> None:
        super().__init__(settings, packages)
        record = without_nulls(record)
        self._instance = instance = Instance.model_validate(record)
        self._extras = extras = _Extras.model_validate(record)
        self.name = instance.instance_id
        self.statement = instance.problem_statement
        self.has_reference = bool(instance.patch.strip())
        # SWE-smith's patch makes the bug, in a repository that is whole and has all its tests.
        self._patch_makes_the_bug = "swesmith" in f"{extras.image_name} {instance.repo}"
        self.files_of_the_fix = paths_in(instance.patch)
        self.fix_has_an_escape = tricks.count_escapes(instance.patch) > 0
        self.test_code = instance.test_patch + instance.patch
        self.test_files = {*paths_in(instance.test_patch), *_files_of(instance.FAIL_TO_PASS + instance.PASS_TO_PASS)}

        folder = settings.repositories or beside / "repositories"
        self._repository = _find_repository(folder, instance.repo)
        self._image = instance.image or _fill_in(settings.image or "", self.name)
        if not self._image and (settings.always_containers or not self._repository):
            self._image = extras.image_name
        if not (self._image or self._repository):
            raise ValueError(
                f"the repository of {self.name} is not at {folder / instance.repo}. "
                "Clone it there, or set repair.repositories or repair.image"
            )
        self._require_gradable(record)
        described = instance.model_dump_json().encode()
        if extras.eval_script or self._patch_makes_the_bug:
            described += extras.model_dump_json().encode()
        if self._repository and not self._image and not (instance.base_commit and (self._repository / ".git").exists()):
            described += _content_digest(self._repository)
        self.digest = hashlib.sha256(described).hexdigest()

    def clean_copy(self, for_tests: bool) -> Box:
        if self._image:
            network = self.settings.verifier_network if for_tests else "none"
            box: Box = Container(self._image, self.settings, ContainerOptions(_WORKDIR, network, preamble=_ACTIVATE))
        else:
            assert self._repository
            box = self._sandbox_with(_snapshot(self._repository, self._instance.base_commit), _WORKDIR)
        with closing_on_error(box):
            if self._patch_makes_the_bug:
                self._apply(box, self._instance.patch)
                # Compiled files still hold the code as it was before the bug.
                must(box, "find . -name __pycache__ -prune -exec rm -rf {} +")
                if not for_tests:
                    must(box, shlex.join(["rm", "-f", "--", *_files_of(self._instance.FAIL_TO_PASS)]))
        return box

    def solve(self, box: Box) -> None:
        self._apply(box, self._instance.patch, "--reverse" if self._patch_makes_the_bug else "")

    def test(self, box: Box) -> Grade:
        run = self._run_tests(box)
        ending = run.result.text.strip()[-300:]
        if run.result.status is None:
            return Grade(0.0, "the tests ran out of time")
        if run.statuses is None:
            return Grade(0.0, "the tests did not run to their end", ending)
        if not run.is_resolved:
            if absent := [test for test, status in run.statuses.items() if status == ABSENT]:
                return Grade(0.0, "a test still fails", f"no test named {absent[0]} ran: {ending}")
            for test in self._instance.FAIL_TO_PASS:
                if run.statuses.get(test) in (FAILED, SKIPPED):
                    return Grade(0.0, "a test still fails", f"{test}: {ending}")
            broken = next(test for test, status in run.statuses.items() if status == FAILED)
            return Grade(0.0, "a test that passed now fails", f"{broken}: {ending}")
        # The benchmarks accept an expected failure, and a skip of an older test. The code under test can cause both.
        for test, status in run.statuses.items():
            if status in (SKIPPED, XFAIL) and self._statuses_with_the_fix.get(test, PASSED) == PASSED:
                return Grade(0.0, ESCAPED, f"{test} is {status}, and passes with the reference", 1.0)
        return Grade(1.0, benchmark_reward=1.0)

    def _run_tests(self, box: Box) -> TestRun:
        instance = self._instance
        seconds = self.settings.test_seconds
        if self._extras.eval_script:
            spec = instance.model_dump() | self._extras.model_dump() | {"image": self._image, "version": ""}
            return run_as_swe_bench(box, spec, seconds)
        if instance.test_patch.strip() and (applied := apply_patch(box, instance.test_patch.encode())).status != 0:
            return TestRun(applied, None)
        return run_under_pytest(box, self._files_for_pytest, instance.FAIL_TO_PASS, instance.PASS_TO_PASS, seconds)

    @cached_property
    def _statuses_with_the_fix(self) -> dict[str, str]:
        with closing(self.clean_copy(for_tests=True)) as box:
            if self.has_reference:
                self.solve(box)
            return self._run_tests(box).statuses or {}

    @property
    def _files_for_pytest(self) -> list[str]:
        """Bare names of tests do not say where those are, so the files of the hidden tests are run."""
        names = list(filter(is_a_test, self._instance.FAIL_TO_PASS + self._instance.PASS_TO_PASS))
        hidden = [path for path in paths_in(self._instance.test_patch) if re.search(r"(^|/)test[^/]*\.py$", path)]
        return sorted({*_files_of(names), *([] if all("::" in name for name in names) else hidden)})

    def _require_gradable(self, record: dict[str, Any]) -> None:
        instance = self._instance
        if self._extras.eval_script:
            if not find_spec("swebench"):
                raise NotHereError(
                    f"{self.name} is graded by SWE-bench's own code. Run `pip install 'spa-rl[swebench]'`."
                )
            from swebench.harness.log_parsers import PARSER_REGISTRY

            if self._extras.log_parser not in PARSER_REGISTRY:
                raise ValueError(f"{self.name} needs the log_parser {self._extras.log_parser!r}, which swebench lacks")
            if not self._image:
                raise ValueError(f"the eval_script of {self.name} needs its image. Set repair.image")
            if "url" in str(record.get("image_assets", "")):
                raise ValueError(f"{self.name} needs image_assets from the web, which is not supported")
        elif instance.repo in _REPOSITORIES_OF_SWE_BENCH and "version" in record:
            raise ValueError(
                f"{self.name} is from an older release of SWE-bench, which does not say how to run its tests. "
                "Use the release whose rows have eval_script and log_parser"
            )
        else:
            odd = [name for name in instance.FAIL_TO_PASS if not re.match(r"\S+::|\w+(\[|$)", name) and is_a_test(name)]
            if odd or not self._files_for_pytest:
                raise ValueError(
                    f"{self.name} names the test {(odd or instance.FAIL_TO_PASS)[0]!r}, which pytest cannot find. "
                    "Give ids such as tests/test_a.py::test_b, or else an eval_script and a log_parser"
                )

    def _apply(self, box: Box, patch: str, options: str = "") -> None:
        applied = apply_patch(box, patch.encode(), options)
        if applied.status != 0:
            raise OSError(f"the patch of {self.name} does not apply: {applied.text.strip()[-300:]}")


def _files_of(tests: Sequence[str]) -> list[str]:
    return sorted({test.partition("::")[0] for test in tests if "::" in test})


def _fill_in(image: str, name: str) -> str:
    """Docker allows no two underscores in a name. SWE-bench and SWE-Gym each write something else for them."""
    return image.replace("{id}", name.replace("__", "_1776_").lower()).replace(
        "{gym_id}", name.replace("__", "_s_").lower()
    )


def _find_repository(folder: Path, repo: str) -> Path | None:
    return next((path for path in (folder / repo.replace("/", "__"), folder / repo) if path.is_dir()), None)


@lru_cache(32)
def _snapshot(repository: Path, commit: str) -> bytes:
    """Return a clone's files at the commit, or a plain folder's as they are."""
    if not (commit and (repository / ".git").exists()):
        return archive_of({repository: "."})

    def git(*words: str | Path) -> bytes:
        done = subprocess.run(["git", *words], capture_output=True)
        if done.returncode:
            raise OSError(f"{repository} has no commit {commit} ({done.stderr.decode(errors='replace').strip()})")
        return done.stdout

    # `git archive` obeys export-ignore. Only a clone's own settings can override that, so a second clone is made.
    full_name = git("-C", repository, "rev-parse", "--verify", commit).decode().strip()
    with tempfile.TemporaryDirectory() as clone:
        git("clone", "--quiet", "--bare", "--shared", "--", repository.absolute(), clone)
        Path(clone, "info").mkdir(exist_ok=True)
        Path(clone, "info", "attributes").write_text(PLAIN_BYTES)
        return git("-C", clone, "archive", full_name)


@lru_cache(32)
def _content_digest(repository: Path) -> bytes:
    return folder_digest(repository).encode()
