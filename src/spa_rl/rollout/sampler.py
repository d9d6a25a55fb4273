"""Playing tasks on whatever the recipe has: vLLM servers led by rank 0, or a local engine on every rank."""

import copy
import shutil
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from itertools import takewhile
from pathlib import Path

import torch
from peft import PeftModel

from spa_rl.data.episode import Episode, write_episodes
from spa_rl.models.loading import compute_dtype, load_model, save_adapter
from spa_rl.optim.optimizer import trainable
from spa_rl.pipeline.layout import count_servers, ppo_uses_servers
from spa_rl.pipeline.run import Run
from spa_rl.pipeline.stages.experts import load_renderer
from spa_rl.rollout.engine import Engine
from spa_rl.rollout.engines.local.engine import LocalEngine
from spa_rl.rollout.engines.vllm.client import VllmEngine
from spa_rl.rollout.engines.vllm.servers import open_servers
from spa_rl.rollout.journal import Journal
from spa_rl.rollout.worker import RolloutWorker, in_task_order
from spa_rl.runtime import ranks, world
from spa_rl.runtime.console import say, track
from spa_rl.runtime.errors import UserError

# Every rank calls it once, and gets all the episodes.
Pending = Callable[[], list[Episode]]
# Takes a copy of a version's weights, and returns what later puts that copy into the engine.
Capture = Callable[[int], Callable[[], None]]


def _nothing_to_capture(version: int) -> Callable[[], None]:
    return lambda: None


class Sampler:
    """Every rank makes the same calls. With servers, only rank 0 has a player."""

    def __init__(
        self, worker: RolloutWorker | None, shared: bool, capture: Capture = _nothing_to_capture, overlap: bool = False
    ) -> None:
        self._worker = worker
        self._shared = shared
        self._capture = capture
        # One thread, so that samplings take turns at the engine and each has one version.
        self._background = ThreadPoolExecutor(1) if overlap else None
        self._closed = threading.Event()

    def play(self, tasks: Sequence[int], temperature: float, seed: int, version: int = 0) -> list[Episode]:
        return self.start(tasks, temperature, seed, version)()

    def rollout_into(self, out: Path, tasks: Sequence[int], temperature: float, seed: int, label: str) -> list[Episode]:
        """Write the stage's episodes. Those that an interrupted attempt finished are not played again."""
        journal = Journal(out)
        kept = ranks.run_on_rank_zero(journal.read)
        if kept:
            say(f"  {len(kept)} episodes are finished already.")
        done = {(episode.task, episode.rollout) for episode in kept}
        own = self._own(tasks)

        def sample() -> list[Episode]:
            played = self._worker.play(own, temperature, seed, 0, done) if self._worker else ()
            n_left = len(own) * (len(tasks) - len(kept)) // len(tasks)
            return list(track(journal.keep(played), label, n_left))

        episodes = in_task_order(kept + self._from_all_ranks(sample))
        ranks.run_on_rank_zero(lambda: write_episodes(out, episodes))
        return episodes

    def start(self, tasks: Sequence[int], temperature: float, seed: int, version: int = 0) -> Pending:
        """With overlap, the policy as it now stands plays while the caller trains on."""
        install = self._capture(version)

        def sample() -> list[Episode]:
            if self._worker is None:
                return []
            install()
            episodes = self._worker.play(self._own(tasks), temperature, seed, version)
            return list(takewhile(lambda _: not self._closed.is_set(), episodes))

        result = self._background.submit(sample).result if self._background else sample
        return lambda: in_task_order(self._from_all_ranks(result))

    def _own(self, tasks: Sequence[int]) -> Sequence[int]:
        """A task's rollouts stay together, because their numbers seed them."""
        own = set(list(dict.fromkeys(tasks))[world.RANK :: world.SIZE] if self._shared else tasks)
        return [task for task in tasks if task in own]

    def _from_all_ranks(self, sample: Pending) -> list[Episode]:
        if self._shared:
            return [episode for episodes in ranks.gather(sample()) for episode in episodes]
        return ranks.run_on_rank_zero(sample)

    def close(self) -> None:
        self._closed.set()
        if self._background:
            self._background.shutdown(cancel_futures=True)


@contextmanager
def model_sampler(run: Run, model: Path, out: Path) -> Iterator[Sampler]:
    """For a merged model."""
    if run.recipe.rollout.engine == "local":
        engine = LocalEngine(load_model(model, compute_dtype(run.recipe.model)), run.recipe.rollout.batch_size)
        yield Sampler(_worker(run, model, engine), shared=True)
    else:
        with _on_servers(run, model, out, 0, count_servers(run.recipe, "explore"), None) as served:
            yield Sampler(_worker(run, model, served) if served else None, shared=False)


@contextmanager
def policy_sampler(run: Run, policy: PeftModel, out: Path) -> Iterator[Sampler]:
    """For the SFT model under an adapter that is being trained. Servers take the GPUs after the ranks'."""
    model = run.baseline_model
    recipe = run.recipe
    overlap = run.recipe.ppo.staleness > 0
    with ExitStack() as stack:
        if ppo_uses_servers(recipe):
            if world.IS_MAIN:
                stack.callback(shutil.rmtree, out / "adapters", ignore_errors=True)
            servers = _on_servers(run, model, out, world.LOCAL_SIZE, count_servers(recipe, "ppo"), recipe.ppo.lora.rank)
            served = stack.enter_context(servers)
            capture = _AdapterFolders(policy, out / "adapters", served)
            sampler = Sampler(_worker(run, model, served) if served else None, False, capture, overlap)
        else:
            playing, snapshot = _twin_of(policy) if overlap else (policy, _nothing_to_capture)
            engine = LocalEngine(playing.get_base_model(), recipe.rollout.batch_size)
            sampler = Sampler(_worker(run, model, engine), True, snapshot, overlap)
        yield stack.enter_context(closing(sampler))


def _twin_of(policy: PeftModel) -> tuple[PeftModel, Capture]:
    """A policy that can play while the first one trains. The two share their frozen weights."""
    twin = copy.deepcopy(policy, {id(weight): weight for weight in policy.parameters() if not weight.requires_grad})

    def capture(version: int) -> Callable[[], None]:
        weights = [weight.detach().clone() for weight in trainable(policy)]

        @torch.no_grad()
        def install() -> None:
            for own, weight in zip(trainable(twin), weights, strict=True):
                own.copy_(weight)

        return install

    return twin, capture


class _AdapterFolders:
    """Each version reaches the servers through a folder, which goes when the next one is in use."""

    def __init__(self, policy: PeftModel, root: Path, engine: VllmEngine | None) -> None:
        self._policy = policy
        self._root = root
        self._engine = engine
        self._saved: Path | None = None
        self._in_use: Path | None = None

    def __call__(self, version: int) -> Callable[[], None]:
        folder = self._root / f"version-{version}"
        if folder != self._saved:
            save_adapter(self._policy, folder)
            self._saved = folder
        return lambda: self._use(folder)

    def _use(self, folder: Path) -> None:
        if self._engine and folder != self._in_use:
            self._engine.use_adapter(folder)
            if self._in_use:
                shutil.rmtree(self._in_use)
            self._in_use = folder


def _worker(run: Run, model: Path, engine: Engine) -> RolloutWorker:
    return RolloutWorker(engine, load_renderer(run, model), run.tasks, run.recipe.rollout, run.recipe.model.max_context)


@contextmanager
def _on_servers(
    run: Run, model: Path, out: Path, first_gpu: int, n_servers: int, lora_rank: int | None
) -> Iterator[VllmEngine | None]:
    """Rank 0 gets the engine."""
    engines: list[VllmEngine] = []

    def start() -> None:
        gpus = world.visible_gpus(first_gpu + n_servers)[first_gpu : first_gpu + n_servers]
        if len(gpus) < n_servers:
            raise UserError(
                f"CUDA_VISIBLE_DEVICES leaves {len(gpus)} GPUs for {n_servers} servers, after {first_gpu} ranks. "
                "List more GPUs there, start fewer ranks, or attach to servers with vllm.urls."
            )
        len(run.tasks)  # A shop that will not open stops every rank, and before the servers' slow start.
        servers = stack.enter_context(open_servers(run.recipe, model, gpus, out / "logs", lora_rank))
        engines.append(stack.enter_context(closing(VllmEngine(servers, run.recipe.vllm))))

    with ExitStack() as stack:
        ranks.run_on_rank_zero(start)
        yield engines[0] if engines else None
