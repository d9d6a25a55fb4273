"""What the rollout loop asks of a sampler: token ids in, token ids out."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from spa_rl.data.episode import Message, Turn


@dataclass(frozen=True)
class Request:
    # Names the episode. Each prompt under one key extends the last prompt and its reply.
    key: Hashable
    prompt_ids: list[int]
    max_tokens: int
    stop_ids: frozenset[int]
    # 0 is greedy. There is no top-p or top-k: PPO's ratio needs the whole distribution.
    temperature: float
    seed: int


@dataclass(frozen=True)
class Completion:
    token_ids: list[int]
    # After temperature, and at 1 for a greedy request. Empty if the engine cannot tell.
    logprobs: list[float]


class Engine(Protocol):
    # How many episodes may be in flight.
    capacity: int

    def submit(self, request: Request) -> None: ...

    def collect(self) -> dict[Hashable, Completion]:
        """Wait for at least one submitted request, if there is any. Returns the finished ones by key."""

    def release(self, key: Hashable) -> None:
        """The episode is over, and its cache may go."""


class Codec(Protocol):
    """Between text and an engine's ids. `chat.Renderer` is a model's."""

    @property
    def stop_ids(self) -> frozenset[int]: ...

    @property
    def reply_opening(self) -> str:
        """What the template has already written of each reply: a think block's start, or nothing."""

    def context_ids(self, earlier: list[Turn], observation: str, preamble: Sequence[Message] = ()) -> list[int]: ...

    def reply_text(self, reply_ids: list[int]) -> str: ...
