"""AdamW for `offload = "partial"`: the weights wait in RAM, and the moments stay on the GPU.

With everything offloaded, ZeRO-2 keeps 20 bytes a weight in RAM, which is more than 128 GiB for an 8B model.
Without the moments it keeps 10, or 12 under ZeRO-3.
"""

from itertools import cycle
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from spa_rl.runtime.ranks import DEVICE

CHUNK = 1 << 21
# One chunk goes up to the GPU while a second is updated and a third comes down.
STREAMS = 3


class StreamedAdamW(torch.optim.Optimizer):
    def __init__(self, params: Any, lr: float, weight_decay: float, model_dtype: torch.dtype) -> None:
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay})
        # The first moment moves by a tenth each step, which bf16 can follow. The second moves by a thousandth.
        self._first_moment_dtype = model_dtype
        self._backend = torch.get_device_module(DEVICE)
        self._streams = [self._backend.Stream() for _ in range(STREAMS)]

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weights in group["params"]:
                if weights.grad is not None:
                    self.update(weights, weights.grad)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """torch would first give the moments their weights' device and precision: 8 more bytes a weight in RAM."""
        super().load_state_dict(state_dict | {"state": {}})
        every_weight = [weights for group in self.param_groups for weights in group["params"]]
        for number, saved in state_dict["state"].items():
            self.state[every_weight[number]] = {
                "step": int(saved["step"]),
                "exp_avg": saved["exp_avg"].to(DEVICE, self._first_moment_dtype, copy=True),
                "exp_avg_sq": saved["exp_avg_sq"].to(DEVICE, copy=True),
            }

    @torch.no_grad()
    def update(self, weights: Tensor, gradient: Tensor, scale: float = 1.0, copy: Tensor | None = None) -> None:
        """Take a step with `scale` times the gradient, which may be on the GPU. A `copy` there gets the new weights
        too.
        """
        state = self.state[weights]
        if not state:
            state["step"] = 0
            state["exp_avg"] = torch.zeros_like(weights, dtype=self._first_moment_dtype, device=DEVICE)
            state["exp_avg_sq"] = torch.zeros_like(weights, device=DEVICE)
        tensors = (weights, gradient, state["exp_avg"], state["exp_avg_sq"], *([] if copy is None else [copy]))
        chunks = zip(*(tensor.view(-1).split(CHUNK) for tensor in tensors), strict=True)
        # Our streams wait for nothing, and RAM waits for no stream.
        self._backend.synchronize()
        for parts, stream in zip(chunks, cycle(self._streams)):
            with self._backend.stream(stream):
                self._update_chunk(parts, state["step"], scale)
        self._backend.synchronize()
        state["step"] += 1

    def _update_chunk(self, parts: tuple[Tensor, ...], step: int, scale: float) -> None:
        weights, gradient, first, second, *copies = parts
        [group] = self.param_groups
        moved = weights.to(DEVICE, non_blocking=True)
        exact_first = first.float()
        adamw(
            params=[moved],
            grads=[gradient.to(DEVICE, non_blocking=True).float() * scale],
            exp_avgs=[exact_first],
            exp_avg_sqs=[second],
            max_exp_avg_sqs=[],
            state_steps=[torch.full((), float(step), device=DEVICE)],
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            beta1=0.9,
            beta2=0.999,
            eps=1e-8,
            amsgrad=False,
            maximize=False,
            fused=True,
        )
        for target in (weights, *copies):
            target.copy_(moved, non_blocking=True)
        first.copy_(exact_first)
