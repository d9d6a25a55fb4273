"""The packed pass against a plain one for each episode."""

import random

import pytest
import torch
from helpers import related_episodes
from peft import LoraConfig, get_peft_model
from transformers import LlamaConfig, LlamaForCausalLM

from spa_rl.config.model import ModelConfig
from spa_rl.models import heads
from spa_rl.models.batches import plan_passes
from spa_rl.models.loading import prepare_for_training
from spa_rl.models.packing import Pack
from spa_rl.models.weights import trainable


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", ["all weights", "lora", "checkpointed lora", "llama", "wrapped"])
def test_a_pack_gives_the_log_probabilities_and_gradients_of_plain_passes(model, kind, seed, monkeypatch):
    monkeypatch.setattr(heads, "LOGITS_CHUNK", 7)
    if kind == "llama":
        sizes = {"hidden_size": 36, "intermediate_size": 64, "num_attention_heads": 6, "num_key_value_heads": 2}
        model = LlamaForCausalLM(LlamaConfig(vocab_size=50, num_hidden_layers=2, initializer_range=0.2, **sizes))
    prepare_for_training(model, ModelConfig(gradient_checkpointing=kind == "checkpointed lora"))
    if kind != "all weights":
        adapted = get_peft_model(model, LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False))
    episodes, temperature = related_episodes(random.Random(seed), 12), 1.0 if kind == "wrapped" else 0.7

    plain = []
    for episode in episodes:
        ids, replies = torch.tensor(episode.token_ids), torch.cat([torch.tensor(span) for span in episode.reply_spans])
        plain.append((model(ids[None]).logits[0] / temperature).log_softmax(-1)[replies - 1, ids[replies]])
    plain = torch.cat(plain)
    weights = torch.randn_like(plain)
    expected = torch.autograd.grad(plain @ weights, trainable(model))

    pack, targets = Pack.predicting_replies(episodes)
    if kind == "wrapped":
        packed = pack.logprobs(adapted, adapted, targets)
    else:
        packed = heads.logprobs_of(model, pack.hidden_states(model), targets, torch.full_like(plain, temperature))
    torch.testing.assert_close(packed, plain, atol=1e-4, rtol=0)
    for ours, theirs in zip(torch.autograd.grad(packed @ weights, trainable(model)), expected, strict=True):
        assert (ours - theirs).norm() < 1e-4 * theirs.norm()
    starts = {tuple(episode.token_ids[: end + 1]) for episode in episodes for end in range(episode.n_tokens)}
    assert len(pack.token_ids) == len(starts)


def test_a_model_that_has_seen_a_pack_still_respects_a_padding_mask(model):
    ids, mask = torch.tensor([[9, 9, 5, 6]]), torch.tensor([[0, 0, 1, 1]])
    before = model(ids, attention_mask=mask).logits[0, 2:]
    Pack([[5, 6, 7]], [[1]]).hidden_states(model)
    torch.testing.assert_close(model(ids, attention_mask=mask).logits[0, 2:], before)


@pytest.mark.parametrize("n_ranks", [1, 4])
@pytest.mark.parametrize("budget", [1, 100, 100_000])
def test_passes_hold_every_episode_once_within_the_budget_and_evenly(model, budget, n_ranks):
    episodes = related_episodes(random.Random(0), 200)
    passes = plan_passes(model, episodes, budget, n_ranks)
    assert sorted(number for part in passes for number in part) == list(range(200))
    sizes = [len(Pack.predicting_replies([episodes[number] for number in part])[0].token_ids) for part in passes]
    assert all(size <= budget or len(part) == 1 for size, part in zip(sizes, passes, strict=True))
    if budget == 100_000:
        assert len(passes) == n_ranks and max(sizes) < 1.2 * min(sizes)
