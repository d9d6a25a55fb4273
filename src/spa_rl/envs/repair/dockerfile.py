"""Reading a Dockerfile that only copies files into a Python image. Such a task needs no container."""

import re
import shlex
from pathlib import Path, PurePosixPath

from spa_rl.runtime.errors import UserError
from spa_rl.runtime.files import read_text

_USUAL_WORKDIR = "/app"


def read_dockerfile(path: Path) -> tuple[str, dict[Path, str] | None]:
    """Return a Dockerfile's working folder and the files that it copies there.

    The files are None unless the Dockerfile only copies files into a Python image.
    """
    # dockerfile-parse would replace only the next two lines: it does not split the arguments of COPY.
    lines = re.sub(r"\\\r?\n", " ", read_text(path)).splitlines()
    steps = [line.split(None, 1) for line in lines if len(line.split()) > 1 and not line.lstrip().startswith("#")]
    workdir = PurePosixPath("/")
    targets: dict[Path, PurePosixPath] = {}
    is_plain = True
    for verb, rest in ((verb.upper(), rest.strip()) for verb, rest in steps):
        if verb == "WORKDIR":
            workdir /= rest
        elif verb == "COPY" and not re.search(r"^--|[$\[<]", rest):
            *patterns, target = shlex.split(rest)
            for source in (source for pattern in patterns for source in _sources(path, pattern)):
                into_folder = source.is_file() and (target.endswith(("/", ".")) or workdir / target == workdir)
                targets[source] = workdir / target / (source.name if into_folder else "")
        elif verb == "FROM":
            is_plain &= bool(re.fullmatch(r"(docker\.io/)?(library/)?python(:\S+)?", rest))
        else:
            is_plain &= verb in ("CMD", "LABEL")
    folder = _USUAL_WORKDIR if workdir == PurePosixPath("/") else str(workdir)
    is_plain &= all(target.is_relative_to(folder) for target in targets.values()) and len(Path(folder).parts) == 2
    return folder, {source: str(target.relative_to(folder)) for source, target in targets.items()} if is_plain else None


def _sources(dockerfile: Path, pattern: str) -> list[Path]:
    context = dockerfile.parent.resolve()
    found = [context] if pattern.strip("./") == "" else sorted(context.glob(pattern.strip("/")))
    if not found or not all(path.resolve().is_relative_to(context) for path in found):
        raise UserError(f"{dockerfile} copies {pattern}, which is not in its folder. Correct it, or remove the task.")
    return found
