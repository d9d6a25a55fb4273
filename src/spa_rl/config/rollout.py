"""`[rollout]`, `[vllm]`, `[explore]` and `[eval]`."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator
from pydantic import NonNegativeFloat as Amount
from pydantic import PositiveFloat as Positive

from spa_rl.config.section import Count, LargeSize, Options, Section, Seed, Size, SmallSize, Url


class RolloutConfig(Section):
    max_turns: Size = 10
    max_reply_tokens: Size = 512
    history_turns: Count | None = None
    batch_size: Size = 16
    engine: str = "local"
    engine_options: Options = {}


class VllmConfig(Section):
    urls: list[Url] = []
    command: Annotated[list[str], Field(min_length=1)] = ["vllm", "serve"]
    arguments: list[str] = []
    gpu_share: Annotated[float, Field(gt=0, le=1)] = 0.9
    episodes_per_server: SmallSize = 48
    ppo_servers: SmallSize = 2
    tensor_parallel: SmallSize = 1
    share_devices: bool = False
    tolerance: Positive | None = None
    patience_seconds: Positive = 900


class ExploreConfig(Section):
    tasks: Size | None = None
    rollouts: SmallSize = 5
    used_episodes: LargeSize | None = None
    temperature: Positive = 1.0


class EvalConfig(Section):
    tasks: Size | None = None
    rollouts: SmallSize = 1
    temperature: Amount = 0.0
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    top_k: Size | None = None
    seed: Seed | None = None
    split: Literal["test", "dev", "train"] = "test"
    timed_episodes: Annotated[int, Field(ge=0, le=1000)] = 4
    timing_seconds: Annotated[float, Field(ge=0, le=600)] = 5.0

    @model_validator(mode="after")
    def _rollouts_differ(self) -> Self:
        if self.rollouts > 1 and not self.temperature:
            raise ValueError("several rollouts need a temperature above 0, or they would all be the same")
        return self
