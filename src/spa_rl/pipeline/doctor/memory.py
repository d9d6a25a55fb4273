"""Peak memory from a model's shape alone. Sizes are in bytes; `benchmarks/` checks them against measurements."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from spa_rl.config.training import LoraConfig
from spa_rl.models.heads import LOGITS_CHUNK
from spa_rl.models.shape import Shape
from spa_rl.optim.sharding import BUCKET
from spa_rl.optim.streamed_adam import CHUNK, STREAMS
from spa_rl.rollout.engines.local.kv_cache import GROWTH_TOKENS

GIB = 2**30
FP32 = 4
FP64 = 8

# For planning and benchmarks on a machine that cannot reach the model's own config.json.
QWEN3_8B: dict[str, Any] = {
    "num_hidden_layers": 36,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 151_936,
    "tie_word_embeddings": False,
    "max_position_embeddings": 40_960,
}
QWEN3_4B = QWEN3_8B | {"hidden_size": 2560, "intermediate_size": 9728, "tie_word_embeddings": True}
QWEN3_32B = QWEN3_8B | {
    "num_hidden_layers": 64,
    "hidden_size": 5120,
    "intermediate_size": 25_600,
    "num_attention_heads": 64,
}
QWEN3_30B_A3B = QWEN3_8B | {
    "num_hidden_layers": 48,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_key_value_heads": 4,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
}


@dataclass(frozen=True)
class Training:
    """The memory of one rank of a trainer."""

    shape: Shape
    tokens: int  # in a micro-batch
    # The estimator has no language-model head.
    with_logits: bool
    lora: LoraConfig | None
    checkpointing: bool
    zero_stage: int = 0
    offload: str = "none"
    ranks: int = 1
    lora_dropout: bool = False
    # The most of the tokens that are in replies.
    replies: int = 0

    @property
    def weights(self) -> int:
        return self.shape.parameters(lm_head=self.with_logits) * self._weight_width

    @property
    def _weight_width(self) -> int:
        return FP32 if self.lora is None and not self.zero_stage else self.shape.width

    @property
    def trained(self) -> int:
        return self.shape.lora_parameters(self.lora) if self.lora else self.shape.parameters(lm_head=self.with_logits)

    @property
    def device(self) -> int:
        held = self.weights // self.ranks + self._gathered if self.zero_stage == 3 else self.weights
        # ZeRO-2 copies what it trains into one buffer.
        loading = held if self.loads_in_shards else self.weights
        loading += self.trained * self.shape.width if self.zero_stage == 2 else 0
        return max(loading, held + self._optimizer[0] + max(self.passes, self._norm))

    @property
    def loads_in_shards(self) -> bool:
        """Whether the stage loads its model in shards. The estimator does not, since it is saved and scores whole."""
        return self.zero_stage == 3 and self.with_logits

    @property
    def steps_ourselves(self) -> bool:
        return self.zero_stage == 2 and self.offload == "partial"

    @property
    def _norm(self) -> int:
        """DeepSpeed takes each gradient's norm in fp64. The embedding's comes last, when no activation is left."""
        if self.lora or not self.zero_stage or self.steps_ourselves:
            return 0
        part = self.shape.embedding // self.ranks if self.zero_stage == 3 else self.shape.embedding
        # With offload it does so during the backward pass, which a head's gradient begins.
        beside = self._kept if self.with_logits and self.offload != "none" else 0
        return beside + self.shape.embedding * self.shape.width + min(part, self.trained // self.ranks) * FP64

    @property
    def resident(self) -> int:
        """Return the bytes that stay on the device while a server uses it: everything except whole, frozen weights."""
        held = self.weights // self.ranks if self.zero_stage == 3 else 0 if self.lora else self.weights
        return held + self._optimizer[0]

    @property
    def host(self) -> int:
        return self._optimizer[1]

    @property
    def passes(self) -> int:
        """The most that a forward and a backward pass hold at once, beside weights and optimiser state."""
        shape = self.shape
        width = self.shape.width
        layer = self.tokens * self._saved_for_a_token
        # A chunk's logits and log-probabilities, and the last chunk's, in fp32; and the last norm's states.
        logits = self.with_logits * LOGITS_CHUNK * shape.vocabulary * 3 * FP32
        if shape.tower:
            # transformers' own head: every reply's logits, scaled and normalised, and their gradients.
            logits = self.with_logits * self.replies * shape.vocabulary * 4 * FP32
        in_head = logits + self.tokens * shape.hidden * (FP32 + width)
        if self.with_logits and not self.lora:
            # A head that trains keeps its probabilities, and then has a gradient.
            in_head += (self.replies * shape.vocabulary + shape.embedding) * self._weight_width
        # The MLP's activation is computed again, beside its gradients. Dropout adds one more.
        passing = (3 + self.lora_dropout) * shape.mlp + 2 * shape.hidden
        in_layer = (layer if self.checkpointing else 0) + self.tokens * passing * width
        in_embedding = 0 if self.lora else shape.embedding * width
        return max(self._kept + max(in_head, in_layer), in_embedding)

    @property
    def _kept(self) -> int:
        """Return the bytes that all layers keep for the backward pass."""
        for_a_token = self.shape.hidden * self.shape.width if self.checkpointing else self._saved_for_a_token
        return self.shape.layers * self.tokens * for_a_token

    @property
    def _saved_for_a_token(self) -> int:
        """Return the bytes that one layer keeps for its backward pass, for one token."""
        shape = self.shape
        normalised = 2 * shape.hidden + (shape.queries + shape.keys if shape.normalises_heads else 0)
        # Packed attention has its own copies of what it reads and writes.
        numbers = 4 * shape.queries + 4 * shape.keys + 2 * shape.mlp
        # Each expert keeps its own copy of a token's input, and its output before that is weighted.
        numbers += 2 * shape.active_experts * shape.hidden + shape.experts
        if self.lora and self.lora_dropout:
            # Each adapter keeps its own input, and a mask.
            numbers += 2 * sum(inputs for inputs, _ in shape.adapted(self.lora))
        else:
            numbers += 2 * shape.hidden + shape.mlp + (0 if self.lora else normalised)
        return normalised * self._weight_width + numbers * shape.width

    @property
    def _gathered(self) -> int:
        """ZeRO-3 holds the largest layer whole, and fetches ahead."""
        largest = max(self.shape.embedding, self.shape.layers_experts)
        return (largest + min(2 * BUCKET, self.shape.parameters())) * self.shape.width

    @property
    def _optimizer(self) -> tuple[int, int]:
        """Gradients, fp32 weights and Adam's moments: on the device, and in RAM."""
        width = self.shape.width
        if not self.zero_stage:
            return self.trained * FP32 * (4 if self.lora else 3), 0
        share = self.trained // self.ranks
        exchange = min(BUCKET, self.trained) * width
        if self.offload == "none":
            return exchange + share * (4 * FP32 + width), 0
        # DeepSpeed keeps fp32 weights and gradients, a narrow copy of each, and room for its largest parameter.
        largest = 0 if self.lora else self.shape.embedding * width
        device = exchange + largest
        host = share * (2 * FP32 + 2 * width) + largest
        if self.offload == "all":
            return device, host + share * 2 * FP32
        if self.steps_ourselves:
            # The gradients stay on the GPU, and their narrow copy in RAM is never made.
            device = 3 * exchange + share * width
            host -= share * width
        return device + share * (FP32 + width) + 4 * STREAMS * min(CHUNK, share) * FP32, host


def sampling(shape: Shape, episodes: int, context: int, new_tokens: int) -> int:
    """The local engine beside its weights: a full cache, and one pass over `new_tokens` for each episode."""
    in_layer = episodes * new_tokens * (3 * shape.mlp + 4 * shape.hidden) * shape.width
    return shape.cache(episodes * (context + GROWTH_TOKENS)) + in_layer


def asleep(shape: Shape) -> int:
    """A sleeping vLLM's weights, in RAM. torch rounds each of its pinned buffers up to a power of two."""
    mlp = shape.layers_experts // (3 * shape.hidden) or shape.mlp
    widths = (shape.queries + 2 * shape.keys, shape.queries, 2 * mlp, mlp) * shape.layers
    widths += (shape.vocabulary,) * (1 if shape.tied else 2)
    return sum(1 << (width * shape.hidden * shape.width - 1).bit_length() for width in widths)
