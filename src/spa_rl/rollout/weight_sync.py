"""How each version of a policy that is being trained reaches the engine."""

import copy
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel

from spa_rl.models.policy import Policy
from spa_rl.models.weights import trainable

# Takes a copy of a version's weights, and returns what later puts that copy into the engine.
Capture = Callable[[int], Callable[[], None]]


def nothing_to_capture(version: int) -> Callable[[], None]:
    return lambda: None


def twin_of(policy: PreTrainedModel) -> tuple[PreTrainedModel, Capture]:
    """A policy that can sample while the first one trains. The two share their frozen weights."""
    twin = copy.deepcopy(policy, {id(weight): weight for weight in policy.parameters() if not weight.requires_grad})

    def capture(version: int) -> Callable[[], None]:
        weights = [weight.detach().clone() for weight in trainable(policy)]

        @torch.no_grad()
        def install() -> None:
            for own, weight in zip(trainable(twin), weights, strict=True):
                own.copy_(weight)

        return install

    return twin, capture


class VersionFolders:
    """Each version reaches the servers through a folder, which goes when the next one is in use."""

    def __init__(self, policy: Policy, root: Path, engine: Any) -> None:
        self._policy = policy
        self._root = root
        self._engine = engine
        self._saved: Path | None = None
        self._in_use: Path | None = None

    def __call__(self, version: int) -> Callable[[], None]:
        folder = self._root / f"version-{version}"
        if folder != self._saved:
            self._policy.save_weights(folder)
            self._saved = folder
        return lambda: self._use(folder)

    def _use(self, folder: Path) -> None:
        if self._engine and folder != self._in_use:
            use = self._engine.use_adapter if self._policy.adapted else self._engine.use_weights
            use(folder)
            if self._in_use:
                shutil.rmtree(self._in_use)
            self._in_use = folder
