"""Where commands run: a folder that lasts from one to the next, with no network and none of the user's files."""

import base64
import json
import os
import site
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar

from spa_rl.config.tasks import RepairConfig
from spa_rl.envs.verifiable.code.sandbox import PYTHON, own_user, walls

MOST_BYTES = 16 << 20
_MOST_PROCESSES = 64
SECONDS_TO_PREPARE = 300
_INSIDE = Path(__file__).with_name("inside.py").read_text(encoding="utf-8")
# Harbor's tasks write to the last three.
_SCRATCH = ("/tmp", "/var/tmp", "/dev/shm", "/tests", "/logs", "/solution")
ENVIRONMENT = {"PYTHONDONTWRITEBYTECODE": "1", "PYTHONHASHSEED": "0", "PAGER": "cat", "GIT_PAGER": "cat"}
# The working folder may belong to another user than the commands do.
ENVIRONMENT |= {"GIT_CONFIG_COUNT": "1", "GIT_CONFIG_KEY_0": "safe.directory", "GIT_CONFIG_VALUE_0": "*"}
# An agent may want to commit its work.
ENVIRONMENT |= {f"GIT_{who}_{what}": "agent" for who in ("AUTHOR", "COMMITTER") for what in ("NAME", "EMAIL")}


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
    """A box is an isolated copy of a repository, in which commands run.

    It raises `OSError` for a fault of its own, and never because a command has failed.
    """

    def run(self, command: str, seconds: float, stdin: bytes = b"", most_bytes: int = MOST_BYTES) -> Result:
        """Run a command in a fresh bash, in the working folder."""

    def close(self) -> None: ...


AnyBox = TypeVar("AnyBox", bound=Box)


class Sandbox:
    """bubblewrap, with this Python and the system's programs. Its folders are in memory, and end with it."""

    def __init__(
        self, workdir: str, packages: Sequence[Path], settings: RepairConfig, variables: Mapping[str, str] | None = None
    ) -> None:
        homes = sorted({str(path.parent) for path in packages})
        environment = ENVIRONMENT | {"PATH": "/opt/bin:/usr/bin:/bin", "HOME": "/tmp", "LANG": "C.UTF-8"}
        environment |= {"PYTHONPATH": ":".join([*homes, workdir, f"{workdir}/src"]), "OMP_NUM_THREADS": "1"}
        environment |= variables or {}
        limits = {"user": own_user(), "RLIMIT_AS": settings.memory_mb << 20, "RLIMIT_NPROC": _MOST_PROCESSES}
        limits |= {"RLIMIT_FSIZE": settings.disk_mb << 20, "RLIMIT_CORE": 0}
        extras = ["--as-pid-1", "--dir", "/opt", "--dir", "/opt/bin", "--dir", "/etc"]
        extras += ["--ro-bind-try", "/etc/alternatives", "/etc/alternatives"]
        extras += ["--proc", "/proc", "--symlink", "/proc/self/fd", "/dev/fd"]
        for number, name in enumerate(("stdin", "stdout", "stderr")):
            extras += ["--symlink", f"/proc/self/fd/{number}", f"/dev/{name}"]
        for device in ("/dev/zero", "/dev/random"):
            extras += ["--dev-bind", device, device]
        # What else is installed may hold pytest's plugins, or a mended copy of the very repository.
        for installed in filter(Path.is_dir, map(Path, site.getsitepackages([sys.base_prefix]))):
            extras += ["--size", "4096", "--tmpfs", str(installed)]
        for name in ("python", "python3"):
            extras += ["--symlink", str(PYTHON), f"/opt/bin/{name}"]
        user, group = limits["user"] or os.getuid(), limits["user"] or os.getgid()
        files = {
            "/etc/passwd": f"agent:x:{user}:{group}::/tmp:/bin/bash\n",
            "/etc/group": f"agent:x:{group}:\n",
            "/etc/hosts": "127.0.0.1 localhost\n::1 localhost\n",
            "/etc/nsswitch.conf": "hosts: files\n",
        }
        with ExitStack() as stack:
            descriptors = {path: _file_with(text, stack) for path, text in files.items()}
            for path, descriptor in descriptors.items():
                extras += ["--perms", "0644", "--file", str(descriptor), path]
            command = walls(
                packages, [workdir, *_SCRATCH], settings.disk_mb << 20, [*extras, "--hostname", "localhost"]
            )
            self._process = subprocess.Popen(
                [*command, str(PYTHON), "-I", "-S", "-c", _INSIDE, json.dumps(limits)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                env=environment,
                pass_fds=list(descriptors.values()),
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
        with suppress(OSError, ValueError):
            self._process.communicate()

    def _answer(self) -> dict[str, Any]:
        assert self._process.stdout
        if not (line := self._process.stdout.readline()):
            self._process.kill()
            complaint = self._process.communicate()[1].decode(errors="replace").strip().rpartition("\n")[2]
            raise OSError(f"the sandbox ended ({complaint})")
        return dict(json.loads(line))


def must(box: Box, command: str, stdin: bytes = b"") -> str:
    """Run one of the harness's own commands, whose failure is not the agent's."""
    result = box.run(command, SECONDS_TO_PREPARE, stdin)
    if result.status != 0:
        raise OSError(f"preparing the task failed: {result.text.strip()[-300:] or 'it ran out of time'}")
    return result.text


@contextmanager
def closing_on_error(box: AnyBox) -> Iterator[AnyBox]:
    try:
        yield box
    except BaseException:
        box.close()
        raise


def _file_with(text: str, stack: ExitStack) -> int:
    """Return a descriptor from which bubblewrap can read the text."""
    file = stack.enter_context(tempfile.TemporaryFile("w+"))  # noqa: SIM115
    file.write(text)
    file.seek(0)
    return file.fileno()
