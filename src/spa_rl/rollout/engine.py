"""The protocol of a sampling engine, which takes token ids and returns token ids."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from spa_rl.config.recipe import Recipe
from spa_rl.data.images import Image


@dataclass(frozen=True)
class Request:
    # Each prompt under one key extends the last prompt and its reply. An episode gets a new key for each new row,
    # and after each change of the weights.
    key: Hashable
    prompt_ids: list[int]
    max_tokens: int
    stop_ids: frozenset[int]
    # 0 is greedy.
    temperature: float
    seed: int
    # Only an evaluation sets these: PPO's ratio needs the whole distribution.
    top_p: float = 1.0
    top_k: int | None = None
    # Those whose tokens are in the prompt, in order.
    images: Sequence[Image] = ()


class Completion(NamedTuple):
    token_ids: list[int]
    # After temperature and before any top-p or top-k, and at 1 for a greedy request. Empty if the engine cannot tell.
    logprobs: list[float]


class ContextFull(OSError):
    """The prompt does not fit the context. An engine that counts the tokens itself raises this."""


# An engine gives an error in place of a completion where only that one episode is lost.
Answer = Completion | OSError


@dataclass(frozen=True)
class EngineSetup:
    recipe: Recipe
    # The folder of the model to sample from. In RL, that is the one that training starts from.
    model: Path
    logs: Path
    # For an `in_process` engine: the model itself. In RL its weights change while it holds no key.
    language_model: Any = None
    # For one that `starts_servers`: `vllm.tensor_parallel` GPUs for each.
    gpus: Sequence[str] = ()
    # Of the adapters that will be sent to it, if any.
    lora_rank: int | None = None
    # Whether it will be sent versions of a policy: adapters, or whole models if there is no `lora_rank`.
    follows_training: bool = False
    # Whether ranks train on its `gpus` too, between its `sleep()` and its `wake()`.
    shares_devices: bool = False


class Engine(Protocol):
    """An engine samples replies. The rollout loop calls `submit` for each prompt, and `collect` for the answers.

    `rollout.engine` names a class that is made from an `EngineSetup`, and may have a `close()`.
    With `sees_images = True`, it shows the model a request's `images`. No other engine is given any.
    With `in_process = True`, each rank has its own. Otherwise each node that samples has one, and RL gives it each
    version of the policy through `use_adapter(folder)`, or `use_weights(folder)` where all weights train.
    """

    # How many episodes may be in flight.
    capacity: int

    def submit(self, request: Request) -> None: ...

    def collect(self) -> Mapping[Hashable, Answer]:
        """Wait for at least one submitted request, if there is any. Returns the finished ones by key."""

    def release(self, key: Hashable) -> None:
        """The key will not be used again, and its cache may go."""
