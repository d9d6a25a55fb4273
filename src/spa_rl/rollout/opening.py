"""Starting the recipe's engine for a model, and stopping it afterwards."""

import shutil
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path

from spa_rl.config.parts import Part
from spa_rl.config.recipe import Recipe
from spa_rl.config.rollout import RolloutConfig
from spa_rl.data.renderer import Renderer
from spa_rl.envs.source import TaskSource
from spa_rl.models.loading import compute_dtype, load_language_model
from spa_rl.models.policy import Policy
from spa_rl.rollout.engine import EngineSetup
from spa_rl.rollout.placement import count_servers, ppo_uses_servers, samples_in_process, shares_devices
from spa_rl.rollout.sampler import Sampler, TakeTurn
from spa_rl.rollout.sharing import SharedDevices
from spa_rl.rollout.weight_sync import VersionFolders, nothing_to_capture, twin_of
from spa_rl.rollout.worker import RolloutWorker
from spa_rl.runtime import ranks, world
from spa_rl.runtime.errors import UserError


@dataclass(frozen=True)
class Samplers:
    """Of one model on one source's tasks. Every rank makes the same calls."""

    recipe: Recipe
    source: TaskSource
    model: Path
    renderer: Renderer

    @contextmanager
    def of_model(self, out: Path) -> Iterator[Sampler]:
        setup = EngineSetup(self.recipe, self.model, out / "logs")
        with ExitStack() as stack:
            if samples_in_process(self.recipe):
                setup = replace(setup, language_model=load_language_model(self.model, self.recipe.model))
                yield Sampler(self._worker(self.recipe.rollout.part("engine"), setup, stack), shared=True)
            else:
                yield Sampler(self._on_rank_zero(setup, 0, count_servers(self.recipe, "explore"), stack), shared=False)

    @contextmanager
    def of_policy(self, policy: Policy, out: Path) -> Iterator[Sampler]:
        """For a policy that is being trained, and that starts as this model."""
        recipe = self.recipe
        overlap = recipe.ppo.staleness > 0
        lora = recipe.ppo.policy_lora
        rank = lora.rank if lora else None
        setup = EngineSetup(recipe, self.model, out / "logs", lora_rank=rank, follows_training=True)
        with ExitStack() as stack:
            if ppo_uses_servers(recipe):
                versions = out / ("adapters" if lora else "versions")
                if world.IS_MAIN:
                    stack.callback(shutil.rmtree, versions, ignore_errors=True)
                worker, turn = self._beside_ranks(policy, setup, stack)
                sampler = Sampler(
                    worker, False, VersionFolders(policy, versions, worker and worker.engine), overlap, turn
                )
            else:
                model = policy.language_model
                sampling, snapshot = twin_of(model) if overlap else (model, nothing_to_capture)
                settings = recipe.rollout if samples_in_process(recipe) else RolloutConfig()
                setup = replace(setup, language_model=sampling)
                sampler = Sampler(self._worker(settings.part("engine"), setup, stack), True, snapshot, overlap)
            yield stack.enter_context(closing(sampler))

    def _beside_ranks(
        self, policy: Policy, setup: EngineSetup, stack: ExitStack
    ) -> tuple[RolloutWorker | None, TakeTurn]:
        """Servers take the GPUs after the ranks', or else share those of rank 0's machine."""
        if not shares_devices(self.recipe):
            return self._on_rank_zero(setup, world.LOCAL_SIZE, count_servers(self.recipe, "ppo"), stack), nullcontext
        devices = SharedDevices(policy, self.model, compute_dtype(self.recipe.model))
        with devices.servers_turn():
            worker = self._on_rank_zero(replace(setup, shares_devices=True), 0, world.LOCAL_SIZE, stack)
            devices.engine = worker and worker.engine
        return worker, devices.servers_turn

    def _worker(self, part: Part, setup: EngineSetup, stack: ExitStack) -> RolloutWorker:
        tasks = self.source.tasks  # Tasks that will not open stop the stage before the servers' slow start.
        engine = part.build(setup)
        if part.can("close"):
            stack.callback(engine.close)
        return RolloutWorker(engine, self.renderer, tasks, self.recipe.rollout, self.recipe.model.max_context)

    def _on_rank_zero(
        self, setup: EngineSetup, first_gpu: int, n_servers: int, stack: ExitStack
    ) -> RolloutWorker | None:
        workers: list[RolloutWorker] = []

        def start() -> None:
            gpus = world.visible_gpus(first_gpu + n_servers)[first_gpu : first_gpu + n_servers]
            if len(gpus) < n_servers:
                raise UserError(
                    f"CUDA_VISIBLE_DEVICES leaves {len(gpus)} GPUs for {n_servers} servers, after {first_gpu} ranks. "
                    "List more GPUs there, start fewer ranks, or attach to servers with vllm.urls."
                )
            workers.append(self._worker(self.recipe.rollout.part("engine"), replace(setup, gpus=gpus), stack))

        ranks.run_on_rank_zero(start)
        return workers[0] if workers else None
