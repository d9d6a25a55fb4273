"""Lean layers and the choice of matrix kernel, against a copy of the model that has neither."""

import copy
from contextlib import nullcontext

import pytest
import torch
from helpers import untrained_model
from peft import LoraConfig, get_peft_model
from transformers import LlamaConfig, LlamaForCausalLM

from spa_rl.config.model import ModelConfig
from spa_rl.models import heads, products
from spa_rl.models.lean_layers import make_lean
from spa_rl.models.loading import prepare_for_training
from spa_rl.models.weights import trainable


@pytest.fixture(autouse=True)
def choosing_kernels(monkeypatch):
    """On any x86 processor, and for narrow weights too."""
    monkeypatch.setattr(products, "_HAS_A_CHOICE", products._HAS_BOTH_LIBRARIES)
    monkeypatch.setattr(products, "_HAS_AVX512", True)
    monkeypatch.setattr(products, "_WIDE", 8)


def adapted(model, **options):
    return get_peft_model(model, LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False, **options))


def logprobs_and_gradient(model, n_tokens):
    torch.manual_seed(1)
    ids = torch.randint(50, (1, n_tokens + 1))
    logprobs = model(input_ids=ids[:, :-1]).logits[0].float().log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0]
    gradients = torch.autograd.grad(logprobs.sum(), trainable(model)) if logprobs.requires_grad else [logprobs]
    return logprobs, torch.cat([gradient.flatten() for gradient in gradients])


def lean_copy(model):
    make_lean(lean := copy.deepcopy(model))
    assert list(lean.state_dict()) == list(model.state_dict())
    return lean


def distance(ours, theirs):
    return (ours - theirs).norm() / theirs.norm()


@pytest.mark.parametrize("n_tokens", [1, 9, products._FEW_ROWS + 9])
@pytest.mark.parametrize(
    "kind", ["all weights", "llama with biases", "lora", "dropout", "checkpointed", "switched off"]
)
def test_lean_layers_give_the_plain_log_probabilities_and_gradients(model, kind, n_tokens):
    if kind == "llama with biases":
        sizes = {"hidden_size": 36, "intermediate_size": 64, "num_attention_heads": 6, "num_hidden_layers": 2}
        model = LlamaForCausalLM(LlamaConfig(vocab_size=50, mlp_bias=True, initializer_range=0.2, **sizes))
        torch.nn.init.normal_(model.model.layers[0].mlp.up_proj.bias)
    torch.nn.init.normal_(model.model.norm.weight)
    prepare_for_training(model, ModelConfig(gradient_checkpointing=kind == "checkpointed"))
    if kind != "all weights":
        model = adapted(model, lora_dropout=0.3 * (kind in ("dropout", "checkpointed")))

    results = []
    for one in (lean_copy(model.train()), model):
        with one.disable_adapter() if kind == "switched off" else nullcontext():
            results.append(logprobs_and_gradient(one, n_tokens))
    assert all(distance(ours, theirs) < 1e-4 for ours, theirs in zip(*results, strict=True))


@pytest.mark.parametrize("autocast", [False, True])
def test_in_bf16_they_are_about_as_near_to_fp32_as_the_plain_layers(renderer, autocast):
    plain = adapted(untrained_model(renderer, 64, initializer_range=0.05).bfloat16())
    exact = logprobs_and_gradient(copy.deepcopy(plain).float(), 200)
    with torch.autocast("cpu", enabled=autocast):
        results = [logprobs_and_gradient(one, 200) for one in (lean_copy(plain), plain)]
    for ours, theirs, right in zip(*results, exact, strict=True):
        assert distance(ours, right) < 1.5 * distance(theirs, right) < 0.1


def test_a_lean_model_keeps_less_for_its_backward_pass(model):
    def kept(one):
        storages = {}

        def note(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            one.get_decoder()(input_ids=torch.zeros(1, 500, dtype=torch.long))
        return sum(storages.values())

    plain = adapted(model.bfloat16())
    assert kept(lean_copy(plain)) < 0.7 * kept(plain)


@pytest.mark.parametrize("n_rows", [1, 9, products._FEW_ROWS + 9])
def test_a_frozen_head_gives_the_plain_log_probabilities_and_gradients(n_rows):
    weight, hidden, targets = torch.randn(50, 16), torch.randn(n_rows, 16).requires_grad_(), torch.arange(n_rows) % 50
    ours = heads.token_logprobs(weight, hidden, targets)
    plain = (hidden @ weight.T).log_softmax(-1).gather(1, targets[:, None])[:, 0]
    torch.testing.assert_close(ours, plain, atol=1e-4, rtol=0)
    assert distance(*(torch.autograd.grad(one.sum(), hidden)[0] for one in (ours, plain))) < 1e-4
