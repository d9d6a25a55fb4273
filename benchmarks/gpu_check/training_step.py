"""A LoRA step of ours and of plain transformers with peft. No length comes twice, as in a run, so no plan is reused."""

import json
import random
import time
from collections.abc import Callable

import torch
from gpu import DTYPE, ON_GPU, RECIPE, SHAPES, TURNS, memory_now_and_peak, random_episodes, random_model, settings_of
from torch import Tensor
from torch.profiler import profile
from transformers import PreTrainedModel, Qwen3Config

from spa_rl.data.episode import Episode
from spa_rl.models.batches import micro_batches
from spa_rl.models.forward import trained_logprobs
from spa_rl.models.loading import add_lora
from spa_rl.models.shape import Shape
from spa_rl.optim.optimizer import Optimizer
from spa_rl.runtime.ranks import DEVICE

CONFIG = Qwen3Config(**SHAPES["qwen3-8b" if ON_GPU else "small"])
LENGTHS = range(1200, 4000, TURNS) if ON_GPU else range(64, 200, TURNS)
EPISODES, TIMED_STEPS = (8, 3) if ON_GPU else (2, 1)


def plain_loss(model: PreTrainedModel, episode: Episode) -> Tensor:
    token_ids = torch.tensor([episode.token_ids], device=DEVICE)
    replies = [position for span in episode.trained_spans for position in span]
    labels = torch.full_like(token_ids, -100)
    labels[0, replies] = token_ids[0, replies]
    return model(token_ids, labels=labels, use_cache=False).loss


def new_step(contender: str) -> Callable[[list[Episode]], object]:
    """Both have the recipe's checkpointing and the same optimiser. The plain one takes an episode a pass, unpadded."""
    settings, model = settings_of("sft"), random_model(CONFIG)
    add_lora(model, settings.lora, lora_dropout=settings.lora_dropout)
    optimizer = Optimizer(model, settings, 100)
    if contender == "plain":
        return lambda episodes: optimizer.step(episodes, lambda episode: {"loss": plain_loss(model, episode)})
    return lambda episodes: optimizer.step(
        micro_batches(model, episodes, RECIPE.sft.micro_batch_tokens),
        lambda part: {"loss": -trained_logprobs(model, model, part).mean()},
    )


def seconds_of(work: Callable[..., object], *inputs: object) -> float:
    torch.get_device_module(DEVICE).synchronize()
    started = time.perf_counter()
    work(*inputs)
    torch.get_device_module(DEVICE).synchronize()
    return time.perf_counter() - started


def matrix_limit() -> float:
    side = 8192 if ON_GPU else 1024
    square = torch.randn(side, side, dtype=DTYPE, device=DEVICE)
    return 2 * side**3 / min(seconds_of(torch.mm, square, square) for _ in range(10))


def needed_operations(episode: Episode) -> float:
    """Forward and backward through frozen weights. What checkpointing computes again does not count."""
    tokens = episode.n_tokens
    return Shape.of(CONFIG, DTYPE.itemsize).operations(tokens, episode.n_reply_tokens, tokens / 2, "frozen")


def slowest_operations(step: Callable[[list[Episode]], object], episodes: list[Episode]) -> dict[str, float]:
    with profile() as recorded:
        seconds_of(step, episodes)
    own_time = "self_device_time_total" if ON_GPU else "self_cpu_time_total"
    # A GPU's kernels are listed beside the operations that launched them, and would count twice.
    events = [event for event in recorded.key_averages() if event.device_type == torch.autograd.DeviceType.CPU]
    times = {event.key: getattr(event, own_time) for event in events}
    total = sum(times.values())
    return {name: round(times[name] / total, 3) for name in sorted(times, key=times.__getitem__, reverse=True)[:12]}


def main() -> None:
    rng = random.Random(0)
    lengths = iter(rng.sample(LENGTHS, EPISODES * (TIMED_STEPS + 2)))
    warm_up, profiled, *timed = (
        [random_episodes(CONFIG, next(lengths))[0] for _ in range(EPISODES)] for _ in range(TIMED_STEPS + 2)
    )
    for episode in (episode for batch in (warm_up, profiled, *timed) for episode in batch):
        rng.shuffle(episode.turns[0].context_ids)  # Or ours would compute their common start once.
    episodes, limit = [episode for batch in timed for episode in batch], matrix_limit()
    for contender in ("ours", "plain"):
        step = new_step(contender)
        step(warm_up)
        memory_now_and_peak()
        seconds = sum(seconds_of(step, batch) for batch in timed)
        line = {
            "contender": contender,
            "tokens_a_second": round(sum(episode.n_tokens for episode in episodes) / seconds),
            "share_of_limit": round(sum(map(needed_operations, episodes)) / seconds / limit, 3),
            "limit_tflops": round(limit / 1e12, 3),
            "peak_gib": round(memory_now_and_peak()[1] / 2**30, 2),
        }
        print(json.dumps(line | {"profile": slowest_operations(step, profiled)}))
        del step
        memory_now_and_peak()


if __name__ == "__main__":
    main()
