"""The sandbox's entry. Its arguments are the limits, a pipe for the job and then calls, and a pipe for answers."""

import builtins
import io
import json
import os
import resource
import site
import sys
from collections.abc import Callable
from contextlib import suppress
from types import ModuleType
from typing import Any, TextIO

_STREAMS = {"/dev/stdin": 0, "/dev/stdout": 1, "/dev/stderr": 2}


def main() -> None:
    limits = json.loads(sys.argv[1])
    incoming = os.fdopen(int(sys.argv[2]))
    outgoing = os.fdopen(int(sys.argv[3]), "w")
    del sys.argv[1:], sys.path[0]
    job = json.loads(incoming.readline())
    run = _runner(job)  # It imports, which must happen while we may still read this folder.
    if user := limits.pop("user"):
        os.setgroups([])
        os.setgid(user)
        os.setuid(user)
    for name, most in limits.items():
        resource.setrlimit(getattr(resource, name), (most, most))
    _resemble_plain_python(job["path"])
    # Before any of the job runs. Whatever fails after this is the job's doing.
    print("ready", file=outgoing, flush=True)
    run(job, _module_for(job), incoming, outgoing)


def _runner(job: dict[str, Any]) -> Callable[[dict[str, Any], dict[str, Any], TextIO, TextIO], None]:
    if "checker" in job:
        from .checker import run_checker

        return run_checker
    if "function" in job:
        from .calls import answer_calls

        return answer_calls
    return lambda job, names, incoming, outgoing: exec(job["code"], names)


def _resemble_plain_python(path: list[str]) -> None:
    sys.path += path
    sys.set_int_max_str_digits(0)
    site.setquit()
    # The streams' files are links into /proc, which a container seldom lets a sandbox mount.
    open_file = io.open
    open_descriptor = os.open

    def stream(file: Any) -> int | None:
        name = os.fspath(file) if isinstance(file, os.PathLike) else file
        return os.dup(_STREAMS[name]) if name in _STREAMS else None

    builtins.open = io.open = lambda file, *more, **named: open_file(stream(file) or file, *more, **named)  # type: ignore[assignment]
    os.open = lambda path, *more, **named: stream(path) or open_descriptor(path, *more, **named)


def _module_for(job: dict[str, Any]) -> dict[str, Any]:
    """A real module, since dataclasses and pickle look theirs up. It starts with what the prompt defines."""
    # A function's main part is a demonstration, and that of a checker for pytest would only start pytest.
    name = "checker" if job.get("pytest") else "solution" if "function" in job and "code" in job else "__main__"
    names = vars(module := ModuleType(name))
    sys.modules[name] = module
    if "function" in job:
        for given in ("from typing import *", *job["given"]):
            # A prompt's text was never promised to run. If the code needs what fails here, it fails by that name.
            with suppress(Exception):
                exec(given, names)
    return names
