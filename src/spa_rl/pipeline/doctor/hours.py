"""Estimating each stage's time from the model's shape, the workload and the machine. docs/hours.md has the formulas."""

from dataclasses import dataclass
from math import ceil

from spa_rl.config.recipe import Recipe
from spa_rl.models.shape import Shape
from spa_rl.pipeline.doctor.memory import FP32, Training
from spa_rl.pipeline.doctor.needs import GPU_OVERHEAD, checkpoint_size, training_of
from spa_rl.pipeline.doctor.rates import Rates
from spa_rl.pipeline.doctor.workload import Workload
from spa_rl.pipeline.layout import count_ranks
from spa_rl.rollout.placement import (
    count_servers,
    ppo_uses_servers,
    samples_during_updates,
    samples_in_process,
    shares_devices,
)

# Assumptions that `--measure` does not replace. Rates are in bytes a second, and that of RAM is a rank's.
_DISK = 1e9
_RAM = 10e9
_SERVER_START_SECONDS = 120
# What a layer costs at each sampled token, beside its arithmetic. vLLM replays a CUDA graph, and we run Python.
_LAYER_SECONDS = {"server": 1e-4, "local": 1e-3}
# Bytes that cross RAM for each weight in DeepSpeed's own offloaded step: to clip, cast and clear, and for Adam.
_RAM_TRAFFIC = {"partial": 18, "all": 46}


@dataclass(frozen=True)
class Timetable:
    recipe: Recipe
    shape: Shape
    work: Workload
    rates: Rates
    # One card's memory, or None on a CPU.
    card: int | None

    def seconds(self, stage: str) -> float:
        """Estimate a stage's seconds.

        The estimator's has its audit, and the last evaluation's has the credit for its episodes.
        """
        recipe = self.recipe
        if stage in ("sft_merged", "merged"):
            return 2 * self.shape.weights() / _DISK
        if stage == "sft":
            return self._start + self._training("sft", recipe.sft.epochs * self.work.experts)
        if stage == "prm":
            return self._estimator()
        if stage == "rewards":
            return self._scoring(self._stored, self._ranks("rewards"))
        if stage == "ppo":
            return self._reinforcement()
        tested = self.work.test * recipe.eval.rollouts
        servers = 0 if samples_in_process(recipe) else count_servers(recipe, stage) or len(recipe.vllm.urls) or 1
        start = _SERVER_START_SECONDS * bool(count_servers(recipe, stage)) if servers else self._start
        playing = self._sampling(self._explored if stage == "explore" else tested, servers, self._ranks(stage))
        return start + playing + (self._scoring(2 * tested, 1) if stage == "eval" else 0)

    def update(self, stage: str) -> float:
        """Return the seconds of one update."""
        if measured := self.rates.updates.get(stage):
            return measured.seconds * self.work.tokens / measured.tokens
        training = self._trainer(stage)
        episodes = ceil(getattr(self.recipe, stage).batch_size / training.ranks)
        operations = self._operations("frozen" if training.lora else "trained", training.with_logits)
        operations += training.checkpointing * self._operations("none", with_logits=False)
        fitting = max(getattr(self.recipe, stage).micro_batch_tokens // self.work.tokens, 1)
        passes = ceil(episodes / fitting)
        moving = self._exchange(training, passes) + self._offload(training, passes)
        return episodes * operations / self.rates.operations + moving

    def _exchange(self, training: Training, passes: int) -> float:
        if training.ranks == 1:
            return 0
        others = 1 - 1 / training.ranks
        gradients = training.trained * self.shape.width
        if training.zero_stage == 3:
            sent = passes * others * (2 * training.weights + gradients)
        elif training.zero_stage == 2:
            sent = (passes * (1 if training.steps_ourselves else 2 * others) + others) * gradients
        else:
            sent = 2 * others * training.trained * FP32
        return sent / self.rates.link

    def _offload(self, training: Training, passes: int) -> float:
        if training.offload == "none":
            return 0
        share = training.trained / training.ranks
        if training.steps_ourselves:
            return 2 * share * FP32 / self.rates.host
        # The ranks send their gradients in turn. Nothing is pinned, which halves the rate.
        copied = training.trained * (FP32 + 2 * (passes - 1) * self.shape.width) + share * self.shape.width
        copied += share * 3 * FP32 * (training.offload == "partial")
        return 2 * copied / self.rates.host + share * _RAM_TRAFFIC[training.offload] / _RAM

    def _training(self, stage: str, episodes: float) -> float:
        settings = getattr(self.recipe, stage)
        seconds = ceil(episodes / settings.batch_size) * self.update(stage)
        saves = seconds // (60 * settings.checkpoint_minutes) if settings.checkpoint_minutes else 0
        saves = min(saves, ceil(episodes / settings.batch_size))
        return float(seconds + saves * checkpoint_size(self._trainer(stage)) / _DISK)

    def _estimator(self) -> float:
        settings = self.recipe.prm
        held_out = self._used * settings.validation_share
        fitting = self._start + self._training("prm", settings.epochs * (self._used - held_out))
        saving = self.shape.weights(lm_head=False) / _DISK
        return fitting + self._reading(held_out, self._ranks("prm")) + saving + self._scoring(held_out, 1)

    def _reinforcement(self) -> float:
        recipe = self.recipe
        settings = recipe.ppo
        ranks = self._ranks("ppo")
        started = count_servers(recipe, "ppo")
        servers = (started or len(recipe.vllm.urls) or 1) * ppo_uses_servers(recipe)
        size = settings.episodes_per_round
        stored = settings.stored_epochs * self._stored
        live = settings.live_rounds * size

        reads = settings.part("advantage").can("value_targets") or settings.part("loss").says("recomputes_old_logprobs")
        offline = self._training("ppo", settings.passes * stored) + bool(reads) * self._reading(stored, ranks)
        estimates = bool(recipe.rewards.part("credit").says("holds_a_model"))
        n_reads = bool(reads or settings.staleness) + bool(settings.kl_weight) + estimates
        learning = self._training("ppo", settings.passes * live) + n_reads * self._reading(live, ranks)
        if estimates and settings.estimator_learning_rate:
            learning += 3 * self._reading(live, ranks)
        # A server wakes and sleeps through pinned RAM, and a rank reads its weights back at half that rate.
        handing = shares_devices(recipe) * 4 * self.shape.weights() / self.rates.host
        handing += bool(settings.full_weights and servers) * 2 * self.shape.weights() / _DISK
        sampling = settings.live_rounds * (handing + self._sampling(size, servers, ranks))
        online = max(learning, sampling) if samples_during_updates(recipe) and servers else learning + sampling

        n_checks = 1 + ceil(ceil((stored + live) / size) / settings.dev_every)
        checks = n_checks * (handing + self._sampling(self.work.dev, servers, ranks))
        return self._start + _SERVER_START_SECONDS * bool(started) + offline + online + checks

    def _sampling(self, episodes: int, servers: int, ranks: int) -> float:
        """Return the seconds of sampling on the servers or, if there are none, on the ranks."""
        shape = self.shape
        work = self.work
        own = ceil(episodes / (servers or ranks))
        at_once = self.recipe.vllm.episodes_per_server if servers else self.recipe.rollout.batch_size
        if servers and self.card:
            room = self.recipe.vllm.gpu_share * self.card - shape.weights() - GPU_OVERHEAD
            at_once = min(at_once, max(int(room / shape.cache(work.tokens)), 1))
        # The last episode to end is taken to be twice as long as the mean.
        steps = work.replies * (max(own / at_once, 1) + 1)
        read = steps * shape.weights() + own * work.replies * shape.cache(work.tokens) / 2
        launching = steps * shape.layers * _LAYER_SECONDS["server" if servers else "local"]
        return own * self._operations("none") / self.rates.operations + read / self.rates.bandwidth + launching

    def _scoring(self, episodes: float, ranks: int) -> float:
        holds_a_model = self.recipe.rewards.part("credit").says("holds_a_model")
        return self._start + self._reading(episodes, ranks) if holds_a_model else 0

    def _reading(self, episodes: float, ranks: int) -> float:
        return episodes * self._operations("none") / (ranks * self.rates.operations)

    def _operations(self, backward: str, with_logits: bool = True) -> float:
        tokens = self.work.tokens
        passes = 3 if backward == "trained" and self.recipe.ppo.train_vision else 1
        seeing = passes * 2 * self.shape.tower * self.shape.patches * self.work.image_tokens
        return seeing + self.shape.operations(tokens, with_logits * self.work.replies, tokens / 2, backward)

    def _trainer(self, stage: str) -> Training:
        return training_of(self.recipe, stage, self.shape)

    def _ranks(self, stage: str) -> int:
        return max(count_ranks(self.recipe, stage), 1)

    @property
    def _start(self) -> float:
        return self.rates.start + self.shape.weights() / _DISK

    @property
    def _explored(self) -> int:
        return (self.recipe.explore.tasks or self.work.train) * self.recipe.explore.rollouts

    @property
    def _used(self) -> int:
        return self.recipe.explore.used_episodes or self._explored

    @property
    def _stored(self) -> int:
        return min(self._used, self.recipe.rewards.max_episodes or self._used)
