"""Steps a second on the recorded episodes of the original environment, through Gymnasium, in one process.

python benchmarks/shop_replay.py REAL_DATA
"""

import argparse
import gzip
import json
import multiprocessing
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

import gymnasium

import spa_rl.envs  # noqa: F401
from spa_rl.envs.webshop.importing import import_shop

N_PROCESSES, N_PASSES = 7, 6


def replay(envs: dict[str, gymnasium.Env], episodes: list[dict[str, Any]]) -> tuple[float, int]:
    """Steps a second, with the resets in the time, and how many steps equal the recording."""
    answers = []
    started = time.perf_counter()
    for episode in episodes:
        env = envs[episode["goals"]]
        env.reset(options={"task": episode["task"]})
        answers += [env.step(step["action"]) for step in episode["steps"]]
    seconds = time.perf_counter() - started
    steps = [step for episode in episodes for step in episode["steps"]]
    same = sum(
        (done or page == step["observation"]) and done == step["done"] and abs(reward - step["reward"]) < 1e-9
        for (page, reward, done, *_), step in zip(answers, steps, strict=True)
    )
    return len(steps) / seconds, same


def _passes(shops: Path, episodes: list[dict[str, Any]]) -> list[tuple[float, int]]:
    envs = {folder.name: gymnasium.make("spa_rl/WebShop-v0", shop=folder) for folder in shops.iterdir()}
    return [replay(envs, episodes) for _ in range(N_PASSES)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("real_data", type=Path, help="the folder of the 1,000 real products, with conformance/")
    data = parser.parse_args().real_data
    with gzip.open(data / "conformance" / "episodes.jsonl.gz") as lines:
        episodes = [json.loads(line) for line in lines]

    with tempfile.TemporaryDirectory() as scratch:
        for goals in ("human", "synthetic"):
            Path(scratch, goals).mkdir()
            import_shop(data, Path(scratch, goals), goals, "en_core_web_sm", seed=0)
        # Each process starts with every cache empty. Only the tagged titles are kept, in the shop's folder.
        with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
            untagged, *tagged = (pool.apply(_passes, (Path(scratch), episodes)) for _ in range(1 + N_PROCESSES))
    metrics = {
        "steps": sum(len(episode["steps"]) for episode in episodes),
        "steps_as_recorded": min(same for passes in (untagged, *tagged) for _, same in passes),
        "first_pass_loading_spacy_and_tagging": untagged[0][0],
        "first_pass": median(passes[0][0] for passes in tagged),
        "later_passes": median(rate for passes in tagged for rate, _ in passes[1:]),
    }
    print(json.dumps({name: round(value) for name, value in metrics.items()}, indent=2))


if __name__ == "__main__":
    main()
