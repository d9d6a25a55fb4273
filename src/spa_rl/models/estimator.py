"""The policy's backbone with a scalar head."""

from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor
from transformers import MODEL_MAPPING, PretrainedConfig, PreTrainedModel
from transformers.modeling_layers import GenericForTokenClassification

from spa_rl.data.episode import Episode, rows_of
from spa_rl.models.forward import hidden_states
from spa_rl.models.heads import apply_head
from spa_rl.models.loading import load_config, load_model
from spa_rl.runtime.errors import UserError
from spa_rl.runtime.ranks import DEVICE


def estimator_is_blind() -> UserError:
    return UserError(
        "The tasks have images, and an estimator reads only text. "
        "Choose a method with no estimator, such as algorithm=gigpo or rewards.credit=graph_value."
    )


def new_estimator(policy_folder: Path, dtype: torch.dtype) -> PreTrainedModel:
    """Make an estimator from the part of the policy that reads text."""
    policy = load_model(policy_folder, dtype, device=torch.device("cpu"))
    backbone_class = MODEL_MAPPING[type(policy.config.get_text_config())]
    backbone = next(module for module in policy.modules() if isinstance(module, backbone_class))
    backbone.config.num_labels = 1
    with torch.device("meta"):
        model = _estimator_class(backbone.config)(backbone.config)
    model.model = backbone
    # A random head would start with large errors, and undo what the backbone knows.
    for parameter in model.score.to_empty(device="cpu").parameters():
        torch.nn.init.zeros_(parameter)
    return model.to(DEVICE).eval()


def load_estimator(folder: Path, dtype: torch.dtype) -> PreTrainedModel:
    config = load_config(folder)
    kind = _estimator_class(config)
    if config.architectures != [kind.__name__]:
        raise UserError(f"{folder} is a {config.architectures}, and has no trained head. Name an estimator.")
    model = load_model(folder, dtype, kind, config=config)
    model.score.float()
    return model


def _estimator_class(config: PretrainedConfig) -> type[PreTrainedModel]:
    """Made as transformers makes its own token classifiers, which many families lack."""
    family = next(base for base in MODEL_MAPPING[type(config)].__mro__ if base.__name__.endswith("PreTrainedModel"))
    name = family.__name__.replace("PreTrainedModel", "ForTokenClassification")
    # transformers reads the source of a class's module to learn what it supports.
    return type(name, (GenericForTokenClassification, family), {"__module__": family.__module__})


def turn_progress(model: PreTrainedModel, episodes: Sequence[Episode]) -> Sequence[Tensor]:
    """Predict what each turn of each episode added to the final reward."""
    return _read_at(model, episodes, lambda reply: reply.stop - 1)


def prefix_values(model: PreTrainedModel, episodes: Sequence[Episode]) -> Sequence[Tensor]:
    """Predict the outcome just before each reply of each episode."""
    return _read_at(model, episodes, lambda reply: reply.start - 1)


def _read_at(model: PreTrainedModel, episodes: Sequence[Episode], place: Callable[[range], int]) -> Sequence[Tensor]:
    """`place` is given the span of a reply in its row, and returns the position at which the head is read."""
    if any(episode.images for episode in episodes):
        raise estimator_is_blind()
    rows = rows_of(episodes)
    places = [[place(span) for span in row.reply_spans] for row in rows]
    hidden = hidden_states(model, [row.token_ids for row in rows], places)
    return apply_head(model.score, hidden)[:, 0].split([len(episode.turns) for episode in episodes])


def squared_error(model: PreTrainedModel, episodes: Sequence[Episode], prefix_weight: float = 0.0) -> Tensor:
    """Return the error of the summed credit.

    With `prefix_weight`, the sum after each turn must also predict the outcome, so credit cannot wait for the end.
    """
    errors = [
        (turns.cumsum(0) - (episode.outcome or 0.0)).square()
        for episode, turns in zip(episodes, turn_progress(model, episodes), strict=True)
    ]
    return torch.stack([error[-1] + prefix_weight * error.mean() for error in errors]).sum()
