"""Loading what a recipe names as `file.py:name`."""

import importlib.util
import math
import modulefinder
import sys
import traceback
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from spa_rl.runtime.errors import UserError
from spa_rl.runtime.files import digest


def load(reference: str) -> Any:
    file, name = _split(reference)
    module = _import(file.resolve(), digest(file))
    if not callable(found := getattr(module, name, None)):
        raise UserError(f"{file} has no function or class named {name}. Correct the name in {reference}.")
    return found


def fingerprint(reference: str) -> str:
    """It changes when the file does, and not when the file moves."""
    file, name = _split(reference)
    return f"{name}@{digest(file)}"


def modules_beside(reference: str) -> list[Path]:
    """Those in the file's folder that it imports, directly or not, and at any depth of its code."""
    file = _split(reference)[0].resolve()
    finder = modulefinder.ModuleFinder([str(file.parent)])
    finder.run_script(str(file))
    return sorted({Path(path) for module in finder.modules.values() if (path := vars(module)["__file__"])} - {file})


def as_reward(value: Any) -> float | None:
    """None if it is no finite number."""
    try:
        return float(value) if not isinstance(value, str | bytes) and math.isfinite(value) else None
    except (TypeError, ValueError, OverflowError):
        return None


def _split(reference: str) -> tuple[Path, str]:
    file, _, name = reference.rpartition(":")
    if not file.endswith(".py") or not name.isidentifier():
        raise UserError(f"Cannot read {reference!r}. Name your own code as file.py:name.")
    return Path(file), name


@cache
def _import(file: Path, content: str) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"_spa_rl_user_{content}", file)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(file.parent))  # For the modules beside it.
    try:
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        raise UserError(f"Importing {file} raised {error!r}. Run it with python to see where.") from error
    return module


def place_of(error: BaseException) -> str:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{frame.filename}, line {frame.lineno}"
