"""A box that is a Docker or Podman container."""

import shlex
import shutil
import subprocess
import tempfile
import threading
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any

from spa_rl.config.tasks import RepairConfig
from spa_rl.envs.repair.boxes import ENVIRONMENT, MOST_BYTES, Result
from spa_rl.envs.repair.inside import read_two_ends
from spa_rl.runtime.errors import UserError

_SECONDS_TO_START = 1800
# What the engine may need for a command, beyond the command's own limit.
_SECONDS_OF_GRACE = 120
# It ends when its input does. That happens when we die, even by SIGKILL, and the engine then removes the container.
# As process 1 it cannot be killed from inside.
_WAIT_FOR_US = "echo ready; while read -r _; do :; done"


@dataclass(frozen=True)
class ContainerOptions:
    # With none, the image's own.
    workdir: str | None = None
    network: str = "none"
    memory_mb: int | None = None
    variables: Mapping[str, str] = field(default_factory=dict)
    # Shell code that comes before each command.
    preamble: str = ""
    # Whether what a command leaves running, such as a server, lasts until the next command.
    keeps_processes: bool = False


class Container:
    """A box in a container. It has no limit on disk, since such a limit depends on the engine's storage driver."""

    def __init__(self, image: str, settings: RepairConfig, options: ContainerOptions) -> None:
        self._program = container_program(settings)
        self._options = options
        self._name = f"spa-rl-{uuid.uuid4().hex}"
        # The user of the coming commands. With none, the image's own.
        self.user: str | None = None
        words = [self._program, "run", "--interactive", "--rm", f"--name={self._name}", f"--network={options.network}"]
        words += [f"--memory={options.memory_mb or settings.memory_mb}m", "--pids-limit=512"]
        words += [f"--env={name}={value}" for name, value in {**ENVIRONMENT, **options.variables}.items()]
        with tempfile.TemporaryFile() as complaints:
            self._process = subprocess.Popen(
                [*words, "--entrypoint=bash", "--", image, "-c", _WAIT_FOR_US],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=complaints,
                start_new_session=True,
            )
            assert self._process.stdout
            with _killing_after(self._process, _SECONDS_TO_START):
                is_ready = self._process.stdout.readline()
            if not is_ready:
                self.close()
                complaints.seek(0)
                raise OSError(f"{image} did not start ({complaints.read().decode(errors='replace').strip()[-300:]})")
        if options.workdir:
            try:
                self.run_as_root(f"mkdir -p {shlex.quote(options.workdir)}")
            except OSError:
                self.close()
                raise

    def run(self, command: str, seconds: float, stdin: bytes = b"", most_bytes: int = MOST_BYTES) -> Result:
        options = self._options
        # No login shell, since Debian's would drop the image's PATH.
        limited = shlex.join(["timeout", "--kill-after=2", f"{seconds:g}", "bash", "-c", options.preamble + command])
        cleaning = "" if options.keeps_processes else "kill -9 -1"
        script = f"exec 2>/dev/null; {limited} 2>&1; status=$?\n{cleaning}\nexit $status"
        words = [self._program, "exec", "--interactive"]
        words += [f"--workdir={options.workdir}"] if options.workdir else []
        words += [f"--user={self.user}"] if self.user else []
        with tempfile.TemporaryFile() as given, tempfile.TemporaryFile() as complaints:
            given.write(stdin)
            given.seek(0)
            started = time.monotonic()
            # The script is given in a variable, so that `pkill -f` with a word of the command does not match it.
            words += [f"--env=SPA_RL_SCRIPT={script}", self._name, "bash", "-c", 'eval "$SPA_RL_SCRIPT"']
            process = subprocess.Popen(words, stdin=given, stdout=subprocess.PIPE, stderr=complaints)
            with process, _killing_after(process, seconds + _SECONDS_OF_GRACE):
                assert process.stdout
                output, size = read_two_ends(process.stdout, most_bytes)
            complaints.seek(0)
            # The command's own errors are in its output, so these are the engine's.
            complaint = complaints.read().decode(errors="replace").strip()
        if process.returncode < 0 or (process.returncode >= 125 and complaint) or self._process.poll() is not None:
            raise OSError(f"{self._program} exec failed ({complaint[-300:] or 'it gave no answer'})")
        ran_out = process.returncode in (124, 137) and time.monotonic() - started >= seconds
        return Result(None if ran_out else process.returncode, output, size)

    def run_as_root(self, command: str) -> str:
        return call(self._program, "exec", "--user=0", self._name, "bash", "-c", command)

    @property
    def shared_network(self) -> str:
        """The network for another container that is to reach this container's servers on localhost."""
        return f"container:{self._name}"

    def has_processes(self) -> bool:
        """Whether a command has left something running."""
        return self.run_as_root("kill -0 -1 2>/dev/null && echo yes; true") == "yes"

    def changes(self) -> dict[str, str]:
        """Return each path that differs from the image, with A for added, C for changed or D for deleted."""
        lines = call(self._program, "container", "diff", self._name).splitlines()
        return {line[2:]: line[0] for line in lines}

    def copy_to(self, other: "Container", path: str) -> None:
        """Copy a file or a folder, if it exists, to the same path in another container."""
        parent, name = shlex.quote(str(PurePosixPath(path).parent)), shlex.quote(PurePosixPath(path).name)
        packing = f"[ ! -e {shlex.quote(path)} ] || tar -c -C {parent} -- {name}"
        with tempfile.TemporaryFile() as archive:
            call(self._program, "exec", "--user=0", self._name, "bash", "-c", packing, stdout=archive)
            if archive.seek(0, 2):
                archive.seek(0)
                unpacking = f"mkdir -p {parent} && tar -x -C {parent}"
                call(
                    self._program,
                    "exec",
                    "--interactive",
                    "--user=0",
                    other._name,
                    "bash",
                    "-c",
                    unpacking,
                    stdin=archive,
                )

    def save_as_image(self) -> str:
        return call(self._program, "commit", self._name).split()[-1]

    def close(self) -> None:
        try:
            self._process.communicate(timeout=_SECONDS_OF_GRACE)
        except subprocess.TimeoutExpired:
            with suppress(OSError):
                call(self._program, "rm", "--force", self._name)
            self._process.kill()
        except ValueError:
            pass  # It was closed already.


def container_program(settings: RepairConfig) -> str:
    if not (program := shutil.which(settings.containers)):
        raise UserError(f"A task needs a container, and {settings.containers} is not on PATH. Set repair.containers.")
    return program


def call(*words: str, **streams: Any) -> str:
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams
    try:
        done = subprocess.run(words, timeout=_SECONDS_TO_START, **streams)
    except subprocess.TimeoutExpired as error:
        raise OSError(f"{words[0]} {words[1]} did not end in time") from error
    if done.returncode:
        raise OSError(f"{words[0]} {words[1]} failed ({done.stderr.decode(errors='replace').strip()[-300:]})")
    return str((done.stdout or b"").decode(errors="replace").strip())


@contextmanager
def _killing_after(process: subprocess.Popen[bytes], seconds: float) -> Iterator[None]:
    timer = threading.Timer(seconds, process.kill)
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
