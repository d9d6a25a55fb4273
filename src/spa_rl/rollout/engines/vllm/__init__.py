"""Sampling on vLLM servers."""

from contextlib import ExitStack

from spa_rl.rollout.engine import EngineSetup
from spa_rl.rollout.engines.vllm.client import VllmEngine
from spa_rl.rollout.engines.vllm.servers import open_servers


class Vllm(VllmEngine):
    starts_servers = True

    def __init__(self, setup: EngineSetup) -> None:
        self._stack = ExitStack()
        servers = open_servers(setup.recipe, setup.model, setup.gpus, setup.logs, setup.lora_rank)
        super().__init__(self._stack.enter_context(servers), setup.recipe.vllm)

    def close(self) -> None:
        with self._stack:
            super().close()
