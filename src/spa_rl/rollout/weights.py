"""How each version of the policy gets from the trainer to the engine."""

import copy
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor
from transformers import PreTrainedModel

from spa_rl.models.policy import Policy
from spa_rl.models.weights import trainable


class WeightStore(Protocol):
    """A weight store carries each version of the policy from the trainer to the engine."""

    def save(self, version: int) -> None:
        """Keep the policy as it stands. The trainer calls this, on every rank."""

    def load(self, version: int) -> None:
        """Put a saved version into the engine. The producer calls this once for each version, in order."""


class SameWeights:
    """The store for an engine that samples from the trainer's own model, so that nothing needs to move."""

    def save(self, version: int) -> None:
        pass

    def load(self, version: int) -> None:
        pass


class CopiedWeights:
    """The store for an engine in this process that samples while the trainer updates."""

    def __init__(self, policy: PreTrainedModel) -> None:
        self._policy = policy
        self._saved: dict[int, list[Tensor]] = {}
        frozen = {id(weight): weight for weight in policy.parameters() if not weight.requires_grad}
        # The model for the engine. It shares the policy's frozen weights.
        self.model = copy.deepcopy(policy, frozen)

    def save(self, version: int) -> None:
        self._saved[version] = [weight.detach().clone() for weight in trainable(self._policy)]

    @torch.no_grad()
    def load(self, version: int) -> None:
        for own, weight in zip(trainable(self.model), self._saved.pop(version), strict=True):
            own.copy_(weight)


class WeightFolders:
    """The store for servers and other nodes. Each version is a folder, which is deleted when the next one is in use."""

    def __init__(self, policy: Policy, root: Path, use: Callable[[Path], None]) -> None:
        self._policy = policy
        self._root = root
        self._use = use
        self._in_use: Path | None = None

    def save(self, version: int) -> None:
        self._policy.save_weights(version_folder(self._root, version))

    def load(self, version: int) -> None:
        folder = version_folder(self._root, version)
        self._use(folder)
        if self._in_use:
            shutil.rmtree(self._in_use)
        self._in_use = folder


def version_folder(root: Path, version: int) -> Path:
    return root / f"version-{version}"
