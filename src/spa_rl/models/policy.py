"""The SFT model with a new LoRA and a value head. With the adapter off, it is the reference."""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from pathlib import Path

import torch
from peft import get_peft_model
from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedModel

from spa_rl.config.training import LoraConfig
from spa_rl.data.episode import Episode
from spa_rl.models.forward import reply_outputs
from spa_rl.models.heads import apply_head
from spa_rl.models.loading import lora_config, save_adapter
from spa_rl.runtime import world
from spa_rl.runtime.ranks import DEVICE


class Policy(torch.nn.Module):
    def __init__(self, model: PreTrainedModel, lora: LoraConfig) -> None:
        super().__init__()
        self.adapted = get_peft_model(model, lora_config(model, lora, task_type="CAUSAL_LM"))
        self.value_head = torch.nn.Linear(model.get_output_embeddings().in_features, 1, device=DEVICE)
        for parameter in self.value_head.parameters():
            torch.nn.init.zeros_(parameter)

    @property
    def language_model(self) -> PreTrainedModel:
        return self.adapted.get_base_model()

    def forward(self, episodes: Sequence[Episode]) -> tuple[Tensor, Tensor]:
        """A log-probability for each token of a trained reply, at its sampling temperature, and every turn's value."""
        logprobs, values, _ = self.with_entropies(episodes)
        return logprobs, values

    def with_entropies(self, episodes: Sequence[Episode]) -> tuple[Tensor, Tensor, Callable[[int], Tensor]]:
        """As `forward`, with a function that gives the entropy at every so many of those tokens."""
        logprobs, hidden, entropies = reply_outputs(self.language_model, episodes)
        turns = [turn for episode in episodes for turn in episode.turns]
        starts = list(accumulate((len(turn.reply_ids) for turn in turns), initial=0))
        trained = [
            at for turn, span in zip(turns, pairwise(starts), strict=True) if turn.trained for at in range(*span)
        ]
        # Detached, so that fitting values cannot disturb the policy.
        values = apply_head(self.value_head, hidden.detach()[starts[:-1]])[:, 0]
        return logprobs[trained], values, lambda stride: entropies(trained[::stride])

    @torch.no_grad()
    def reference_logprobs(self, episodes: Sequence[Episode]) -> Tensor:
        with self.adapted.disable_adapter():
            return self(episodes)[0]

    def save(self, folder: Path) -> None:
        save_adapter(self.adapted, folder)
        if world.IS_MAIN:
            save_file(self.value_head.state_dict(), folder / "value_head.safetensors")
