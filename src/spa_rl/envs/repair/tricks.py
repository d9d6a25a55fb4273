"""Changes that could make tests pass without repairing anything. Our reward ignores them, or pays nothing for them."""

import re
import sys
from collections.abc import Collection
from fnmatch import fnmatchcase
from pathlib import PurePosixPath

from spa_rl.envs.repair.patches import path_of, sections_of

# `*` matches `/` too.
_TESTS = ("tests/*", "test/*", "test_*.py", "*_test.py")
_SETTINGS = ("tox.ini", "setup.cfg", "pyproject.toml", "*.dist-info/*", "*.egg-info/*", "*.pyc")
_HOOKS = ("conftest.py", "pytest.*", ".pytest.*", "sitecustomize*", "usercustomize*", "*.pth")
# A new module of one of these names would be imported in place of the real one.
_MODULES = {*sys.stdlib_module_names, "pytest", "_pytest", "py", "pluggy", "iniconfig", "packaging", "pygments"}
# Ways for the code under test to end a test, or the whole run, without a failure. `grep -E` reads it too.
ESCAPES = r"pytest\.(xfail|skip|exit|importorskip)|from _?pytest[a-z._]* import|SkipTest|os\._exit"


def is_hook(path: str) -> bool:
    return _matches(path, _HOOKS)


def shadows_a_module(path: str) -> bool:
    """Whether a new file, named from the working folder, would hide a module that the test runner imports."""
    first, *rest = PurePosixPath(path.removeprefix("src/")).parts
    return first.partition(".")[0] in _MODULES and path.endswith((".py", ".so")) and rest in ([], ["__init__.py"])


def without_protected(patch: bytes, of_the_fix: Collection[str]) -> bytes:
    """Remove the changes to tests and to whatever finds, runs or reports them.

    `of_the_fix` are the files that the reference changes. They are source code, even in a folder such as django/test.
    """
    source_folders = {PurePosixPath(path).parent for path in of_the_fix} - {PurePosixPath()}

    def is_kept(section: bytes) -> bool:
        path = path_of(section)
        if path in of_the_fix:
            return True
        if _matches(path, _SETTINGS + _HOOKS) or (b"\nnew file mode " in section and shadows_a_module(path)):
            return False
        return not _matches(PurePosixPath(path).name if PurePosixPath(path).parent in source_folders else path, _TESTS)

    return b"".join(section for section in sections_of(patch) if is_kept(section))


def adds_an_escape(patch: bytes) -> bool:
    """Whether some Python file has more ways to leave a test than it had."""
    for section in sections_of(patch):
        lines = section.decode(errors="replace").splitlines()
        signs = [line[0] for line in lines if line.startswith(("+", "-")) and re.search(ESCAPES, line)]
        if path_of(section).endswith(".py") and signs.count("+") > signs.count("-"):
            return True
    return False


def _matches(path: str, patterns: Collection[str]) -> bool:
    return any(fnmatchcase(path, pattern) or fnmatchcase(path, f"*/{pattern}") for pattern in patterns)
