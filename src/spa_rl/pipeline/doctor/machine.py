"""What this machine has. Asking takes no GPU memory."""

import os
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import psutil

from spa_rl.runtime import world

_MIB = 2**20
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


@dataclass(frozen=True)
class Gpu:
    index: str
    name: str
    memory: int
    used: int
    driver: str


def find_gpus() -> list[Gpu]:
    """Those that `CUDA_VISIBLE_DEVICES` allows, in its order."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") == "":
        return []
    query = "--query-gpu=index,uuid,name,memory.total,memory.used,driver_version"
    try:
        answer = subprocess.run(
            ["nvidia-smi", query, "--format=csv,noheader,nounits"], capture_output=True, text=True, check=True
        )
    except (OSError, subprocess.CalledProcessError):
        return []
    rows = [line.split(", ") for line in answer.stdout.splitlines()]
    known = {}
    for index, uuid, name, memory, used, driver in rows:
        if memory.isdigit() and used.isdigit():
            known[index] = known[uuid] = Gpu(index, name, int(memory) * _MIB, int(used) * _MIB, driver)
    return [known[name] for name in world.visible_gpus(len(rows)) if name in known]


def total_ram() -> int:
    """A rented container often sees the whole host's, and is killed at its own limit."""
    limits = [Path(name).read_text().strip() for name in _CONTAINER_LIMITS if Path(name).is_file()]
    return min([psutil.virtual_memory().total, *(int(limit) for limit in limits if limit.isdigit())])


def free_disk(folder: Path) -> int:
    existing = next(path for path in (folder.absolute(), *folder.absolute().parents) if path.exists())
    return shutil.disk_usage(existing).free
