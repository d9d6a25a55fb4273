"""Sampling on vLLM servers."""

from contextlib import ExitStack

from spa_rl.models.vision import load_vision
from spa_rl.rollout.engine import EngineSetup
from spa_rl.rollout.engines.vllm.agreement import Probe
from spa_rl.rollout.engines.vllm.client import VllmEngine
from spa_rl.rollout.engines.vllm.image_prompts import ImagePrompts
from spa_rl.rollout.engines.vllm.servers import open_servers
from spa_rl.runtime.errors import UserError


class Vllm(VllmEngine):
    starts_servers = True

    def __init__(self, setup: EngineSetup) -> None:
        recipe = setup.recipe
        # First, since a server measures its GPU's free memory as it starts.
        probe = Probe.of(setup.model, recipe)
        with ExitStack() as stack:
            servers = stack.enter_context(open_servers(setup))
            vision = load_vision(setup.model, recipe.model)
            super().__init__(servers, recipe.vllm, ImagePrompts(vision, recipe.model) if vision else None)
            stack.callback(super().close)
            self.verify(probe)
            raw = [server.url for server in servers if not server.applies_temperature]
            if raw and setup.follows_training and recipe.ppo.staleness and recipe.ppo.temperature != 1:
                raise UserError(
                    f"ppo.staleness needs the sampler's probabilities, which {raw[0]} gives only at "
                    "ppo.temperature=1. Start it with --logprobs-mode processed_logprobs."
                )
            self._stack = stack.pop_all()

    def close(self) -> None:
        self._stack.close()
