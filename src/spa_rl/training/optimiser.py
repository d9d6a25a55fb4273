"""One optimiser step over micro-batches, shared by every trainer that we write ourselves."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from transformers import get_scheduler

from spa_rl.config import TrainingSettings
from spa_rl.console import warn


class Optimiser:
    def __init__(self, groups: list[dict[str, Any]], settings: TrainingSettings, total_steps: int) -> None:
        """`groups` are torch's parameter groups. Each is clipped apart, so none can throttle another."""
        self._adam = torch.optim.AdamW(groups, settings.learning_rate, weight_decay=settings.weight_decay, fused=True)
        # One step is added and taken at once, because warm-up starts from a rate of 0.
        warmup = math.ceil(settings.warmup_share * total_steps)
        self._schedule = get_scheduler(settings.schedule, self._adam, warmup, total_steps + 1)
        self._adam.step()
        self._schedule.step()
        self._max_norm = settings.max_grad_norm
        self.skipped_steps = 0

    def step(self, losses: Iterable[Tensor]) -> float:
        """Descend the sum of the losses, and return it. Pass a generator, so one graph lives at a time."""
        total = 0.0
        for loss in losses:
            loss.backward()
            total += loss.item()
        norms = [torch.nn.utils.clip_grad_norm_(group["params"], self._max_norm) for group in self._adam.param_groups]
        if math.isfinite(total + float(sum(norms))):
            self._adam.step()
        else:
            self.skipped_steps += 1
            warn("A loss or gradient was not finite, so that step left the weights alone.")
        self._adam.zero_grad()
        self._schedule.step()
        return total


def trainable(module: torch.nn.Module) -> list[torch.nn.Parameter]:
    return [parameter for parameter in module.parameters() if parameter.requires_grad]
