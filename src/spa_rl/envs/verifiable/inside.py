"""What runs in the sandbox, with the standard library alone. `sandbox.py` passes this file's text to Python.

Its arguments are the limits and two pipes: one brings the job and then calls, and the other takes answers.
"""

import ast
import json
import os
import resource
import sys
from typing import Any, TextIO


def plain(value: Any) -> str:
    """As a literal. An object that claims to equal everything has none, so it cannot cross the pipe."""
    if isinstance(value, dict):
        return "{" + ",".join(f"{plain(key)}:{plain(item)}" for key, item in value.items()) + "}"
    if isinstance(value, float) and abs(value) == float("inf"):
        return "1e999" if value > 0 else "-1e999"
    return ascii(value)


def answer_calls(job: dict[str, Any], calls: TextIO, answers: TextIO) -> None:
    names: dict[str, Any] = {"__name__": "solution"}
    exec("from typing import *", names)
    exec(job["code"], names)
    function = names.get(job["function"]) or getattr(names["Solution"](), job["function"])
    for call in calls:
        arguments, options = ast.literal_eval(call)
        print(plain(function(*arguments, **options)), file=answers, flush=True)


def run_checker(job: dict[str, Any], results: TextIO, calls: TextIO) -> None:
    def candidate(*arguments: Any, **options: Any) -> Any:
        print("call", plain((arguments, options)), file=calls, flush=True)
        return ast.literal_eval(results.readline())

    names: dict[str, Any] = {"__name__": "checker", job["function"]: candidate}
    exec(job["checker"], names)
    if "check" in names:
        names["check"](candidate)
    print("passed", file=calls, flush=True)


def main() -> None:
    limits = json.loads(sys.argv[1])
    incoming, outgoing = os.fdopen(int(sys.argv[2])), os.fdopen(int(sys.argv[3]), "w")
    del sys.argv[1:]
    if user := limits.pop("user"):
        os.setgroups([])
        os.setgid(user)
        os.setuid(user)
    for name, most in limits.items():
        resource.setrlimit(getattr(resource, name), (most, most))
    job = json.loads(incoming.readline())
    # Before any of the job runs. Whatever fails after this is the job's doing.
    print("ready", file=outgoing, flush=True)
    if "checker" in job:
        run_checker(job, incoming, outgoing)
    elif "function" in job:
        answer_calls(job, incoming, outgoing)
    else:
        exec(job["code"], {"__name__": "__main__"})


if __name__ == "__main__":
    main()
