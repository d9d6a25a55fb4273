"""`[rollout]`, `[vllm]`, `[explore]` and `[eval]`."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator
from pydantic import NonNegativeFloat as Amount
from pydantic import PositiveFloat as Positive

from spa_rl.config.section import Count, LargeSize, Options, Section, Seed, Size, SmallSize, Url


class RolloutConfig(Section):
    """How episodes are played, in training and in evaluation."""

    max_turns: Size = 10
    """The most replies in an episode, including malformed ones. [Some benchmarks set their
    own](recipes.md#settings-that-change-another)."""
    max_reply_tokens: Size = 512
    """The most tokens in a reply. A reply that reaches this limit is cut off, and counted."""
    history_turns: Count | None = None
    """Show the model [only the task and this many earlier turns](method.md#showing-only-the-last-turns). By default
    it sees all turns."""
    batch_size: Size = 16
    """How many episodes each local engine samples at once."""
    engine: str = "local"
    """What samples the replies: `local`, `vllm`, or [your own engine](your-own-method.md#an-engine)."""
    engine_options: Options = {}
    """Options for your own engine."""


class VllmConfig(Section):
    """The vLLM servers of `rollout.engine=vllm`."""

    urls: list[Url] = []
    """Running servers to use. By default, the run starts its own."""
    command: Annotated[list[str], Field(min_length=1)] = ["vllm", "serve"]
    """The words of the server's command that come before the model's folder."""
    arguments: list[str] = []
    """More arguments for that command."""
    gpu_share: Annotated[float, Field(gt=0, le=1)] = 0.9
    """vLLM's `--gpu-memory-utilization`."""
    episodes_per_server: SmallSize = 48
    """How many episodes each server plays at once. Too many push each other out of the prefix cache."""
    ppo_servers: SmallSize = 2
    """How many servers sample during online or ZeRO-3 RL, while the other devices train. In offline RL all devices
    train, and play the dev checks locally."""
    tensor_parallel: SmallSize = 1
    """The number of GPUs of each server."""
    share_devices: bool = False
    """Let every device both train and sample, [alternately](fast.md#sharing-the-gpus). This replaces `ppo_servers`,
    and does not apply to `vllm.urls`."""
    tolerance: Positive | None = None
    """The mean gap allowed between [a server's log-probabilities and ours](fast.md#what-is-checked-of-a-server). By
    default it is 0.2, or 0.01 with `model.precision=fp32`."""
    patience_seconds: Positive = 900
    """How long to wait for a server to start, or to answer."""


class ExploreConfig(Section):
    """Exploration, which samples the baseline once, for the estimator and for offline rounds."""

    tasks: Size | None = None
    """Explore a seeded sample of this many training tasks. By default, all are explored."""
    rollouts: SmallSize = 5
    """The number of episodes on each task."""
    used_episodes: LargeSize | None = None
    """Later stages learn from only this many episodes, so that one exploration can serve several budgets."""
    temperature: Positive = 1.0
    """The sampling temperature."""


class EvalConfig(Section):
    """The evaluation of the baseline and of the final model."""

    tasks: Size | None = None
    """Play only this many tasks, from the start of the split. By default, all are played."""
    rollouts: SmallSize = 1
    """The number of episodes on each task. More than one needs a temperature above 0, and gives pass@k."""
    temperature: Amount = 0.0
    """The temperature for test and dev tasks. 0 is greedy, which [need not repeat exactly in
    bf16](fast.md#what-is-checked-of-a-server)."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Sample only from the likeliest tokens that have this much probability. Training and its dev checks never do."""
    top_k: Size | None = None
    """Sample only from this many of the likeliest tokens. Training and its dev checks never do."""
    seed: Seed | None = None
    """The seed of the evaluation's sampling. By default it is the run's `seed`."""
    split: Literal["test", "dev", "train"] = "test"
    """Which tasks to play."""
    timed_episodes: Annotated[int, Field(ge=0, le=1000)] = 4
    """How many finished episodes are played again to measure [the completion time](method.md#completion-time). With
    0, no time is measured."""
    timing_seconds: Annotated[float, Field(ge=0, le=600)] = 5.0
    """The least time that is spent on those replays. More gives a steadier figure on a busy machine."""

    @model_validator(mode="after")
    def _rollouts_differ(self) -> Self:
        if self.rollouts > 1 and not self.temperature:
            raise ValueError("several rollouts need a temperature above 0, or they would all be the same")
        return self
