"""DeepSpeed's ZeRO: its configuration, its engine, and reading weights that it has split."""

import logging
import warnings
from typing import Any

import torch

from spa_rl.config.training import ShardedConfig
from spa_rl.runtime import world
from spa_rl.runtime.ranks import DEVICE, join

# Elements in one exchange between ranks. DeepSpeed's default is ten times this, and costs 2 GiB a GPU.
BUCKET = 50_000_000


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


def describe(engine: Any) -> dict[str, Any]:
    """What really ran, for the stage's summary. Libraries fall back to other engines without a word."""
    sharded = type(engine).__name__ == "DeepSpeedEngine"
    if not sharded:
        return {"engine": "torch", "ranks": torch.distributed.get_world_size() if world.LAUNCHED else 1}
    offload = " with offload" if engine.zero_offload_optimizer() else ""
    return {"engine": f"DeepSpeed ZeRO-{engine.zero_optimization_stage():d}{offload}", "ranks": engine.world_size}
