"""Turning an agent's calls into token sequences.

A call that repeats an earlier call and its reply, and adds messages, extends that call's tokens. So the reply keeps
the very ids that were sampled. Any other call is rendered afresh.
"""

import hashlib
import json
from array import array
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from spa_rl.data.chat import ChatMessage, ChatReply, ChatRequest, split_reasoning
from spa_rl.data.context import Codec, chat_ids
from spa_rl.rollout.engine import Completion

# A call that is forgotten is rendered afresh. Only a server that has many clients reaches this number.
_CALLS_KEPT = 2048


class _Answered(NamedTuple):
    number: int
    prompt_ids: Sequence[int]
    reply_ids: list[int]


@dataclass(frozen=True)
class Prompted:
    """A call that is ready for the engine."""

    request: ChatRequest
    # The number of the call that it extends.
    parent: int | None
    # The messages and the tokens that follow the parent's reply, or all of them if there is no parent.
    new_messages: list[ChatMessage]
    context_ids: list[int]
    prompt_ids: list[int]
    # The start of the reply, where the request fixes that. It is part of the prompt.
    opening: str
    # The hash of the tools and all the messages.
    history: Any


class Conversations:
    def __init__(self, codec: Codec) -> None:
        self._codec = codec
        # By the hash of a call's tools, messages and reply.
        self._answered: dict[bytes, _Answered] = {}
        self._n_answered = 0

    def prompt_for(self, request: ChatRequest) -> Prompted:
        request = request.model_copy(update={"messages": self._as_the_template_keeps(request.messages)})
        history = hashlib.sha256(json.dumps(request.tools, sort_keys=True).encode())
        parent = None
        n_known = 0
        for count, message in enumerate(request.messages, 1):
            history.update(_normal_form(message))
            if message.role == "assistant" and (found := self._answered.get(history.digest())):
                parent, n_known = found, count
        new_messages = request.messages[n_known:]
        opening, opening_ids = self._codec.forced_opening(request)
        context_ids = chat_ids(self._codec, new_messages, request.tools, parent.reply_ids if parent else None)
        context_ids += opening_ids
        earlier = [*parent.prompt_ids, *self._codec.as_input(parent.reply_ids)] if parent else []
        number = parent.number if parent else None
        return Prompted(request, number, new_messages, context_ids, earlier + context_ids, opening, history)

    def reply_to(self, prompted: Prompted, sampled: Completion) -> tuple[Completion, ChatReply]:
        """Return the tokens to keep, and the reply for the client."""
        request = prompted.request
        kept = self._up_to_a_stop_string(prompted, sampled)
        reasoning, text = self._read(prompted, kept.token_ids)
        stops = [(at, stop) for stop in request.stop if (at := text.find(stop, len(request.prefill))) >= 0]
        end, stop_string = min(stops, default=(len(text), None))
        cut_off = not stops and kept.token_ids[-1] not in self._codec.stop_ids
        message = ChatMessage(role="assistant", content=text[:end], reasoning=reasoning)
        if request.tool_choice != "none" and not cut_off:
            content, calls = self._codec.tool_format.read(message.content, request.tools)
            # A reply with a malformed call stays text, so that the agent can answer it as it sees fit.
            if calls and all(calls):
                message = message.model_copy(update={"content": content, "calls": calls})
        # The tokens of a reply that a stop string has cut hold more than the agent was given, so none may extend them.
        if not stops:
            self._remember(prompted, message, kept.token_ids)
        self._n_answered += 1
        reply = ChatReply(
            message=message.model_copy(update={"content": message.content.removeprefix(request.prefill)}),
            cut_off=cut_off,
            stop_string=stop_string,
            n_prompt_tokens=len(prompted.prompt_ids),
            n_reply_tokens=len(kept.token_ids),
        )
        return kept, reply

    def _read(self, prompted: Prompted, token_ids: list[int]) -> tuple[str, str]:
        return split_reasoning(self._codec.reply_opening + prompted.opening + self._codec.reply_text(token_ids))

    def _up_to_a_stop_string(self, prompted: Prompted, sampled: Completion) -> Completion:
        """Cut a reply at a stop string.

        The token in which the stop string ends is kept whole, since it was sampled whole.
        """
        request = prompted.request
        if not request.stop:
            return sampled

        def has_stopped(count: int) -> bool:
            text = self._read(prompted, sampled.token_ids[:count])[1][len(request.prefill) :]
            return any(stop in text for stop in request.stop)

        count = 1 + bisect_left(range(1, len(sampled.token_ids)), True, key=has_stopped)
        return Completion(sampled.token_ids[:count], sampled.logprobs[:count])

    def _remember(self, prompted: Prompted, reply: ChatMessage, reply_ids: list[int]) -> None:
        history = prompted.history.copy()
        history.update(_normal_form(reply))
        self._answered.pop(history.digest(), None)
        self._answered[history.digest()] = _Answered(self._n_answered, array("I", prompted.prompt_ids), reply_ids)
        if len(self._answered) > _CALLS_KEPT:
            del self._answered[next(iter(self._answered))]

    def _as_the_template_keeps(self, messages: list[ChatMessage]) -> list[ChatMessage]:
        """Drop the thinking that the model's chat template would drop, since a deployed agent would not see it."""
        last_user = max((number for number, message in enumerate(messages) if message.role == "user"), default=0)
        return [
            message.model_copy(update={"reasoning": ""})
            if message.reasoning and not self._codec.keeps_reasoning(before_user=number < last_user)
            else message
            for number, message in enumerate(messages)
        ]


def _normal_form(message: ChatMessage) -> bytes:
    """Clients trim a reply, and write its arguments again with other spacing or in another order."""
    content = message.content.strip() if message.role == "assistant" else message.content
    return json.dumps([message.role, content, message.calls, message.reasoning], sort_keys=True).encode()


def why_new_row(before: ChatRequest, reply: ChatReply, now: ChatRequest) -> str:
    """Say why a call does not extend the one before it."""
    if before.tools != now.tools:
        return "the tools changed"
    said = reply.message.model_copy(update={"content": before.prefill + reply.message.content})
    for number, old in enumerate([*before.messages, said]):
        new = now.messages[number] if number < len(now.messages) else None
        if new and _normal_form(new) == _normal_form(old):
            continue
        if new and old.reasoning and _normal_form(new) == _normal_form(old.model_copy(update={"reasoning": ""})):
            return "the agent or the chat template dropped the thinking of an earlier reply"
        if old is said:
            is_rewritten = new and new.role == "assistant"
            return "the agent rewrote the last reply" if is_rewritten else "the agent left out the last reply"
        if not new:
            return f"the agent left out message {number + 1} and all later ones"
        return f"message {number + 1} changed, from {_excerpt(old, new)} to {_excerpt(new, old)}"
    return "a stop string cut the last reply" if reply.stop_string else "the last reply was given twice"


def _excerpt(message: ChatMessage, other: ChatMessage) -> str:
    """Show a message from shortly before the point where it differs from the other."""
    text, other_text = (one.content + "".join(map(str, one.calls)) for one in (message, other))
    pairs = enumerate(zip(text, other_text, strict=False))
    differs_at = next((at for at, (own, theirs) in pairs if own != theirs), min(len(text), len(other_text)))
    start = max(differs_at - 10, 0)
    return f"{message.role} {'...' * bool(start) + text[start : start + 40] + '...' * (len(text) > start + 40)!r}"
