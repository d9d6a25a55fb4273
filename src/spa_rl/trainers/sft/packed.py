"""trl's trainer on our own passes, with the loss on replies alone."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, Sampler
from trl import SFTTrainer

from spa_rl.data.episode import Episode, rows_of
from spa_rl.models.batches import micro_batches
from spa_rl.models.forward import trained_logprobs
from spa_rl.models.utilization import utilization
from spa_rl.runtime import ranks, world


class PackedTrainer(SFTTrainer):
    """The SFT trainer, for which an update is one trl step.

    Every rank gets all the episodes, and computes its share.
    """

    def __init__(self, episodes: Sequence[Episode], batch_size: int, pass_tokens: int, **options: Any) -> None:
        # trl insists on a data set, though our own loader supplies the episodes.
        options["args"].dataset_kwargs = {"skip_prepare_dataset": True}
        super().__init__(train_dataset=Dataset.from_dict({"input_ids": [[0]], "labels": [[0]]}), **options)
        self._episodes = episodes
        self._update_size = batch_size
        self._pass_tokens = pass_tokens
        self._last_update: tuple[Sequence[Episode], float] = [], 0.0

    def get_train_dataloader(self) -> DataLoader[Any]:
        seed = self.args.seed if self.args.data_seed is None else self.args.data_seed
        n_updates = math.ceil(len(self._episodes) / self._update_size)
        # Not by `set_epoch`, which does not reach a loader that was wrapped to skip what a resumed run has had.
        order = _Shuffle(len(self._episodes), lambda: seed + self.state.global_step // n_updates)
        return DataLoader(
            list(self._episodes),  # type: ignore[arg-type]
            batch_sampler=BatchSampler(order, self._update_size, drop_last=False),
            collate_fn=lambda batch: {"episodes": batch},
            generator=torch.Generator(),  # Or starting an epoch would draw from dropout's stream.
        )

    def save_state_in(self, folder: Path) -> None:
        """A checkpoint of trl's own, which `train` resumes from, as the one folder inside `folder`."""
        usual = self.args.output_dir, self.args.save_only_model
        self.args.output_dir = str(folder)
        self.args.save_only_model = False
        try:
            self._save_checkpoint(self.model, None)
        finally:
            self.args.output_dir, self.args.save_only_model = usual

    def log(self, logs: dict[str, float], *others: Any, **options: Any) -> None:
        """Log with the speed of the last update. Reading that update's loss has already waited for the GPU."""
        if "loss" in logs:
            episodes, started = self._last_update
            seconds = time.monotonic() - started
            logs["tokens_per_second"] = round(sum(episode.n_tokens for episode in episodes) / seconds)
            logs |= utilization(self.model, episodes, seconds)
        super().log(logs, *others, **options)

    def training_step(self, model: Any, inputs: dict[str, Any], num_items_in_batch: Any = None) -> Tensor:
        self._last_update = inputs["episodes"], time.monotonic()
        n_tokens = sum(len(span) for episode in inputs["episodes"] for span in episode.trained_spans)
        rows = [row for row in rows_of(inputs["episodes"]) if row.trained_spans]
        own_batches = ranks.shard(micro_batches(self.model, rows, self._pass_tokens))
        losses = []
        for number, (micro_batch, counts) in enumerate(own_batches, 1):
            last = number == len(own_batches)
            self.accelerator.gradient_state._set_sync_gradients(last)
            with nullcontext() if last or self.is_deepspeed_enabled else self.accelerator.no_sync(model):
                # Ranks average their gradients, and we want the sum.
                share = {"episodes": micro_batch, "weight": world.SIZE * counts / n_tokens}
                losses.append(super().training_step(model, share))
        return torch.stack(losses).sum()

    def compute_loss(self, model: Any, inputs: dict[str, Any], *_: Any, **__: Any) -> Tensor:
        return -trained_logprobs(model, self.model, inputs["episodes"]).sum() * inputs["weight"]


class _Shuffle(Sampler[int]):
    """An epoch's order depends on the seed and the epoch alone, so a run can resume in it."""

    def __init__(self, length: int, seed_now: Callable[[], int]) -> None:
        self._length = length
        self._seed_now = seed_now

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[int]:
        return iter(torch.randperm(self._length, generator=torch.Generator().manual_seed(self._seed_now())).tolist())
