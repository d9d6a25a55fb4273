"""The packed pass against a plain one for each episode."""

import random
from itertools import pairwise

import pytest
import torch
from helpers import related_episodes
from peft import LoraConfig, get_peft_model
from transformers import LlamaConfig, LlamaForCausalLM

from spa_rl.config.model import ModelConfig
from spa_rl.models import heads, packing
from spa_rl.models.batches import plan_passes
from spa_rl.models.loading import prepare_for_training
from spa_rl.models.packing import Pack
from spa_rl.models.weights import trainable


def flash_attention(query, key, value, query_starts, key_starts, longest_query, longest_key, dropout, causal, scale):
    """FlashAttention's contract, in plain arithmetic. Its causal mask is aligned at each sequence's end."""
    assert query_starts.dtype == key_starts.dtype == torch.int32 and dropout == 0 and causal
    assert (query_starts[-1], key_starts[-1]) == (len(query), len(key)) and query_starts.diff().min() > 0
    assert (longest_query, longest_key) == (query_starts.diff().max(), key_starts.diff().max())
    assert all(states.stride(-1) == 1 and states.dtype == query.dtype for states in (query, key, value))
    key, value = (states.repeat_interleave(query.shape[1] // key.shape[1], 1) for states in (key, value))
    outputs = []
    for asking, seen in zip(pairwise(query_starts.tolist()), pairwise(key_starts.tolist()), strict=True):
        scores = torch.einsum("qhf,khf->hqk", query[slice(*asking)], key[slice(*seen)]) * scale
        later = torch.ones(scores.shape[1:], dtype=torch.bool).triu(1 + scores.shape[2] - scores.shape[1])
        outputs.append(torch.einsum("hqk,khf->qhf", scores.masked_fill(later, -1e9).softmax(-1), value[slice(*seen)]))
    return torch.cat(outputs)


@pytest.fixture
def kernel_calls(monkeypatch):
    """Gives torch's CUDA operator a CPU kernel, so that a pack takes its GPU path through the real signature."""
    calls = []

    def kernel(*inputs, scale):
        calls.append(inputs[0].dtype)
        return flash_attention(*inputs[:9], scale), *(torch.empty(0) for _ in range(4))

    monkeypatch.setattr(packing, "has_kernel", lambda query, key: True)
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", kernel, "AutogradCPU")
        yield calls


def test_on_a_gpu_each_layer_makes_one_call_in_the_precision_of_autocast(model, kernel_calls):
    prepare_for_training(model, ModelConfig(precision="bf16"))
    Pack.predicting_replies(related_episodes(random.Random(0), 12))[0].hidden_states(model)
    assert kernel_calls == [torch.bfloat16] * model.config.num_hidden_layers


@pytest.mark.parametrize(("seed", "one_call"), [(0, False), (1, False), (2, False), (0, True), (1, True)])
@pytest.mark.parametrize("kind", ["all weights", "lora", "checkpointed lora", "llama", "wrapped"])
def test_a_pack_gives_the_log_probabilities_and_gradients_of_plain_passes(
    model, kind, seed, one_call, monkeypatch, request
):
    if one_call:
        request.getfixturevalue("kernel_calls")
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
