"""The base classes of repair tasks, which give the agent a copy to work in and grade its changes."""

import io
import shlex
import tarfile
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from contextlib import closing
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from spa_rl.config.tasks import RepairConfig
from spa_rl.envs.repair import tricks
from spa_rl.envs.repair.boxes import Box, Sandbox, closing_on_error, must
from spa_rl.envs.repair.patches import apply_patch, make_patch, path_of, sections_of, start_recording
from spa_rl.runtime.files import digest

_UNSEEN = {".git", "__pycache__"}
ESCAPED = "the code skips or ends the tests"


class Grade(NamedTuple):
    reward: float
    # Why it is less than 1.
    shortfall: str = ""
    detail: str = ""
    # What the benchmark's own rule gives. It may pay for a trick that our reward refuses.
    benchmark_reward: float = 0.0


class RepairTask(ABC):
    name: str
    statement: str
    # A digest of all that decides the task's reward.
    digest: str
    has_reference: bool

    def __init__(self, settings: RepairConfig, packages: Sequence[Path]) -> None:
        self.settings = settings
        self.packages = packages

    @abstractmethod
    def start(self) -> Box:
        """Return a copy to work in. It holds nothing of the hidden tests or of the fix."""

    @abstractmethod
    def solve(self, box: Box) -> None:
        """Make the reference's changes."""

    @abstractmethod
    def finish(self, box: Box | None, for_benchmark: bool = False, reuse: bool = True) -> tuple[str | None, Grade]:
        """Close the box, and return its patch, if the task has patches, with its grade. None is an untouched copy.

        `benchmark_reward` may need a second run of the tests, so it is exact only `for_benchmark`.
        With `reuse`, a patch that was graded lately is not graded again.
        """


class PatchTask(RepairTask):
    """A task whose tests run on a clean copy, to which only the agent's patch is applied."""

    # The files that the reference changes, and whether it skips or ends tests itself, as a fix to pytest may.
    files_of_the_fix: Collection[str] = ()
    fix_has_an_escape = False
    # The text of the hidden tests and of the reference, which name the modules that the tests may import.
    test_code = ""
    # The files that the benchmark's own grader restores before it runs the tests.
    test_files: Collection[str] = ()

    def __init__(self, settings: RepairConfig, packages: Sequence[Path]) -> None:
        super().__init__(settings, packages)
        # A group's rollouts often end in the same patch, the empty one above all.
        self._remembered = lru_cache(4)(self._grade)

    @abstractmethod
    def clean_copy(self, for_tests: bool) -> Box: ...

    @abstractmethod
    def test(self, box: Box) -> Grade: ...

    def start(self) -> Box:
        with closing_on_error(self.clean_copy(for_tests=False)) as box:
            start_recording(box)
        return box

    def finish(self, box: Box | None, for_benchmark: bool = False, reuse: bool = True) -> tuple[str | None, Grade]:
        patch: bytes | None = b""
        if box:
            with closing(box):
                patch = make_patch(box)
        if patch is None:
            return "", Grade(0.0, "no patch could be made")
        grade = (self._remembered if reuse else self._grade)(patch, for_benchmark)
        return patch.decode(), grade

    def _grade(self, patch: bytes, for_benchmark: bool) -> Grade:
        whole = b"".join(section for section in sections_of(patch) if path_of(section) not in self.test_files)
        kept = tricks.without_protected(whole, self.files_of_the_fix)
        grade = self._test_with(kept)
        has_escape = tricks.adds_an_escape(*tricks.changed_code(kept), self.test_code)
        if grade.reward and has_escape and not self.fix_has_an_escape:
            grade = grade._replace(reward=0.0, shortfall=ESCAPED)
        if for_benchmark and kept != whole:
            grade = grade._replace(benchmark_reward=self._test_with(whole).benchmark_reward)
        return grade

    def _test_with(self, patch: bytes) -> Grade:
        with closing(self.clean_copy(for_tests=True)) as box:
            if patch and (applied := apply_patch(box, patch)).status != 0:
                return Grade(0.0, "the patch does not apply", applied.text)
            return self.test(box)

    def _sandbox_with(self, archive: bytes, workdir: str, variables: Mapping[str, str] | None = None) -> Box:
        with closing_on_error(Sandbox(workdir, self.packages, self.settings, variables)) as box:
            unpack(box, archive)
        return box


def unpack(box: Box, archive: bytes, folder: str = ".") -> None:
    must(box, f"tar -x --no-same-owner --no-overwrite-dir -C {shlex.quote(folder)}", archive)


def archive_of(sources: Mapping[Path, str]) -> bytes:
    """Archive each file or folder under its new name.

    History and compiled files are left out, since they may hold the fix.
    """
    stream = io.BytesIO()

    def kept(entry: tarfile.TarInfo) -> tarfile.TarInfo | None:
        entry.mode |= 0o600
        return None if _UNSEEN & set(Path(entry.name).parts) else entry

    with tarfile.open(fileobj=stream, mode="w") as archive:
        for source, name in sources.items():
            for path in sorted(source.iterdir()) if source.is_dir() else [source]:
                archive.add(path, f"{name}/{path.name}" if source.is_dir() else name, filter=kept)
    return stream.getvalue()


def folder_digest(folder: Path) -> str:
    files = (path for path in folder.rglob("*") if not _UNSEEN & set(path.relative_to(folder).parts) and path.is_file())
    return digest(*sorted(files))
