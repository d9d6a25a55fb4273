"""What the model is shown before a reply: the whole episode so far, or only the task and the last turns."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from spa_rl.data.episode import PREVIOUS, Episode, Message, Parent, Turn
from spa_rl.data.images import Content, Images
from spa_rl.data.tool_calls import Schema


class Codec(Protocol):
    """Converts between text and an engine's token ids. `Renderer` is the codec of a model."""

    @property
    def stop_ids(self) -> frozenset[int]: ...

    @property
    def reply_opening(self) -> str:
        """What the template has already written of each reply: a think block's start, or nothing."""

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
