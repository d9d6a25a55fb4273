"""An OpenEnv server. An episode is one WebSocket, since its HTTP routes keep no state, and a task is a seed."""

import json
from contextlib import ExitStack, suppress
from functools import cache
from typing import Any

import httpx

from spa_rl.envs.replies import without_thinking
from spa_rl.runtime.errors import UserError
from spa_rl.runtime.http_client import client_for

_SECONDS_TO_CONNECT = 30


class Openenv:
    waits = True

    def __init__(self, task: int, url: str, n_tasks: int = 10_000, rules: str | None = None) -> None:
        self.n_tasks = n_tasks
        self._task = task
        self._url = url.rstrip("/")
        self._socket: Any = None
        self._open = ExitStack()
        schema = _action_schema(self._url)
        fields = {name: own for name, own in schema.get("properties", {}).items() if name != "metadata"}
        wanted = schema.get("required") or list(fields)
        # An action that is one text takes the reply as it is.
        self._field = wanted[0] if len(wanted) == 1 and fields[wanted[0]].get("type") == "string" else None
        as_json = f"Answer with one JSON object that has these fields: {json.dumps(fields)}"
        self.rules = ("" if self._field else as_json) if rules is None else rules

    def reset(self) -> str:
        try:
            from websockets.exceptions import WebSocketException
            from websockets.sync.client import connect
        except ImportError as error:
            raise UserError("An OpenEnv server needs websockets. Run `pip install websockets`.") from error
        self._failures = WebSocketException
        try:
            address = self._url.replace("http", "ws", 1) + "/ws"
            connection = connect(address, open_timeout=_SECONDS_TO_CONNECT, max_size=None, proxy=None)
            self._socket = self._open.enter_context(connection)
        except WebSocketException as error:
            raise ConnectionError(f"{self._url} refused a session: {error}") from error
        return _as_text(self._ask("reset", {"seed": self._task})["observation"])

    def step(self, reply: str) -> tuple[Any, ...]:
        said = without_thinking(reply).strip()
        try:
            action = {self._field: said} if self._field else json.loads(said[said.index("{") : said.rindex("}") + 1])
            answer = self._ask("step", action)
        except ValueError as error:
            return f"That is no action: {error}", 0.0, False, False
        return _as_text(answer["observation"]), answer.get("reward") or 0.0, bool(answer.get("done"))

    def close(self) -> None:
        if self._socket:
            with suppress(self._failures):
                self._socket.send(json.dumps({"type": "close"}))
        self._open.close()

    def _ask(self, kind: str, data: dict[str, Any]) -> dict[str, Any]:
        """`ValueError` for an action that does not fit the schema. Any other failure is the harness's."""
        try:
            with suppress(self._failures):  # A full server has said so, and hung up.
                self._socket.send(json.dumps({"type": kind, "data": data}))
            answer = json.loads(self._socket.recv())
        except self._failures as error:
            raise ConnectionError(f"{self._url} ended the session: {error}") from error
        if answer["type"] != "error":
            return dict(answer["data"])
        code, message = answer["data"].get("code"), answer["data"].get("message")
        if kind == "step" and code == "VALIDATION_ERROR":
            raise ValueError(message)
        if code == "CAPACITY_REACHED":
            raise UserError(f"{self._url} is full: {message} Lower rollout.batch_size, or raise max_concurrent_envs.")
        raise ConnectionError(f"{self._url} failed in {kind}: {message}")


@cache
def _action_schema(url: str) -> dict[str, Any]:
    try:
        with client_for(url, "", _SECONDS_TO_CONNECT) as client:
            return dict(client.get(f"{url}/schema").raise_for_status().json()["action"])
    except (httpx.HTTPError, ValueError, KeyError) as error:
        raise UserError(
            f"{url} does not answer as an OpenEnv server ({error}). Start it, or correct the url."
        ) from error


def _as_text(observation: dict[str, Any]) -> str:
    shown = {name: value for name, value in observation.items() if name not in ("metadata", "reward", "done")}
    [only, *others] = shown.values() or [""]
    return only if isinstance(only, str) and not others else json.dumps(shown, ensure_ascii=False)
