"""Launchers open a port on every interface, so they run in network namespaces of their own."""

import os
import subprocess
import sys
import time
from contextlib import contextmanager
from functools import cache
from pathlib import Path

ROOT = Path(__file__).parents[2]
ENVIRONMENT = {name: value for name, value in os.environ.items() if not name.startswith("SPA_")} | {
    "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "CUDA_VISIBLE_DEVICES": "",
}


@cache
def has_namespaces():
    return subprocess.run("unshare --net ip link set lo up", shell=True, capture_output=True).returncode == 0


def isolated(*command):
    prefix = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"] if has_namespaces() else []
    return [*prefix, *map(str, command)]


def run(command, cwd=None, status=0, **variables):
    """Everything that the command printed."""
    environment = ENVIRONMENT | {name: str(value) for name, value in variables.items()}
    result = subprocess.run(
        command, cwd=cwd, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=1500
    )
    assert result.returncode == status, result.stdout[-6000:]
    return result.stdout


@contextmanager
def machines(count):
    """Yield command prefixes for 10.0.0.1, 10.0.0.2 and so on, which one switch joins. Each calls its link `wire`."""
    switch, *names = [f"spa-rl-{os.getpid()}-{number}" for number in range(count + 1)]
    try:
        for name in (switch, *names):
            run(["ip", "netns", "add", name])
        run(f"ip -n {switch} link add name switch up type bridge".split())
        for number, name in enumerate(names, 1):
            run(f"ip link add wire netns {name} type veth peer name port{number} netns {switch}".split())
            run(f"ip -n {switch} link set port{number} master switch up".split())
            for words in (f"address add 10.0.0.{number}/24 dev wire", "link set wire up", "link set lo up"):
                run(["ip", "-n", name, *words.split()])
        yield [["ip", "netns", "exec", name] for name in names]
    finally:
        for name in (switch, *names):
            subprocess.run(["ip", "netns", "delete", name], capture_output=True)


@contextmanager
def started(command, log, **variables):
    """Run a command in the background, with its output in a file. It is killed when the block ends."""
    environment = {name: str(value) for name, value in (ENVIRONMENT | variables).items() if value is not None}
    with log.open("a") as out, subprocess.Popen(command, env=environment, stdout=out, stderr=out) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_until(is_true, log, seconds=600):
    deadline = time.monotonic() + seconds
    while not is_true():
        printed = log.read_text() if log.exists() else ""
        assert time.monotonic() < deadline and "Error: " not in printed, printed[-6000:]
        time.sleep(0.05)
