"""Checking that each disk that a run writes to has room for what is still to be written."""

import os
import shutil
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import constants, try_to_load_from_cache

from spa_rl.config.recipe import Recipe
from spa_rl.models.hubs import MODELSCOPE_PREFIX
from spa_rl.pipeline.doctor.memory import GIB
from spa_rl.rollout.placement import count_servers

# Allowances, not measurements.
_BYTECODE = GIB // 4
_TEMPORARY = GIB // 4
_COMPILED_KERNELS = GIB
_SHARED_MEMORY_PER_DEVICE = GIB // 4


class Use(NamedTuple):
    name: str
    folder: Path
    size: int


def other_uses(recipe: Recipe, weights: int) -> Iterator[Use]:
    """Yield the uses of disk space outside the run's own folder."""
    yield Use("environment", Path(sys.prefix), _BYTECODE)
    yield Use("temporary files", Path(tempfile.gettempdir()), _TEMPORARY)
    name = recipe.model.name
    if name and name.startswith(MODELSCOPE_PREFIX):
        cache = _cache("MODELSCOPE_CACHE", ".cache/modelscope")
        fetched = any(cache.rglob(f"*{name.rpartition('/')[2]}/**/*.safetensors"))
        yield Use("model's cache", cache, 0 if fetched else weights)
    elif name and not Path(name).is_dir():
        yield Use("model's cache", Path(constants.HF_HUB_CACHE), max(weights - _fetched_bytes(name), 0))
    if count_servers(recipe, "eval"):
        yield Use("vLLM's cache", _cache("VLLM_CACHE_ROOT", ".cache/vllm"), _COMPILED_KERNELS)
        yield Use("Triton's cache", _cache("TRITON_CACHE_DIR", ".triton"), _COMPILED_KERNELS)
    if recipe.hardware.devices > 1 and recipe.hardware.gpu_gib:
        yield Use("NCCL", Path("/dev/shm"), recipe.hardware.devices * _SHARED_MEMORY_PER_DEVICE)


def check_disks(uses: list[Use]) -> dict[str, dict[str, object]]:
    """A finding for each file system. Uses that share one add up."""
    by_disk = defaultdict(list)
    for use in uses:
        by_disk[_mount_point(use.folder)].append(use)
    findings = {}
    for disk, own in by_disk.items():
        free = shutil.disk_usage(disk).free
        needed = sum(use.size for use in own)
        parts = ", ".join(f"{use.name} {use.size / GIB:.1f}" for use in own)
        found = f"{free / GIB:.1f} GiB free, for {needed / GIB:.1f} to come: {parts}"
        if needed > free:
            largest = max(own, key=lambda use: use.size)
            found += f". {_remedy(largest)}"
        findings[f"Disk {disk}"] = {"ok": needed <= free, "found": found}
    return findings


def _remedy(use: Use) -> str:
    if use.name == "NCCL":
        return "Start the container with --shm-size=8g, or the ranks may hang."
    return f"Free some space, or move {use.folder}: --out or SPA_WORK places the run, and SPA_STORE the caches."


def _cache(variable: str, usual: str) -> Path:
    return Path(os.environ.get(variable) or Path.home() / usual)


def _fetched_bytes(name: str) -> int:
    try:
        config = try_to_load_from_cache(name, "config.json")
    except ValueError:  # It is no hub's name, which the model's check says.
        return 0
    shards = Path(config).parent.glob("*.safetensors") if isinstance(config, str) else ()
    return sum(shard.stat().st_size for shard in shards if shard.exists())


def _mount_point(folder: Path) -> Path:
    """Find the disk that holds a folder. The folder may not exist yet, or be a link to another disk."""
    folder = folder.resolve()
    return next(path for path in (folder, *folder.parents) if os.path.ismount(path))
