"""Whether a task can be graded: it must fail when it is untouched, and pass with its reference."""

import threading
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from spa_rl.envs.repair.boxes import closing_on_error
from spa_rl.envs.repair.task import Grade, RepairTask
from spa_rl.runtime.console import track, warn
from spa_rl.runtime.cores import own_cores
from spa_rl.runtime.files import read_json, write_json
from spa_rl.runtime.seeds import derive_seed

VERDICTS = ("kept", "broken", "flaky")
_MOST_WARNINGS = 5


def check_tasks(tasks: Sequence[RepairTask]) -> dict[str, Any]:
    """Check each task twice. Return the names under each verdict, and under `reasons` the reason for each name."""

    def check(task: RepairTask) -> tuple[str, str]:
        try:
            return _check(task, times=2)
        except OSError as error:
            return "broken", f"it cannot be run: {error}"

    with ThreadPoolExecutor(own_cores()) as threads:
        found = list(track(threads.map(check, tasks), "checking", len(tasks)))
    named = dict(zip((task.name for task in tasks), found, strict=True))
    lists = {verdict: [name for name, (own, _) in named.items() if own == verdict] for verdict in VERDICTS}
    return lists | {"reasons": {name: reason for name, (_, reason) in named.items()}}


class FirstUseChecks:
    """Checks each task once, when a run first needs it. A data set may have far more tasks than a run will draw."""

    def __init__(self, folder: Path | None, settings_digest: str) -> None:
        self._folder = folder
        self._settings_digest = settings_digest
        self._locks: dict[str, threading.Lock] = defaultdict(threading.Lock)
        self._verdicts: dict[str, tuple[str, str]] = {}
        self._n_broken = 0

    def require_gradable(self, task: RepairTask) -> None:
        """Raise `OSError` for a broken task. Its episodes are then harness errors, which are counted and never scored.

        A check that cannot be run raises too. That is not remembered, since its cause may pass.
        """
        with self._locks[task.name]:
            if task.name not in self._verdicts:
                self._verdicts[task.name] = verdict, reason = self._stored_or_new(task)
                self._n_broken += verdict != "kept"
                if verdict != "kept" and (self._n_broken <= _MOST_WARNINGS or self._n_broken % 100 == 0):
                    warn(f"{self._n_broken} task(s) so far are broken, and are left out. {task.name}: {reason}")
        verdict, reason = self._verdicts[task.name]
        if verdict != "kept":
            raise OSError(f"{task.name} is broken, and is left out: {reason}")

    def _stored_or_new(self, task: RepairTask) -> tuple[str, str]:
        # Each task has a file of its own, so that several nodes can share the folder.
        path = self._folder and self._folder / f"{task.digest[:32]}-{derive_seed(self._settings_digest):08x}.json"
        if path and path.is_file():
            stored = read_json(path)
            return stored["verdict"], stored["reason"]
        verdict, reason = _check(task, times=1)
        if path:
            write_json(path, {"version": 1, "task": task.name, "verdict": verdict, "reason": reason})
        return verdict, reason


def _check(task: RepairTask, times: int) -> tuple[str, str]:
    """The reference goes the same way as an agent's work."""

    def grade_reference() -> Grade:
        with closing_on_error(task.start()) as box:
            task.solve(box)
        return task.finish(box, reuse=False)[1]

    solved = [grade_reference() for _ in range(times * task.has_reference)]
    untouched = [task.finish(None, reuse=times == 1)[1] for _ in range(times)]
    for how, grades in {"untouched": untouched, "with its reference": solved}.items():
        if len({grade.reward for grade in grades}) > 1:
            rewards = " and then ".join(f"{grade.reward:g}" for grade in grades)
            return "flaky", f"{how}, it earned {rewards}{_why(min(grades))}"
    if solved and solved[0].reward < 1:
        return "broken", f"its reference earns {solved[0].reward:g}{_why(solved[0])}"
    if untouched[0].reward > 0:
        return "broken", f"doing nothing earns {untouched[0].reward:g}"
    if solved:
        return "kept", "doing nothing earns 0, and its reference earns 1"
    if untouched[0].shortfall != "a test still fails":
        return "broken", f"it has no reference, and its tests give no verdict{_why(untouched[0])}"
    return "kept", "doing nothing earns 0. It has no reference, so it is not known to be solvable"


def _why(grade: Grade) -> str:
    return f": {grade.shortfall}" + (f" ({' '.join(grade.detail.split())})" if grade.detail else "")
