"""Helpers that all parsers of replies share."""

from collections.abc import Sequence
from typing import Self

from spa_rl.data.tool_formats import HERMES, ToolFormat


class Reply(str):
    """A reply's text that knows its tokens, for the rewards that count them, and how its model writes tool calls."""

    token_ids: list[int]
    tool_format: ToolFormat

    def __new__(cls, text: str, token_ids: Sequence[int] = (), tool_format: ToolFormat = HERMES) -> Self:
        reply = super().__new__(cls, text)
        reply.token_ids = list(token_ids)
        reply.tool_format = tool_format
        return reply


def without_thinking(reply: str) -> str:
    """Return the text after the last think block. A block that is not closed hides the rest of the reply."""
    return reply.rpartition("</think>")[2].partition("<think>")[0]
