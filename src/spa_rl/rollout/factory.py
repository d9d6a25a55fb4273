"""Starting the recipe's engine for a model, and stopping it afterwards."""

import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from spa_rl.config.parts import Part
from spa_rl.config.recipe import Recipe
from spa_rl.config.rollout import RolloutConfig
from spa_rl.data.renderer import Renderer
from spa_rl.envs.source import TaskSource
from spa_rl.models.loading import compute_dtype, load_language_model
from spa_rl.models.policy import Policy
from spa_rl.rollout.engine import Engine, EngineSetup
from spa_rl.rollout.placement import (
    count_servers,
    ppo_uses_servers,
    samples_during_updates,
    samples_in_process,
    shares_devices,
)
from spa_rl.rollout.pool import WorkerOnEveryRank, WorkerPool
from spa_rl.rollout.producer import Producer, ProducerLink
from spa_rl.rollout.queue import GroupQueue
from spa_rl.rollout.sharing import SharedDevices
from spa_rl.rollout.weights import CopiedWeights, SameWeights, WeightFolders, WeightStore
from spa_rl.rollout.worker import RolloutWorker
from spa_rl.runtime import ranks, world
from spa_rl.runtime.errors import UserError


@contextmanager
def open_engine(recipe: Recipe, model: Path, out: Path) -> Iterator[Engine]:
    """Start the recipe's engine alone, in a process that is no rank."""
    setup = EngineSetup(recipe, model, out / "logs", gpus=world.visible_gpus(count_servers(recipe, "eval")))
    if samples_in_process(recipe):
        setup = replace(setup, language_model=load_language_model(model, recipe.model))
    with ExitStack() as stack:
        yield _build_engine(recipe.rollout.part("engine"), setup, stack)


def _build_engine(part: Part, setup: EngineSetup, stack: ExitStack) -> Engine:
    engine = part.build(setup)
    if part.can("close"):
        stack.callback(engine.close)
    return engine


@dataclass(frozen=True)
class RolloutFactory:
    """Creates rollout workers for one model and one task source. Every rank makes the same calls."""

    recipe: Recipe
    source: TaskSource
    model: Path
    renderer: Renderer

    @contextmanager
    def workers(self, out: Path) -> Iterator[WorkerPool]:
        """Start workers for the model as it is stored."""
        setup = EngineSetup(self.recipe, self.model, out / "logs")
        with ExitStack() as stack:
            if samples_in_process(self.recipe):
                setup = replace(setup, language_model=load_language_model(self.model, self.recipe.model))
                yield WorkerPool(self._worker(self.recipe.rollout.part("engine"), setup, stack), on_every_rank=True)
            else:
                worker = self._on_rank_zero(setup, 0, count_servers(self.recipe, "explore"), stack)
                yield WorkerPool(worker, on_every_rank=False)

    @contextmanager
    def producer(self, policy: Policy, queue: GroupQueue, out: Path) -> Iterator[ProducerLink]:
        """Start a producer for a policy that is being trained, and that starts as this model."""
        recipe = self.recipe
        lora = recipe.ppo.policy_lora
        rank = lora.rank if lora else None
        setup = EngineSetup(recipe, self.model, out / "logs", lora_rank=rank, follows_training=True)
        in_background = samples_during_updates(recipe)
        on_every_rank = not (ppo_uses_servers(recipe) or in_background)
        devices = None
        weights: WeightStore = SameWeights()
        worker = None
        with ExitStack() as stack:
            if ppo_uses_servers(recipe):
                versions = out / ("adapters" if lora else "versions")
                if world.IS_MAIN:
                    stack.callback(shutil.rmtree, versions, ignore_errors=True)
                worker, devices = self._beside_ranks(policy, setup, stack)
                weights = WeightFolders(policy, versions, worker and worker.engine)
            elif on_every_rank:
                # With only dev checks to sample, the local engine stands in for one that needs servers.
                engine = (recipe.rollout if samples_in_process(recipe) else RolloutConfig()).part("engine")
                worker = self._worker(
                    engine, replace(setup, language_model=policy.language_model), stack, WorkerOnEveryRank
                )
            elif world.IS_MAIN:
                weights = copied = CopiedWeights(policy.language_model)
                worker = self._worker(recipe.rollout.part("engine"), replace(setup, language_model=copied.model), stack)
            producer = Producer(worker, weights, queue, in_background) if worker else None
            if producer:
                stack.callback(producer.close)
            yield ProducerLink(producer, weights, on_every_rank, in_background, devices)

    def _beside_ranks(
        self, policy: Policy, setup: EngineSetup, stack: ExitStack
    ) -> tuple[RolloutWorker | None, SharedDevices | None]:
        """Servers take the GPUs after the ranks', or else share those of rank 0's machine."""
        if not shares_devices(self.recipe):
            return self._on_rank_zero(setup, world.LOCAL_SIZE, count_servers(self.recipe, "ppo"), stack), None
        devices = SharedDevices(policy, self.model, compute_dtype(self.recipe.model))
        with devices.lent_to_servers():
            worker = self._on_rank_zero(replace(setup, shares_devices=True), 0, world.LOCAL_SIZE, stack)
            devices.engine = worker and worker.engine
        return worker, devices

    def _worker(
        self, part: Part, setup: EngineSetup, stack: ExitStack, kind: type[RolloutWorker] = RolloutWorker
    ) -> RolloutWorker:
        tasks = self.source.tasks  # Tasks that will not open stop the stage before the servers' slow start.
        engine = _build_engine(part, setup, stack)
        worker = kind(engine, self.renderer, tasks, self.recipe.rollout, self.recipe.model.max_context)
        stack.callback(worker.close)
        return worker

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
