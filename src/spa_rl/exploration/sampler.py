"""Playing tasks on whatever the recipe has: vLLM servers led by rank 0, or a local engine on every rank."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from peft import PeftModel
from transformers import PreTrainedModel

from spa_rl import world
from spa_rl.console import track
from spa_rl.episode import Episode
from spa_rl.errors import UserError
from spa_rl.exploration.engine import Engine
from spa_rl.exploration.local_engine import LocalEngine
from spa_rl.exploration.rollouts import Player, in_task_order
from spa_rl.exploration.vllm_engine import VllmEngine
from spa_rl.exploration.vllm_servers import open_servers
from spa_rl.run import Run
from spa_rl.training import ranks
from spa_rl.training.experts import load_renderer
from spa_rl.training.layout import count_servers, ppo_uses_servers
from spa_rl.training.models import compute_dtype, load_model, save_adapter


@dataclass
class LocalSampler:
    player: Player

    def play(
        self, tasks: Sequence[int], temperature: float, seed: int, version: int = 0, label: str | None = None
    ) -> list[Episode]:
        """Every rank calls this, and gets all the episodes."""
        # A task's rollouts stay together, because their numbers seed them.
        own_tasks = set(list(dict.fromkeys(tasks))[world.RANK :: world.SIZE])
        own = [task for task in tasks if task in own_tasks]
        played = list(track(self.player.play(own, temperature, seed, version), label, len(own)))
        return in_task_order(episode for episodes in ranks.gather(played) for episode in episodes)


@dataclass
class ServerSampler:
    player: Player | None  # Rank 0's
    # A policy in training, and the folder through which its versions reach the servers.
    policy: PeftModel | None
    adapters: Path
    _version: int | None = None

    def play(
        self, tasks: Sequence[int], temperature: float, seed: int, version: int = 0, label: str | None = None
    ) -> list[Episode]:
        """Every rank calls this, and gets all the episodes."""
        if self.policy is not None and version != self._version:
            self._publish(self.policy, version)

        def lead() -> list[Episode]:
            assert self.player
            return in_task_order(track(self.player.play(tasks, temperature, seed, version), label, len(tasks)))

        return ranks.on_main(lead)

    def _publish(self, policy: PeftModel, version: int) -> None:
        folder, self._version = self.adapters / f"version-{version}", version
        if self.player:
            shutil.rmtree(self.adapters, ignore_errors=True)
        save_adapter(policy, folder)
        if self.player:
            assert isinstance(self.player.engine, VllmEngine)
            self.player.engine.use_adapter(folder)


Sampler = LocalSampler | ServerSampler


@contextmanager
def model_sampler(run: Run, model: Path, out: Path) -> Iterator[Sampler]:
    """For a merged model."""
    if run.recipe.rollout.engine == "local":
        yield _local(run, model, load_model(model, compute_dtype(run.recipe.model)))
    else:
        with _on_servers(run, model, out, 0, count_servers(run.recipe, "explore"), None) as sampler:
            yield sampler


@contextmanager
def policy_sampler(run: Run, policy: PeftModel, out: Path) -> Iterator[Sampler]:
    """For the SFT model under an adapter that is being trained. Servers take the GPUs after the ranks'."""
    model = run.path("sft_merged")
    if ppo_uses_servers(run.recipe):
        with _on_servers(run, model, out, world.LOCAL_SIZE, count_servers(run.recipe, "ppo"), policy) as sampler:
            yield sampler
    else:
        yield _local(run, model, policy.get_base_model())


def _player(run: Run, model: Path, engine: Engine) -> Player:
    return Player(engine, load_renderer(run, model), run.tasks, run.recipe.rollout, run.recipe.model.max_context)


def _local(run: Run, model: Path, loaded: PreTrainedModel) -> LocalSampler:
    return LocalSampler(_player(run, model, LocalEngine(loaded, run.recipe.rollout.batch_size)))


@contextmanager
def _on_servers(
    run: Run, model: Path, out: Path, first_gpu: int, n_servers: int, policy: PeftModel | None
) -> Iterator[ServerSampler]:
    sampler = ServerSampler(None, policy, out / "adapters")

    def start() -> None:
        gpus = world.visible_gpus(first_gpu + n_servers)[first_gpu : first_gpu + n_servers]
        if len(gpus) < n_servers:
            raise UserError(
                f"CUDA_VISIBLE_DEVICES leaves {len(gpus)} GPUs for {n_servers} servers, after {first_gpu} ranks. "
                "List more GPUs there, start fewer ranks, or attach to servers with vllm.urls."
            )
        lora_rank = None if policy is None else run.recipe.ppo.lora.rank
        stack.callback(shutil.rmtree, sampler.adapters, ignore_errors=True)
        servers = stack.enter_context(open_servers(run.recipe, model, gpus, out / "logs", lora_rank))
        sampler.player = _player(run, model, stack.enter_context(closing(VllmEngine(servers, run.recipe.vllm))))

    with ExitStack() as stack:
        ranks.on_main(start)
        yield sampler
