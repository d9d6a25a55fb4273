import pytest
import torch
from helpers import untrained_model
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, Qwen3MoeConfig, Qwen3MoeForCausalLM

from spa_rl.models import merging


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", ["dense", "mixture"])
def test_a_merge_that_never_loads_the_model_equals_the_one_that_does(kind, dtype, renderer, tmp_path, monkeypatch):
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2}
    mixture = Qwen3MoeConfig(vocab_size=64, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=8, **sizes)
    model = untrained_model(renderer) if kind == "dense" else Qwen3MoeForCausalLM(mixture)
    model.save_pretrained(tmp_path / "base", max_shard_size="20KB")
    lora = LoraConfig(r=2, target_modules=["q_proj", "o_proj"], init_lora_weights=False)
    get_peft_model(model, lora).save_pretrained(tmp_path / "adapter")
    merging._merge_in_ram(tmp_path / "base", tmp_path / "adapter", tmp_path / "whole", dtype, renderer)

    monkeypatch.setattr(merging, "FILE_BYTES", 10_000)
    monkeypatch.delattr(merging, "load_model")
    merging.merge(tmp_path / "base", tmp_path / "adapter", tmp_path / "streamed", dtype, renderer)
    ours, theirs = (AutoModelForCausalLM.from_pretrained(tmp_path / name) for name in ("streamed", "whole"))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    assert ours.dtype == dtype and len(list(tmp_path.glob("streamed/model-*-of-*.safetensors"))) > 1
    assert ours.generation_config.eos_token_id == theirs.generation_config.eos_token_id
