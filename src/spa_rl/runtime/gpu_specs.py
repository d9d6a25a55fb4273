"""The GPUs that the driver shows, and what each model of card can do. Asking takes no GPU memory."""

import os
import re
import subprocess
from dataclasses import dataclass
from typing import NamedTuple

from spa_rl.runtime import world

_MIB = 2**20


@dataclass(frozen=True)
class Gpu:
    index: str
    name: str
    memory: int
    used: int
    driver: str


class Peak(NamedTuple):
    """A card's nominal figures, a second: dense bf16 operations, and bytes read from its memory."""

    operations: float
    bandwidth: float


# TFLOP/s and GB/s. The first pattern that a card's name has decides.
_PEAKS = {
    r"[AH]\d00.*40GB": (312, 1555),
    r"A[18]00": (312, 1935),
    r"H[18]00 PCIe": (756, 2000),
    r"H100 NVL|H200 NVL": (835, 3900),
    r"H[18]00": (989, 3350),
    r"H200": (989, 4800),
    r"H20": (148, 4000),
    r"L40S": (362, 864),
    r"L40": (181, 864),
    r"L20": (119, 864),
    r"L4": (121, 300),
    r"A40": (150, 696),
    r"A10": (125, 600),
    r"RTX A6000": (155, 768),
    r"RTX 5090": (209, 1792),
    r"RTX 4090": (165, 1008),
    r"RTX 3090": (71, 936),
}


def peak_of(name: str) -> Peak | None:
    for pattern, (operations, bandwidth) in _PEAKS.items():
        if re.search(rf"\b({pattern})\b", name) and "Laptop" not in name and "MIG" not in name:
            return Peak(operations * 1e12, bandwidth * 1e9)
    return None


def find_gpus() -> list[Gpu]:
    """List the GPUs that `CUDA_VISIBLE_DEVICES` allows, in its order."""
    answer = _ask_driver()
    rows = [line.split(", ") for line in answer.stdout.splitlines()] if answer and not answer.returncode else []
    known = {}
    for index, uuid, name, memory, used, driver in rows:
        if memory.isdigit() and used.isdigit():
            known[index] = known[uuid] = Gpu(index, name, int(memory) * _MIB, int(used) * _MIB, driver)
    return [known[name] for name in world.visible_gpus(len(rows)) if name in known]


def driver_fault() -> str | None:
    """Return nvidia-smi's message if it is installed and fails, as when a container has lost its GPUs."""
    answer = _ask_driver()
    if not answer or not answer.returncode:
        return None
    return f"{answer.stdout}{answer.stderr}".strip().partition("\n")[0] or f"status {answer.returncode}"


def _ask_driver() -> subprocess.CompletedProcess[str] | None:
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    query = "--query-gpu=index,uuid,name,memory.total,memory.used,driver_version"
    try:
        return subprocess.run(["nvidia-smi", query, "--format=csv,noheader,nounits"], capture_output=True, text=True)
    except OSError:
        return None
