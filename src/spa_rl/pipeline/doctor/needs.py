"""Planning each stage's peak of GPU memory, RAM and disk, and finding a setting that would make the stage fit."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import PretrainedConfig, Qwen3Config, Qwen3MoeConfig

from spa_rl.config.recipe import Recipe
from spa_rl.config.training import LoraConfig
from spa_rl.models.checks import read_config
from spa_rl.models.loading import compute_dtype
from spa_rl.models.merging import FILE_BYTES
from spa_rl.models.shape import Shape
from spa_rl.models.vision import FAMILIES, model_class
from spa_rl.pipeline.doctor.memory import (
    FP32,
    GIB,
    QWEN3_4B,
    QWEN3_8B,
    QWEN3_30B_A3B,
    QWEN3_32B,
    Training,
    asleep,
    sampling,
)
from spa_rl.pipeline.doctor.workload import tokens_read_together
from spa_rl.pipeline.layout import TRAINERS, check_servers, check_trainer, count_ranks
from spa_rl.pipeline.plan import plan
from spa_rl.rollout.placement import (
    SAMPLING_STAGES,
    count_servers,
    devices_of_samplers,
    nodes_with_samplers,
    ppo_uses_servers,
    samples_in_process,
    shares_devices,
)
from spa_rl.runtime.cores import total_ram
from spa_rl.runtime.errors import UserError
from spa_rl.runtime.gpu_specs import find_gpus
from spa_rl.trainers.pretrain.loop import tiny_config

STAGES = ("sft", "sft_merged", "eval_baseline", "explore", "prm", "rewards", "ppo", "merged", "eval")
_MERGING = ("sft_merged", "merged")
_KNOWN_MODELS = {"Qwen3-4B": QWEN3_4B, "Qwen3-8B": QWEN3_8B, "Qwen3-32B": QWEN3_32B, "Qwen3-30B-A3B": QWEN3_30B_A3B}

# Allowances, not measurements: CUDA's context, NCCL and fragmentation; Python with its libraries and episodes.
GPU_OVERHEAD = 2 * GIB
# What a process leaves on a GPU while another has its turn there.
_IDLE_CONTEXT = GIB
_RAM_PER_PROCESS = 3 * GIB // 2
_RAM_PER_SERVER = 6 * GIB
_LONGEST_PAGE = 1024
_USUAL_TASKS = 2000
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

    def shape(self, recipe: Recipe) -> Shape:
        return Shape.of(self.config, compute_dtype(recipe.model, on_gpu=bool(self.card)).itemsize)

    def need(self, recipe: Recipe, stage: str, node: int = 0) -> Need:
        """Plan one node, with every episode as long as the recipe allows."""
        shape = self.shape(recipe)
        hardware = recipe.hardware
        trains = node < hardware.training_nodes
        sampling_nodes = nodes_with_samplers(recipe, stage)
        n_started = count_ranks(recipe, stage) // hardware.training_nodes if trains else 0
        n_ranks = max(n_started, 1)
        device, host = _rank_memory(recipe, stage, shape, n_ranks) if trains else (0, 0)
        n_servers = count_servers(recipe, stage) if node in (sampling_nodes or [0]) else 0
        server = self._server_memory(recipe, shape) if n_servers else 0
        n_server_processes = n_servers * recipe.vllm.tensor_parallel
        n_samplers = len(devices_of_samplers(recipe, stage)) if node in sampling_nodes else 0
        if n_samplers and samples_in_process(recipe):
            device += shape.weights() + _playing(recipe, shape)
            n_ranks = n_samplers

        if trains and stage == "ppo":
            teacher = _teachers_weights(recipe, shape.width)
            device += teacher
            server += teacher * shares_devices(recipe)

        ram = (n_started + n_samplers + 1) * _RAM_PER_PROCESS + n_server_processes * _RAM_PER_SERVER
        disk = _disk(recipe, stage, shape) if node == 0 else 0
        if not self.card:
            return Need(0, ram + host + device * n_ranks + server * n_server_processes, disk)
        if not device:
            return Need(server, ram + host, disk)
        if stage == "ppo" and shares_devices(recipe):
            server += training_of(recipe, stage, shape).resident + _IDLE_CONTEXT
            device += _IDLE_CONTEXT
            host += n_servers * asleep(shape)
        # A model passes through RAM on its way to the card. In shards, only rank 0 reads it.
        in_shards = trains and stage in TRAINERS and training_of(recipe, stage, shape).loads_in_shards
        passing = shape.weights() * (1 if in_shards else n_ranks)
        return Need(max(server, device + GPU_OVERHEAD), ram + max(host, passing), disk)

    def _server_memory(self, recipe: Recipe, shape: Shape) -> int:
        """vLLM takes its share of the card whatever it needs, and starts only if one episode fits in that."""
        least = (shape.weights() + shape.cache(recipe.model.max_context)) // recipe.vllm.tensor_parallel + GPU_OVERHEAD
        share = recipe.vllm.gpu_share
        return int(share * self.card if self.card and least <= share * self.card else least / share)

    def fits(self, need: Need) -> bool:
        return need.gpu <= (self.card or 0) and need.ram <= self.ram

    def remedy(self, recipe: Recipe, stage: str, node: int = 0) -> dict[str, Any] | None:
        """The mildest change of settings under which the stage fits."""
        for change in _changes(recipe, stage):
            try:
                changed = recipe.changed(change)
                check_servers(changed)
                if stage in TRAINERS:
                    check_trainer(changed, stage)
            except UserError:
                continue
            if self.fits(self.need(changed, stage, node)):
                return {key: value for key, value in change.items() if recipe.flat().get(key) != value}
        return None


def planner_for(recipe: Recipe) -> Planner | None:
    """Make a planner for this machine's cards or, if it has none, for the machine that the recipe describes."""
    hardware = recipe.hardware
    gpus = find_gpus()[: hardware.devices]
    card = min((gpu.memory for gpu in gpus), default=None)
    ram = total_ram()
    if not gpus and hardware.gpu_gib:
        card = int(hardware.gpu_gib * GIB)
        ram = int(hardware.ram_gib * GIB) if hardware.ram_gib else ram
    config = _config(recipe)
    described = Shape.describes(config) and recipe.model.part("family").build()(config)
    return Planner(config, card, ram) if described or config.model_type in FAMILIES else None


def _config(recipe: Recipe) -> PretrainedConfig:
    name = recipe.model.name
    if not name:
        return tiny_config(
            recipe.pretrain, recipe.pretrain.vocabulary + recipe.pretrain.passages, recipe.model.max_context
        )
    known = _KNOWN_MODELS.get(Path(name).name)
    if not known or Path(name).is_dir():
        return read_config(name)
    return Qwen3MoeConfig(**known) if "num_experts" in known else Qwen3Config(**known)


def planned_stages(recipe: Recipe) -> list[str]:
    return [stage.name for stage in plan(recipe) if stage.name in STAGES]


def _plays_locally(recipe: Recipe, stage: str) -> bool:
    """Whether the ranks, or the command's own process, sample with the local engine."""
    if nodes_with_samplers(recipe, stage):
        return False
    return not ppo_uses_servers(recipe) if stage == "ppo" else stage in SAMPLING_STAGES and samples_in_process(recipe)


def _rank_memory(recipe: Recipe, stage: str, shape: Shape, n_ranks: int) -> tuple[int, int]:
    """Tensors on each rank's device, and in RAM for all ranks together."""
    if stage in _MERGING:
        # One file's tensors, and the largest tensor in fp32. A model that trained whole is copied whole.
        is_whole = stage == "merged" and recipe.ppo.full_weights
        return 0, shape.weights() if is_whole else min(shape.weights(), FILE_BYTES + 3 * shape.embedding * FP32)
    if stage == "rewards":
        return shape.weights() + sampling(shape, 1, 0, max(recipe.prm.micro_batch_tokens, recipe.model.max_context)), 0
    if stage not in TRAINERS:
        return (shape.weights() + _playing(recipe, shape) if _plays_locally(recipe, stage) else 0), 0
    training = training_of(recipe, stage, shape)
    estimator = shape.weights(lm_head=False)
    device = training.device
    host = training.host * n_ranks
    if stage == "prm":
        host += estimator  # It is saved through RAM, as is a checkpoint, by one rank at a time.
    if stage == "ppo" and recipe.ppo.full_weights:
        host += shape.weights()  # It is saved through RAM.
        device += bool(recipe.ppo.kl_weight) * shape.weights()  # The reference.
        if recipe.ppo.staleness and _plays_locally(recipe, stage):
            device += 2 * training.weights  # The twin that samples, and the version that waits for it.
    if _plays_locally(recipe, stage):
        device += max(_playing(recipe, shape) - (0 if recipe.ppo.staleness else training.passes), 0)
    if stage == "ppo" and recipe.ppo.live_rounds and recipe.rewards.part("credit").says("holds_a_model"):
        # Its passes take turns with the policy's. Its LoRA has weights, gradients and Adam's two moments.
        device += (
            estimator + bool(recipe.ppo.estimator_learning_rate) * shape.lora_parameters(recipe.ppo.lora) * 4 * FP32
        )
    return device, host


def _teachers_weights(recipe: Recipe, width: int) -> int:
    """Return the bytes of a distillation teacher, which each rank keeps whole on its GPU."""
    name = recipe.teacher.model
    if not name or name == "self" or recipe.teacher.is_server:
        return 0
    config = _config(recipe.changed({"model.name": name}))
    with torch.device("meta"):
        return int(model_class(config).from_config(config).num_parameters()) * width


def _disk(recipe: Recipe, stage: str, shape: Shape) -> int:
    if stage in _MERGING:
        return shape.weights()
    if stage in TRAINERS:
        training = training_of(recipe, stage, shape)
        # Twice over, while a new one replaces the last.
        checkpoints = bool(getattr(recipe, stage).checkpoint_minutes) * 2 * checkpoint_size(training)
        result = training.trained * (FP32 if training.lora else shape.width)
        if stage == "prm":
            return shape.weights(lm_head=False) + checkpoints
        if stage == "ppo":
            # It always ends with a checkpoint and a copy of that. Each holds the last and the best policy too.
            return 2 * checkpoint_size(training) + 6 * result
        return result + checkpoints
    episodes = (recipe.explore.tasks or _USUAL_TASKS) * recipe.explore.rollouts if stage == "explore" else 0
    return episodes * recipe.model.max_context * _STORED_BYTES_PER_TOKEN


def checkpoint_size(training: Training) -> int:
    """Weights, exact and narrow, and Adam's two moments."""
    return training.trained * (3 * FP32 + training.shape.width)


def lora_of(recipe: Recipe, stage: str) -> LoraConfig | None:
    return recipe.ppo.policy_lora if stage == "ppo" else getattr(recipe, stage).lora


def training_of(recipe: Recipe, stage: str, shape: Shape) -> Training:
    settings = getattr(recipe, stage)
    tokens = max(settings.micro_batch_tokens, tokens_read_together(recipe, stage))
    return Training(
        shape,
        tokens=tokens,
        with_logits=stage != "prm",
        lora=lora_of(recipe, stage),
        checkpointing=recipe.model.gradient_checkpointing,
        zero_stage=settings.zero_stage,
        offload=settings.offload,
        ranks=max(count_ranks(recipe, stage), 1),
        lora_dropout=stage == "sft" and recipe.sft.lora_dropout > 0,
        replies=int(
            tokens * min(recipe.rollout.max_turns * recipe.rollout.max_reply_tokens / recipe.model.max_context, 1)
        ),
    )


def _playing(recipe: Recipe, shape: Shape) -> int:
    context = recipe.model.max_context
    return sampling(shape, recipe.rollout.batch_size, context, min(context, _LONGEST_PAGE))


def _changes(recipe: Recipe, stage: str) -> Iterator[dict[str, Any]]:
    """Yield changes that save memory, first those that change no result. Each change includes the ones before it."""
    steps: list[list[dict[str, Any]]] = []
    if stage in TRAINERS:
        tokens = min(getattr(recipe, stage).micro_batch_tokens, recipe.model.max_context)
        steps += [[{f"{stage}.micro_batch_tokens": tokens}], [{"model.gradient_checkpointing": True}]]
    if _plays_locally(recipe, stage):
        steps.append([{"rollout.batch_size": size} for size in (8, 4, 2, 1) if size < recipe.rollout.batch_size])
    if stage in TRAINERS:
        offloads = ("none", "partial", "all") if stage == "prm" or not lora_of(recipe, stage) else ("none",)
        shardings = [{f"{stage}.zero_stage": zero, f"{stage}.offload": where} for zero in (2, 3) for where in offloads]
        adapters = [{"prm.lora.rank": 16, "prm.zero_stage": zero, "prm.offload": "none"} for zero in (0, 3)]
        steps.append(shardings + (adapters if stage == "prm" else []))
    if count_servers(recipe, stage):
        widths = [width for width in (2, 4, 8) if recipe.vllm.tensor_parallel < width <= recipe.hardware.devices]
        steps.append([{"vllm.tensor_parallel": width} for width in widths if not recipe.hardware.devices % width])
    lengths = ("model.max_context", *[f"{stage}.micro_batch_tokens"] * (stage in TRAINERS))
    now = recipe.flat()
    shorter = (size for size in (6144, 4096, 3072, 2048) if size < recipe.model.max_context)
    steps.append([{key: min(size, now[key]) for key in lengths} for size in shorter])

    # Each is tried with each way of making room for a server on the same GPU.
    rooms: list[dict[str, Any]] = [{}]
    if stage == "ppo" and shares_devices(recipe):
        rooms += [{"vllm.gpu_share": share / 10} for share in range(8, 1, -1) if share / 10 < recipe.vllm.gpu_share]
        rooms.append({"vllm.share_devices": False, "vllm.ppo_servers": max(recipe.hardware.devices // 2, 1)})
    kept: dict[str, Any] = {}
    for alternatives in filter(None, steps):
        yield from (kept | change | room for change in alternatives for room in rooms)
        kept |= alternatives[-1]
