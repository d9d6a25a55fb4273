"""Untrusted Python under bubblewrap: no network, none of the user's files, and limits on all that it could exhaust."""

import json
import os
import resource
import secrets
import selectors
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from spa_rl.config.tasks import TaskConfig
from spa_rl.envs.verifiable.code.packages import Packages
from spa_rl.runtime.errors import UserError

MOST_PROCESSES = 16
MOST_BYTES = 16 << 20
# Older versions lack `--size`, without which a program could fill the RAM with files.
INSTALL_BUBBLEWRAP = (
    "Install bubblewrap 0.7 or newer, and allow user namespaces. Ubuntu 22.04's is too old, "
    "so use `conda install -c conda-forge bubblewrap` there."
)
_SECONDS_TO_START = 60
_INSIDE = Path(__file__).resolve().with_name("inside")
_ENTRY = f"import sys; sys.path.insert(0, {str(_INSIDE.parent)!r}); from inside.main import main; main()"
# numpy would start a thread for each of the host's cores.
_ENVIRONMENT = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
PYTHON = Path(getattr(sys, "_base_executable", sys.executable)).resolve()
_SYSTEM = ("/usr", "/bin", "/lib", "/lib64", "/etc/ld.so.cache")


class Failed(Exception):
    """The code's own fault. A fault of the sandbox is an `OSError`."""

    def __init__(self, shortfall: str, detail: str = "") -> None:
        super().__init__(f"{shortfall}: {detail}" if detail else shortfall)
        self.shortfall = shortfall
        self.detail = detail


def require_sandbox(settings: TaskConfig, packages: Packages) -> None:
    most = resource.getrlimit(resource.RLIMIT_AS)[1]
    if most != resource.RLIM_INFINITY and most < settings.code_memory_mb << 20:
        raise UserError(f"This system allows a process {most >> 20} MB. Lower tasks.code_memory_mb to that.")
    imports = "\n".join(f"import {module}" for module in packages.modules)
    if not (failure := _failure_of(imports, settings, packages.paths)):
        return
    roomy = settings.model_copy(
        update={"code_seconds": _SECONDS_TO_START, "code_memory_mb": most >> 20 if most > 0 else 4096}
    )
    if broken := _failure_of("", roomy, ()):
        raise UserError(
            f"Code tasks need a working sandbox: {broken}. {INSTALL_BUBBLEWRAP} "
            "tasks.sandbox=none runs the model's code with all your rights instead."
        )
    if broken := _failure_of(imports, roomy, packages.paths):
        raise UserError(
            f"tasks.packages cannot be imported in the sandbox ({broken}). "
            "Add their dependencies to tasks.packages too."
        )
    key = "code_seconds" if "time limit" in failure else "code_memory_mb"
    raise UserError(f"No program can even start with tasks.{key}={getattr(settings, key)} ({failure}). Raise it.")


def _failure_of(code: str, settings: TaskConfig, packages: Sequence[Path]) -> str | None:
    try:
        with sandboxed({"code": code}, settings, packages) as program:
            program.output()
    except (OSError, Failed) as error:
        return str(error)
    return None


@contextmanager
def sandboxed(
    job: dict[str, Any], settings: TaskConfig, packages: Sequence[Path], stdin: str = ""
) -> Iterator["Program"]:
    with ExitStack() as stack:
        given = stack.enter_context(tempfile.TemporaryFile())
        given.write(stdin.encode())
        given.seek(0)
        (their_in, our_out) = os.pipe()
        (our_in, their_out) = os.pipe()
        for end in (our_out, our_in):
            stack.callback(os.close, end)
        walled = settings.sandbox == "bubblewrap"
        command = [
            *(walls([_INSIDE, *packages], ["/tmp"], MOST_BYTES) if walled else []),
            str(PYTHON),
            "-I",
            "-S",
            "-X",
            "utf8",
            "-c",
            _ENTRY,
        ]
        try:
            process = subprocess.Popen(
                [*command, json.dumps(_limits(settings)), str(their_in), str(their_out)],
                stdin=given,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                pass_fds=(their_in, their_out),
                env=_ENVIRONMENT,
                cwd="/" if walled else stack.enter_context(tempfile.TemporaryDirectory()),
                start_new_session=True,
            )
        finally:
            os.close(their_in)
            os.close(their_out)
        stack.enter_context(process)
        stack.callback(_kill, process.pid)
        program = Program(process, our_out, our_in, stack.enter_context(selectors.DefaultSelector()))
        program.start(job | {"path": sorted({str(path.parent) for path in packages})}, settings.code_seconds)
        yield program


class Program:
    """A program in the sandbox. Its answers come through a pipe of their own, apart from what it prints."""

    def __init__(self, process: subprocess.Popen[bytes], to: int, back: int, selector: selectors.BaseSelector) -> None:
        assert process.stdout and process.stderr
        self._process = process
        self._to = to
        self._selector = selector
        self._printed, self._complaints, self._answers, self._unsent = (bytearray() for _ in range(4))
        for source, held in (
            (process.stdout, self._printed),
            (process.stderr, self._complaints),
            (back, self._answers),
        ):
            selector.register(source, selectors.EVENT_READ, held)
        os.set_blocking(to, False)

    def start(self, job: dict[str, Any], seconds: float) -> None:
        self._deadline = time.monotonic() + _SECONDS_TO_START
        try:
            self.ask(json.dumps(job))
        except Failed as error:
            raise OSError(f"it did not start ({self._complaints.decode(errors='replace').strip() or error})") from error
        self._deadline = time.monotonic() + seconds

    def ask(self, line: str) -> str:
        self._unsent += line.encode() + b"\n"
        self._selector.register(self._to, selectors.EVENT_WRITE)
        return self.answer()

    def answer(self) -> str:
        self._pump(lambda: b"\n" in self._answers and not self._unsent)
        line, ended, self._answers[:] = self._answers.partition(b"\n")
        if not ended:
            raise self._error()
        return line.decode(errors="replace")

    def output(self) -> str:
        """Return everything that the program printed, once it has ended without an error."""
        self._pump(lambda: False)
        try:
            if self._process.wait(max(self._deadline - time.monotonic(), 0)):
                raise self._error()
        except subprocess.TimeoutExpired as error:
            raise Failed("time limit") from error
        return self._printed.decode(errors="replace")

    def _error(self) -> Failed:
        last_words = self._complaints[-1000:].decode(errors="replace").strip().rpartition("\n")[2]
        return Failed("error", last_words or "it ended early, or with a status other than 0")

    def _pump(self, enough: Callable[[], bool]) -> None:
        while self._selector.get_map() and not enough():
            if (left := self._deadline - time.monotonic()) <= 0:
                raise Failed("time limit")
            for key, _ in self._selector.select(left):
                if key.fd == self._to:
                    try:
                        del self._unsent[: os.write(self._to, self._unsent)]
                    except BrokenPipeError:
                        self._unsent.clear()
                    more = bool(self._unsent)
                else:
                    key.data.extend(block := os.read(key.fd, 1 << 16))
                    more = bool(block)
                if not more:
                    self._selector.unregister(key.fd)
            if len(self._printed) + len(self._complaints) + len(self._answers) > MOST_BYTES:
                raise Failed("output limit")


def walls(readable: Sequence[Path], scratch: Sequence[str], size: int, extras: Sequence[str] = ()) -> list[str]:
    """The start of a command. It may write `size` bytes to each `scratch` folder, and begins in the first."""
    if not (program := shutil.which("bwrap")):
        raise OSError("bwrap is not on PATH")
    words = [program, "--die-with-parent", "--unshare-net", "--unshare-pid", "--unshare-ipc", "--unshare-uts"]
    # Root is exempt from a limit on processes, so it keeps just enough rights to become somebody else.
    words += "--cap-drop ALL --cap-add CAP_SETUID --cap-add CAP_SETGID".split() if _is_root() else ["--unshare-user"]
    for folder in scratch:
        words += ["--perms", "1777", "--size", str(size), "--tmpfs", folder]
    words += ["--chdir", scratch[0]]
    # Only Python's own parts: its prefix may be a folder such as ~/.local.
    for path in (*map(Path, _SYSTEM), PYTHON, Path(sys.base_prefix, "lib"), Path(sys.base_prefix, "lib64")):
        if path.exists() and (str(path) in _SYSTEM or not path.is_relative_to("/usr")):
            words += ["--dir", str(path.parent), "--ro-bind", str(path), str(path)]
    words += extras
    for path in readable:
        words += ["--dir", str(path.parent), "--ro-bind-try", str(path), str(path)]
    for device in ("/dev/null", "/dev/urandom"):
        words += ["--dir", "/dev", "--dev-bind", device, device]
    return [*words, "--remount-ro", "/"]


def _limits(settings: TaskConfig) -> dict[str, int]:
    limits = {"user": 0, "RLIMIT_AS": settings.code_memory_mb << 20, "RLIMIT_FSIZE": MOST_BYTES, "RLIMIT_CORE": 0}
    if settings.sandbox == "none":
        return limits
    return limits | {"RLIMIT_NPROC": MOST_PROCESSES, "user": own_user()}


def own_user() -> int:
    """Return a user id for root to switch to, or 0. Processes are counted by user, so each sandbox has its own id."""
    return 61_184 + secrets.randbelow(4000) if _is_root() else 0


def _is_root() -> bool:
    return os.geteuid() == 0


def _kill(group: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(group, signal.SIGKILL)
