"""What every parser of replies shares."""

from collections.abc import Sequence
from typing import Self


class Reply(str):
    """A reply's text that knows its tokens, for the rewards that count them."""

    token_ids: list[int]

    def __new__(cls, text: str, token_ids: Sequence[int] = ()) -> Self:
        reply = super().__new__(cls, text)
        reply.token_ids = list(token_ids)
        return reply


def without_thinking(reply: str) -> str:
    """What follows the last think block. One that is not closed takes the rest with it."""
    return reply.rpartition("</think>")[2].partition("<think>")[0]
