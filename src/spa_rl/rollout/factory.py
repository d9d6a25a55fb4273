"""Starting the recipe's engine for a model, and stopping it afterwards."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from spa_rl.config.parts import Part
from spa_rl.config.recipe import Recipe
from spa_rl.config.rollout import RolloutConfig
from spa_rl.data.renderer import Renderer
from spa_rl.envs.source import TaskSource
from spa_rl.models.loading import compute_dtype, load_language_model
from spa_rl.models.policy import Policy, load_policy
from spa_rl.rollout.engine import Engine, EngineSetup
from spa_rl.rollout.messages import SamplingOrder
from spa_rl.rollout.placement import (
    count_server_devices,
    nodes_with_samplers,
    ppo_uses_servers,
    samples_during_updates,
    samples_in_process,
    shares_devices,
)
from spa_rl.rollout.pool import WorkerOnEveryRank, WorkerPool
from spa_rl.rollout.producer import Producer, ProducerLink
from spa_rl.rollout.queue import GroupQueue
from spa_rl.rollout.remote import RemoteEngines, RemoteWorker
from spa_rl.rollout.scoring import Scorer
from spa_rl.rollout.sharing import SharedDevices
from spa_rl.rollout.weights import CopiedWeights, SameWeights, WeightFolders, WeightStore
from spa_rl.rollout.worker import RolloutWorker, Worker
from spa_rl.runtime import nodes, ranks, world
from spa_rl.runtime.errors import UserError


@contextmanager
def open_engine(recipe: Recipe, model: Path, out: Path) -> Iterator[Engine]:
    """Start the recipe's engine alone, in a process that is no rank."""
    setup = EngineSetup(recipe, model, out / "logs", gpus=world.visible_gpus(count_server_devices(recipe, "eval")))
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
            # A credit method may sample inside a stage whose ranks hold the GPUs. No sampler fits beside them.
            if nodes.current and nodes_with_samplers(self.recipe, "eval") and not world.LAUNCHED:
                order = SamplingOrder(model=self.model, logs=setup.logs)
                yield WorkerPool(self._on_nodes(order, stack), on_every_rank=False)
            elif samples_in_process(self.recipe):
                setup = replace(setup, language_model=load_language_model(self.model, self.recipe.model))
                yield WorkerPool(self._worker(self.recipe.rollout.part("engine"), setup, stack), on_every_rank=True)
            else:
                worker = self._on_rank_zero(setup, 0, count_server_devices(self.recipe, "explore"), stack)
                yield WorkerPool(worker, on_every_rank=False)

    @contextmanager
    def producer(self, policy: Policy, queue: GroupQueue, out: Path) -> Iterator[ProducerLink]:
        """Start a producer for a policy that is being trained, and that starts as this model."""
        recipe = self.recipe
        setup = self._setup_for_training(out / "logs")
        in_background = samples_during_updates(recipe)
        uses_folders = bool(ppo_uses_servers(recipe) or nodes_with_samplers(recipe, "ppo"))
        on_every_rank = not (uses_folders or in_background)
        devices = None
        weights: WeightStore = SameWeights()
        worker: Worker | None = None
        with ExitStack() as stack:
            if uses_folders:
                versions = out / ("adapters" if policy.adapted else "versions")
                if world.IS_MAIN:
                    stack.callback(shutil.rmtree, versions, ignore_errors=True)
                if shares_devices(recipe):
                    devices = SharedDevices(policy, self.model, compute_dtype(recipe.model))
                with devices.lent_to_servers() if devices else nullcontext():
                    worker, engine = self._following_folders(setup, versions, stack)
                    if devices:
                        devices.engine = engine
                weights = WeightFolders(policy, versions, partial(self._use_folder, engine))
            elif on_every_rank:
                # With only dev checks to sample, the local engine stands in for one that needs servers.
                part = (recipe.rollout if samples_in_process(recipe) else RolloutConfig()).part("engine")
                worker = self._worker(
                    part, replace(setup, language_model=policy.language_model), stack, WorkerOnEveryRank
                )
            elif world.IS_MAIN:
                weights = copied = CopiedWeights(policy.language_model)
                worker = self._worker(recipe.rollout.part("engine"), replace(setup, language_model=copied.model), stack)
            producer = Producer(worker, weights, queue, in_background) if worker else None
            if producer:
                stack.callback(producer.close)
            yield ProducerLink(producer, weights, on_every_rank, in_background, devices)

    def worker_of_a_sampler(
        self, stage: str, logs: Path, stack: ExitStack
    ) -> tuple[RolloutWorker, Callable[[Path], None]]:
        """Start the worker of a sampler process. Also return the function that gives it a version's folder."""
        recipe = self.recipe
        part = recipe.rollout.part("engine")
        setup = self._setup_for_training(logs) if stage == "ppo" else EngineSetup(recipe, self.model, logs)
        if samples_in_process(recipe) and stage == "ppo":
            policy = load_policy(self.model, recipe)
            return self._worker(part, replace(setup, language_model=policy.language_model), stack), policy.load_weights
        if samples_in_process(recipe):
            setup = replace(setup, language_model=load_language_model(self.model, recipe.model))
        worker = self._worker(part, replace(setup, gpus=world.visible_gpus(count_server_devices(recipe, stage))), stack)
        return worker, partial(self._use_folder, worker.engine)

    def _setup_for_training(self, logs: Path) -> EngineSetup:
        lora = self.recipe.ppo.policy_lora
        rank = lora.rank if lora else None
        shares = shares_devices(self.recipe)
        return EngineSetup(self.recipe, self.model, logs, lora_rank=rank, follows_training=True, shares_devices=shares)

    def _use_folder(self, engine: Any, folder: Path) -> None:
        (engine.use_weights if self.recipe.ppo.full_weights else engine.use_adapter)(folder)

    def _following_folders(self, setup: EngineSetup, versions: Path, stack: ExitStack) -> tuple[Worker | None, Any]:
        """Start a worker that reads each version from a folder. Rank 0 gets it and its engine, and the others None."""
        if nodes_with_samplers(self.recipe, "ppo"):
            remote = self._on_nodes(SamplingOrder(model=self.model, logs=setup.logs, versions=versions), stack)
            return remote, remote and RemoteEngines(remote)
        # Servers take the GPUs after the ranks', or else share theirs.
        if setup.shares_devices:
            worker = self._on_rank_zero(setup, 0, world.LOCAL_SIZE, stack)
        else:
            worker = self._on_rank_zero(setup, world.LOCAL_SIZE, count_server_devices(self.recipe, "ppo"), stack)
        return worker, worker and worker.engine

    def _on_nodes(self, order: SamplingOrder, stack: ExitStack) -> RemoteWorker | None:
        workers = []

        def start() -> None:
            assert nodes.current
            sampling_nodes = nodes_with_samplers(self.recipe, order.stage)
            workers.append(RemoteWorker(nodes.current, order, sampling_nodes, self.recipe.hardware.join_seconds))
            stack.callback(workers[0].close)
            workers[0].wait_until_ready()

        ranks.run_on_rank_zero(start)
        return workers[0] if workers else None

    def _worker(
        self, part: Part, setup: EngineSetup, stack: ExitStack, kind: type[RolloutWorker] = RolloutWorker
    ) -> RolloutWorker:
        tasks = self.source.tasks  # Tasks that will not open stop the stage before the servers' slow start.
        engine = _build_engine(part, setup, stack)
        scorer = Scorer(self.recipe, tasks, self.renderer.reply_opening)
        worker = kind(engine, self.renderer, tasks, self.recipe.rollout, self.recipe.model.max_context, scorer)
        stack.callback(worker.close)
        return worker

    def _on_rank_zero(self, setup: EngineSetup, first_gpu: int, n_gpus: int, stack: ExitStack) -> RolloutWorker | None:
        workers: list[RolloutWorker] = []

        def start() -> None:
            gpus = world.visible_gpus(first_gpu + n_gpus)[first_gpu : first_gpu + n_gpus]
            if len(gpus) < n_gpus:
                raise UserError(
                    f"CUDA_VISIBLE_DEVICES leaves {len(gpus)} GPUs after {first_gpu} ranks, and the servers need "
                    f"{n_gpus}. List more GPUs there, start fewer ranks, or attach to servers with vllm.urls."
                )
            workers.append(self._worker(self.recipe.rollout.part("engine"), replace(setup, gpus=gpus), stack))

        ranks.run_on_rank_zero(start)
        return workers[0] if workers else None
