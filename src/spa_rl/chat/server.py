"""The HTTP server for the three APIs. It holds each request open until the model has replied."""

import hmac
import json
import logging
import re
import secrets
import socket
import threading
import time
from typing import Any

import httpx
import waitress
from flask import Flask, Response, request
from pydantic import ValidationError
from werkzeug.exceptions import HTTPException

from spa_rl.chat import chat_completions, messages, responses
from spa_rl.chat.inbox import Inbox, PendingCall, Refusal
from spa_rl.runtime.errors import UserError, describe_invalid
from spa_rl.runtime.http_client import is_loopback, is_passing_failure, key_for
from spa_rl.runtime.processes import allow_open_files
from spa_rl.runtime.secrets import hide

STATE_HEADER = "X-Agent-State"
_APIS: dict[str, Any] = {"chat/completions": chat_completions, "responses": responses, "messages": messages}
# Anthropic's client adds a /v1 of its own, so one base URL serves all clients.
_PATH = re.compile(r"(?:(?P<inbox>episodes/\w+)/)?(?:v1/)*(?P<route>.*?)/?", re.DOTALL)
_LARGEST_REQUEST = 32_000_000
_SPARE_THREADS = 8
_MOST_CONNECTIONS = 20_000
_OTHER_MODEL_SECONDS = 600


class ChatServer:
    """The server for OpenAI's and Anthropic's APIs. It runs in daemon threads until the process ends."""

    def __init__(self, host: str = "127.0.0.1", port: int = 0) -> None:
        try:
            listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        except OSError as error:
            raise UserError(
                f"Cannot listen on {host}, port {port}: {error}. Choose another --host or --port."
            ) from error
        self.address = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        self._inboxes: dict[str, Inbox] = {}
        self._lock = threading.Lock()
        self._n_threads = _SPARE_THREADS
        self._n_waiting = 0
        app = Flask(__name__)
        app.config["MAX_CONTENT_LENGTH"] = _LARGEST_REQUEST
        app.add_url_rule("/<path:path>", view_func=self._respond, methods=["GET", "POST"])
        app.register_error_handler(Refusal, _error_response)
        app.register_error_handler(HTTPException, lambda error: _error_response(Refusal(str(error), error.code)))
        logging.getLogger("waitress.queue").setLevel(logging.ERROR)
        self._server = waitress.create_server(
            app,
            sockets=[listener],
            threads=_SPARE_THREADS,
            connection_limit=_MOST_CONNECTIONS,
            backlog=4096,
            asyncore_use_poll=True,
            max_request_body_size=2 * _LARGEST_REQUEST,
            # With this, waitress notices a client that has stopped waiting.
            channel_request_lookahead=1,
        )
        threading.Thread(target=self._server.run, daemon=True).start()

    def add(self, inbox: Inbox, for_an_episode: bool = True) -> str:
        """Return the inbox's address. OpenAI's clients need `/v1` after it."""
        path = f"episodes/{secrets.token_hex(8)}" if for_an_episode else ""
        self._inboxes[path] = inbox
        allow_open_files(2 * len(self._inboxes))  # A function agent has both ends of its connection in this process.
        return f"{self.address}/{path}".rstrip("/")

    def remove(self, address: str) -> None:
        self._inboxes.pop(address.removeprefix(self.address).lstrip("/"), None)

    def _respond(self, path: str) -> Any:
        parts = _PATH.fullmatch(path)
        assert parts
        inbox = self._admit(parts["inbox"] or "")
        route = parts["route"]
        if request.method == "GET":
            return _about_the_model(route)
        try:
            body = _read_body()
            if address := inbox.other_models.get(body.get("model", "")):
                return self._while_waiting(_forward, inbox, address, route)
            if route not in _APIS:
                raise ValueError(f"only {', '.join(_APIS)} are served")
            api = _APIS[route]
            call = PendingCall(api.read_request(body), request.headers.get(STATE_HEADER), request.get_data())
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            inbox.unsupported = f"The request to /{route} cannot be served: {_reason_of(error)}."
            raise Refusal(inbox.unsupported, 400 if route in _APIS else 404) from error
        inbox.unsupported = ""
        inbox.other_model_failed = False
        call = inbox.submit(call, is_retry=request.headers.get("X-Stainless-Retry-Count", "0") != "0")
        answer = self._while_waiting(call.wait)
        if isinstance(answer, Refusal):
            return _error_response(answer)
        call.is_delivered |= not request.environ["waitress.client_disconnected"]()
        whole = api.write_reply(answer, call.id, body)
        if body.get("stream"):
            return Response("".join(api.write_stream(whole, body)), mimetype="text/event-stream")
        return Response(json.dumps(whole), mimetype="application/json")

    def _admit(self, path: str) -> Inbox:
        inbox = self._inboxes.get(path)
        if inbox and inbox.key is None:
            # A web page can point its own name at loopback, and so reach this server through a browser.
            if not is_loopback(f"http://{request.host}"):
                raise Refusal("With no key, this server answers only to localhost.", 403)
            return inbox
        given = [request.headers.get("Authorization", "").removeprefix("Bearer "), request.headers.get("X-Api-Key", "")]
        if inbox and inbox.key and any(hmac.compare_digest(key.encode(), inbox.key.encode()) for key in given):
            return inbox
        raise Refusal("The API key is wrong for this address, or the episode that they belong to has ended.", 401)

    def _while_waiting(self, wait: Any, *inputs: Any) -> Any:
        """Wait for a reply, and add a server thread if necessary, since each waiting request takes one."""
        with self._lock:
            self._n_waiting += 1
            if self._n_waiting + _SPARE_THREADS > self._n_threads:
                self._n_threads += _SPARE_THREADS
                self._server.task_dispatcher.set_thread_count(self._n_threads)
                allow_open_files(self._n_threads)
        try:
            return wait(*inputs)
        finally:
            with self._lock:
                self._n_waiting -= 1


def _about_the_model(route: str) -> dict[str, Any]:
    model = {"id": route.partition("/")[2] or "policy", "object": "model", "created": 0, "owned_by": "spa-rl"}
    if route.partition("/")[0] != "models":
        raise Refusal(f"There is no page /{route}. Ask /v1/models to see whether the server is up.", 404)
    return model if "/" in route else {"object": "list", "data": [model]}


def _read_body() -> dict[str, Any]:
    # A web page of another site cannot send this type without asking first.
    if not request.is_json:
        raise ValueError("it needs a JSON body, and the header Content-Type: application/json")
    body = json.loads(request.get_data())
    if b"\\ud" in request.get_data().lower():
        # Output that was cut inside an emoji has half a surrogate pair, which can be neither tokenised nor stored.
        body = json.loads(json.dumps(body, ensure_ascii=False).encode(errors="replace"))
    return body


def _reason_of(error: Exception) -> str:
    if isinstance(error, ValidationError):
        return describe_invalid(error)
    if isinstance(error, KeyError):
        return f"{error} is missing or unknown"
    return str(error) if isinstance(error, ValueError) else f"one of its values has the wrong type ({error})"


def _forward(inbox: Inbox, address: str, route: str) -> Response:
    """Pass the request to a model that is not trained, such as a judge, with the user's own key."""
    key = key_for(address, "ANTHROPIC_API_KEY" if route == "messages" else "OPENAI_API_KEY")
    headers = {
        name: value for name, value in request.headers if name.lower().startswith(("anthropic-", "content-type"))
    }
    if key:
        headers |= {"X-Api-Key": key} if route == "messages" else {"Authorization": f"Bearer {key}"}
    inbox.other_model_failed = True
    inbox.other_model_used_at = time.monotonic()
    try:
        answer = httpx.post(
            f"{address.rstrip('/')}/{route}",
            content=request.get_data(),
            headers=headers,
            timeout=_OTHER_MODEL_SECONDS,
            trust_env=not is_loopback(address),
        )
    except httpx.HTTPError as error:
        raise Refusal(hide(f"{address} did not answer: {error!r}"), 502) from error
    inbox.other_model_used_at = time.monotonic()
    inbox.other_model_failed = is_passing_failure(answer) or answer.status_code in (401, 403, 404)
    content = answer.content if answer.is_success else hide(answer.text)  # Some servers repeat a key that they refuse.
    return Response(content, answer.status_code, content_type=answer.headers.get("Content-Type"))


def _error_response(refusal: Refusal) -> tuple[dict[str, Any], int]:
    """OpenAI's and Anthropic's clients both read this layout."""
    kind = "authentication_error" if refusal.status == 401 else "invalid_request_error"
    error = {"type": kind, "message": str(refusal), "code": refusal.code, "param": None}
    return {"type": "error", "error": error}, refusal.status
