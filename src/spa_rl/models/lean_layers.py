"""The same arithmetic as transformers' and peft's layers, with fewer copies of the activations."""

from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn
from torch.linalg import vector_norm
from torch.nn.functional import linear
from torch.utils.checkpoint import checkpoint
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm
from transformers.models.qwen3.modeling_qwen3 import Qwen3MLP, Qwen3RMSNorm

from spa_rl.models.products import has_a_choice, product


def make_lean(model: nn.Module) -> None:
    """Replace the model's layers in place with leaner ones.

    Only their classes change, so weights, names and hooks stay.
    """
    for module in model.modules():
        if lean := _LEAN.get(type(module)):
            module.__class__ = lean


class _Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        weight = self.weight
        if not has_a_choice(weight) or self.bias is not None or (weight.requires_grad and torch.is_grad_enabled()):
            return super().forward(input)
        if input.dim() == 2:
            return product(input, weight)
        return product(input.flatten(0, -2), weight).unflatten(0, input.shape[:-1])


class _Adapted(lora.Linear):
    """peft copies the input to fp32, and scales and adds the update in passes of their own."""

    def forward(self, x: Tensor, *inputs: Any, **options: Any) -> Tensor:
        name, *others = self.active_adapters
        down = self.lora_A[name].weight
        up = self.lora_B[name].weight
        unusual = others or self.lora_variant or self.lora_bias[name]
        # ZeRO-3 gathers a weight only when its own module is called.
        if unusual or self.disable_adapters or self.merged or hasattr(down, "ds_id"):
            return super().forward(x, *inputs, **options)
        rows = x.flatten(0, -2)
        result = self.base_layer(rows)
        low_rank = linear(self.lora_dropout[name](rows.to(result.dtype)), down.to(result.dtype))
        return result.addmm_(low_rank, up.to(result.dtype).T, alpha=self.scaling[name]).unflatten(0, x.shape[:-1])


class _Norm(nn.Module):
    weight: Tensor
    variance_epsilon: float

    def forward(self, hidden: Tensor) -> Tensor:
        inverse = vector_norm(hidden, dim=-1, keepdim=True, dtype=torch.float32).square().div_(hidden.shape[-1])
        return self.weight * (hidden * inverse.add_(self.variance_epsilon).rsqrt_()).to(hidden.dtype)


class _GatedMlp(LlamaMLP):
    """The activation is computed again for the backward pass, which is cheaper than keeping it."""

    def forward(self, x: Tensor) -> Tensor:
        gate = self.gate_proj(x)
        up = self.up_proj(x)
        if not gate.requires_grad:
            return self.down_proj(self._gated(gate, up))
        return self.down_proj(checkpoint(self._gated, gate, up, use_reentrant=False, preserve_rng_state=False))

    def _gated(self, gate: Tensor, up: Tensor) -> Tensor:
        return self.act_fn(gate) * up


# Other families keep their own norms and MLPs.
_LEAN: dict[type, type] = {
    nn.Linear: _Linear,
    lora.Linear: _Adapted,
    LlamaRMSNorm: _Norm,
    Qwen3RMSNorm: _Norm,
    LlamaMLP: _GatedMlp,
    Qwen3MLP: _GatedMlp,
}
