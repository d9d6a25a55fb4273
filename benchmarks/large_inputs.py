"""A finished run's test episodes, many times over: reading 100,000 of them, and a report on 10,000.

python benchmarks/large_inputs.py runs/demo
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from itertools import cycle, islice
from pathlib import Path

from spa_rl.data.episode import read_episodes, write_episodes


def command(*arguments: object) -> dict[str, float]:
    started = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "spa_rl", *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return {"seconds": round(time.perf_counter() - started, 1), "peak_mb": round(usage.ru_maxrss * 1024 / 1e6)}


def enlarge(source: Path, target: Path, count: int) -> None:
    """Each copy is another task with other words, so that nothing is saved by their being alike."""

    def copies():
        for task, episode in enumerate(islice(cycle(read_episodes(source)), count)):
            turns = [turn.model_copy(update={"observation": f"{task} {turn.observation}"}) for turn in episode.turns]
            yield episode.model_copy(update={"task": task, "turns": turns})

    write_episodes(target, copies())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--report", type=Path, help="where to keep the large report")
    flags, metrics = parser.parse_args(), {}
    with tempfile.TemporaryDirectory() as scratch:
        for count in (1000, 100_000):
            enlarge(flags.run / "eval", Path(scratch), count)
            metrics[f"data check, {count:,}"] = command("data", "check", Path(scratch, "episodes.jsonl"))
        run = shutil.copytree(flags.run, Path(scratch, "run"), ignore=shutil.ignore_patterns("credit"))
        for stage in ("eval_baseline", "eval"):
            enlarge(flags.run / stage, run / stage, 5000)
        report = flags.report or run / "report.html"
        metrics["report, 10,000"] = command("report", run, "--out", report)
        metrics["report, 10,000"]["file_mb"] = round(report.stat().st_size / 1e6, 1)
    print(json.dumps(metrics, indent=2))


if __name__ == "__main__":
    main()
