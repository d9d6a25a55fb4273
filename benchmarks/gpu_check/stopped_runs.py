"""Whole runs, each stopped by SIGTERM in the middle of PPO and then resumed."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

RUNS = {"smoke": ["ppo.live_rounds=8"]} | ({"demo": []} if torch.cuda.is_available() else {})


def stop_and_resume(recipe: str, overrides: list[str], out: Path) -> dict:
    command = [sys.executable, "-m", "spa_rl", "run", recipe, "--out", str(out), *overrides]
    log, started = out / "ppo.partial" / "log.jsonl", time.monotonic()
    with subprocess.Popen(command, stdout=sys.stderr) as process:
        # The first line is the dev check before any training.
        while process.poll() is None and not (log.is_file() and log.read_bytes().count(b"\n") > 1):
            time.sleep(0.05)
        process.terminate()
    if not (saved := [path.name for path in out.glob("ppo.partial/resume/step-*")]):
        return {"error": f"it ended with status {process.returncode}, and no checkpoint of PPO"}
    if status := subprocess.run(command, stdout=sys.stderr).returncode:
        return {"error": f"the resumed run ended with status {status}"}
    comparison = json.loads((out / "comparison.json").read_bytes())
    scores = {"score_before": comparison["a"]["avg_reward"], "score_after": comparison["b"]["avg_reward"]}
    return {"resumed_from": saved[0], **scores, "seconds": round(time.monotonic() - started)}


if __name__ == "__main__":
    for name, settings in RUNS.items():
        with tempfile.TemporaryDirectory() as folder:
            print(json.dumps({"recipe": name} | stop_and_resume(name, settings, Path(folder))))
