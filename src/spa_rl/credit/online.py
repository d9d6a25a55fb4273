"""Step rewards for live episodes. The estimator can go on learning from them, so that it follows the policy."""

import random
from collections.abc import Sequence
from pathlib import Path

from peft import get_peft_model

from spa_rl.algorithms.shaping import add_rewards
from spa_rl.credit.validation import regression_errors
from spa_rl.data.episode import Episode
from spa_rl.models.batches import shuffled_batches
from spa_rl.models.estimator import load_estimator, train_step
from spa_rl.models.loading import compute_dtype, lora_config, prepare_for_training
from spa_rl.optim.optimizer import Optimizer
from spa_rl.pipeline.run import Metrics, Run
from spa_rl.pipeline.stages.credit import add_progress


class LiveRewards:
    def __init__(self, run: Run, rng: random.Random) -> None:
        self._recipe = run.recipe
        self._rng = rng
        self._estimator = self._optimizer = None
        if run.recipe.rewards.credit != "progress":
            return
        self._estimator = load_estimator(run.path("prm"), compute_dtype(run.recipe.model))
        if rate := run.recipe.ppo.estimator_learning_rate:
            # A LoRA and the head, because a second model's whole optimiser does not fit beside the policy.
            prepare_for_training(self._estimator, run.recipe.model)
            get_peft_model(self._estimator, lora_config(self._estimator, run.recipe.ppo.lora))
            self._estimator.score.requires_grad_(True)
            steady = {"schedule": "constant_with_warmup", "warmup_steps": 1, "zero_stage": 0, "learning_rate": rate}
            self._optimizer = Optimizer(self._estimator, run.recipe.prm.model_copy(update=steady), total_steps=1)

    def add_to(self, episodes: Sequence[Episode]) -> Metrics:
        """The estimator scores them before it learns from them, so its error here is on unseen episodes."""
        settings = self._recipe.prm
        metrics = {}
        if self._estimator:
            add_progress(self._estimator, episodes, settings.micro_batch_tokens)
            predicted = [sum(turn.progress or 0.0 for turn in episode.turns) for episode in episodes]
            errors = regression_errors(predicted, [episode.outcome or 0.0 for episode in episodes])
            metrics = {"estimator_r2": errors["r2"], "estimator_mae": errors["mae"]}
        if self._optimizer:
            for batch in shuffled_batches(episodes, settings.batch_size, 1, self._rng):
                train_step(self._estimator, self._optimizer, batch, settings)
        add_rewards(episodes, self._recipe.rewards)
        return metrics

    def save(self, folder: Path) -> None:
        if self._optimizer:
            self._optimizer.save(folder)

    def load(self, folder: Path) -> None:
        if self._optimizer:
            self._optimizer.load(folder)
