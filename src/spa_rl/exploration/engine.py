"""What the rollout loop asks of a sampler: token ids in, token ids out."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Protocol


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
class Sample:
    token_ids: list[int]
    # After temperature, and at 1 for a greedy request. Empty if the engine cannot tell.
    logprobs: list[float]


class Engine(Protocol):
    # How many episodes may be in flight.
    capacity: int

    def submit(self, request: Request) -> None: ...

    def collect(self) -> dict[Hashable, Sample]:
        """Wait for at least one submitted request, if there is any. Returns the finished ones by key."""

    def release(self, key: Hashable) -> None:
        """The episode is over, and its cache may go."""
