"""Running an agent program for one episode, as a command or as a function."""

import copy
import json
import os
import secrets
import signal
import tempfile
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

from spa_rl.chat.inbox import Inbox, PendingCall
from spa_rl.chat.server import ChatServer
from spa_rl.config.tasks import AgentConfig
from spa_rl.envs.tools import is_outage
from spa_rl.runtime import user_code
from spa_rl.runtime.processes import Child
from spa_rl.runtime.secrets import expand, hide

_SHOWN_OUTPUT = 2000
_GRACE_SECONDS = 2
# The machine or the user has stopped a command that ends with one of these. A shell adds 128 to a signal's number.
_KILLED = {status for number in (signal.SIGKILL, signal.SIGTERM) for status in (-number, 128 + number)}
# Without these, some clients would send each episode to their makers, or refuse a model that has no price.
CLIENT_DEFAULTS = {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "MSWEA_COST_TRACKING": "ignore_errors",
}
_starting_server = threading.Lock()


@dataclass(frozen=True)
class Exit:
    """How the program ended."""

    # What it returned, or wrote to its result file.
    result: Any = None
    # Its traceback or last output, if it crashed.
    crash: str | None = None
    # Whether the machine or a server made it crash, and not the model.
    is_outage: bool = False
    output: str = ""


class AgentRun:
    """A single run of the agent program. Its address and its key stop working when it ends."""

    def __init__(self, settings: AgentConfig, task: dict[str, Any], step_seconds: float) -> None:
        self._step_seconds = step_seconds
        self._events: SimpleQueue[PendingCall | Exit] = SimpleQueue()
        self._exit: Exit | None = None
        self._cleanup = ExitStack()
        self._closing = threading.Lock()
        other_models = dict(rule.split("=", 1) for rule in expand(settings.model_urls))
        key = secrets.token_urlsafe(24)
        self.inbox = Inbox(key, self._events.put, other_models)
        with _starting_server:
            server = _server()
        address = server.add(self.inbox)
        self._cleanup.callback(server.remove, address)
        if settings.command:
            play = self._start_command(settings.command, task, address, key)
        else:
            play = _function_call(user_code.load(settings.function or ""), task, address, key)
        threading.Thread(target=lambda: self._end(play()), daemon=True).start()

    def next_event(self) -> PendingCall | Exit:
        """Wait until the program calls the model, or ends."""
        started = time.monotonic()
        while (left := max(started, self.inbox.other_model_used_at) + self._step_seconds - time.monotonic()) > 0:
            with suppress(Empty):
                event = self._exit or self._events.get(timeout=left)
                return self._exit or event  # Nobody waits for a call that was still open when the program ended.
        limit = f"tasks.step_seconds ({self._step_seconds:g})"
        raise TimeoutError(f"The agent neither called a model nor ended within {limit}")

    def close(self) -> None:
        """Stop the command and its children. A function cannot be stopped, but its calls fail from now on."""
        self._end(Exit(crash="It was stopped.", is_outage=True))
        with self._closing:
            self._cleanup.close()

    def _end(self, ending: Exit) -> None:
        self._exit = self._exit or ending
        self.inbox.close()
        self._events.put(ending)

    def _start_command(self, command: str, task: dict[str, Any], address: str, key: str) -> Callable[[], Exit]:
        folder = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="spa-rl-agent-")))
        (folder / "task.json").write_text(json.dumps(task))
        files = {"SPA_RL_TASK": str(folder / "task.json"), "SPA_RL_RESULT": str(folder / "result.json")}
        with (folder / "output").open("wb") as output:
            child = Child(["sh", "-c", command], _environment(address, key) | files, output)
        self._cleanup.callback(child.stop, _GRACE_SECONDS)

        def wait() -> Exit:
            status = child.wait()
            with self._closing:
                return _exit_of(status, folder) if folder.is_dir() else Exit()

        return wait


@cache
def _server() -> ChatServer:
    return ChatServer()


def _environment(address: str, key: str) -> dict[str, str]:
    # The launcher's variables would make an agent that uses torch take itself for one of our ranks.
    dropped = ("ANTHROPIC_AUTH_TOKEN", "RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
    environment = CLIENT_DEFAULTS | {name: value for name, value in os.environ.items() if name not in dropped}
    # LangChain and LiteLLM read the names that end in API_BASE first.
    environment |= dict.fromkeys(("OPENAI_BASE_URL", "OPENAI_API_BASE"), f"{address}/v1")
    environment |= dict.fromkeys(("ANTHROPIC_BASE_URL", "ANTHROPIC_API_BASE"), address)
    environment |= dict.fromkeys(("OPENAI_API_KEY", "ANTHROPIC_API_KEY"), key)
    return environment | without_proxy_for_loopback()


def without_proxy_for_loopback() -> dict[str, str]:
    """Exempt loopback from any proxy. A proxy would look for our address on its own machine."""
    listed = os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or ""
    hosts = listed if listed == "*" or "127.0.0.1" in listed.split(",") else f"127.0.0.1,{listed}".rstrip(",")
    return {"no_proxy": hosts, "NO_PROXY": hosts}


def _exit_of(status: int, folder: Path) -> Exit:
    with (folder / "output").open("rb") as file:
        file.seek(max(file.seek(0, os.SEEK_END) - _SHOWN_OUTPUT, 0))
        output = hide(file.read().decode(errors="replace").strip())
    result_file = folder / "result.json"
    written = result_file.read_bytes() if result_file.is_file() else b""
    try:
        return Exit(json.loads(written), output=output)
    except ValueError:
        if status:
            return Exit(crash=f"It exited with status {status}.\n{output}".strip(), is_outage=status in _KILLED)
        return Exit(written.decode(errors="replace") or None, output=output)


def _function_call(function: Callable[..., Any], task: dict[str, Any], address: str, key: str) -> Callable[[], Exit]:
    def call() -> Exit:
        try:
            return Exit(user_code.awaited(function(copy.deepcopy(task), f"{address}/v1", key)))
        except BaseException as error:
            lines = traceback.format_exception(type(error), error, error.__traceback__.tb_next)  # type: ignore[union-attr]
            text = "".join(lines).strip()
            if len(text) > 2 * _SHOWN_OUTPUT:
                text = f"{text[:_SHOWN_OUTPUT]}\n...\n{text[-_SHOWN_OUTPUT:]}"
            return Exit(crash=hide(text), is_outage=is_outage(error))

    return call
