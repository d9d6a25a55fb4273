"""Starting ranks on this machine. On one node they meet in a file and talk over loopback, and open no other port."""

import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from spa_rl.runtime import world
from spa_rl.runtime.cores import own_cores
from spa_rl.runtime.errors import UserError
from spa_rl.runtime.processes import Child

_SECONDS_TO_SAVE = 900


@dataclass(frozen=True)
class NodeOfRanks:
    """The machine's place among the training nodes. By default it is the only node."""

    number: int = 0
    n_nodes: int = 1
    variables: Mapping[str, str] = field(default_factory=dict)
    # Raises an error if another node is lost. Ranks that wait for it would hang.
    check: Callable[[], None] = lambda: None


_ALONE = NodeOfRanks()


def run_ranks(command: Sequence[str], n_ranks: int, node: NodeOfRanks = _ALONE) -> list[int | None]:
    """Wait until all ranks have ended or one has failed. Returns their statuses, with None for those we stopped."""
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        children = []
        for rank in range(n_ranks):
            children.append(Child(command, rank_environment(rank, n_ranks, Path(scratch), node)))
            stack.callback(children[-1].stop)
        try:
            while None in (statuses := [child.exit_status for child in children]) and not any(statuses):
                time.sleep(0.1)
                node.check()
        except UserError:
            for child in children:
                child.stop(grace_seconds=0)
            raise
        except KeyboardInterrupt:
            for child in children:
                child.ask_to_stop()
            for child in children:
                child.stop(_SECONDS_TO_SAVE)
            raise
    if 128 + signal.SIGINT in statuses:
        raise KeyboardInterrupt  # The ranks had the signal before us.
    return statuses


def rank_environment(rank: int, n_ranks: int, folder: Path, node: NodeOfRanks = _ALONE) -> dict[str, str]:
    defaults = {"OMP_NUM_THREADS": max(own_cores() // n_ranks, 1), "PYTORCH_ALLOC_CONF": "expandable_segments:True"}
    place = {
        "RANK": node.number * n_ranks + rank,
        "LOCAL_RANK": rank,
        "WORLD_SIZE": node.n_nodes * n_ranks,
        "LOCAL_WORLD_SIZE": n_ranks,
    }
    # A rented machine often names its public interface in the environment, so ours come after it.
    alone = {**world.LOOPBACK_ONLY, world.RENDEZVOUS_VARIABLE: (folder / "rendezvous").as_uri()}
    variables = {**defaults, **os.environ, **place, **(alone if node.n_nodes == 1 else {}), **node.variables}
    return {name: str(value) for name, value in variables.items()}


def run_script(arguments: Sequence[str], n_ranks: int) -> None:
    """Run a Python script on each rank, and exit with the status of the first that failed."""
    statuses = run_ranks([sys.executable, *arguments], n_ranks)
    failed = next((status for status in statuses if status), 0)
    sys.exit(128 - failed if failed < 0 else failed)
