"""Sampling on vLLM servers. A prompt is the whole episode as token ids, so any server can take over."""

import threading
import time
import uuid
from collections import Counter
from collections.abc import Callable, Hashable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from functools import partial
from pathlib import Path

import httpx
from tenacity import RetryCallState, Retrying, retry_if_exception_type, sleep_using_event, wait_exponential

from spa_rl.config.rollout import VllmConfig
from spa_rl.rollout.engine import Completion, Request
from spa_rl.rollout.engines.vllm import orders
from spa_rl.rollout.engines.vllm.agreement import Probe
from spa_rl.rollout.engines.vllm.failures import TryAgain, require_success
from spa_rl.rollout.engines.vllm.image_prompts import ImagePrompts
from spa_rl.rollout.engines.vllm.servers import OwnServer, Server
from spa_rl.runtime.console import say, warn
from spa_rl.runtime.errors import UserError
from spa_rl.runtime.processes import allow_open_files

_FIRST_PAUSE = 0.25
_LONGEST_PAUSE = 8.0
_SECONDS_BETWEEN_CHECKS = 1.0


class VllmEngine:
    sees_images = True

    def __init__(self, servers: list[Server], settings: VllmConfig, images: ImagePrompts | None = None) -> None:
        self._images = images
        self.capacity = settings.episodes_per_server * len(servers)
        allow_open_files(self.capacity)  # Each episode in flight has a socket.
        self._servers = servers
        self._patience = settings.patience_seconds
        self._threads = ThreadPoolExecutor(self.capacity)
        self._pending: dict[Future[Completion], Hashable] = {}
        # An episode stays on one server, whose prefix cache holds its earlier turns.
        self._homes: dict[Hashable, Server] = {}
        self._homes_lock = threading.Lock()
        self._adapter: tuple[str, Path] | None = None
        self._weights: Path | None = None
        self._closed = threading.Event()
        self._last_check = 0.0

    def verify(self, probe: Probe) -> None:
        """Stop unless every server agrees with our own pass, and learn what its log-probabilities mean."""
        gaps = []

        def check(server: Server) -> None:
            def ask(requests: list[Request]) -> list[Completion]:
                return [self._complete(server, request, scored=True) for request in requests]

            gaps.append(probe.require_agreement(ask, server.url))
            server.applies_temperature = probe.finds_temperature_applied(ask)

        self._on_every_server(check)
        say(f"  its log-probabilities are within {max(gaps):.1g} of ours, on average")

    def use_adapter(self, folder: Path) -> None:
        """Call it while no request is open, with a new folder each time. vLLM would reuse an old name's cache."""
        self._adapter = f"{folder.name}-{uuid.uuid4().hex}", folder.resolve()

    def use_weights(self, folder: Path) -> None:
        """Load a whole model from its folder, as `use_adapter` loads an adapter."""
        self._weights = folder.resolve()

    def sleep(self) -> None:
        """Call it while no request is open. The servers have left their GPUs when it returns."""
        self._on_every_server(orders.sleep)

    def wake(self) -> None:
        self._on_every_server(orders.wake)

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
            if not isinstance(server, OwnServer):
                self._hand_back(server)

    def _hand_back(self, server: Server) -> None:
        """Somebody else's server goes on, and must be the model that it claims to be."""
        with suppress(httpx.TransportError):
            orders.unload_adapter(server)
        if self._weights:
            try:
                orders.load_weights(server, server.folder)
            except (httpx.TransportError, TryAgain, UserError):
                warn(f"{server.url} may still hold trained weights. Restart it before it is used again.")

    def _on_every_server(self, work: Callable[[Server], None]) -> None:
        """Do the work on every server.

        This waits for a restarting server, which could otherwise take its GPU during an update.
        """
        list(self._threads.map(partial(self._insist, work), self._servers))
        self._require_a_server()

    def _insist(self, work: Callable[[Server], None], server: Server) -> None:
        # tenacity would not shorten this loop, which also polls a server that is down and keeps the last failure.
        deadline = time.monotonic() + self._patience
        cause = ""
        while not server.lost:
            try:
                if server.up:
                    return work(server)
            except (httpx.TransportError, TryAgain) as error:
                cause = f"{server.url} failed with {error!r}. "
                server.note_failure()
            if self._closed.wait(_FIRST_PAUSE) or time.monotonic() > deadline:
                raise UserError(cause + server.describe_failure())
            server.revive()
        server.revive()  # It is not restarted, but what is left of it is stopped.

    def _look_after_servers(self) -> None:
        if time.monotonic() - self._last_check < _SECONDS_BETWEEN_CHECKS:
            return
        for server in self._servers:
            if not server.up:
                server.revive()
        self._last_check = time.monotonic()
        self._require_a_server()

    def _require_a_server(self) -> None:
        if all(server.lost for server in self._servers):
            raise UserError(f"Every server has failed. {self._servers[0].describe_failure()}")

    def _sample(self, request: Request) -> Completion:
        """Sample one reply. A failure is never the agent's. The turn is asked for again, or else the stage stops."""
        attempts = Retrying(
            retry=retry_if_exception_type(TryAgain),
            wait=wait_exponential(_FIRST_PAUSE, max=_LONGEST_PAUSE),
            stop=self._gives_up,
            sleep=sleep_using_event(self._closed),
            reraise=True,
        )
        try:
            return attempts(self._ask_at_home, request)
        except TryAgain as cause:
            down = " ".join(server.describe_failure() for server in self._servers if not server.up)
            raise UserError(f"No reply came in vllm.patience_seconds ({self._patience:g}): {cause}. {down}") from cause

    def _gives_up(self, state: RetryCallState) -> bool:
        """A server that hangs takes `patience` to fail once, and then gets one more try."""
        return self._closed.is_set() or (
            state.attempt_number > 1 and time.monotonic() - state.start_time > self._patience
        )

    def _ask_at_home(self, request: Request) -> Completion:
        if not (server := self._home(request.key)):
            raise TryAgain("every server was down")
        try:
            return self._ask(server, request)
        except (httpx.TransportError, TryAgain) as error:
            cause = f"{server.url} failed with {error!r}"
            if server.up and not self._closed.is_set():
                server.note_failure()
                warn(f"{cause}. Its episodes will go on, there or on another server.")
            raise TryAgain(cause) from error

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
            orders.load_adapter(server, *self._adapter)
        if self._weights:
            orders.load_weights(server, self._weights)
        # Any other log-probabilities than those of the whole distribution, at the temperature, would mislead.
        at_temperature = request.temperature == 1 or (request.temperature > 0 and server.applies_temperature)
        return self._complete(server, request, scored=at_temperature and request.top_p == 1 and not request.top_k)

    def _complete(self, server: Server, request: Request, scored: bool) -> Completion:
        body = {
            "model": self._adapter[0] if self._adapter else server.model_id,
            "max_tokens": request.max_tokens,
            "temperature": request.temperature,
            "top_p": request.top_p,
            "top_k": request.top_k or -1,
            "seed": request.seed,
            "stop_token_ids": sorted(request.stop_ids),
            "ignore_eos": True,
            "return_token_ids": True,
            # A server that we did not start may have other defaults.
            "min_p": 0.0,
            "repetition_penalty": 1.0,
        }
        images = self._images if request.images else None
        if images:
            response = server.post("/v1/chat/completions", body | images.prompt(request) | {"logprobs": scored})
        else:
            body |= {"prompt": request.prompt_ids, "logprobs": 0 if scored else None}
            response = server.post("/v1/completions", body)
        if response.status_code == httpx.codes.NOT_FOUND and self._adapter:
            server.adapter = None  # It was restarted, and has forgotten.
            raise TryAgain(response.text)
        require_success(response, "Check the server's options against the recipe.")
        choice = response.json()["choices"][0]
        token_ids = choice.get("token_ids")
        # A server that is shutting down hands back what it has so far.
        if choice["finish_reason"] not in ("stop", "length"):
            raise TryAgain(f"a reply ended as {choice['finish_reason']}")
        if not token_ids:
            raise UserError(f"{server.url} returned no token ids. Use vLLM 0.19.1 or newer.")
        if images:
            images.require_same(request, response.json()["prompt_token_ids"], server.url)
            return Completion(token_ids, [one["logprob"] for one in choice["logprobs"]["content"]] if scored else [])
        return Completion(token_ids, choice["logprobs"]["token_logprobs"] if scored else [])
