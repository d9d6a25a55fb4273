"""Real episodes, replayed: the pages are the recorded ones, and each reply is sampled to its recorded length.

So every contender does the same work, whatever its model says.
"""

import copy
import random
from dataclasses import dataclass
from pathlib import Path

import torch
from transformers import AutoTokenizer, PreTrainedModel, Qwen3ForCausalLM

from spa_rl.config.training import PretrainConfig
from spa_rl.data.chat_template import Prompt
from spa_rl.data.episode import Episode, Message, read_episodes, write_episodes
from spa_rl.data.experts import read_experts
from spa_rl.data.records import read_records
from spa_rl.data.renderer import Renderer
from spa_rl.envs.webshop.dialogue import read_dialogue
from spa_rl.models.hubs import fetch_model
from spa_rl.models.loading import load_model
from spa_rl.models.tokenizer import train_tokenizer
from spa_rl.trainers.pretrain.loop import tiny_config

MODELS = {"tiny": None, "SmolLM2": "HuggingFaceTB/SmolLM2-135M-Instruct"}
CONTEXT = 16_384


@dataclass
class Workload:
    model: PreTrainedModel
    renderer: Renderer
    episodes: list[Episode]

    @classmethod
    def load(cls, folder: Path, n_episodes: int, rollouts: int = 1) -> "Workload":
        renderer = Renderer.load(folder, Prompt.saved_in(folder))
        chosen = read_episodes(folder)[: n_episodes // rollouts]
        episodes = [renderer.tokenize(episode) for episode in chosen for _ in range(rollouts)]
        renderer = copy.copy(renderer)
        renderer.stop_ids = frozenset()
        return cls(load_model(folder, torch.float32), renderer, episodes)

    def reply_length(self, number: int, turn: int) -> int:
        return len(self.episodes[number].turns[turn].reply_ids)

    def useful_flops(self) -> float:
        """Of LoRA SFT: each product forwards and for its input's gradient, causal attention, and replies' logits."""
        config = self.model.config
        in_layers = sum(weight.numel() for weight in self.model.model.layers.parameters())
        attention = 2 * config.num_hidden_layers * config.num_attention_heads * config.head_dim
        head = config.vocab_size * config.hidden_size
        return sum(
            4 * in_layers * one.n_tokens + 3 * attention * one.n_tokens**2 + 4 * head * one.n_reply_tokens
            for one in self.episodes
        )


def prepare(expert_file: Path, name: str, folder: Path) -> None:
    """A model, with the file's own rules as its preamble, and the episodes in a seeded order."""
    experts = list(read_experts(expert_file, read_dialogue))
    random.Random(0).shuffle(experts)
    rules = next(read_records(expert_file, dict))["conversations"][0]["value"]
    prompt = Prompt(preamble=[Message(role="user", content=rules), Message(role="assistant", content="OK")])
    if source := MODELS[name]:
        model, tokenizer = load_model(fetch_model(source), torch.float32), AutoTokenizer.from_pretrained(source)
    else:
        texts = [text for episode in experts for turn in episode.turns for text in (turn.observation, turn.reply)]
        tokenizer = train_tokenizer([rules, *texts], [], PretrainConfig().vocabulary)
        torch.manual_seed(0)
        model = Qwen3ForCausalLM(tiny_config(PretrainConfig(), len(tokenizer), CONTEXT))
    model.save_pretrained(folder)
    Renderer(tokenizer, prompt).save(folder)
    write_episodes(folder, experts)
