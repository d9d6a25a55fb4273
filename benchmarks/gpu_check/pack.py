"""Gather the wheels that a stock PyTorch machine lacks, so that the GPU check can run there with no network."""

import argparse
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
WHEELS = ROOT / "build" / "gpu-wheels"
# Beyond torch, transformers, peft, accelerate, and the usual packages such as pandas, pyarrow and matplotlib.
LACKING = """annotated-types attrs cyclopts datasets dill docstring-parser farama-notifications gymnasium hjson
jsonschema jsonschema-specifications multiprocess pydantic pydantic-core rapidfuzz referencing rich-rst rpds-py
tenacity tomli-w trl typing-inspection""".split()
PLATFORMS = ["manylinux2014_x86_64", *(f"manylinux_2_{minor}_x86_64" for minor in range(17, 35))]


def pinned(names: list[str]) -> list[str]:
    files = [ROOT / "requirements" / name for name in ("base.txt", "backends.txt")]
    lines = [line for path in files for line in path.read_text(encoding="utf-8").splitlines()]
    pins = {re.sub(r"[-_.]+", "-", line.partition("==")[0]).lower(): line for line in lines}
    return [pins.get(name, name) for name in names]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("more", nargs="*", help="other packages that the machine lacks")
    parser.add_argument("--python", default="3.12", help="the machine's version")
    parser.add_argument("--limit-mib", type=float, default=64, help="for the wheels and the checkout together")
    flags = parser.parse_args()

    shutil.rmtree(WHEELS, ignore_errors=True)
    pip = [sys.executable, "-m", "pip", "--quiet"]
    target = ["--only-binary=:all:", f"--python-version={flags.python}", *(f"--platform={name}" for name in PLATFORMS)]
    subprocess.run(
        [*pip, "download", "--no-deps", *target, "--dest", WHEELS, *pinned(LACKING + flags.more)], check=True
    )
    # DeepSpeed publishes no wheel. Ours is built for its metadata: the code that runs is the checkout's.
    build = [*pip, "wheel", "--no-deps", "--wheel-dir", WHEELS, *pinned(["deepspeed"]), ROOT]
    subprocess.run(build, check=True, env=os.environ | {"DS_BUILD_OPS": "0"})

    tracked = subprocess.run(["git", "ls-files", "-z"], cwd=ROOT, capture_output=True, text=True, check=True).stdout
    files = [*WHEELS.iterdir(), *(ROOT / name for name in tracked.split("\0"))]
    mib = sum(path.stat().st_size for path in files if path.is_file()) / 2**20
    print(f"{WHEELS} and the checkout take {mib:.1f} MiB.")
    if mib > flags.limit_mib:
        sys.exit(f"That is over the limit of {flags.limit_mib:g} MiB.")


if __name__ == "__main__":
    main()
