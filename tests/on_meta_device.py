"""Two layers of Qwen3-8B's shape in bf16 on torch's `meta` device, with the flash branch forced.

torch refuses to mix that device with the CPU, as it does a GPU. `DEVICE` is read on import, so this is its own program.
"""

import random

import torch

from spa_rl.runtime import ranks

ranks.DEVICE = META = torch.device("meta")

# ruff: noqa: E402
from helpers import related_episodes
from transformers import AutoModelForCausalLM, Qwen3Config

from spa_rl.config.model import ModelConfig
from spa_rl.config.rl import PpoConfig
from spa_rl.models import packing
from spa_rl.models.forward import trained_logprobs
from spa_rl.models.loading import prepare_for_training
from spa_rl.models.policy import Policy
from spa_rl.rollout.engines.local import kv_cache
from spa_rl.trainers.rl.experience import Experience
from spa_rl.trainers.rl.learner import Learner

SHAPE = {"hidden_size": 4096, "intermediate_size": 12288, "num_attention_heads": 32, "num_key_value_heads": 8}
seen = set()


def flash_attention(query, key, value, query_starts, key_starts, *others, **options):
    seen.add((query.dtype, key.dtype, value.dtype, query_starts.dtype, key_starts.dtype, query_starts.device))
    return query + (key.sum() + value.sum()).to(query.dtype), *(torch.empty(0) for _ in range(4))


# The meta device has no autocast, so the adapters are made bf16 by hand below.
autocast = torch.autocast
torch.autocast = lambda device, *others, **options: autocast("cpu", *others, **options)
for name in ("is_autocast_enabled", "get_autocast_dtype"):
    setattr(torch, name, lambda device="cpu", original=getattr(torch, name): original("cpu"))  # noqa: B008
packing.has_kernel = lambda query, key: True
library = torch.library.Library("aten", "IMPL")
library.impl("_flash_attention_forward", flash_attention, "AutogradMeta")

with META:
    model = AutoModelForCausalLM.from_config(Qwen3Config(num_hidden_layers=2, **SHAPE), dtype=torch.bfloat16)
prepare_for_training(model, ModelConfig(precision="bf16"))
episodes = related_episodes(random.Random(0), 4)
policy = Policy(model, PpoConfig().lora)
model.to(torch.bfloat16)
trained_logprobs(model, model, episodes).sum().backward()

batch = []
for episode in episodes:
    tokens, turns = (torch.zeros(count, device=META) for count in (episode.n_reply_tokens, len(episode.turns)))
    batch.append(Experience(episode, tokens, tokens, tokens, turns, turns, off_policy=True))
torch.optim.AdamW = lambda parameters, rate, **options: torch.optim.SGD(parameters, rate)  # No fused one is for meta.
for loss in ("token", "episode", "gspo"):
    learner = Learner(policy, PpoConfig(loss=loss, entropy_weight=0.01), 1, random.Random(0))
    learner.compute_loss(batch, batch)["loss"].backward()

# The local engine's cache: two prompts that start alike, and then a token of each reply.
for by_device in (kv_cache._RESERVED, kv_cache._NUMBERS_WORTH_A_CALL):
    by_device["meta"] = by_device["cuda"]
cache = kv_cache.SlotCache(model, n_slots=2)
with torch.no_grad():
    chunks = [cache.begin(slot, [1, 2, 3, 4 + slot, 9], max_tokens=4) for slot in range(2)]
    assert cache.next_logits(chunks).device == META
    assert cache.next_logits([cache.follow(chunk, 7) for chunk in chunks]).shape == (2, model.config.vocab_size)
assert seen == {(*[torch.bfloat16] * 3, torch.int32, torch.int32, META)}, seen
print("No devices were mixed.")
