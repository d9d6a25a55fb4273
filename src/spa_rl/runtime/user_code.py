"""Loading what a recipe names as `file.py:name` or `package.module:name`."""

import asyncio
import importlib
import importlib.util
import inspect
import math
import modulefinder
import sys
import threading
import traceback
from collections.abc import Awaitable, Iterable
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from spa_rl.runtime.errors import UserError
from spa_rl.runtime.files import digest

_importing: set[Path] = set()
_starting_loop = threading.Lock()


def load(reference: str) -> Any:
    where, name = _split(reference)
    file = source_of(reference)
    try:
        module = _import(file.resolve(), digest(file)) if where.endswith(".py") else importlib.import_module(where)
    except UserError:
        raise
    except (Exception, SystemExit) as error:
        raise UserError(f"Importing {where} raised {error!r}, at {place_of(error, reference)}.") from error
    if not callable(found := getattr(module, name, None)):
        raise UserError(f"{where} has no function or class named {name}. Correct the name in {reference}.")
    return found


def source_of(reference: str) -> Path:
    where, _ = _split(reference)
    if where.endswith(".py"):
        return Path(where)
    try:
        spec = importlib.util.find_spec(where)
    except (ImportError, ValueError):
        spec = None
    if not spec or not spec.origin:
        raise UserError(f"There is no module {where}. Install it, or name your own code as file.py:name.")
    return Path(spec.origin)


def fingerprint(reference: str) -> str:
    """Return a fingerprint that changes when the file's content does, and not when the file moves."""
    return f"{_split(reference)[1]}@{digest(source_of(reference))}"


def modules_beside(reference: str) -> list[Path]:
    """List the modules in the file's folder that it imports, directly or not, anywhere in its code."""
    where, _ = _split(reference)
    file = source_of(reference).resolve()
    if not where.endswith(".py"):
        # The folder of a lone module may be all of site-packages.
        in_package = (file.parent / "__init__.py").exists()
        return sorted(set(file.parent.glob("*.py")) - {file}) if in_package else []
    finder = modulefinder.ModuleFinder([str(file.parent)])
    finder.run_script(str(file))
    return sorted({Path(path) for module in finder.modules.values() if (path := vars(module)["__file__"])} - {file})


def require_distinct_modules(references: Iterable[str]) -> None:
    """Python imports a name only once, so two files would share a helper module that they each have beside them."""
    first_of_name: dict[Path, Path] = {}
    for reference in references:
        if not _split(reference)[0].endswith(".py"):
            continue
        folder = source_of(reference).resolve().parent
        for module in modules_beside(reference):
            first = first_of_name.setdefault(module.relative_to(folder), module)
            if first != module:
                raise UserError(f"{first} and {module} have the same name, and Python would load only one. Rename one.")


def awaited(result: Any) -> Any:
    """The result of a call that may have been async."""
    if not inspect.iscoroutine(result):
        return result
    with _starting_loop:
        future = asyncio.run_coroutine_threadsafe(_catching_exit(result), _event_loop())
    try:
        value, asked_to_exit = future.result()
    finally:
        future.cancel()
    if asked_to_exit:
        raise asked_to_exit
    return value


async def _catching_exit(work: Awaitable[Any]) -> tuple[Any, SystemExit | None]:
    """`sys.exit()` in a task would end the loop that all calls share."""
    try:
        return await work, None
    except SystemExit as error:
        return None, error


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """Return the one loop that serves all calls, since a client that the user's code keeps is bound to its loop."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


def as_reward(value: Any) -> float | None:
    """Return the value as a float, or None if it is not a finite number."""
    try:
        return float(value) if not isinstance(value, str | bytes) and math.isfinite(value) else None
    except (TypeError, ValueError, OverflowError):
        return None


def place_of(error: BaseException, reference: str) -> str:
    """The user's own line, though the error may have come from deep in a library."""
    if isinstance(error, SyntaxError):
        return f"{error.filename}, line {error.lineno}"
    folder = source_of(reference).resolve().parent
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if frame.line and Path(frame.filename).resolve().parent == folder]
    frame = (own or frames)[-1]
    return f"{frame.filename}, line {frame.lineno}"


def _split(reference: str) -> tuple[str, str]:
    where, _, name = reference.rpartition(":")
    is_module = all(word.isidentifier() for word in where.split("."))
    if not (where.endswith(".py") or is_module) or not name.isidentifier():
        raise UserError(f"Cannot read {reference!r}. Name your own code as file.py:name.")
    return where, name


@cache
def _import(file: Path, content: str) -> ModuleType:
    if file in _importing:
        raise UserError(
            f"{file} loads itself while it is being imported. "
            "Put the code that starts the run under `if __name__ == '__main__':`."
        )
    spec = importlib.util.spec_from_file_location(f"_spa_rl_user_{content}", file)
    assert spec
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(file.parent))  # For the modules beside it.
    _importing.add(file)
    try:
        # From the source: cached bytecode misses an edit within the same second.
        exec(compile(file.read_bytes(), file, "exec"), vars(module))
    finally:
        _importing.discard(file)
    return module
