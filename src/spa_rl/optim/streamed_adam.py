"""AdamW for `offload = "partial"`: the weights wait in RAM, and the moments stay on the GPU.

With everything offloaded, ZeRO-2 keeps 20 bytes a weight in RAM, which is more than 128 GiB for an 8B model.
Without the moments it keeps 12.
"""

from typing import Any

import torch
from torch.optim.adamw import adamw

from spa_rl.runtime.ranks import DEVICE

CHUNK = 1 << 21


class StreamedAdamW(torch.optim.Optimizer):
    def __init__(self, params: Any, lr: float, weight_decay: float, model_dtype: torch.dtype) -> None:
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay})
        # The first moment moves by a tenth each step, which bf16 can follow. The second moves by a thousandth.
        self._first_moment_dtype = model_dtype

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weights in group["params"]:
                if weights.grad is not None:
                    self._update(weights, group)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """torch gives the moments their weights' device and precision."""
        super().load_state_dict(state_dict)
        for state in self.state.values():
            state["exp_avg"] = state["exp_avg"].to(DEVICE, self._first_moment_dtype)
            state["exp_avg_sq"] = state["exp_avg_sq"].to(DEVICE)

    def _update(self, weights: torch.Tensor, group: dict[str, Any]) -> None:
        state = self.state[weights]
        if not state:
            state["step"] = 0
            state["exp_avg"] = torch.zeros_like(weights, dtype=self._first_moment_dtype, device=DEVICE)
            state["exp_avg_sq"] = torch.zeros_like(weights, device=DEVICE)
        tensors: tuple[Any, ...] = (weights, weights.grad, state["exp_avg"], state["exp_avg_sq"])
        for chunk, gradient, first, second in zip(*(tensor.view(-1).split(CHUNK) for tensor in tensors), strict=True):
            moved = chunk.to(DEVICE)
            exact_first = first.float()
            adamw(
                params=[moved],
                grads=[gradient.to(DEVICE)],
                exp_avgs=[exact_first],
                exp_avg_sqs=[second],
                max_exp_avg_sqs=[],
                state_steps=[torch.tensor(float(state["step"]), device=DEVICE)],
                lr=group["lr"],
                weight_decay=group["weight_decay"],
                beta1=0.9,
                beta2=0.999,
                eps=1e-8,
                amsgrad=False,
                maximize=False,
                fused=True,
            )
            chunk.copy_(moved)
            first.copy_(exact_first)
        state["step"] += 1
