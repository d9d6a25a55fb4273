"""A real `spa-rl shop serve` under many sessions at once: are its episodes right, and does it stay as quick and small?

python benchmarks/shop_sessions.py SHOP
"""

import argparse
import json
import random
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from threading import Barrier, local

import psutil

from spa_rl.envs.protocol import Step
from spa_rl.envs.webshop.actions import search_for
from spa_rl.envs.webshop.storefront import open_storefront
from spa_rl.envs.webshop.tasks import WebShopEnv, WebShopTasks

_MAX_TURNS = 8


@contextmanager
def serving(shop: Path, *flags: str) -> Iterator[tuple[str, psutil.Process]]:
    command = [sys.executable, "-m", "spa_rl", "shop", "serve", str(shop), "--port", "0", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            assert server.stderr
            first_line = server.stderr.readline()
            address = re.search(r"http://\S+", first_line)
            assert address, first_line
            yield address[0], psutil.Process(server.pid)
        finally:
            server.terminate()


def wander(env: WebShopEnv, seed: int) -> list[Step]:
    """Random clicks, with a leaning to buy."""
    rng, steps = random.Random(seed), []
    while len(steps) < _MAX_TURNS and not (page := env.visit.page).done:
        label = "buy now" if page.offers("buy now") and rng.random() < 0.4 else rng.choice(page.clickables)
        steps.append(env.step(f"Action: {search_for(page.instruction) if page.has_search_bar else f'click[{label}]'}"))
    return steps


def play_rounds(url: str, n_sessions: int, n_rounds: int) -> Iterator[dict[int, list[Step]]]:
    """In each round, every session is open before any takes a step. Each has its own connection and thread."""
    all_open, own = Barrier(n_sessions, timeout=300), local()

    def play(seed: int) -> list[Step]:
        if not hasattr(own, "tasks"):
            own.tasks = WebShopTasks(open_storefront(url))
        with closing(own.tasks.open(seed % len(own.tasks))) as env:
            all_open.wait()
            return wander(env, seed)

    with ThreadPoolExecutor(n_sessions) as pool:
        for first in range(0, n_rounds * n_sessions, n_sessions):
            seeds = range(first, first + n_sessions)
            yield dict(zip(seeds, pool.map(play, seeds), strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shop", type=Path)
    parser.add_argument("--sessions", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=41)
    flags = parser.parse_args()
    tasks = WebShopTasks(open_storefront(flags.shop))
    n_episodes = n_same = n_steps = 0
    seconds = 0.0
    with serving(flags.shop) as (url, server):
        started = time.perf_counter()
        for number, episodes in enumerate(play_rounds(url, flags.sessions, flags.rounds)):
            seconds += time.perf_counter() - started
            n_steps += sum(map(len, episodes.values()))
            n_episodes += len(episodes)
            n_same += sum(steps == wander(tasks.open(seed % len(tasks)), seed) for seed, steps in episodes.items())
            # The first round, which opens the connections and loads spaCy, has a line of its own.
            if number % 8 == 0:
                metrics = {"ms_a_step": round(1000 * seconds / n_steps, 2), "server_mb": server.memory_info().rss >> 20}
                print(json.dumps({"episodes": n_episodes, "same_as_in_process": n_same} | metrics), flush=True)
                n_steps, seconds = 0, 0.0
            started = time.perf_counter()


if __name__ == "__main__":
    main()
