"""The installed packages that a sandbox may import."""

import re
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from spa_rl.runtime.errors import UserError


class Packages(NamedTuple):
    # Their files and folders at the top of site-packages, with those of the packages that they need.
    paths: list[Path]
    # What the named ones are imported as.
    modules: list[str]


def find_packages(names: Iterable[str], needed_by: str = "tasks.packages") -> Packages:
    paths: set[Path] = set()
    modules = []
    for name in names:
        if not (own := _paths(name)):
            raise UserError(f"{needed_by} needs {name}, which pip has not installed here. Run `pip install {name}`.")
        modules += [path.name for path in own if path.name[0].isalpha() and (path / "__init__.py").is_file()]
        paths.update(path for needed in _with_requirements(name, set()) for path in _paths(needed))
    return Packages(sorted(paths), modules)


def _paths(name: str) -> set[Path]:
    try:
        package = metadata.distribution(name)
    except metadata.PackageNotFoundError:
        return set()
    tops = {file.parts[0] for file in package.files or () if not file.is_absolute()} - {"..", "__pycache__"}
    return {Path(str(package.locate_file(top))).absolute() for top in tops}


def _with_requirements(name: str, seen: set[str]) -> set[str]:
    """Return a package with its requirements. A requirement that is not installed is meant for another system."""
    seen.add(name)
    try:
        requirements = metadata.requires(name) or []
    except metadata.PackageNotFoundError:
        return seen
    for requirement in requirements:
        # packaging refuses the loose versions in some older packages' metadata, such as `PyYAML (>=5.1.*)`.
        needed = re.split(r"[^\w.-]", requirement)[0]
        if needed not in seen and not re.search(r"\bextra *==", requirement):
            _with_requirements(needed, seen)
    return seen
