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
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import IO, Any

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

    # The output is a pipe. Were it a file, `echo > /dev/stderr` would erase what had been printed.
    with os.fdopen(os.memfd_create("in"), "w+b") as given, ThreadPoolExecutor(1) as thread:
        given.write(base64.b64decode(job["stdin"]))
        given.seek(0)
        # The thread starts first, since the command may use up the limit on processes, which counts threads too.
        reading: Future[IO[bytes]] = Future()
        printed = thread.submit(lambda: read_two_ends(reading.result(), job["most_bytes"]))
        pipe = subprocess.PIPE
        process = subprocess.Popen(
            job["command"], stdin=given, stdout=pipe, stderr=subprocess.STDOUT, preexec_fn=restrict
        )
        assert process.stdout
        reading.set_result(process.stdout)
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
        output, size = printed.result()
        process.stdout.close()
    return {"status": status, "output": base64.b64encode(output).decode(), "size": size}


def read_two_ends(stream: IO[bytes], most_bytes: int) -> tuple[bytes, int]:
    """Read a stream to its end. Return its size, and all of it or, if it is too long, its two ends."""
    half = most_bytes // 2
    head = stream.read(half)
    tail = bytearray()
    size = len(head)
    while block := stream.read(1 << 16):
        size += len(block)
        tail += block
        del tail[:-half]
    return head + tail, size


if __name__ == "__main__":
    main()
