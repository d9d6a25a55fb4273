"""The context that the model sees before a reply: the whole episode, its last turns, or an agent's messages."""

from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple, Protocol

from spa_rl.data.chat import ChatMessage, ChatRequest
from spa_rl.data.episode import PREVIOUS, Episode, Message, Parent, Turn
from spa_rl.data.images import Content, Images
from spa_rl.data.tool_calls import Schema
from spa_rl.data.tool_formats import ToolFormat


class Codec(Protocol):
    """Converts between text and an engine's token ids. `Renderer` is the codec of a model."""

    @property
    def stop_ids(self) -> frozenset[int]: ...

    @property
    def reply_opening(self) -> str:
        """Return the text with which the template starts each reply: the start of a think block, or nothing."""

    def context_ids(
        self,
        earlier: list[Turn],
        observation: str,
        preamble: Sequence[Message],
        images: Images,
        tools: Sequence[Schema],
        after_results: str = "",
    ) -> list[int]: ...

    def as_input(self, reply_ids: list[int]) -> list[int]:
        """Return a sampled reply as the model must read it in a later prompt."""

    def reply_text(self, reply_ids: list[int]) -> str: ...

    @property
    def tool_format(self) -> ToolFormat:
        """Raises `UserError` if the model cannot call tools."""

    def ids_after_reply(self, reply_ids: list[int], messages: Sequence[ChatMessage]) -> list[int]:
        """Return the tokens from the end of one reply to the start of the next, with these messages between them."""

    def written_reply_ids(self, reply: ChatMessage) -> list[int]:
        """Return tokens for a reply whose sampled ones are not known."""

    def forced_opening(self, request: ChatRequest) -> tuple[str, list[int]]:
        """Return the text with which the request makes the reply start, and the tokens that end the prompt for that."""

    def keeps_reasoning(self, before_user: bool) -> bool:
        """Whether the model is shown an earlier reply's thinking, before a user's message or before a tool's."""


class Context(NamedTuple):
    """The fields of the next `Turn` that say what the model saw."""

    context_ids: list[int]
    parent: Parent
    recalled: list[int]


def next_context(
    codec: Codec, episode: Episode, observation: str, history_turns: int | None, after_results: str = ""
) -> Context:
    """Return the context of the turn that follows the episode's turns and answers this observation."""
    turns = episode.turns
    around = episode.preamble, episode.images, episode.tools
    if history_turns is None or len(turns) <= history_turns:
        return Context(codec.context_ids(turns, observation, *around, after_results), PREVIOUS, [])

    first_kept = len(turns) - history_turns
    kept = turns[first_kept:]
    shown = [(Content(turn.observation, tool_results=turn.tool_results), turn.after_results) for turn in kept]
    shown.append((Content(observation, tool_results=getattr(observation, "tool_results", ())), after_results))
    # The task and the oldest observation share one message, since many templates refuse two user messages in a row.
    token_ids = codec.context_ids([], f"{turns[0].observation}\n\n{shown[0][0]}", *around)
    for turn, (answer, after) in zip(kept, shown[1:], strict=True):
        token_ids = token_ids + codec.as_input(turn.reply_ids) + codec.context_ids([turn], answer, *around, after)
    return Context(token_ids, None, [0, *range(first_kept, len(turns))])


def chat_ids(
    codec: Codec, messages: Sequence[ChatMessage], tools: Sequence[Schema], parent_reply: list[int] | None
) -> list[int]:
    """Return the context for an agent program's messages. They follow the parent's reply, or else open a row.

    An earlier reply is shown as if it had been sampled there, so a prompt does not depend on how its rows were split.
    """

    def up_to_a_reply(start: int) -> list[ChatMessage]:
        return list(takewhile(lambda message: message.role != "assistant", messages[start:]))

    shown = up_to_a_reply(0)
    if parent_reply is None:
        leading = list(takewhile(lambda message: message.role == "system", shown))
        system = "\n\n".join(message.content for message in leading)
        # Many templates need a user's message before the first reply.
        *earlier, question = [message.content for message in shown[len(leading) :]] or [""]
        preamble = [Message(role="system", content=system)] if system else []
        preamble += [Message(role="user", content=text) for text in earlier]
        token_ids = codec.context_ids([], question, preamble, {}, tools)
    else:
        token_ids = codec.ids_after_reply(parent_reply, shown)
    for number, message in enumerate(messages):
        if message.role == "assistant":
            reply_ids = codec.written_reply_ids(message)
            token_ids = token_ids + reply_ids + codec.ids_after_reply(reply_ids, up_to_a_reply(number + 1))
    return token_ids
