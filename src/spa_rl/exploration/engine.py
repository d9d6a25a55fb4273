"""What the rollout loop asks of a sampler: token ids in, token ids out."""

from collections.abc import Hashable, Sequence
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
    # After temperature; at temperature 1 for a greedy request.
    logprobs: list[float]


class Engine(Protocol):
    def generate(self, requests: Sequence[Request]) -> list[Sample]: ...

    def release(self, key: Hashable) -> None:
        """The episode is over, and its cache may go."""
