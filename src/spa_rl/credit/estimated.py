"""The base of credit methods that use an estimator, which is the baseline with a scalar head."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial
from itertools import chain
from pathlib import Path

import torch
from torch import Tensor
from transformers import PreTrainedModel, set_seed

from spa_rl.config.training import PrmConfig
from spa_rl.credit.context import CreditContext
from spa_rl.data.episode import Episode
from spa_rl.models.batches import count_batches, micro_batches, plan_passes, shuffled_batches
from spa_rl.models.estimator import load_estimator, new_estimator
from spa_rl.models.family import choose_path
from spa_rl.models.loading import add_lora, compute_dtype, prepare_for_training, save_through_ram
from spa_rl.models.merging import folded
from spa_rl.models.weights import whole_weights
from spa_rl.optim.checkpoints import train_in_steps
from spa_rl.optim.optimizer import Optimizer
from spa_rl.runtime import ranks
from spa_rl.runtime.console import track, warn
from spa_rl.runtime.log import Metrics


class EstimatedCredit(ABC):
    # For the memory plan.
    holds_a_model = True
    # An estimator reads each episode alone, so an audit need not show it the rest of the group.
    needs_groups = False

    @abstractmethod
    def credit(self, model: PreTrainedModel, episodes: Sequence[Episode]) -> Sequence[Tensor]:
        """Return a number for each turn of each episode."""

    @abstractmethod
    def loss(self, model: PreTrainedModel, episodes: Sequence[Episode], settings: PrmConfig) -> Tensor:
        """Summed over the episodes."""

    @abstractmethod
    def errors(self, episodes: Sequence[Episode], credits: Sequence[Sequence[float]]) -> Metrics:
        """Return the `regression_errors` of the estimator's predictions, computed from the credit that it gave."""

    def fit(self, episodes: Sequence[Episode], context: CreditContext) -> Metrics:
        recipe = context.recipe
        settings = recipe.prm
        set_seed(recipe.seed_for("prm"))
        # bf16 rounds a small update away. DeepSpeed keeps an fp32 copy for that; without it, the model must be one.
        exact = settings.lora is None and not settings.zero_stage
        model = new_estimator(context.model, torch.float32 if exact else compute_dtype(recipe.model))
        choose_path(model, recipe.model)
        prepare_for_training(model, recipe.model)
        adapted = settings.lora and add_lora(model, settings.lora)
        model.score.requires_grad_(True)

        steps = count_batches(len(episodes), settings.batch_size, settings.epochs)
        optimizer = Optimizer(model, settings, steps)
        batches = track(
            shuffled_batches(episodes, settings.batch_size, settings.epochs, context.rng), "estimator", steps
        )
        update = partial(self._train_step, model, optimizer, settings)
        train_in_steps(optimizer, context.folder, settings.checkpoint_minutes, batches, update)

        held_out = micro_batches(model, context.held_out, settings.micro_batch_tokens)
        read = optimizer.read(lambda batch: [own.tolist() for own in self.credit(model, batch)], held_out, "validating")
        errors = self.errors(list(chain(*held_out)), list(chain(*read)))
        if errors["r2"] is None or errors["r2"] <= 0:
            warn(
                "On held-out tasks, the estimator predicts no better than a constant. "
                "Raise explore.tasks or prm.epochs."
            )

        with whole_weights(model.parameters()):
            if context.is_main:
                save_through_ram(folded(adapted) if adapted else model, context.folder)
        return errors | optimizer.summary

    def setup(self, context: CreditContext) -> None:
        recipe = context.recipe
        self._model = load_estimator(context.folder, compute_dtype(recipe.model))
        choose_path(self._model, recipe.model)
        self._optimizer = None
        rate = recipe.ppo.estimator_learning_rate
        if context.online and rate:
            # A LoRA and the head, because a second model's whole optimizer does not fit beside the policy.
            prepare_for_training(self._model, recipe.model)
            add_lora(self._model, recipe.ppo.lora)
            self._model.score.requires_grad_(True)
            steady = {"schedule": "constant_with_warmup", "warmup_steps": 1, "zero_stage": 0, "learning_rate": rate}
            self._optimizer = Optimizer(self._model, recipe.prm.model_copy(update=steady), total_steps=1)

    @torch.no_grad()
    def __call__(self, episodes: Sequence[Episode], context: CreditContext) -> list[list[float]]:
        def read(numbers: list[int]) -> dict[int, list[float]]:
            estimates = self.credit(self._model, [episodes[number] for number in numbers])
            return {number: turns.tolist() for number, turns in zip(numbers, estimates, strict=True)}

        passes = plan_passes(self._model, episodes, context.recipe.prm.micro_batch_tokens)
        by_number: dict[int, list[float]] = {}
        for estimates in ranks.map_gather(read, passes, None if context.online else "scoring"):
            by_number |= estimates
        return [by_number[number] for number in range(len(episodes))]

    def update(self, episodes: Sequence[Episode], context: CreditContext) -> Metrics:
        settings = context.recipe.prm
        errors = self.errors(episodes, [[turn.credit or 0.0 for turn in episode.turns] for episode in episodes])
        if self._optimizer:
            for batch in shuffled_batches(episodes, settings.batch_size, 1, context.rng):
                self._train_step(self._model, self._optimizer, settings, batch)
        return {"estimator_r2": errors["r2"], "estimator_mae": errors["mae"]}

    def save(self, folder: Path) -> None:
        if self._optimizer:
            self._optimizer.save(folder)

    def load(self, folder: Path) -> None:
        if self._optimizer:
            self._optimizer.load(folder)

    def _train_step(
        self, model: PreTrainedModel, optimizer: Optimizer, settings: PrmConfig, batch: Sequence[Episode]
    ) -> dict[str, float]:
        return optimizer.step(
            micro_batches(model, batch, settings.micro_batch_tokens),
            lambda micro_batch: {"loss": self.loss(model, micro_batch, settings) / len(batch)},
        )
