"""Launchers open a port on every interface, so they run in network namespaces of their own."""

import os
import subprocess
import sys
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
def two_machines():
    """Command prefixes for 10.0.0.1 and 10.0.0.2, which one cable joins. Each calls its end `wire`."""
    names = [f"spa-rl-{os.getpid()}-{number}" for number in (1, 2)]
    try:
        for name in names:
            run(["ip", "netns", "add", name])
        run(f"ip link add wire netns {names[0]} type veth peer name wire netns {names[1]}".split())
        for number, name in enumerate(names, 1):
            for words in (f"address add 10.0.0.{number}/24 dev wire", "link set wire up", "link set lo up"):
                run(["ip", "-n", name, *words.split()])
        yield [["ip", "netns", "exec", name] for name in names]
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], capture_output=True)
