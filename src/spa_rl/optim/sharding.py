"""DeepSpeed's ZeRO: its configuration, its engine, and its checkpoints."""

import ctypes
import logging
import platform
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from transformers.integrations.deepspeed import HfDeepSpeedConfig, unset_hf_deepspeed_config

from spa_rl.config.model import ModelConfig
from spa_rl.config.training import ShardedConfig
from spa_rl.models.loading import compute_dtype
from spa_rl.runtime import world
from spa_rl.runtime.ranks import DEVICE, join

# Elements in one exchange between ranks. DeepSpeed's default is ten times this, and costs 2 GiB a GPU.
BUCKET = 50_000_000
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


def start_deepspeed() -> Any:
    join(even_alone=True)
    import deepspeed

    deepspeed.utils.logger.setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated")  # DeepSpeed's calls, not ours.
    if DEVICE.type == "cpu":
        # Training never calls this kernel, and it takes minutes to compile.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed(dist_backend=torch.distributed.get_backend(), verbose=False)
    return deepspeed


def deepspeed_config(settings: ShardedConfig, dtype: torch.dtype) -> dict[str, Any]:
    zero: dict[str, Any] = {"stage": settings.zero_stage, "reduce_bucket_size": BUCKET, "allgather_bucket_size": BUCKET}
    if settings.zero_stage == 3:
        zero |= {
            "stage3_param_persistence_threshold": 0,
            "stage3_max_live_parameters": 10 * BUCKET,
            "stage3_max_reuse_distance": 0,
            "stage3_gather_16bit_weights_on_model_save": True,
            "sub_group_size": 2 * BUCKET,
        }
    if settings.offload != "none":
        # torch rounds each pinned buffer up to a power of two, which an 8B model cannot afford.
        zero["offload_optimizer"] = {"device": "cpu", "pin_memory": False}
    if settings.offload == "partial" and settings.zero_stage == 2:
        # Each gradient goes to its owner alone, while the backward pass continues.
        zero |= {"overlap_comm": True, "use_multi_rank_bucket_allreduce": False}
    return {
        # The trainers mark each update's last pass themselves.
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 1,
        "gradient_clipping": settings.max_grad_norm,
        "bf16": {"enabled": dtype == torch.bfloat16},
        "zero_optimization": zero,
        # DeepSpeed's own Adam is compiled on first use, and needs a CUDA toolkit that matches torch's.
        "zero_force_ds_cpu_optimizer": False,
        "zero_allow_untested_optimizer": True,
    }


@contextmanager
def loading_in_shards(settings: ShardedConfig, model: ModelConfig) -> Iterator[None]:
    """Make each rank keep only its ZeRO-3 shard of a model that is loaded in this block.

    A user's own model family is loaded whole, since it may change the weights and is checked by a forward pass.
    """
    if settings.zero_stage != 3 or model.part("family").is_users:
        yield
        return
    start_deepspeed()
    # transformers holds only a weak reference to it.
    config = HfDeepSpeedConfig(deepspeed_config(settings, compute_dtype(model)))
    try:
        with _returning_freed_memory():
            yield
    finally:
        del config
        unset_hf_deepspeed_config()


@contextmanager
def _returning_freed_memory() -> Iterator[None]:
    """Each weight is whole for a moment before it is split. glibc would keep that memory, between the shards."""
    if DEVICE.type != "cpu" or platform.libc_ver()[0] != "glibc":
        yield
        return
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_M_MMAP_THRESHOLD, 64 << 10)
    try:
        yield
    finally:
        # These are the values that glibc reaches by itself in a process that uses large tensors.
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 64 << 20)


def describe(engine: Any) -> dict[str, Any]:
    """Describe the engine that really ran, since libraries fall back to other engines without saying so."""
    sharded = type(engine).__name__ == "DeepSpeedEngine"
    if not sharded:
        return {"engine": "torch", "ranks": torch.distributed.get_world_size() if world.LAUNCHED else 1}
    offload = " with offload" if engine.zero_offload_optimizer() else ""
    return {"engine": f"DeepSpeed ZeRO-{engine.zero_optimization_stage():d}{offload}", "ranks": engine.world_size}


def bound_checkpoint_ram(files: Any, adam: torch.optim.Optimizer) -> None:
    """Limit the RAM of DeepSpeed's checkpoint engine, `files`. Otherwise all ranks hold their whole shards at once."""
    save = files.save

    def save_in_turn(state_dict: Any, path: str) -> None:
        # What is on a GPU passes through RAM. The disk is no quicker for several writers.
        with ExitStack() as turn:
            with suppress(OSError):  # Some network disks have no locks, and the run has said so.
                turn.enter_context(FileLock(Path(path).with_name(".turn")))
            save(state_dict, path)

    files.save = save_in_turn
    files.mmap = True
    adam.register_load_state_dict_post_hook(_leave_the_file)


def _leave_the_file(adam: torch.optim.Optimizer) -> None:
    """A tensor that stayed mapped would keep a deleted checkpoint on the disk."""
    for state in adam.state.values():
        state.update({name: value.clone() for name, value in state.items() if torch.is_tensor(value) and value.is_cpu})
