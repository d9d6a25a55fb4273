"""The calls of one client, on their way from the server's threads to whoever has the model."""

import secrets
import threading
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field

from spa_rl.data.chat import ChatReply, ChatRequest

_CALLS_KEPT_FOR_RETRIES = 64
_ENDED = "This episode has ended, so its key is no longer valid."


class Refusal(Exception):
    """The client gets this as an error of its API."""

    def __init__(self, message: str, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code


def context_too_long(n_tokens: int, limit: int) -> Refusal:
    """Clients recognise a full context by OpenAI's or Anthropic's words, so the message has both."""
    return Refusal(
        f"This model's maximum context length is {limit} tokens. However, your messages resulted in {n_tokens} tokens. "
        f"Please reduce the length of the messages. (prompt is too long: {n_tokens} tokens > {limit} maximum)",
        code="context_length_exceeded",
    )


@dataclass(eq=False)
class PendingCall:
    request: ChatRequest
    # Where the agent says that it stands, for step credit.
    state: str | None
    # The body as it was sent. A retry sends the same bytes.
    body: bytes
    id: str = field(default_factory=lambda: secrets.token_hex(12))
    # Set once the reply has been handed to a client that was still waiting.
    is_delivered: bool = False
    _answer: Future[ChatReply | Refusal] = field(default_factory=Future)
    _answering: threading.Lock = field(default_factory=threading.Lock)

    def answer(self, answer: ChatReply | Refusal) -> None:
        """Only the first answer counts."""
        with self._answering:
            if not self._answer.done():
                self._answer.set_result(answer)

    @property
    def is_answered(self) -> bool:
        return self._answer.done()

    def wait(self) -> ChatReply | Refusal:
        return self._answer.result()


class Inbox:
    def __init__(
        self, key: str | None, receive: Callable[[PendingCall], None], other_models: Mapping[str, str]
    ) -> None:
        self.key = key
        # The address of each model that is not the policy, by its name.
        self.other_models = other_models
        # Why the client's latest request could not be served at all. It is empty after a request that could.
        self.unsupported = ""
        # Whether a model of `other_models` failed on the client's latest request.
        self.other_model_failed = False
        self.other_model_used_at = float("-inf")
        self._receive = receive
        self._lock = threading.Lock()
        self._recent: deque[PendingCall] = deque(maxlen=_CALLS_KEPT_FOR_RETRIES)
        self._open: list[PendingCall] = []
        self._is_closed = False

    def submit(self, call: PendingCall, is_retry: bool) -> PendingCall:
        """Return the call whose answer the client gets. A retry shares the answer of the call that it repeats."""
        with self._lock:
            if self._is_closed:
                raise Refusal(_ENDED, 401)
            for earlier in reversed(self._recent) if is_retry else ():
                if earlier.body == call.body:
                    return earlier
            self._recent.append(call)
            self._open = [*(other for other in self._open if not other.is_answered), call]
            self._receive(call)
        return call

    def close(self) -> None:
        """Refuse the calls that still wait, and all later ones."""
        with self._lock:
            self._is_closed = True
            for call in self._open:
                call.answer(Refusal(_ENDED, 401))
