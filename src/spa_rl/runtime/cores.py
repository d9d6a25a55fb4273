"""The cores and RAM that we may use. A container sees all of its host's, and is held to less."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from spa_rl.runtime import world


def own_cores(root: Path = Path("/")) -> int:
    """Return this rank's share of the cores that its affinity and its container's quota allow."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    limits = _limits(root, "cpu", ("cpu.cfs_quota_us", "cpu.cfs_period_us"), ("cpu.max",))
    return max(min([cores, *(int(quota) // int(period) for quota, period in limits)]) // world.LOCAL_SIZE, 1)


def total_ram(root: Path = Path("/")) -> int:
    limits = _limits(root, "memory", ("memory.limit_in_bytes",), ("memory.max",))
    return min([psutil.virtual_memory().total, *(int(limit) for [limit] in limits)])


def _limits(root: Path, controller: str, older: tuple[str, ...], newer: tuple[str, ...]) -> Iterator[list[str]]:
    """The words of those files, for our control group and those above it, in both of Linux's layouts."""
    listing = root / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.is_file() else ():
        _, controllers, path = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        for group in (Path(path), *Path(path).parents):
            folder = root / "sys/fs/cgroup" / controllers / group.relative_to("/")
            with suppress(OSError):  # A container sees only its own part of the tree.
                words = " ".join((folder / name).read_text() for name in (older if controllers else newer)).split()
                if words[0].isdigit():
                    yield words
