"""What the two kinds of repair task share: a clean copy, the agent's patch, and what a patch may not touch."""

import io
import shlex
import tarfile
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from spa_rl.config.tasks import RepairConfig
from spa_rl.envs.repair.boxes import MOST_BYTES, Box, Sandbox
from spa_rl.runtime.files import digest

SECONDS_TO_PREPARE = 300
_UNSEEN = {".git", "__pycache__"}
# Tests, and whatever decides how they are found, run or reported. `*` matches `/` too.
_NAMES = ("tests/*", "test/*", "test_*.py", "*_test.py", "conftest.py", "pytest.*", ".pytest.*", "tox.ini")
_HOOKS = ("setup.cfg", "pyproject.toml", "sitecustomize*", "usercustomize*", "*.pth", "*.dist-info/*", "*.egg-info/*")
_RUNNERS = ("pytest/*", "_pytest*", "pluggy*", "unittest*", "*.pyc")
PROTECTED = [pattern for name in (*_NAMES, *_HOOKS) for pattern in (name, f"*/{name}")] + list(_RUNNERS)
# Its history is one commit of the task as it starts, at a fixed time, so that it is the same in every episode.
_FORGET_HISTORY = (
    "rm -rf .git && git init -q --template= && git add -A && GIT_AUTHOR_DATE='@0 +0000' GIT_COMMITTER_DATE='@0 +0000' "
    "git -c user.name=spa-rl -c user.email=spa-rl commit -q --allow-empty -m start && git rev-parse HEAD"
)


class Grade(NamedTuple):
    reward: float
    # Why it is less than 1.
    shortfall: str = ""
    detail: str = ""


class RepairTask(ABC):
    name: str
    statement: str
    # Of all that decides its reward.
    digest: str

    def __init__(self, settings: RepairConfig, packages: Sequence[Path]) -> None:
        self.settings = settings
        self.packages = packages

    @abstractmethod
    def clean_copy(self) -> Box:
        """With nothing of the hidden tests or the fix."""

    @abstractmethod
    def solve(self, box: Box) -> None:
        """Make the reference's changes."""

    @abstractmethod
    def test(self, box: Box) -> Grade: ...

    def protected(self) -> list[str]:
        return PROTECTED

    def grade(self, patch: bytes) -> Grade:
        """On a clean copy, so that only the patch counts, and of that only what is not protected."""
        with closing(self.clean_copy()) as box:
            excluded = [f"--exclude={pattern}" for pattern in self.protected()]
            command = shlex.join(["git", "apply", "--whitespace=nowarn", *excluded])
            if patch and (applied := box.run(command, SECONDS_TO_PREPARE, patch)).status != 0:
                return Grade(0.0, "the patch does not apply", applied.text)
            return self.test(box)

    def _sandbox_with(self, archive: bytes, workdir: str) -> Box:
        box = Sandbox(workdir, self.packages, self.settings)
        try:
            unpack(box, archive)
        except OSError:
            box.close()
            raise
        return box


class Workspace:
    """A copy to work in."""

    def __init__(self, task: RepairTask) -> None:
        self.box = task.clean_copy()
        try:
            self._start = must(self.box, _FORGET_HISTORY).split()[-1]
        except OSError:
            self.box.close()
            raise

    def patch(self) -> bytes | None:
        """None if the agent has wrecked the repository, or its changes are too large."""
        command = f"{{ git add -A && git diff --cached --binary --no-renames --no-color {self._start}; }} 2>/dev/null"
        result = self.box.run(command, SECONDS_TO_PREPARE)
        return result.output if result.status == 0 and result.size <= MOST_BYTES else None

    def close(self) -> None:
        self.box.close()


def must(box: Box, command: str, stdin: bytes = b"") -> str:
    """For the harness's own commands, whose failure is not the agent's."""
    result = box.run(command, SECONDS_TO_PREPARE, stdin)
    if result.status != 0:
        raise OSError(f"`{command:.40}` failed: {result.text.strip()[-300:] or 'it ran out of time'}")
    return result.text


def unpack(box: Box, archive: bytes, folder: str = ".") -> None:
    must(box, f"tar -x --no-same-owner --no-overwrite-dir -C {shlex.quote(folder)}", archive)


def archive_of(sources: Mapping[Path, str]) -> bytes:
    """Each file or folder under its new name, less history and compiled files, which may hold the fix."""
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
