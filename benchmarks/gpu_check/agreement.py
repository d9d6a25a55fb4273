"""How far our passes are from plain transformers in fp32, beside how far plain transformers is in each precision."""

import copy
import json
import random
from types import SimpleNamespace as Plain

import torch
from gpu import ON_GPU, SHAPES, settings_of
from torch import Tensor
from transformers import Qwen3Config, Qwen3ForCausalLM

from spa_rl.data.episode import Episode, Turn
from spa_rl.models.forward import trained_logprobs
from spa_rl.models.loading import add_lora, prepare_for_training
from spa_rl.models.weights import trainable
from spa_rl.rollout.engine import Request
from spa_rl.rollout.engines.local.engine import LocalEngine
from spa_rl.runtime.ranks import DEVICE

# The 8B model's width, and so its kernels, in few enough layers for three copies.
SHAPE = SHAPES["qwen3-8b"] | {"num_hidden_layers": 4}
if not ON_GPU:
    SHAPE = SHAPES["small"] | {"num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": 128, "vocab_size": 500}
LENGTHS = (1900, 700, 1301) if ON_GPU else (90, 50, 71)
SHARED_START, REPLY = 30, 16
FP32_TOLERANCE, TIMES_PLAIN_ERROR = 1e-3, 3


def episode_of(token_ids: list[int]) -> Episode:
    turn = Turn(observation="", reply="", context_ids=token_ids[:-REPLY], reply_ids=token_ids[-REPLY:])
    return Episode(task=0, turns=[turn])


def plain_logprobs(model: Qwen3ForCausalLM, episodes: list[Episode]) -> Tensor:
    rows = []
    for episode in episodes:
        token_ids = torch.tensor([episode.token_ids], device=DEVICE)
        logits = model(token_ids, use_cache=False, logits_to_keep=REPLY + 1).logits[0, :-1].float()
        rows.append(logits.log_softmax(-1).gather(1, token_ids[0, -REPLY:, None])[:, 0])
    return torch.cat(rows)


def compute_loss(model: Qwen3ForCausalLM, logprobs: Tensor) -> dict[str, Tensor]:
    model.zero_grad()
    logprobs.sum().backward()
    return {"logprobs": logprobs.detach(), "gradient": torch.cat([one.grad.flatten() for one in trainable(model)])}


def sampled(model: Qwen3ForCausalLM, prompts: list[list[int]]) -> tuple[list[Episode], Tensor]:
    engine, samples = LocalEngine(model, len(prompts)), {}
    for key, prompt in enumerate(prompts):
        engine.submit(Request(key, prompt, REPLY, frozenset(), 1.0, key))
    while len(samples) < len(prompts):
        samples |= engine.collect()
    episodes = [episode_of(prompt + samples[key].token_ids) for key, prompt in enumerate(prompts)]
    return episodes, torch.tensor(
        [value for key in range(len(prompts)) for value in samples[key].logprobs], device=DEVICE
    )


def error_of(name: str, found: Tensor, exact: Tensor) -> float:
    difference = found.float() - exact
    return float(difference.norm() / exact.norm() if name == "gradient" else difference.abs().mean())


def main() -> None:
    torch.manual_seed(0)
    with DEVICE:
        exact = Qwen3ForCausalLM(Qwen3Config(**SHAPE))
    # Both of an adapter's matrices are random, so that both have a gradient.
    add_lora(exact, settings_of("sft").lora, init_lora_weights=False)
    rng, words = random.Random(0), range(SHAPE["vocab_size"])
    start = rng.choices(words, k=SHARED_START)
    prompts = [start + rng.choices(words, k=length) for length in LENGTHS]

    for precision, dtype in (("fp32", torch.float32), ("bf16", torch.bfloat16)):
        plain = copy.deepcopy(exact)
        for weight in plain.parameters():
            weight.data = weight.data if weight.requires_grad else weight.data.to(dtype)
        ours = copy.deepcopy(plain)
        prepare_for_training(ours, Plain(precision=precision, gradient_checkpointing=True))
        episodes, drawn = sampled(ours, prompts)
        truth, theirs = (compute_loss(model, plain_logprobs(model, episodes)) for model in (exact, plain))
        found = compute_loss(ours, trained_logprobs(ours, ours, episodes)) | {"sampling": drawn}
        for name, figure in found.items():
            key = "logprobs" if name == "sampling" else name
            our_error, plain_error = (error_of(name, one, truth[key]) for one in (figure, theirs[key]))
            line = {"precision": precision, "of": name, "our_difference": our_error, "plain_difference": plain_error}
            agrees = our_error <= max(FP32_TOLERANCE, TIMES_PLAIN_ERROR * plain_error)
            print(json.dumps(line if agrees else line | {"error": "they disagree"}))


if __name__ == "__main__":
    main()
