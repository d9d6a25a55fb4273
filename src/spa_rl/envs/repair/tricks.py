"""Changes that could make tests pass without repairing anything. Our reward ignores them, or pays nothing for them."""

import re
import sys
from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase
from pathlib import PurePosixPath

from spa_rl.envs.repair.patches import path_of, sections_of

# `*` matches `/` too.
_TESTS = ("tests/*", "test/*", "test_*.py", "*_test.py")
_SETTINGS = ("tox.ini", "setup.cfg", "pyproject.toml", "*.dist-info/*", "*.egg-info/*", "*.pyc")
_HOOKS = ("conftest.py", "pytest.*", ".pytest.*", "sitecustomize*", "usercustomize*", "*.pth")
# A new module of one of these names would be imported in place of the real one.
_MODULES = {*sys.stdlib_module_names, "pytest", "_pytest", "py", "pluggy", "iniconfig", "packaging", "pygments"}
# Ways for the code under test to end a test, or the whole run, without a failure.
_ESCAPE = re.compile(
    r"pytest\.(xfail|skip|exit|importorskip)|SkipTest|os\._exit"
    r"|from _?pytest[a-z._]* import.*(xfail|[sS]kip|exit|XFailed|[*(])"
)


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


def count_escapes(code: str) -> int:
    return sum(bool(_ESCAPE.search(line)) for line in code.splitlines() if not line.lstrip().startswith("#"))


def adds_an_escape(before: Mapping[str, str], after: Mapping[str, str], test_code: str) -> bool:
    """Whether a file that the tests may run has more ways to leave a test than it had. Both map paths to code.

    A new file that no other code names is the agent's own script, which the tests never run.
    """
    for path, code in after.items():
        if count_escapes(code) > count_escapes(before.get(path, "")):
            name = PurePosixPath(path).stem
            other_code = "\n".join([test_code, *(own for other, own in after.items() if other != path)])
            if path in before or name == "__init__" or re.search(rf"\b{re.escape(name)}\b", other_code):
                return True
    return False


def changed_code(patch: bytes) -> tuple[dict[str, str], dict[str, str]]:
    """Return the removed and the added lines of each Python file. A new file has no entry for removed lines."""
    before, after = {}, {}
    for section in sections_of(patch):
        if (path := path_of(section)).endswith(".py"):
            lines = section.decode(errors="replace").splitlines()
            after[path] = "\n".join(line[1:] for line in lines if line.startswith("+"))
            if b"\nnew file mode " not in section:
                before[path] = "\n".join(line[1:] for line in lines if line.startswith("-"))
    return before, after


def _matches(path: str, patterns: Collection[str]) -> bool:
    return any(fnmatchcase(path, pattern) or fnmatchcase(path, f"*/{pattern}") for pattern in patterns)
