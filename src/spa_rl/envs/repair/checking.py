"""Whether tasks are worth paying for: each must fail untouched and pass with its reference, both times of two."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any

from spa_rl.envs.repair.task import Grade, RepairTask, Workspace
from spa_rl.runtime.console import track
from spa_rl.runtime.cores import own_cores

VERDICTS = ("kept", "broken", "flaky")
_TIMES = 2


def check_tasks(tasks: Sequence[RepairTask]) -> dict[str, Any]:
    """The names under each verdict, and under `reasons` each name's."""
    with ThreadPoolExecutor(own_cores()) as threads:
        found = list(track(threads.map(_check, tasks), "checking", len(tasks)))
    named = dict(zip((task.name for task in tasks), found, strict=True))
    lists = {verdict: [name for name, (own, _) in named.items() if own == verdict] for verdict in VERDICTS}
    return lists | {"reasons": {name: reason for name, (_, reason) in named.items()}}


def _check(task: RepairTask) -> tuple[str, str]:
    """The reference goes the way of an agent's work: into a patch, and from there onto a clean copy."""
    try:
        with closing(Workspace(task)) as workspace:
            task.solve(workspace.box)
            reference = workspace.patch() or b""
        untouched, solved = ([task.grade(patch) for _ in range(_TIMES)] for patch in (b"", reference))
    except OSError as error:
        return "broken", f"it cannot be run: {error}"
    for how, grades in {"untouched": untouched, "with its reference": solved}.items():
        if len({grade.reward for grade in grades}) > 1:
            return (
                "flaky",
                f"{how}, it earned {' and then '.join(f'{one.reward:g}' for one in grades)}{_why(min(grades))}",
            )
    if solved[0].reward < 1:
        return "broken", f"its reference earns {solved[0].reward:g}{_why(solved[0])}"
    if untouched[0].reward > 0:
        return "broken", f"doing nothing earns {untouched[0].reward:g}"
    return "kept", "twice, doing nothing earned 0 and its reference 1"


def _why(grade: Grade) -> str:
    return f": {grade.shortfall}" + (f" ({' '.join(grade.detail.split())})" if grade.detail else "")
