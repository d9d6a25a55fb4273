"""Rollouts, SFT and a GRPO round, each beside its peers. Contenders take turns, and every run has a fresh process."""

import argparse
import json
import multiprocessing
import os
import tempfile
import time
from collections import defaultdict
from functools import partial
from pathlib import Path
from statistics import median

import torch

from spa_rl.eval.formats import markdown
from spa_rl.models.products import product
from speed import measuring
from speed.workload import MODELS, prepare

# The episodes of each contest.
SIZES = {
    "tiny": {"rollouts": 32, "SFT": 32, "GRPO round": 32},
    "SmolLM2": {"rollouts": 4, "SFT": 8, "GRPO round": 4},
}


def matrix_rate() -> float:
    """The limit, in FLOP/s: the best of 20 large products by torch's default kernel, and 20 by our choice."""
    a, b, times = torch.randn(2048, 2048), torch.randn(2048, 2048), []
    for multiply in [torch.matmul, product] * 20:
        started = time.perf_counter()
        multiply(a, b)
        times.append(time.perf_counter() - started)
    return 2 * 2048**3 / min(times)


def table(results: dict) -> str:
    rows = [["Model", "Work", "Contender", "Seconds", "Peak MB", "Ours is faster by", "Share of the limit"]]
    for model, contests in results["contests"].items():
        for contest, runs in contests.items():
            seconds = {name: median(run["seconds"] for run in own) for name, own in runs.items()}
            for name, own in runs.items():
                ratio = seconds[name] / own[0]["episodes"] / (seconds["ours"] / runs["ours"][0]["episodes"])
                share = own[0]["sft_flops"] / seconds[name] / results["flops"]
                work = f"{contest}, {own[0]['episodes']} episodes"
                metrics = f"{seconds[name]:.1f}", f"{median(run['peak_mb'] for run in own):,.0f}"
                beside = "" if name.startswith("ours") else f"{ratio:.1f}", f"{share:.0%}" * (contest == "SFT")
                rows.append([model, work, name, *metrics, *beside])
    return markdown(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("real_data", type=Path, help="the folder with webshop_sft.json")
    parser.add_argument("--out", type=Path, default=Path("runs/speed.json"))
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--contests", nargs="+", choices=measuring.CONTESTS, default=list(measuring.CONTESTS))
    parser.add_argument("--repeats", type=int, default=3)
    flags = parser.parse_args()
    forks = multiprocessing.get_context("forkserver")
    forks.set_forkserver_preload(["speed.measuring"])
    cpu = f"{torch.cpu.get_capabilities().get('cpu_name')} with {torch.backends.cpu.get_cpu_capability()}"
    results = {"cpu": cpu, "cores": os.cpu_count(), "flops": matrix_rate()}
    results |= {"contests": defaultdict(dict), "compact": {}}

    with tempfile.TemporaryDirectory() as scratch, forks.Pool(1, maxtasksperchild=1) as pool:
        for model in flags.models:
            prepare(flags.real_data / "webshop_sft.json", model, folder := Path(scratch, model))
            results["compact"][model] = measuring.tokens_in_each_mode(folder)
            for contest in flags.contests:
                size, run = SIZES[model][contest], partial(pool.apply, measuring.measure)
                entries = [(name, name, size) for name in measuring.CONTESTS[contest]]
                entries += [("ours, at ten times", "ours", 10 * size)] * (model == "tiny" and contest != "GRPO round")
                runs = results["contests"][model][contest] = defaultdict(list)
                for label, name, n_episodes in entries * flags.repeats:
                    runs[label].append(run((folder, contest, name, n_episodes)))
                    print(model, contest, label, runs[label][-1], flush=True)

    flags.out.parent.mkdir(parents=True, exist_ok=True)
    flags.out.write_text(json.dumps(results, indent=2))
    print(f"\n{results['cpu']}, {results['cores']} cores, {results['flops'] / 1e9:.0f} GFLOP/s\n\n{table(results)}\n")
    for model, tokens in results["compact"].items():
        print(f"{model}: compact saves {1 - tokens['compact'] / tokens['text']:.1%} of {tokens['text']:,} tokens")


if __name__ == "__main__":
    main()
