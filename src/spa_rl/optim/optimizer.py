"""The optimizer step over micro-batches and ranks, which all our own trainers share."""

import json
import math
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import Module
from transformers import PreTrainedModel, get_scheduler

from spa_rl.config.training import TrainingConfig
from spa_rl.models.weights import trainable
from spa_rl.optim import sharding
from spa_rl.optim.offload import PartialOffload
from spa_rl.optim.streamed_adam import StreamedAdamW
from spa_rl.runtime import ranks, world
from spa_rl.runtime.console import warn
from spa_rl.runtime.errors import UserError

MicroBatch = TypeVar("MicroBatch")
Result = TypeVar("Result")

_STEPS_FILE = "steps.json"
_MOST_SKIPPED_IN_A_ROW = 20
_IF_NOT_FINITE = "If the loss is your own, look for a division by 0 in it. Otherwise lower the learning rate."


class Optimizer:
    def __init__(
        self,
        model: PreTrainedModel,
        settings: TrainingConfig,
        total_steps: int,
        heads: Sequence[tuple[Module, float]] = (),
    ) -> None:
        """Set up the optimizer.

        Each of `heads` has its own learning rate, is clipped separately, and is never sharded.
        """
        sharded = getattr(settings, "zero_stage", 0)
        plain = _Muon if getattr(settings, "optimizer", None) == "muon" else _Plain
        self._main = _Sharded(model, settings) if sharded else plain(model, settings, settings.learning_rate)
        self._heads = [_Plain(head, settings, rate) for head, rate in heads]
        warmup = settings.warmup_steps or math.ceil(settings.warmup_share * total_steps)
        # Steps count from 1, because warm-up starts from a rate of 0.
        self._rate_share = get_scheduler(settings.schedule, self._main.adam, warmup, total_steps + 1).lr_lambdas[0]
        self.steps = self.skipped_steps = self._skipped_in_a_row = 0
        self._has_stepped = False

    def require_a_finite_step(self) -> None:
        """Call it when training ends."""
        if self.skipped_steps and not self._has_stepped:
            raise UserError(f"No step had a finite loss and gradient, so nothing was learned. {_IF_NOT_FINITE}")

    @property
    def summary(self) -> dict[str, Any]:
        return {"skipped_steps": self.skipped_steps, **sharding.describe(self._main.engine)}

    def step(
        self, micro_batches: Sequence[MicroBatch], compute_loss: Callable[[MicroBatch], dict[str, Tensor]]
    ) -> dict[str, float]:
        """Descend the sum of the micro-batches' `loss`. Returns every metric, summed over them."""
        own: Counter[str] = Counter()
        own_batches = ranks.shard(micro_batches)
        for number, (micro_batch, counts) in enumerate(own_batches, 1):
            self._main.expect(last=number == len(own_batches))
            metrics = self._main.engine(compute_loss, micro_batch)
            # Ranks average their gradients, and we want the sum.
            self._main.backward(metrics["loss"] * (world.SIZE * counts))
            own.update({name: value.item() * counts for name, value in metrics.items()})

        self.steps += 1
        applied = True
        for weights in (self._main, *self._heads):
            for group in weights.adam.param_groups:
                group["lr"] = weights.rate * self._rate_share(self.steps)
            applied = applied and weights.update()
        for head in self._heads:
            head.adam.zero_grad()
        self._has_stepped |= applied
        self._skipped_in_a_row = 0 if applied else self._skipped_in_a_row + 1
        if self._skipped_in_a_row == _MOST_SKIPPED_IN_A_ROW:
            raise UserError(f"{_MOST_SKIPPED_IN_A_ROW} steps in a row had no finite loss or gradient. {_IF_NOT_FINITE}")
        if not applied:
            self.skipped_steps += 1
            warn("A loss or gradient was not finite, so that step did not change the weights.")
        by_rank = ranks.gather(own)
        sums = {name: sum(metrics[name] for metrics in by_rank) for name in own}
        norm = {"grad_norm": self._main.grad_norm} if applied else {}
        return sums | norm | {"learning_rate": self._main.rate * self._rate_share(self.steps)}

    def save(self, folder: Path) -> None:
        """The weights that train, Adam's state and the place in the schedule. Every rank calls it."""
        for number, weights in enumerate((self._main, *self._heads)):
            weights.save(folder / f"weights-{number}")
        if world.IS_MAIN:
            (folder / _STEPS_FILE).write_text(json.dumps([self.steps, self.skipped_steps]))

    def load(self, folder: Path) -> None:
        for number, weights in enumerate((self._main, *self._heads)):
            weights.load(folder / f"weights-{number}")
        self.steps, self.skipped_steps = json.loads((folder / _STEPS_FILE).read_bytes())
        self._has_stepped = self.steps > self.skipped_steps

    @torch.no_grad()
    def read(
        self, work: Callable[[MicroBatch], Result], micro_batches: Sequence[MicroBatch], label: str | None = None
    ) -> list[Result]:
        """`work` of each micro-batch, where it uses the model but does not train it."""
        return ranks.map_gather(lambda micro_batch: self._main.engine(work, micro_batch), micro_batches, label)


class _Using(Module):
    """DeepSpeed follows only what happens inside its module's `forward`. This one's runs any function."""

    def __init__(self, model: Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, work: Callable[[MicroBatch], Result], micro_batch: MicroBatch) -> Result:
        return work(micro_batch)


class _Plain:
    """Every rank holds all the weights and all of Adam's state."""

    def __init__(self, module: Module, settings: TrainingConfig, rate: float) -> None:
        self.engine = _Using(module)
        self.rate = rate
        self._parameters = trainable(module)
        self.adam = torch.optim.AdamW(self._parameters, rate, weight_decay=settings.weight_decay, fused=True)
        self._max_norm = settings.max_grad_norm

    def expect(self, last: bool) -> None:
        pass

    def backward(self, loss: Tensor) -> None:
        loss.backward()

    def update(self) -> bool:
        if world.SIZE > 1:
            for parameter in self._parameters:
                assert parameter.grad is not None
                torch.distributed.all_reduce(parameter.grad.div_(world.SIZE))
        self.grad_norm = torch.nn.utils.clip_grad_norm_(self._parameters, self._max_norm).item()
        finite = math.isfinite(self.grad_norm)
        if finite:
            self._step()
        self.adam.zero_grad()
        return finite

    def _step(self) -> None:
        self.adam.step()

    def save(self, path: Path) -> None:
        if world.IS_MAIN:
            path.parent.mkdir(exist_ok=True)
            torch.save(([weight.detach() for weight in self._parameters], self.adam.state_dict()), path)

    @torch.no_grad()
    def load(self, path: Path) -> None:
        weights, state = torch.load(path, map_location="cpu", weights_only=True)
        for parameter, weight in zip(self._parameters, weights, strict=True):
            parameter.copy_(weight)
        self.adam.load_state_dict(state)


class _Muon(_Plain):
    """Muon moves the layers' matrices, and AdamW the embeddings and norms."""

    def __init__(self, model: PreTrainedModel, settings: TrainingConfig, rate: float) -> None:
        super().__init__(model, settings, rate)
        matrices = [weight for weight in trainable(model.get_decoder().layers) if weight.dim() == 2]
        # Its steps are scaled to the size of AdamW's, so that one rate serves both.
        self._muon = torch.optim.Muon(matrices, rate, settings.weight_decay, adjust_lr_fn="match_rms_adamw")

    def _step(self) -> None:
        self._muon.param_groups[0]["lr"] = self.adam.param_groups[0]["lr"]
        self._muon.step()
        self._muon.zero_grad()  # AdamW passes over a weight that has no gradient.
        self.adam.step()

    def save(self, path: Path) -> None:
        super().save(path)
        torch.save(self._muon.state_dict(), path.with_suffix(".muon"))

    def load(self, path: Path) -> None:
        super().load(path)
        self._muon.load_state_dict(torch.load(path.with_suffix(".muon"), map_location="cpu", weights_only=True))


class _Sharded:
    def __init__(self, model: PreTrainedModel, settings: Any) -> None:
        self.rate = settings.learning_rate
        dtype = model.dtype
        self.adam: torch.optim.Optimizer = (
            StreamedAdamW(trainable(model), self.rate, settings.weight_decay, dtype)
            if settings.offload == "partial"
            else torch.optim.AdamW(trainable(model), self.rate, weight_decay=settings.weight_decay, fused=True)
        )
        self.engine, *_ = sharding.start_deepspeed().initialize(
            model=_Using(model), optimizer=self.adam, config=sharding.deepspeed_config(settings, dtype)
        )
        sharding.bound_checkpoint_ram(self.engine.checkpoint_engine, self.adam)
        if settings.zero_stage == 2 and isinstance(self.adam, StreamedAdamW):
            PartialOffload(self.engine.optimizer, self.adam)

    def expect(self, last: bool) -> None:
        self.engine.set_gradient_accumulation_boundary(last)

    def backward(self, loss: Tensor) -> None:
        self.engine.backward(loss, scale_wrt_gas=False)

    def update(self) -> bool:
        self.engine.step()
        self.grad_norm = float(self.engine.get_global_grad_norm() or 0)
        return bool(self.engine.was_step_applied())

    def save(self, path: Path) -> None:
        self.engine.save_checkpoint(str(path), "zero", exclude_frozen_parameters=True)

    def load(self, path: Path) -> None:
        if self.engine.load_checkpoint(str(path), "zero", load_module_strict=False)[0] is None:
            raise UserError(f"DeepSpeed cannot read {path}. Every machine must see the run's folder.")
