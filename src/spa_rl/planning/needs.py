"""Each stage's planned peak of GPU memory, RAM and disk, and the setting that would make it fit."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import PretrainedConfig

from spa_rl.config import Recipe
from spa_rl.errors import UserError
from spa_rl.planning.memory import FP32, GIB, Shape, Training, sampling
from spa_rl.training.layout import TRAINERS, check_trainer, count_ranks, count_servers, ppo_uses_servers

STAGES = ("sft", "sft_merged", "eval_baseline", "explore", "prm", "rewards", "ppo", "merged", "eval")

# Allowances, not measurements: CUDA's context, NCCL and fragmentation; Python with its libraries and episodes.
_GPU_OVERHEAD, _RAM_PER_PROCESS, _RAM_PER_SERVER = 2 * GIB, 3 * GIB // 2, 6 * GIB
_LONGEST_PAGE = 1024
_STORED_BYTES_PER_TOKEN = 8


@dataclass(frozen=True)
class Need:
    gpu: int
    ram: int
    disk: int


@dataclass(frozen=True)
class Planner:
    config: PretrainedConfig
    # One card's memory, or None where the work is done in RAM.
    card: int | None
    ram: int
    # RAM that one open copy of the shop takes.
    shop: int = 0

    def need(self, recipe: Recipe, stage: str) -> Need:
        """With every episode as long as the recipe allows."""
        bf16 = bool(self.card) if recipe.model.precision == "auto" else recipe.model.precision == "bf16"
        shape = Shape.of(self.config, 2 if bf16 else FP32)
        weights, n_ranks = shape.parameters() * shape.width, max(count_ranks(recipe, stage), 1)
        n_servers = count_servers(recipe, stage)
        plays_locally = not ppo_uses_servers(recipe) if stage == "ppo" else recipe.rollout.engine == "local"
        plays = stage in ("eval_baseline", "explore", "ppo", "eval")

        device = offloaded = disk = 0
        if stage in TRAINERS:
            training = _training(recipe, stage, shape, n_ranks)
            device, offloaded = training.device, training.host * n_ranks
            disk = shape.parameters(lm_head=False) * shape.width if stage == "prm" else training.trained * FP32
            if stage == "sft" and not Path(recipe.model.name or "").is_dir():
                disk += weights  # The download
            if stage == "ppo" and plays_locally:
                device = max(device, device - training.passes + _playing(recipe, shape))
            if stage == "ppo" and recipe.ppo.live_rounds:
                device += shape.parameters(lm_head=False) * shape.width  # The estimator
        elif stage in ("sft_merged", "merged"):
            offloaded = disk = weights
        elif stage == "rewards":
            tokens = recipe.prm.micro_batch_size * recipe.model.max_context
            device = weights + sampling(shape, 1, 0, tokens)
        elif plays_locally:
            device = weights + _playing(recipe, shape)
        if stage == "explore":
            episodes = (recipe.explore.tasks or 2000) * recipe.explore.rollouts
            disk = episodes * recipe.model.max_context * _STORED_BYTES_PER_TOKEN

        server = 0
        if n_servers:
            # vLLM takes its share of the card whatever it needs, and starts only if one episode fits in that.
            least = weights + shape.cache(recipe.model.max_context) + _GPU_OVERHEAD
            share = recipe.vllm.gpu_share
            server = int(max(share * (self.card or 0), least if least <= share * (self.card or 0) else least / share))
        ram = (n_ranks + bool(count_ranks(recipe, stage))) * _RAM_PER_PROCESS + n_servers * _RAM_PER_SERVER
        ram += self.shop * (n_ranks if plays_locally else 1) * plays
        if not self.card:
            return Need(0, ram + offloaded + device * n_ranks + server * n_servers, disk)
        # A model passes through RAM on its way to the card.
        loading = weights * n_ranks if device else 0
        return Need(max(server, device and device + _GPU_OVERHEAD), ram + max(offloaded, loading), disk)

    def fits(self, need: Need) -> bool:
        return need.gpu <= (self.card or 0) and need.ram <= self.ram

    def remedy(self, recipe: Recipe, stage: str) -> dict[str, Any] | None:
        """The mildest change of settings under which the stage fits."""
        for change in _changes(recipe, stage):
            try:
                changed = recipe.changed(change)
                if stage in TRAINERS:
                    check_trainer(changed, stage)
            except UserError:
                continue
            if self.fits(self.need(changed, stage)):
                return {key: value for key, value in change.items() if recipe.flat().get(key) != value}
        return None


def _training(recipe: Recipe, stage: str, shape: Shape, n_ranks: int) -> Training:
    settings, context = getattr(recipe, stage), recipe.model.max_context
    replies = min(recipe.rollout.max_turns * recipe.rollout.max_reply_tokens, context)
    # SFT computes every row's logits wherever any row has a reply.
    in_a_row = {"sft": min(replies * settings.micro_batch_size, context), "prm": 0, "ppo": replies}[stage]
    return Training(
        shape,
        tokens=settings.micro_batch_size * context,
        reply_tokens=settings.micro_batch_size * in_a_row,
        lora=settings.lora,
        checkpointing=recipe.model.gradient_checkpointing,
        zero_stage=settings.zero_stage,
        offload=settings.offload,
        ranks=n_ranks,
        lora_dropout=stage == "sft" and recipe.sft.lora_dropout > 0,
    )


def _playing(recipe: Recipe, shape: Shape) -> int:
    context = recipe.model.max_context
    return sampling(shape, recipe.rollout.batch_size, context, min(context, _LONGEST_PAGE))


def _changes(recipe: Recipe, stage: str) -> Iterator[dict[str, Any]]:
    """Those that change no result come first. Each line keeps the ones before it."""
    steps: list[list[dict[str, Any]]] = []
    if stage in TRAINERS:
        steps += [[{f"{stage}.micro_batch_size": 1}], [{"model.gradient_checkpointing": True}]]
    if stage not in ("sft", "prm"):
        steps.append([{"rollout.batch_size": size} for size in (8, 4, 2, 1) if size < recipe.rollout.batch_size])
    if stage in TRAINERS:
        offloads = ("none", "partial", "all") if stage == "prm" else ("none",)
        shardings = [{f"{stage}.zero_stage": zero, f"{stage}.offload": where} for zero in (2, 3) for where in offloads]
        steps.append(
            shardings + ([{"prm.lora.rank": 16, "prm.zero_stage": 3, "prm.offload": "none"}] if stage == "prm" else [])
        )
    steps.append([{"model.max_context": size} for size in (6144, 4096, 3072, 2048) if size < recipe.model.max_context])

    kept: dict[str, Any] = {}
    for alternatives in filter(None, steps):
        yield from (kept | change for change in alternatives)
        kept |= alternatives[-1]
