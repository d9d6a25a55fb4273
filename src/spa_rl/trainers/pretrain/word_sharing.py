"""Tokens that have a word in common share a part of their embedding, as `mug`, `mug 2` and `shelf 2` do.

To a tiny model they would otherwise be strangers, and it would have to learn each pair's kinship from the episodes.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn.utils import parametrize
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from spa_rl.runtime.ranks import DEVICE


@contextmanager
def sharing_words(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> Iterator[None]:
    """Afterwards the shared parts are added into the tied embeddings, and the model is a plain one again."""
    embeddings = model.get_input_embeddings()
    head = model.get_output_embeddings()
    words = _PlusWords([tokenizer.decode([token]).split() for token in range(len(tokenizer))], model).to(DEVICE)
    for module in (embeddings, head):
        parametrize.register_parametrization(module, "weight", words)
    yield
    parametrize.remove_parametrizations(head, "weight", leave_parametrized=False)
    parametrize.remove_parametrizations(embeddings, "weight")


class _PlusWords(torch.nn.Module):
    words: Tensor
    starts: Tensor

    def __init__(self, of_tokens: list[list[str]], model: PreTrainedModel) -> None:
        super().__init__()
        numbers: dict[str, int] = {}
        words = [numbers.setdefault(word, len(numbers)) for own in of_tokens for word in own]
        self.register_buffer("words", torch.tensor(words))
        self.register_buffer("starts", torch.tensor(list(accumulate(map(len, of_tokens[:-1]), initial=0))))
        self.vectors = torch.nn.EmbeddingBag(len(numbers), model.get_input_embeddings().embedding_dim, mode="sum")
        torch.nn.init.normal_(self.vectors.weight, std=model.config.get_text_config().initializer_range)

    def forward(self, own: Tensor) -> Tensor:
        return own + self.vectors(self.words, self.starts)
