"""Where commands run: a folder that lasts from one to the next, with no network and none of the user's files."""

import base64
import json
import shlex
import shutil
import site
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from spa_rl.config.tasks import RepairConfig
from spa_rl.envs.verifiable.code.sandbox import PYTHON, own_user, walls
from spa_rl.runtime.errors import UserError

MOST_BYTES = 16 << 20
_MOST_PROCESSES = 64
_SECONDS_TO_START = 1800
_TIMED_OUT = 124
_INSIDE = Path(__file__).with_name("inside.py").read_text(encoding="utf-8")
# Harbor's tasks write to all of them.
_SCRATCH = ("/tmp", "/tests", "/logs", "/solution")
_ENVIRONMENT = {"PYTHONDONTWRITEBYTECODE": "1", "PYTHONHASHSEED": "0", "PAGER": "cat", "GIT_PAGER": "cat"}
# The working folder may belong to another user than the commands do.
_ENVIRONMENT |= {"GIT_CONFIG_COUNT": "1", "GIT_CONFIG_KEY_0": "safe.directory", "GIT_CONFIG_VALUE_0": "*"}


class Result(NamedTuple):
    # None if it ran out of time.
    status: int | None
    # Of one that is too long, the two ends.
    output: bytes
    size: int

    @property
    def text(self) -> str:
        return self.output.decode(errors="replace")


class Box(Protocol):
    """It raises `OSError` for a fault of its own, and never for a command's."""

    def run(self, command: str, seconds: float, stdin: bytes = b"", most_bytes: int = MOST_BYTES) -> Result:
        """In a fresh bash, in the working folder."""

    def close(self) -> None: ...


class Sandbox:
    """bubblewrap, with this Python and the system's programs. Its folders are in memory, and end with it."""

    def __init__(self, workdir: str, packages: Sequence[Path], settings: RepairConfig) -> None:
        homes = sorted({str(path.parent) for path in packages})
        environment = _ENVIRONMENT | {"PATH": "/opt/bin:/usr/bin:/bin", "HOME": "/tmp", "LANG": "C.UTF-8"}
        environment |= {"PYTHONPATH": ":".join([*homes, workdir, f"{workdir}/src"]), "OMP_NUM_THREADS": "1"}
        limits = {"user": own_user(), "RLIMIT_AS": settings.memory_mb << 20, "RLIMIT_NPROC": _MOST_PROCESSES}
        limits |= {"RLIMIT_FSIZE": settings.disk_mb << 20, "RLIMIT_CORE": 0}
        extras = ["--as-pid-1", "--dir", "/opt", "--dir", "/opt/bin", "--dir", "/etc"]
        extras += ["--ro-bind-try", "/etc/alternatives", "/etc/alternatives"]
        # What else is installed may hold pytest's plugins, or a mended copy of the very repository.
        for installed in filter(Path.is_dir, map(Path, site.getsitepackages([sys.base_prefix]))):
            extras += ["--size", "4096", "--tmpfs", str(installed)]
        for name in ("python", "python3"):
            extras += ["--symlink", str(PYTHON), f"/opt/bin/{name}"]
        command = walls(packages, [workdir, *_SCRATCH], settings.disk_mb << 20, extras)
        self._process = subprocess.Popen(
            [*command, str(PYTHON), "-I", "-S", "-c", _INSIDE, json.dumps(limits)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=environment,
            start_new_session=True,
        )
        self._answer()

    def run(self, command: str, seconds: float, stdin: bytes = b"", most_bytes: int = MOST_BYTES) -> Result:
        assert self._process.stdin
        # No script of that name comes along with pytest's package.
        script = f'pytest() {{ python -m pytest "$@"; }}; export -f pytest; {command}'
        job = {"command": ["bash", "-c", script], "seconds": seconds, "most_bytes": most_bytes}
        self._process.stdin.write(json.dumps(job | {"stdin": base64.b64encode(stdin).decode()}).encode() + b"\n")
        self._process.stdin.flush()
        answer = self._answer()
        return Result(answer["status"], base64.b64decode(answer["output"]), answer["size"])

    def close(self) -> None:
        self._process.kill()
        with suppress(OSError):
            self._process.communicate()

    def _answer(self) -> dict[str, Any]:
        assert self._process.stdout
        if not (line := self._process.stdout.readline()):
            self._process.kill()
            complaint = self._process.communicate()[1].decode(errors="replace").strip().rpartition("\n")[2]
            raise OSError(f"the sandbox ended ({complaint})")
        return dict(json.loads(line))


class Container:
    """Docker or Podman. It has no limit on disk, which depends on their storage driver."""

    def __init__(self, image: str, workdir: str, settings: RepairConfig) -> None:
        self._program = container_program(settings)
        limits = ["--network", "none", "--memory", f"{settings.memory_mb}m", "--pids-limit", "512"]
        variables = [f"--env={name}={value}" for name, value in _ENVIRONMENT.items()]
        start = [
            "run",
            "--detach",
            "--rm",
            "--init",
            *limits,
            *variables,
            "--workdir",
            workdir,
            "--entrypoint",
            "sleep",
        ]
        self._name = call(self._program, *start, "--", image, "infinity")

    def run(self, command: str, seconds: float, stdin: bytes = b"", most_bytes: int = MOST_BYTES) -> Result:
        # A login shell, since SWE-bench's images choose their conda environment there.
        limited = shlex.join(["timeout", "--kill-after", "2", f"{seconds:g}", "bash", "-lc", command])
        script = f"set -o pipefail; {limited} 2>&1 | head -c {MOST_BYTES + 1}"
        with tempfile.TemporaryFile() as printed:
            words = [self._program, "exec", "--interactive", self._name, "bash", "-c", script]
            done = subprocess.run(words, input=stdin, stdout=printed, stderr=subprocess.PIPE)
            if done.returncode and done.stderr:  # The command's own went into the pipe.
                raise OSError(f"{self._program} failed ({done.stderr.decode(errors='replace').strip():.300})")
            printed.seek(0)
            output = printed.read()
        ends = output if len(output) <= most_bytes else output[: most_bytes // 2] + output[-(most_bytes // 2) :]
        return Result(None if done.returncode == _TIMED_OUT else done.returncode, ends, len(output))

    def close(self) -> None:
        with suppress(OSError):
            call(self._program, "rm", "--force", self._name)


def container_program(settings: RepairConfig) -> str:
    if not (program := shutil.which(settings.containers)):
        raise UserError(f"A task needs a container, and {settings.containers} is not on PATH. Set repair.containers.")
    return program


def call(*words: str) -> str:
    try:
        done = subprocess.run(words, capture_output=True, text=True, errors="replace", timeout=_SECONDS_TO_START)
    except subprocess.TimeoutExpired as error:
        raise OSError(f"{words[0]} {words[1]} did not end in time") from error
    if done.returncode:
        raise OSError(f"{words[0]} {words[1]} failed ({done.stderr.strip()[-300:]})")
    return done.stdout.strip()
