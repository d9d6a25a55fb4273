"""DeepSpeed on one rank: each kind of sharding and offload, stopped and resumed, against the plain optimizer."""

import json
import tempfile
from itertools import product
from pathlib import Path

import torch
from gpu import ON_GPU, SHAPES, random_episodes
from torch import Tensor
from transformers import PreTrainedModel, Qwen3Config, Qwen3ForCausalLM

from spa_rl.config.model import ModelConfig
from spa_rl.config.training import LoraConfig, PrmConfig
from spa_rl.data.episode import Episode
from spa_rl.models.forward import trained_logprobs
from spa_rl.models.loading import add_lora, compute_dtype, prepare_for_training
from spa_rl.optim.optimizer import Optimizer
from spa_rl.runtime import ranks

# On a GPU the model is large enough for the offloaded weights to travel in many chunks, on several streams.
TINY = {"num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": 128, "vocab_size": 500}
CONFIG = Qwen3Config(**SHAPES["small"] | ({} if ON_GPU else TINY))
SHARDINGS = list(product((2, 3), ("none", "partial", "all")))
UPDATES_BEFORE_AND_AFTER_THE_STOP = 2
TOLERANCE = {"fp32": 0.002, "bf16": 0.05}


def new_trainer(precision: str, lora: bool, zero_stage: int, offload: str) -> tuple[PreTrainedModel, Optimizer]:
    settings = ModelConfig(precision=precision, gradient_checkpointing=True)
    torch.manual_seed(0)
    model = Qwen3ForCausalLM(CONFIG).to(ranks.DEVICE, compute_dtype(settings))
    if not lora and not zero_stage:
        model.float()  # As in a run: without DeepSpeed's own fp32 copy, the weights that train are kept in fp32.
    prepare_for_training(model, settings)
    if lora:
        add_lora(model, LoraConfig())
    training = PrmConfig(learning_rate=1e-3, zero_stage=zero_stage, offload=offload)
    return model, Optimizer(model, training, total_steps=100)


def train(model: PreTrainedModel, optimizer: Optimizer, episodes: list[Episode]) -> None:
    for _ in range(UPDATES_BEFORE_AND_AFTER_THE_STOP):
        optimizer.step(episodes, lambda episode: {"loss": -trained_logprobs(model, model, [episode]).mean()})


def logprobs(model: PreTrainedModel, optimizer: Optimizer, episodes: list[Episode]) -> Tensor:
    return torch.cat(optimizer.read(lambda episode: trained_logprobs(model, model, [episode]), episodes))


def change_in_logprobs(episodes: list[Episode], *trainer_settings: object) -> Tensor:
    """What four updates do to the log-probabilities. A new trainer resumes from a checkpoint halfway."""
    model, optimizer = new_trainer(*trainer_settings)
    before = logprobs(model, optimizer, episodes)
    train(model, optimizer, episodes)
    with tempfile.TemporaryDirectory() as folder:
        optimizer.save(Path(folder))
        model, optimizer = new_trainer(*trainer_settings)
        optimizer.load(Path(folder))
    train(model, optimizer, episodes)
    return logprobs(model, optimizer, episodes) - before


def main() -> None:
    episodes = random_episodes(CONFIG, 512)
    for precision, lora in product(TOLERANCE, (False, True)):
        expected = change_in_logprobs(episodes, precision, lora, 0, "none")
        for zero_stage, offload in SHARDINGS:
            line = {"precision": precision, "lora": lora, "zero_stage": zero_stage, "offload": offload}
            found = change_in_logprobs(episodes, precision, lora, zero_stage, offload)
            line["difference"] = float((found - expected).norm() / expected.norm())
            if not line["difference"] <= TOLERANCE[precision]:
                line["error"] = "it trains otherwise than the plain optimizer"
            print(json.dumps(line))
    ranks.leave()


if __name__ == "__main__":
    main()
