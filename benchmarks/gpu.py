"""Peak memory and speed of each trainer's step and of sampling, beside the plan that `spa-rl doctor` prints.

    python benchmarks/gpu.py                          Qwen3-8B's shape with random weights, on one GPU capped at 40 GiB
    python benchmarks/gpu.py --shape small            a model that fits a CPU
    torchrun --nproc_per_node 4 benchmarks/gpu.py     the same under DeepSpeed, sharded as the recipe says

It needs no network. `gpu_check/pack.py` gathers the packages that a stock PyTorch machine lacks.
"""

import argparse
import ctypes
import gc
import json
import random
import re
import sys
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoModelForTokenClassification, Qwen3Config

from spa_rl.config.loading import load_recipe
from spa_rl.data.episode import Episode, Turn

SOURCE = Path(__file__).parents[1] / "src"
sys.path.insert(0, str(SOURCE))

from spa_rl.data.group import groups_by_task
from spa_rl.models.estimator import squared_error
from spa_rl.models.forward import trained_logprobs
from spa_rl.models.loading import add_lora, compute_dtype, prepare_for_training
from spa_rl.models.policy import Policy
from spa_rl.models.shape import Shape
from spa_rl.models.weights import trainable
from spa_rl.optim import sharding
from spa_rl.optim.optimizer import Optimizer
from spa_rl.pipeline.doctor.memory import GIB, QWEN3_8B, Training, sampling
from spa_rl.rollout.engine import Request
from spa_rl.rollout.engines.local.engine import LocalEngine
from spa_rl.runtime import ranks, world
from spa_rl.trainers.rl.learner import Learner

SMALL = {"num_hidden_layers": 6, "hidden_size": 512, "intermediate_size": 1536, "vocab_size": 16_000}
SHAPES = {"qwen3-8b": QWEN3_8B, "small": QWEN3_8B | SMALL | {"num_attention_heads": 4, "num_key_value_heads": 1}}
RECIPE = load_recipe("qwen3-8b", "model.precision=auto")
TURNS, REPLY_SHARE, SAMPLED_TOKENS = 8, 1 / 8, 32
ON_GPU = ranks.DEVICE.type == "cuda"
# A CPU takes fp32, as in a run. Its bf16 kernels differ widely in memory, and some are a hundred times slower.
MODEL = RECIPE.model
DTYPE = compute_dtype(MODEL)

# A job is ready to run. It has a step that returns the tokens it handled, and the planned bytes.
Job = tuple[Callable[[], int], int]


def settings_of(stage: str) -> Any:
    """The recipe's, with two micro-batches a rank, so that gradients accumulate."""
    values = {"batch_size": 2 * world.SIZE, "passes": 1, "micro_batch_tokens": 1}
    unsharded = {} if world.LAUNCHED else {"zero_stage": 0, "offload": "none"}
    return getattr(RECIPE, stage).model_copy(update=values | unsharded)


def random_episodes(config: Qwen3Config, tokens: int) -> list[Episode]:
    n_reply = int(tokens // TURNS * REPLY_SHARE)

    def turn(rng: random.Random) -> Turn:
        ids = rng.choices(range(config.vocab_size), k=tokens // TURNS)
        return Turn(observation="", reply="", context_ids=ids[:-n_reply], reply_ids=ids[-n_reply:], reward=0.1)

    streams = enumerate(map(random.Random, range(2 * world.SIZE)))
    return [
        Episode(task=task, turns=[turn(rng) for _ in range(TURNS)], outcome=0.8, temperature=1, policy_version=1)
        for task, rng in streams
    ]


def random_model(config: Qwen3Config, kind: Any = AutoModelForCausalLM) -> Any:
    with ranks.DEVICE:
        model = kind.from_config(config, dtype=DTYPE)
    prepare_for_training(model, MODEL)
    return model


def plan(config: Qwen3Config, tokens: int, settings: Any, with_logits: bool) -> Training:
    sharded = settings.zero_stage, settings.offload, world.SIZE
    dropout = hasattr(settings, "lora_dropout")
    return Training(Shape.of(config, DTYPE.itemsize), tokens, with_logits, settings.lora, True, *sharded, dropout)


def planned_bytes(training: Training) -> int:
    return training.device if ON_GPU else training.device + training.host


def sft(config: Qwen3Config, tokens: int) -> Job:
    settings, episodes, model = settings_of("sft"), random_episodes(config, tokens), random_model(config)
    add_lora(model, settings.lora, lora_dropout=settings.lora_dropout)
    optimizer = Optimizer(model, settings, 100)

    def loss(episode: Episode) -> dict[str, torch.Tensor]:
        return {"loss": -trained_logprobs(model, model, [episode]).mean()}

    def step() -> int:
        optimizer.step(episodes, loss)
        return tokens * len(episodes)

    return step, planned_bytes(plan(config, tokens, settings, with_logits=True))


def estimator(config: Qwen3Config, tokens: int) -> Job:
    settings, episodes = settings_of("prm"), random_episodes(config, tokens)
    model = random_model(config, AutoModelForTokenClassification)
    if world.LAUNCHED:
        optimizer = Optimizer(model, settings, 100)
        planned = planned_bytes(plan(config, tokens, settings, with_logits=False))
    else:
        # One card cannot hold the optimiser of all the weights. This is a rank's passes, with each gradient
        # dropped where ZeRO-2 would send it away.
        for parameter in trainable(model):
            parameter.register_post_accumulate_grad_hook(lambda done: setattr(done, "grad", None))
        training = Training(Shape.of(config, DTYPE.itemsize), tokens, False, None, True, zero_stage=2)
        planned = training.weights + training.passes

    def step() -> int:
        if world.LAUNCHED:
            optimizer.step(episodes, lambda episode: {"loss": squared_error(model, [episode])})
        else:
            for episode in episodes:
                squared_error(model, [episode]).backward()
        return tokens * len(episodes)

    return step, planned


def ppo(config: Qwen3Config, tokens: int) -> Job:
    """A round of one pass: values, the reference, and the update."""
    settings, episodes = settings_of("ppo"), random_episodes(config, tokens)
    trainer = Learner(Policy(random_model(config), settings.lora), settings, 100, random.Random(0))

    def step() -> int:
        trainer.train_round(groups_by_task(episodes), online=True)
        return tokens * len(episodes)

    return step, planned_bytes(plan(config, tokens, settings, with_logits=True))


def sample(config: Qwen3Config, tokens: int) -> Job:
    """The local engine, through episodes that grow to the full length. It counts sampled tokens alone."""
    n_episodes, turn = RECIPE.rollout.batch_size, tokens // TURNS
    engine, pages = LocalEngine(random_model(config), n_episodes), random_episodes(config, tokens)[0].token_ids
    reply = min(SAMPLED_TOKENS, int(turn * REPLY_SHARE))

    def step() -> int:
        prompts: dict[Any, list[int]] = {key: [] for key in range(n_episodes)}
        for _ in range(TURNS):
            for key in prompts:
                # Each page starts differently, so that no episode can copy another's cache.
                prompts[key] = [*prompts[key], key, *pages[: turn - reply - 1]]
                engine.submit(Request(key, prompts[key], reply, frozenset(), 1.0, key))
            for key, drawn in engine.collect().items():
                prompts[key] = prompts[key] + drawn.token_ids
        for key in prompts:
            engine.release(key)
        return n_episodes * TURNS * reply

    shape = Shape.of(config, DTYPE.itemsize)
    return step, shape.weights() + sampling(shape, n_episodes, tokens, turn)


def memory_now_and_peak() -> tuple[int, int]:
    """Tensors on a GPU, or this process's resident memory. Reading starts a new peak."""
    gc.collect()
    if ON_GPU:
        torch.cuda.empty_cache()
        metrics = torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        return metrics
    ctypes.CDLL(None).malloc_trim(0)
    status = dict(re.findall(r"(VmRSS|VmHWM):\s+(\d+)", Path("/proc/self/status").read_text()))
    Path("/proc/self/clear_refs").write_text("5")
    return int(status["VmRSS"]) * 1024, int(status["VmHWM"]) * 1024


def measure(job: Callable[[Qwen3Config, int], Job], config: Qwen3Config, tokens: int, steps: int) -> dict[str, Any]:
    before, _ = memory_now_and_peak()
    step, planned = job(config, tokens)
    rates = []
    for _ in range(1 + steps):
        started = time.perf_counter()
        handled = step()
        if ON_GPU:
            torch.cuda.synchronize()
        rates.append(handled / (time.perf_counter() - started))
    peak = memory_now_and_peak()[1] - before
    return {
        "planned_gib": round(planned / GIB, 3),
        "measured_gib": round(peak / GIB, 3),
        "plan_over_measured": round(planned / peak, 3),
        "tokens_a_second": round(median(rates[1:]), 1),
    }


def main() -> None:
    jobs = {"sft": sft, "estimator": estimator, "ppo": ppo, "sampling": sample}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shape", choices=SHAPES, default="qwen3-8b")
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--steps", type=int, default=2, help="timed steps, after one to warm up")
    parser.add_argument("--cap-gib", type=float, default=40)
    parser.add_argument("--jobs", nargs="+", choices=jobs, default=list(jobs))
    flags = parser.parse_args()
    if ON_GPU:
        card = torch.cuda.get_device_properties(ranks.DEVICE)
        torch.cuda.set_per_process_memory_fraction(min(flags.cap_gib * GIB / card.total_memory, 1.0), ranks.DEVICE)
    elif flags.shape != "small":
        parser.error("torch sees no GPU. Use --shape small on a CPU.")
    else:
        ctypes.CDLL(None).mallopt(-3, 1 << 16)  # M_MMAP_THRESHOLD: a freed tensor leaves resident memory at once.
    if world.LAUNCHED:
        sharding.start_deepspeed()

    config = Qwen3Config(**SHAPES[flags.shape], num_labels=1)
    speck = Qwen3Config(**SHAPES["small"] | {"num_hidden_layers": 1, "vocab_size": 64}, num_labels=1)
    for name in flags.jobs:
        line = {"job": name, "device": card.name if ON_GPU else "CPU", "ranks": world.SIZE, "tokens": flags.tokens}
        jobs[name](speck, 64)[0]()  # Code that loads on first use is not the model's memory.
        try:
            line |= measure(jobs[name], config, flags.tokens, flags.steps)
        except torch.OutOfMemoryError:
            line["error"] = f"out of memory under {flags.cap_gib:g} GiB"
        if world.IS_MAIN:
            print(json.dumps(line), flush=True)


if __name__ == "__main__":
    main()
