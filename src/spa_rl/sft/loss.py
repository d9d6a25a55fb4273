"""The language-model loss, with logits only where some row has a label: about a tenth of a real episode."""

from typing import Any

from torch import Tensor
from torch.nn.functional import cross_entropy

IGNORED = -100


def summed_reply_loss(model: Any, input_ids: Tensor, labels: Tensor) -> Tensor:
    next_labels = labels[:, 1:]
    positions = (next_labels != IGNORED).any(0).nonzero()[:, 0]
    # Rows are padded on the right, where causal attention never looks, so no mask is needed.
    logits = model(input_ids=input_ids, logits_to_keep=positions, use_cache=False).logits
    return cross_entropy(logits.flatten(0, 1).float(), next_labels[:, positions].flatten(), reduction="sum")
