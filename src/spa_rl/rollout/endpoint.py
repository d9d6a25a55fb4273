"""A model behind an OpenAI-compatible chat endpoint, in the same rollout loop as our own."""

import os
from collections.abc import Hashable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from itertools import count

import httpx
from tenacity import Retrying, retry_if_exception_type, retry_if_result, stop_after_attempt, wait_chain, wait_fixed

from spa_rl.data.episode import Episode, Message, Turn
from spa_rl.data.images import MARK, Images
from spa_rl.data.renderer import Prompt
from spa_rl.data.tool_calls import Schema
from spa_rl.rollout.engine import Completion, Request
from spa_rl.runtime.errors import UserError
from spa_rl.runtime.http_client import client_for, is_loopback, is_passing_failure
from spa_rl.runtime.processes import allow_open_files
from spa_rl.runtime.secrets import hide

KEY_VARIABLE = "OPENAI_API_KEY"
# Anyone on the network can read plain HTTP. A paid key that happens to be set must not be sent that way.
PLAIN_HTTP_KEY_VARIABLE = "SPA_RL_HTTP_API_KEY"
_PAUSES = (0.5, 2, 8, 30)
_TIMEOUT_SECONDS = 600
_END = 0


class ChatEndpoint:
    """An engine and its codec, in which a whole message is one id."""

    stop_ids = frozenset({_END})
    reply_opening = ""
    sees_images = True

    def __init__(self, url: str, model: str, prompt: Prompt, capacity: int) -> None:
        self._key_variable = KEY_VARIABLE if url.startswith("https://") or is_loopback(url) else PLAIN_HTTP_KEY_VARIABLE
        self._client = client_for(url, os.environ.get(self._key_variable, "").strip(), _TIMEOUT_SECONDS)
        self._url = url.rstrip("/").removesuffix("/chat/completions") + "/chat/completions"
        self._model = model
        self._prompt = prompt
        self.capacity = capacity
        allow_open_files(capacity)
        self._messages: dict[int, Message] = {}
        self._ids = count(_END + 1)
        self._threads = ThreadPoolExecutor(capacity)
        self._pending: dict[Future[Completion], Hashable] = {}

    def input_ids(self, episode: Episode) -> list[int]:
        return episode.token_ids

    def context_ids(
        self,
        earlier: list[Turn],
        observation: str,
        preamble: Sequence[Message],
        images: Images,
        tools: Sequence[Schema],
    ) -> list[int]:
        if tools:
            raise UserError("The tasks have tools, which an endpoint is not sent. Evaluate the model's folder instead.")
        opening = [] if earlier else self._prompt.followed_by(preamble)
        return [self._id_of(message) for message in (*opening, Message(role="user", content=observation))]

    def reply_text(self, reply_ids: list[int]) -> str:
        return self._messages[reply_ids[0]].content

    def submit(self, request: Request) -> None:
        self._pending[self._threads.submit(self._ask, request)] = request.key

    def collect(self) -> dict[Hashable, Completion]:
        done = wait(self._pending, return_when=FIRST_COMPLETED).done
        return {self._pending.pop(future): future.result() for future in done}

    def release(self, key: Hashable) -> None:
        """The endpoint keeps nothing for an episode."""

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._client.close()

    def _id_of(self, message: Message) -> int:
        self._messages[number := next(self._ids)] = message
        return number

    def _ask(self, request: Request) -> Completion:
        messages = [_in_parts(self._messages[number], request) for number in request.prompt_ids if number != _END]
        body = {"model": self._model, "messages": messages, "temperature": request.temperature}
        # Some endpoints refuse these, so they are sent only when they are set.
        body |= {"top_p": request.top_p} if request.top_p < 1 else {}
        body |= {"top_k": request.top_k} if request.top_k else {}
        response = self._post(body | {"max_tokens": request.max_tokens, "seed": request.seed % 2**31})
        try:
            choice = response.json()["choices"][0]
            reply = Message(role="assistant", content=choice["message"].get("content") or "")
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise self._failure(f"its answer is no chat completion: {response.text}") from error
        return Completion([self._id_of(reply), *[_END] * (choice.get("finish_reason") != "length")], [])

    def _post(self, body: dict[str, object]) -> httpx.Response:
        attempts = Retrying(
            retry=retry_if_exception_type(httpx.TransportError) | retry_if_result(is_passing_failure),
            wait=wait_chain(*map(wait_fixed, _PAUSES)),
            stop=stop_after_attempt(len(_PAUSES) + 1),
            retry_error_callback=lambda state: state.outcome and state.outcome.result(),
        )
        try:
            response = attempts(self._client.post, self._url, json=body)
        except httpx.TransportError as error:
            raise self._failure(type(error).__name__) from error
        if not response.is_success:
            raise self._failure(f"status {response.status_code}: {response.text}")
        return response

    def _failure(self, cause: str) -> UserError:
        """Some servers repeat a key that they refuse."""
        return UserError(
            f"The endpoint failed ({hide(cause).strip():.500}). Check its address, --model, and the key in "
            f"{self._key_variable}. The same command continues."
        )


def _in_parts(message: Message, request: Request) -> dict[str, object]:
    first, *others = MARK.split(message.content)
    if not others or message.role == "assistant":
        return message.model_dump()
    urls = {image.hash: image.data_url for image in request.images}
    parts: list[dict[str, object]] = [{"type": "text", "text": first}]
    for found, text in zip(others[::2], others[1::2], strict=True):
        parts += [{"type": "image_url", "image_url": {"url": urls[found]}}, {"type": "text", "text": text}]
    return {"role": message.role, "content": [part for part in parts if part.get("text") != ""]}
