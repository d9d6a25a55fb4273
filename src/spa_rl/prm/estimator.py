"""The policy's backbone with a scalar head, read at each reply's last token."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor
from transformers import AutoModelForTokenClassification, PreTrainedModel

from spa_rl.episode import Episode
from spa_rl.training.batches import Batch, apply_head
from spa_rl.training.models import load_model


def new_estimator(policy_folder: Path, all_weights_train: bool) -> PreTrainedModel:
    model = load_model(policy_folder, AutoModelForTokenClassification, all_weights_train, num_labels=1)
    # A random head would start with large errors, and undo what the backbone knows.
    for parameter in model.score.parameters():
        torch.nn.init.zeros_(parameter)
    model.score.float()
    return model


def load_estimator(folder: Path) -> PreTrainedModel:
    return load_model(folder, AutoModelForTokenClassification)


def progress(model: PreTrainedModel, episodes: Sequence[Episode]) -> Sequence[Tensor]:
    """For each episode, what each of its turns added to the final reward."""
    batch = Batch.of(episodes)
    return apply_head(model.score, batch.hidden_states(model)[batch.reply_ends])[:, 0].split(batch.turns_per_episode)
