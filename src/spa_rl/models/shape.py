"""A model's sizes, and the bytes and arithmetic that follow from them."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import torch

from spa_rl.config.training import LoraConfig
from spa_rl.models.families.auto import auto
from spa_rl.models.vision import FAMILIES, model_class


@dataclass(frozen=True)
class Shape:
    """A decoder whose layers each have a gated MLP or a mixture of them, such as Llama, Qwen3 or Qwen3-MoE."""

    layers: int
    hidden: int
    mlp: int  # in a mixture, the width of all the experts that one token goes through
    queries: int  # heads times head size
    keys: int
    vocabulary: int
    tied: bool
    normalises_heads: bool
    # Bytes in a number: 2 for bf16.
    width: int
    # A vision tower's parameters, and how many patches it reads for each token of an image.
    tower: int = 0
    patches: int = 0
    # In a mixture: the experts of a layer, and how many of them a token goes through.
    experts: int = 0
    active_experts: int = 0

    @staticmethod
    def describes(config: Any) -> bool:
        if config.model_type == "qwen3_moe":
            return auto(config) and config.decoder_sparse_step == 1 and not config.mlp_only_layers
        return config.model_type in ("llama", "mistral", "qwen2", "qwen3") and auto(config)

    @classmethod
    def of(cls, config: Any, width: int) -> Shape:
        if config.model_type in FAMILIES:
            merged = getattr(config, "scale_factor", None) or config.vision_config.spatial_merge_size
            text = config.get_text_config()
            with torch.device("meta"):
                model = model_class(config).from_config(config)
            return replace(
                cls.of(text, width),
                tied=config.tie_word_embeddings,
                normalises_heads=config.model_type == "qwen3_vl",
                tower=model.base_model.num_parameters() - model.get_decoder().num_parameters(),
                patches=merged**2,
            )
        head = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        active = config.num_experts_per_tok if config.model_type == "qwen3_moe" else 0
        return cls(
            layers=config.num_hidden_layers,
            hidden=config.hidden_size,
            mlp=active * config.moe_intermediate_size if active else config.intermediate_size,
            queries=head * config.num_attention_heads,
            keys=head * config.num_key_value_heads,
            vocabulary=config.vocab_size,
            tied=getattr(config, "tie_word_embeddings", False),
            normalises_heads=config.model_type in ("qwen3", "qwen3_moe"),
            width=width,
            experts=config.num_experts if active else 0,
            active_experts=active,
        )

    @property
    def projections(self) -> dict[str, tuple[int, int]]:
        """Return the input and output sizes of each linear layer."""
        hidden = self.hidden
        mlp = self.mlp
        attention = {"q": (hidden, self.queries), "k": (hidden, self.keys), "v": (hidden, self.keys)}
        others = {"o": (self.queries, hidden), "gate": (hidden, mlp), "up": (hidden, mlp), "down": (mlp, hidden)}
        return {f"{name}_proj": sizes for name, sizes in (attention | others).items()}

    @property
    def embedding(self) -> int:
        return self.vocabulary * self.hidden

    @property
    def in_layers(self) -> int:
        """The layers' parameters that one token goes through. A mixture's router is among them."""
        matrices = sum(inputs * outputs for inputs, outputs in self.projections.values())
        return self.layers * (matrices + self.hidden * self.experts)

    @property
    def layers_experts(self) -> int:
        """The parameters of all the experts of one layer."""
        return 3 * self.hidden * self.mlp // self.active_experts * self.experts if self.experts else 0

    def parameters(self, lm_head: bool = True) -> int:
        """Count the parameters, without the norms, which are a few in a hundred thousand."""
        idle = self.layers * (self.layers_experts - 3 * self.hidden * self.mlp) if self.experts else 0
        return self.tower + self.in_layers + idle + self.embedding * (2 if lm_head and not self.tied else 1)

    def weights(self, lm_head: bool = True) -> int:
        return self.parameters(lm_head) * self.width

    def adapted(self, lora: LoraConfig) -> list[tuple[int, int]]:
        return [sizes for name, sizes in self.projections.items() if name in lora.modules]

    def lora_parameters(self, lora: LoraConfig) -> int:
        return min(lora.layers or self.layers, self.layers) * lora.rank * sum(map(sum, self.adapted(lora)))

    def cache(self, tokens: int) -> int:
        return tokens * self.layers * 2 * self.keys * self.width

    def operations(self, tokens: float, logits: float, seen: float, backward: str = "none") -> float:
        """Floating-point operations of a pass in which each token attends to `seen` others, on average.

        `logits` of the tokens go through the head. A `backward` pass is through "frozen" or "trained" weights.
        """
        products = 2 * (tokens * self.in_layers + logits * self.embedding)
        attention = 4 * tokens * seen * self.layers * self.queries
        of_products, of_attention = {"none": (1, 1), "frozen": (2, 3), "trained": (3, 3)}[backward]
        return of_products * products + of_attention * attention
