"""ZeRO-2's step for `offload = "partial"`, in which only the fp32 weights travel between RAM and the GPU.

DeepSpeed's own sends the gradients to RAM too, a rank at a time, and clips, casts and clears there while the GPUs
wait. It still splits the weights, reduces the gradients and writes the checkpoints. This reads its private parts,
which is why `pyproject.toml` allows one minor version.
"""

import math
import weakref
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.linalg import vector_norm

from spa_rl.optim.streamed_adam import CHUNK, StreamedAdamW
from spa_rl.runtime.console import warn
from spa_rl.runtime.ranks import DEVICE


class PartialOffload:
    def __init__(self, zero: Any, adam: StreamedAdamW) -> None:
        """Replace two methods of `zero`, which is DeepSpeed's wrapper of `adam`."""
        self._zero = zero
        self._adam = adam
        [self._exact] = zero.single_partition_of_fp32_groups
        # This rank's share of the weights that the model runs on.
        self._working = zero.parallel_partitioned_bit16_groups[0][dist.get_rank()].detach()
        zero.temp_grad_buffer_for_gpu_offload = None
        self._gradient = torch.zeros_like(self._working)
        zero.copy_grads_in_partition = self._keep_gradient
        zero.step = self._step
        if DEVICE.type == "cuda":
            _pin(self._exact, self)

    @torch.no_grad()
    def _keep_gradient(self, parameter: Tensor, *_: object) -> None:
        zero = self._zero
        _, source, target, size = zero.grad_position[zero.get_param_id(parameter)]
        reduced = zero.get_param_gradient_attribute(parameter).view(-1)
        self._gradient[target : target + size] += reduced[source : source + size]
        zero.clear_grad_attribute(parameter)

    @torch.no_grad()
    def _step(self) -> None:
        from deepspeed.runtime.utils import all_gather_dp_groups

        zero = self._zero
        torch.get_device_module(DEVICE).synchronize()  # The gradients came on a stream of their own.
        norms = torch.stack([vector_norm(part, dtype=torch.float32) for part in self._gradient.split(CHUNK)])
        square = norms.double().square().sum()
        dist.all_reduce(square)
        norm = zero._global_grad_norm = math.sqrt(square.item())
        zero.overflow = not math.isfinite(norm)
        if not zero.overflow:
            scale = min(zero.clip_grad / (norm + 1e-6), 1.0)
            self._adam.update(self._exact, self._gradient, scale, self._working)
            all_gather_dp_groups(
                zero.bit16_groups_flat,
                zero.parallel_partitioned_bit16_groups,
                zero.real_dp_process_group,
                zero.nccl_start_alignment_factor,
                zero.allgather_bucket_size,
            )
        self._gradient.zero_()


def _pin(buffer: Tensor, owner: object) -> None:
    """Where it lies. torch's own pinning makes a copy, and rounds its size up to a power of two."""
    runtime = torch.cuda.cudart()
    if int(runtime.cudaHostRegister(buffer.data_ptr(), buffer.nbytes, 0)):
        with suppress(RuntimeError):  # CUDA reports the failure once more, at the next kernel.
            torch.ones(1, device=DEVICE)
        warn("The driver cannot pin the optimizer's RAM, so each step's copies are slower than the doctor plans.")
    else:
        weakref.finalize(owner, lambda: runtime.cudaHostUnregister(buffer.data_ptr())).atexit = False
