"""Does one model get the same completion time at batch sizes 4 and 64, with cold and warm caches, in either order?

python benchmarks/completion_time.py RUN
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import fmean

from spa_rl.cli import main as spa_rl
from spa_rl.data.episode import read_episodes


def evaluate(run: Path, batch_size: int, cold: bool) -> dict:
    """A new process has cold caches. This process's are warm from its second evaluation on."""
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch, "eval")
        words = ["evaluate", str(run), str(run / "recipe.toml"), f"rollout.batch_size={batch_size}", "--out", str(out)]
        if cold:
            subprocess.run([sys.executable, "-m", "spa_rl", *words], check=True, capture_output=True)
        else:
            spa_rl(words)
        seconds = json.loads((out / "metrics.json").read_text())["avg_task_duration_sec"]
        wall = fmean(episode.seconds for episode in read_episodes(out))
    return {"batch_size": batch_size, "new_process": cold, "completion_time": seconds, "wall_time": wall}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", type=Path, help="a finished run")
    run = parser.parse_args().run
    rows = [evaluate(run, size, cold) for cold in (True, False) for size in (4, 64, 64, 4)]
    for row in rows:
        print(json.dumps(row))
    for key in ("completion_time", "wall_time"):
        least, most = min(row[key] for row in rows), max(row[key] for row in rows)
        print(f"{key}: {least:.3f} to {most:.3f} seconds, {most / least - 1:.0%} apart")


if __name__ == "__main__":
    main()
