"""A model behind an OpenAI-compatible chat endpoint, in the same rollout loop as our own."""

import json
import re
import threading
from collections.abc import Hashable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from itertools import count
from typing import Any
from urllib.parse import parse_qsl, urlsplit

import openai

from spa_rl.chat.chat_completions import write_message
from spa_rl.data.chat import ChatMessage, ChatRequest
from spa_rl.data.chat_template import Prompt
from spa_rl.data.episode import Message, Turn
from spa_rl.data.images import MARK, Images
from spa_rl.data.tool_calls import Schema
from spa_rl.data.tool_formats import HERMES
from spa_rl.rollout.engine import Answer, Completion, ContextFull, Request
from spa_rl.runtime.console import warn
from spa_rl.runtime.errors import UserError
from spa_rl.runtime.http_client import is_loopback, key_for, key_variable_for
from spa_rl.runtime.processes import allow_open_files
from spa_rl.runtime.secrets import hide

KEY_VARIABLE = "OPENAI_API_KEY"
# With the client's own pauses, these last about 40 seconds, or as long as `Retry-After` asks.
_RETRIES = 8
# Servers share no code for this, so it is known by their words.
_TOO_LONG = re.compile(
    r"context.(length|window|size)|maximum (context|model length|prompt length|number of tokens)|too many tokens"
    r"|is too long|`inputs` (tokens|must have less)",
    re.IGNORECASE,
)
_FILTERED = re.compile(r"content.(filter|policy)|data_inspection_failed", re.IGNORECASE)
# With these the server ended the reply, and the model did not.
_BROKEN_OFF = ("error", "abort", "content_filter", "insufficient_system_resource")
_TIMEOUT_SECONDS = 600
_END = 0


def chat_client(url: str, timeout_seconds: float) -> openai.OpenAI:
    address = urlsplit(url)
    path = address.path.rstrip("/").removesuffix("/chat/completions")
    return openai.OpenAI(
        base_url=address._replace(path=path, query="").geturl(),
        default_query=dict(parse_qsl(address.query)),
        # The client needs some key, and would otherwise take the paid one.
        api_key=key_for(url, KEY_VARIABLE) or "none",
        timeout=timeout_seconds,
        max_retries=_RETRIES,
        # A proxy would look for a loopback address on its own machine.
        http_client=openai.DefaultHttpxClient(trust_env=not is_loopback(url), follow_redirects=False),
    )


class ChatEndpoint:
    """An engine and its codec, in which one id stands for a whole message, or for settings such as the tools."""

    stop_ids = frozenset({_END})
    reply_opening = ""
    sees_images = True
    tool_format = HERMES

    def __init__(self, url: str, model: str, prompt: Prompt, capacity: int) -> None:
        self._key_variable = key_variable_for(url, KEY_VARIABLE)
        self._client = chat_client(url, _TIMEOUT_SECONDS)
        self._model = model
        self._prompt = prompt
        self._limit_key = "max_tokens"
        self._sends_seed = True
        self.capacity = capacity
        allow_open_files(capacity)
        self._entries: dict[int, dict[str, Any]] = {}
        self._ids = count(_END + 1)
        self._pending: dict[Future[Answer], Hashable] = {}

    def as_input(self, reply_ids: list[int]) -> list[int]:
        return reply_ids

    def context_ids(
        self,
        earlier: list[Turn],
        observation: str,
        preamble: Sequence[Message],
        images: Images,
        tools: Sequence[Schema],
        after_results: str = "",
    ) -> list[int]:
        if earlier:
            results = getattr(observation, "tool_results", ())
            messages = [ChatMessage(role="tool", content=result) for result in results]
            return self.ids_after_reply([], messages or [ChatMessage(role="user", content=observation)])
        opening = [*self._prompt.followed_by(preamble), Message(role="user", content=observation)]
        settings = [{"tools": list(tools)}] if tools else []
        return [self._id_of(entry) for entry in (*settings, *(message.model_dump() for message in opening))]

    def ids_after_reply(self, reply_ids: list[int], messages: Sequence[ChatMessage]) -> list[int]:
        return [self._id_of({"role": message.role, "content": message.content}) for message in messages]

    def written_reply_ids(self, reply: ChatMessage) -> list[int]:
        return [self._id_of(write_message(reply, str(next(self._ids))))]

    def forced_opening(self, request: ChatRequest) -> tuple[str, list[int]]:
        if request.prefill:
            raise UserError("The agent writes the start of a reply, and an OpenAI-style endpoint cannot go on from it.")
        named = {"type": "function", "function": {"name": request.tool_name}}
        choice = named if request.tool_name else request.tool_choice
        return "", [self._id_of({"tool_choice": choice})] if request.tools else []

    def keeps_reasoning(self, before_user: bool) -> bool:
        return False

    def reply_text(self, reply_ids: list[int]) -> str:
        """Return a reply with its calls in Hermes's format.

        Arguments that are not JSON make a malformed call there too.
        """
        reply = self._entries[reply_ids[0]]
        parts = [reply["content"]] if reply["content"] else []
        for call in reply.get("tool_calls", ()):
            function = call["function"]
            arguments = function.get("arguments") or "{}"
            written = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
            parts.append(f"{HERMES.opening(function['name'])} {written}}}\n</tool_call>")
        return "\n".join(parts)

    def submit(self, request: Request) -> None:
        answer: Future[Answer] = Future()

        def ask() -> None:
            try:
                answer.set_result(self._ask(request))
            except Exception as error:
                answer.set_exception(error)

        self._pending[answer] = request.key
        # A daemon, so that a command which is stopped does not wait for the slowest reply.
        threading.Thread(target=ask, daemon=True).start()

    def collect(self) -> dict[Hashable, Answer]:
        done = wait(self._pending, return_when=FIRST_COMPLETED).done
        return {self._pending.pop(future): future.result() for future in done}

    def release(self, key: Hashable) -> None:
        """The endpoint keeps nothing for an episode."""

    def close(self) -> None:
        self._client.close()

    def _id_of(self, entry: dict[str, Any]) -> int:
        self._entries[number := next(self._ids)] = entry
        return number

    def _ask(self, request: Request) -> Answer:
        entries = [self._entries[number] for number in request.prompt_ids if number != _END]
        messages = _with_call_ids([_in_parts(entry, request) for entry in entries if "role" in entry])
        body = {key: value for entry in entries if "role" not in entry for key, value in entry.items()}
        body |= {"model": self._model, "messages": messages, "temperature": request.temperature}
        # Some endpoints refuse these, so they are sent only when they are set.
        body |= {"top_p": request.top_p} if request.top_p < 1 else {}
        body |= {"top_k": request.top_k} if request.top_k else {}
        body |= {self._limit_key: request.max_tokens} | ({"seed": request.seed % 2**31} if self._sends_seed else {})
        try:
            answer = self._client.post("/chat/completions", body=body, cast_to=object)
        except openai.APIStatusError as error:
            said = error.response.text
            if error.status_code in (400, 413, 422):
                if _TOO_LONG.search(said) or _FILTERED.search(said):
                    return _for_one_episode(said)
                if self._adapts_to(said, body):
                    return self._ask(request)
            raise self._failure(f"status {error.status_code}: {said}") from error
        except (openai.APIError, ValueError) as error:
            raise self._failure(repr(error.__cause__ or error)) from error
        return self._completion_in(answer)

    def _adapts_to(self, refusal: str, body: dict[str, Any]) -> bool:
        """OpenAI's newer models have another name for the limit, and some servers take no seed."""
        if "max_tokens" in body and "max_completion_tokens" in refusal:
            self._limit_key = "max_completion_tokens"
            return True
        # A server that repeats the whole request has the word too, as a key with its number.
        if "seed" in body and re.search(r"\bseed\b(?!\W*:\s*\d)", refusal):
            if self._sends_seed:
                self._sends_seed = False
                warn("The endpoint refuses a seed, so none is sent. Another evaluation may get other replies.")
            return True
        return False

    def _completion_in(self, answer: Any) -> Answer:
        try:
            # A gateway that has sent its status already reports a failure in the body.
            if answer.get("error") and not answer.get("choices"):
                return _for_one_episode(str(answer["error"]))
            choice = answer["choices"][0]
            if choice.get("finish_reason") in _BROKEN_OFF or choice.get("error"):
                return OSError(f"The endpoint could not finish a reply: {hide(str(choice)):.300}")
            content = choice["message"].get("content") or ""
            if isinstance(content, list):
                content = "".join(part["text"] for part in content if part.get("type") == "text")
            # A reply that is cut off inside an emoji ends in half a surrogate pair, which cannot be stored.
            reply = {"role": "assistant", "content": content.encode(errors="replace").decode()}
            if calls := choice["message"].get("tool_calls"):
                # Some providers need their calls and their thinking sent back unchanged.
                reply["tool_calls"] = [call | {"id": call.get("id") or f"call_{next(self._ids)}"} for call in calls]
                reply |= {key: value for key, value in choice["message"].items() if key == "reasoning_content"}
            self.reply_text([number := self._id_of(reply)])  # It raises for a call that has no name.
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise self._failure(f"its answer is no chat completion: {answer}") from error
        return Completion([number, *[_END] * (choice.get("finish_reason") != "length")], [])

    def _failure(self, cause: str) -> UserError:
        """Make the error for a failed request. It hides the key, since some servers repeat a key that they refuse."""
        return UserError(
            f"The endpoint failed ({hide(cause).strip():.500}). Check its address, --model, and the key in "
            f"{self._key_variable}. The same command continues."
        )


def _for_one_episode(refusal: str) -> OSError:
    kind = ContextFull if _TOO_LONG.search(refusal) else OSError
    return kind(f"The endpoint answered: {hide(refusal):.300}")


def _with_call_ids(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Give each result the id of its call. The answer to a call that was written as text goes as a user's message."""
    unanswered: list[str] = []
    paired = []
    for message in messages:
        if message["role"] == "tool":
            message = message | ({"tool_call_id": unanswered.pop(0)} if unanswered else {"role": "user"})
        else:
            unanswered = [call["id"] for call in message.get("tool_calls", ())]
        paired.append(message)
    return paired


def _in_parts(message: dict[str, Any], request: Request) -> dict[str, Any]:
    first, *others = MARK.split(message["content"] or "")
    if not others or message["role"] == "assistant":
        return message
    urls = {image.hash: image.data_url for image in request.images}
    parts: list[dict[str, object]] = [{"type": "text", "text": first}]
    for found, text in zip(others[::2], others[1::2], strict=True):
        parts += [{"type": "image_url", "image_url": {"url": urls[found]}}, {"type": "text", "text": text}]
    return {"role": message["role"], "content": [part for part in parts if part.get("text") != ""]}
