"""Sampling on vLLM servers. A prompt is the whole episode as token ids, so any server can take over."""

import threading
import time
import uuid
from collections import Counter
from collections.abc import Hashable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path

import httpx
from tenacity import RetryCallState, Retrying, retry_if_exception_type, sleep_using_event, wait_exponential

from spa_rl.config.rollout import VllmConfig
from spa_rl.rollout.engine import Completion, Request
from spa_rl.rollout.engines.vllm.servers import Server
from spa_rl.runtime.console import warn
from spa_rl.runtime.errors import UserError
from spa_rl.runtime.http_client import is_passing_failure

_FIRST_PAUSE = 0.25
_LONGEST_PAUSE = 8.0
_SECONDS_BETWEEN_CHECKS = 1.0


class _TryAgain(Exception):
    pass


class VllmEngine:
    def __init__(self, servers: list[Server], settings: VllmConfig) -> None:
        self.capacity = settings.episodes_per_server * len(servers)
        self._servers = servers
        self._patience = settings.patience_seconds
        self._threads = ThreadPoolExecutor(self.capacity)
        self._pending: dict[Future[Completion], Hashable] = {}
        # An episode stays on one server, whose prefix cache holds its earlier turns.
        self._homes: dict[Hashable, Server] = {}
        self._homes_lock = threading.Lock()
        self._adapter: tuple[str, Path] | None = None
        self._closed = threading.Event()
        self._last_check = 0.0

    def use_adapter(self, folder: Path) -> None:
        """Call it between episodes, with a new folder each time. vLLM would reuse an old name's cache."""
        self._adapter = f"{folder.name}-{uuid.uuid4().hex}", folder.resolve()

    def submit(self, request: Request) -> None:
        self._pending[self._threads.submit(self._sample, request)] = request.key

    def collect(self) -> dict[Hashable, Completion]:
        while self._pending:
            self._look_after_servers()
            if done := wait(self._pending, _SECONDS_BETWEEN_CHECKS, FIRST_COMPLETED).done:
                return {self._pending.pop(future): future.result() for future in done}
        return {}

    def release(self, key: Hashable) -> None:
        with self._homes_lock:
            self._homes.pop(key, None)

    def close(self) -> None:
        self._closed.set()
        self._threads.shutdown(wait=False, cancel_futures=True)
        for server in self._servers:
            with suppress(httpx.TransportError):
                _unload(server)

    def _look_after_servers(self) -> None:
        if time.monotonic() - self._last_check < _SECONDS_BETWEEN_CHECKS:
            return
        for server in self._servers:
            if not server.up:
                server.revive()
        self._last_check = time.monotonic()
        if all(server.lost for server in self._servers):
            raise UserError(f"Every server has failed. {self._servers[0].describe_failure()}")

    def _sample(self, request: Request) -> Completion:
        """A failure is never the agent's. The turn is asked for again, or else the stage stops."""
        attempts = Retrying(
            retry=retry_if_exception_type(_TryAgain),
            wait=wait_exponential(_FIRST_PAUSE, max=_LONGEST_PAUSE),
            stop=self._gives_up,
            sleep=sleep_using_event(self._closed),
            reraise=True,
        )
        try:
            return attempts(self._ask_at_home, request)
        except _TryAgain as cause:
            down = " ".join(server.describe_failure() for server in self._servers if not server.up)
            raise UserError(f"No reply came in vllm.patience_seconds ({self._patience:g}): {cause}. {down}") from cause

    def _gives_up(self, state: RetryCallState) -> bool:
        """A server that hangs takes `patience` to fail once, and then gets one more try."""
        return self._closed.is_set() or (
            state.attempt_number > 1 and time.monotonic() - state.start_time > self._patience
        )

    def _ask_at_home(self, request: Request) -> Completion:
        if not (server := self._home(request.key)):
            raise _TryAgain("every server was down")
        try:
            return self._ask(server, request)
        except (httpx.TransportError, _TryAgain) as error:
            cause = f"{server.url} failed with {error!r}"
            if server.up and not self._closed.is_set():
                server.up = False
                warn(f"{cause}. Its episodes will go on, there or on another server.")
            raise _TryAgain(cause) from error

    def _home(self, key: Hashable) -> Server | None:
        with self._homes_lock:
            if key not in self._homes or not self._homes[key].up:
                load = Counter(self._homes.values())
                up = [server for server in self._servers if server.up]
                if not up:
                    return None
                self._homes[key] = min(up, key=load.__getitem__)
            return self._homes[key]

    def _ask(self, server: Server, request: Request) -> Completion:
        if self._adapter:
            _load(server, *self._adapter)
        # vLLM reports log-probabilities from before the temperature, so they serve only at 1.
        scored = request.temperature == 1
        response = server.post(
            "/v1/completions",
            {
                "model": self._adapter[0] if self._adapter else server.model_id,
                "prompt": request.prompt_ids,
                "max_tokens": request.max_tokens,
                "temperature": request.temperature,
                "top_p": request.top_p,
                "top_k": request.top_k or -1,
                "seed": request.seed,
                "stop_token_ids": sorted(request.stop_ids),
                "ignore_eos": True,
                "logprobs": 0 if scored else None,
                "return_token_ids": True,
                # A server that we did not start may have other defaults.
                "min_p": 0.0,
                "repetition_penalty": 1.0,
            },
        )
        if response.status_code == httpx.codes.NOT_FOUND and self._adapter:
            server.adapter = None  # It was restarted, and has forgotten.
            raise _TryAgain(response.text)
        _require_success(response, "Check the server's options against the recipe.")
        choice = response.json()["choices"][0]
        token_ids = choice.get("token_ids")
        # A server that is shutting down hands back what it has so far.
        if choice["finish_reason"] not in ("stop", "length"):
            raise _TryAgain(f"a reply ended as {choice['finish_reason']}")
        if not token_ids:
            raise UserError(f"{server.url} returned no token ids. Use vLLM 0.32 or newer.")
        return Completion(token_ids, choice["logprobs"]["token_logprobs"] if scored else [])


def _load(server: Server, name: str, folder: Path) -> None:
    with server.adapter_lock:
        if server.adapter != name:
            _unload(server)
            response = server.post("/v1/load_lora_adapter", {"lora_name": name, "lora_path": str(folder)})
            if "already been loaded" not in response.text:
                _require_success(
                    response,
                    f"It must be able to read {folder}, and run with --enable-lora, a large enough --max-lora-rank "
                    "and VLLM_ALLOW_RUNTIME_LORA_UPDATING=True.",
                )
            server.adapter = name


def _unload(server: Server) -> None:
    if server.adapter:
        server.post("/v1/unload_lora_adapter", {"lora_name": server.adapter}, timeout=10)
        server.adapter = None


def _require_success(response: httpx.Response, remedy: str) -> None:
    if is_passing_failure(response):
        raise _TryAgain(f"status {response.status_code}: {response.text}")
    if not response.is_success:
        raise UserError(f"{response.url} answered {response.status_code}: {response.text.strip()} {remedy}")
