"""Process 1 of a sandbox. It runs each command that it is sent, and nothing in the sandbox can signal it.

It is given to Python as text, and imports only the standard library.
"""

import base64
import ctypes
import json
import os
import resource
import signal
import subprocess
import sys
from contextlib import suppress
from typing import Any

_SET_DUMPABLE = 4


def main() -> None:
    assert os.getpid() == 1, "elsewhere, ending all other processes would end the user's"
    limits = json.loads(sys.argv[1])
    if user := limits.pop("user"):
        os.setgroups([])
        os.setgid(user)
        os.setuid(user)
    ctypes.CDLL(None).prctl(_SET_DUMPABLE, 0)  # Or a command could attach to it.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    print("{}", flush=True)
    for line in sys.stdin:
        print(json.dumps(run(json.loads(line), limits)), flush=True)


def run(job: dict[str, Any], limits: dict[str, int]) -> dict[str, Any]:
    def restrict() -> None:
        for name, most in limits.items():
            resource.setrlimit(getattr(resource, name), (most, most))

    # In memory, so that a command whose disk is full can still say so.
    with os.fdopen(os.memfd_create("in"), "w+b") as given, os.fdopen(os.memfd_create("out"), "w+b") as printed:
        given.write(base64.b64decode(job["stdin"]))
        given.seek(0)
        process = subprocess.Popen(job["command"], stdin=given, stdout=printed, stderr=printed, preexec_fn=restrict)
        try:
            status = process.wait(job["seconds"])
        except subprocess.TimeoutExpired:
            status = None
        with suppress(ProcessLookupError):
            os.kill(-1, signal.SIGKILL)
        process.wait()
        with suppress(ChildProcessError):
            while True:
                os.wait()
        # Of a long output, its two ends.
        size, half = printed.seek(0, os.SEEK_END), job["most_bytes"] // 2
        printed.seek(0)
        output = printed.read(half)
        printed.seek(max(size - half, len(output)))
        output += printed.read()
    return {"status": status, "output": base64.b64encode(output).decode(), "size": size}


if __name__ == "__main__":
    main()
