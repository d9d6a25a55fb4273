"""The model that RL trains, through a new LoRA or in all its weights, with a value head and its reference."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate, pairwise
from pathlib import Path
from typing import NamedTuple

import torch
from peft import set_peft_model_state_dict
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import PreTrainedModel

from spa_rl.config.model import ModelConfig
from spa_rl.config.recipe import Recipe
from spa_rl.config.training import LoraConfig
from spa_rl.data.episode import Episode
from spa_rl.models.forward import reply_outputs
from spa_rl.models.heads import apply_head
from spa_rl.models.loading import (
    add_lora,
    compute_dtype,
    load_language_model,
    load_model,
    prepare_for_training,
    save_adapter,
)
from spa_rl.models.vision import vision_of
from spa_rl.models.weights import is_split
from spa_rl.models.whole_models import save_whole
from spa_rl.runtime import world
from spa_rl.runtime.ranks import DEVICE


class Origin(NamedTuple):
    folder: Path
    settings: ModelConfig


class Policy(torch.nn.Module):
    def __init__(
        self, model: PreTrainedModel, lora: LoraConfig | None, origin: Origin | None = None, train_vision: bool = False
    ) -> None:
        """Wrap a model for training. With no `lora`, all weights train, and the reference is loaded from `origin`."""
        super().__init__()
        self.language_model = model
        self.adapted = add_lora(model, lora, task_type="CAUSAL_LM") if lora else None
        if not lora:
            # A tower that is shown no images would never get a gradient.
            model.requires_grad_(train_vision and vision_of(model) is not None)
            model.get_decoder().requires_grad_(True)
            model.get_output_embeddings().requires_grad_(True)
        self._origin = origin
        # Empty until it is asked for, since a run with no KL term may never need its memory.
        self._reference: list[PreTrainedModel] = []
        self.value_head = torch.nn.Linear(model.get_output_embeddings().in_features, 1, device=DEVICE)
        for parameter in self.value_head.parameters():
            torch.nn.init.zeros_(parameter)

    def forward(self, episodes: Sequence[Episode]) -> tuple[Tensor, Tensor]:
        """A log-probability for each token of a trained reply, at its sampling temperature, and every turn's value."""
        logprobs, values, _ = self.with_entropies(episodes)
        return logprobs, values

    def with_entropies(self, episodes: Sequence[Episode]) -> tuple[Tensor, Tensor, Callable[[int], Tensor]]:
        """Run `forward`, and also return a function that gives the entropy at every n-th of those tokens."""
        logprobs, hidden, entropies = reply_outputs(self.language_model, episodes)
        starts, trained = _places(episodes)
        # Detached, so that fitting values cannot disturb the policy.
        values = apply_head(self.value_head, hidden.detach()[starts[:-1]])[:, 0]
        return logprobs[trained], values, lambda stride: entropies(trained[::stride])

    @contextmanager
    def reference(self) -> Iterator[PreTrainedModel]:
        """The model as it was before training."""
        if self.adapted:
            with self.adapted.disable_adapter():
                yield self.language_model
            return
        if not self._reference:
            assert self._origin
            self._reference.append(load_language_model(*self._origin).requires_grad_(False))
        yield self._reference[0]

    @torch.no_grad()
    def reference_logprobs(self, episodes: Sequence[Episode]) -> Tensor:
        with self.reference() as model:
            return reply_outputs(model, episodes).logprobs[_places(episodes)[1]]

    def frozen_weights(self) -> list[tuple[str, torch.nn.Parameter]]:
        """The unsplit weights that may leave the GPU while a server has it, under their names in the model's folder.

        Where all weights train, a frozen vision tower stays, because each version of the model is saved whole.
        """
        return [
            (name.replace(".base_layer.", "."), weight)
            for model in ([self.language_model] if self.adapted else self._reference)
            for name, weight in model.named_parameters()
            if not weight.requires_grad and not is_split(weight)
        ]

    def save_weights(self, folder: Path) -> None:
        """An adapter, or a whole model in the precision that it is run in. Every rank calls it."""
        if self.adapted:
            save_adapter(self.adapted, folder)
        else:
            dtype = compute_dtype(self._origin.settings) if self._origin else self.language_model.dtype
            save_whole(self.language_model, folder, dtype)

    def load_weights(self, folder: Path) -> None:
        """Take the weights that `save_weights` wrote for another copy of this policy."""
        if self.adapted:
            set_peft_model_state_dict(self.adapted, load_file(folder / "adapter_model.safetensors"))
        else:
            stored = load_model(folder, self.language_model.dtype, device=torch.device("cpu"))
            self.language_model.load_state_dict(stored.state_dict())

    def save(self, folder: Path) -> None:
        self.save_weights(folder)
        if world.IS_MAIN:
            # Beside a whole model, vLLM would read it as more of that model's weights.
            home = folder if self.adapted else folder / "critic"
            home.mkdir(exist_ok=True)
            save_file(self.value_head.state_dict(), home / "value_head.safetensors")


def load_policy(folder: Path, recipe: Recipe) -> Policy:
    # bf16 rounds a small update away. DeepSpeed keeps an fp32 copy for that; without it, the model must be one.
    exact = recipe.ppo.full_weights and not recipe.ppo.zero_stage
    model = load_language_model(
        folder, recipe.model.model_copy(update={"precision": "fp32"}) if exact else recipe.model
    )
    prepare_for_training(model, recipe.model)
    return Policy(model, recipe.ppo.policy_lora, Origin(folder, recipe.model), recipe.ppo.train_vision)


def _places(episodes: Sequence[Episode]) -> tuple[list[int], list[int]]:
    """Return the turns' boundaries among all the reply tokens, and the positions of the trained tokens."""
    turns = [turn for episode in episodes for turn in episode.turns]
    starts = list(accumulate((len(turn.reply_ids) for turn in turns), initial=0))
    spans = zip(turns, pairwise(starts), strict=True)
    return starts, [at for turn, span in spans if turn.trained for at in range(*span)]
