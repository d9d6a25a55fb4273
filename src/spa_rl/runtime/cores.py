"""The cores that we may use. A container sees all of its host's."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from spa_rl.runtime import world


def own_cores(root: Path = Path("/")) -> int:
    """This rank's share of what its affinity and its container's quota allow."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(min([cores, *_quotas(root)]) // world.LOCAL_SIZE, 1)


def _quotas(root: Path) -> Iterator[int]:
    """Of our control group and of those above it, in both of Linux's layouts."""
    listing = root / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.is_file() else ():
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        for group in (Path(path), *Path(path).parents):
            folder = root / "sys/fs/cgroup" / controllers / group.relative_to("/")
            with suppress(OSError):  # A container sees only its own part of the tree.
                quota, period = " ".join((folder / name).read_text() for name in names).split()
                if quota.isdigit():
                    yield int(quota) // int(period)
