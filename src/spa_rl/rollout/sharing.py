"""Ranks and servers that take turns on the same GPUs."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from spa_rl.models.loading import load_model
from spa_rl.models.policy import Policy
from spa_rl.runtime import ranks


class SharedDevices:
    """Every rank makes the same calls. What trains stays on the GPU, with its optimizer."""

    def __init__(self, policy: Policy, folder: Path, dtype: torch.dtype) -> None:
        self._policy = policy
        # transformers maps the files, so a machine's ranks share one copy, in the page cache.
        stored = load_model(folder, dtype, device=torch.device("cpu"))
        self._stored = {name: weight.data for name, weight in stored.named_parameters()}
        # Rank 0's, once it has started.
        self.engine: Any = None

    @contextmanager
    def lent_to_servers(self) -> Iterator[None]:
        """Give the GPUs to the servers. After an error they are not handed back, since other ranks may be gone."""
        frozen = self._policy.frozen_weights()
        for _, weight in frozen:
            weight.data = weight.new_empty(0)
        torch.cuda.empty_cache()
        ranks.gather(None)
        ranks.run_on_rank_zero(lambda: self.engine and self.engine.wake())
        yield
        ranks.run_on_rank_zero(lambda: self.engine.sleep())
        for name, weight in frozen:
            weight.data = self._stored[name].to(weight.device, weight.dtype, copy=True)
