"""Whether a server computes the model as we do. Its name for the model does not tell."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Self

import torch
from accelerate import cpu_offload
from torch import Tensor
from transformers import AutoTokenizer

from spa_rl.config.recipe import Recipe
from spa_rl.models.loading import compute_dtype, load_model
from spa_rl.models.vision import family_of
from spa_rl.rollout.engine import Completion, Request
from spa_rl.runtime.errors import UserError
from spa_rl.runtime.ranks import DEVICE

# Long enough for wrong positions to show.
_TOKENS = 384
_PLACES = 24
_PLACES_FOR_TEMPERATURE = 4
_HOT = 2.0
# In nats, for the mean. bf16 rounds a logit above 16 by up to 0.06.
_FP32_TOLERANCE = 0.01
_BF16_TOLERANCE = 0.2
# They come in a random order. In a text that is easy to continue, even a misread model is nearly right.
_WORDS = "the a of and to in she he it was had not with for on river house morning letter small old went said found"

# Requests in, and the server's own tokens and log-probabilities out.
Ask = Callable[[list[Request]], list[Completion]]


@dataclass(frozen=True)
class Probe:
    """Prefixes of one text, with our logits for the token after each prefix."""

    prompts: list[list[int]]
    logits: Tensor
    tolerance: float

    @classmethod
    @torch.no_grad()
    def of(cls, folder: Path, recipe: Recipe) -> Self:
        text = " ".join(random.Random(0).choices(_WORDS.split(), k=_TOKENS))
        tokens = AutoTokenizer.from_pretrained(folder).encode(text)[: min(_TOKENS, recipe.model.max_context - 1)]
        ends = torch.linspace(len(tokens) / 2, len(tokens), _PLACES).ceil().long()
        model = load_model(folder, compute_dtype(recipe.model), device=torch.device("cpu"))
        # A layer at a time, since a trainer may hold the GPU. Somebody else's server may have filled it.
        device = torch.device("cpu") if recipe.vllm.urls else DEVICE
        cpu_offload(model, device, preload_module_classes=list(model._no_split_modules or ()))
        row = torch.tensor([tokens], device=device)
        # SmolVLM would move its embeddings to the device of its weights, which are on none.
        inputs = {"inputs_embeds": model.get_input_embeddings()(row)} if family_of(folder) else {"input_ids": row}
        logits = model(**inputs, use_cache=False).logits[0].cpu()[ends - 1].float()
        torch.cuda.empty_cache()
        usual = _FP32_TOLERANCE if recipe.model.precision == "fp32" else _BF16_TOLERANCE
        return cls([tokens[:end] for end in ends.tolist()], logits, recipe.vllm.tolerance or usual)

    def require_agreement(self, ask: Ask, url: str) -> float:
        gap = self._gap(self._sample(ask, _PLACES, 1.0), 1.0)
        if not gap <= self.tolerance:
            raise UserError(
                f"{url} does not compute the model as we do: its log-probabilities differ from ours by {gap:.2g} on "
                f"average, and {self.tolerance:g} is allowed. It may hold other weights, or read config.json otherwise "
                "(transformers 4 needs rope_theta there). Start it afresh on this folder, in the recipe's precision. "
                "If it is quantised on purpose, raise vllm.tolerance."
            )
        return gap

    def finds_temperature_applied(self, ask: Ask) -> bool:
        """Whether the log-probabilities come after the temperature. By default they come before it."""
        drawn = self._sample(ask, _PLACES_FOR_TEMPERATURE, _HOT)
        return self._gap(drawn, _HOT) < self._gap(drawn, 1.0)

    def _sample(self, ask: Ask, count: int, temperature: float) -> list[Completion]:
        prompts = enumerate(self.prompts[:count])
        return ask([Request(seed, prompt, 1, frozenset(), temperature, seed) for seed, prompt in prompts])

    def _gap(self, drawn: list[Completion], temperature: float) -> float:
        ours = (self.logits / temperature).log_softmax(-1)
        if any(one.token_ids[0] >= ours.shape[1] for one in drawn):
            return float("inf")
        return fmean(abs(ours[at, one.token_ids[0]].item() - one.logprobs[0]) for at, one in enumerate(drawn))
