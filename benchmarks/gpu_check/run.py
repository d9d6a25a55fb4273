"""Check the GPU path on one card, offline. With no GPU it is a rehearsal, on a small model.

memory      each trainer's peak and speed at Qwen3-8B's shape, beside the plan
agreement   packed training and the local engine against plain transformers, in fp32 and bf16
runs        `smoke` and the demo, each stopped in PPO and resumed
step        a LoRA step on episodes of unequal lengths, against plain transformers with peft, and its profile
sharded     each kind of DeepSpeed's sharding and offload on one rank, resumed halfway, against the plain optimizer
full-size   every stage of `qwen3-8b` with random weights, stopped in PPO and resumed. It writes 62 GiB under TMPDIR
"""

import argparse
import json
import os
import platform
import signal
import subprocess
import sys
import tempfile
import time
from importlib.metadata import version
from pathlib import Path

from pack import ROOT, WHEELS

HERE = Path(__file__).parent
SCRIPTS = {
    "memory": HERE.parent / "gpu.py",
    "agreement": HERE / "agreement.py",
    "runs": HERE / "stopped_runs.py",
    "step": HERE / "training_step.py",
    "sharded": HERE / "sharded_steps.py",
    "full-size": HERE / "full_size.py",
}


def offline_environment(site: str) -> dict[str, str]:
    """Any packed wheels go into a folder of their own, and leave the machine's packages as they are."""
    if wheels := sorted(WHEELS.glob("*.whl")):
        install = ["install", "--quiet", "--no-index", "--no-deps", "--no-compile", "--target", site, *wheels]
        subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    path = os.pathsep.join(map(str, (ROOT / "src", ROOT / "benchmarks", site)))
    return os.environ | {"PYTHONPATH": path, "HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}


def run_piece(command: list[str], environment: dict[str, str], seconds: float) -> dict:
    """A piece prints its results as JSON lines. Those that it got to are kept if it fails or runs out of time."""
    started = time.monotonic()
    with tempfile.TemporaryFile("w+") as printed:
        process = subprocess.Popen(command, env=environment, stdout=printed, start_new_session=True)
        try:
            status = process.wait(seconds)
        except (subprocess.TimeoutExpired, KeyboardInterrupt):
            os.killpg(process.pid, signal.SIGKILL)
            status = "stopped before its end"
        printed.seek(0)
        results = [json.loads(line) for line in printed if line.startswith("{")]
    passed = status == 0 and bool(results) and not any("error" in result for result in results)
    return {"passed": passed, "status": status, "seconds": round(time.monotonic() - started), "results": results}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pieces", nargs="*", default=list(SCRIPTS), help="by default, all")
    parser.add_argument("--out", type=Path, default=Path("runs/gpu-check.jsonl"), help="gets a line for each piece")
    parser.add_argument("--seconds", type=float, default=540, help="the limit for one piece")
    flags = parser.parse_args()
    if unknown := set(flags.pieces) - set(SCRIPTS):
        parser.error(f"there is no piece {unknown.pop()}")

    import torch

    on_gpu = torch.cuda.is_available()
    machine = {"device": torch.cuda.get_device_name() if on_gpu else "CPU", "python": platform.python_version()}
    machine |= {name: version(name) for name in ("torch", "transformers", "peft", "accelerate")}
    flags.out.parent.mkdir(parents=True, exist_ok=True)
    failed = []
    with tempfile.TemporaryDirectory() as site:
        environment = offline_environment(site)
        for name in flags.pieces:
            small = ["--shape", "small", "--tokens", "512", "--steps", "1"] if name == "memory" and not on_gpu else []
            outcome = run_piece([sys.executable, str(SCRIPTS[name]), *small], environment, flags.seconds)
            with flags.out.open("a", encoding="utf-8") as stream:
                print(line := json.dumps({"piece": name, **machine, **outcome}), file=stream)
            print(line, flush=True)
            failed += [] if outcome["passed"] else [name]
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
