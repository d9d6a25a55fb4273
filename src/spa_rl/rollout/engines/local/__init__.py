"""Sampling in this process."""

from spa_rl.rollout.engine import EngineSetup
from spa_rl.rollout.engines.local.engine import LocalEngine


class Local(LocalEngine):
    in_process = True

    def __init__(self, setup: EngineSetup) -> None:
        super().__init__(setup.language_model, setup.recipe.rollout.batch_size)
