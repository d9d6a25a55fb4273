"""How fast the shop runs through a function agent on the OpenAI SDK, beside the shop as an environment.

OMP_NUM_THREADS=1 python benchmarks/agent_speed.py RUN

Both sides play the same tasks greedily with the run's baseline model, all episodes in flight at once.
"""

import argparse
import json
import os
import tempfile
import time
from functools import cache
from pathlib import Path

from openai import DefaultHttpxClient, OpenAI

from spa_rl.pipeline.any_model import open_run
from spa_rl.pipeline.rendering import rollouts_of
from spa_rl.pipeline.run import Run
from spa_rl.rollout.worker import new_episodes

connections = DefaultHttpxClient()


@cache
def shop_run():
    return open_run(Path(os.environ["BENCHMARK_RUN"]))


def shopper(task, base_url, api_key):
    client = OpenAI(base_url=base_url, api_key=api_key, http_client=connections)
    env = shop_run().source.tasks.open(task["task"])
    messages = [{"role": "user", "content": env.reset()}]
    for _ in range(shop_run().recipe.rollout.max_turns):
        reply = client.chat.completions.create(model="policy", messages=messages).choices[0].message.content
        step = env.step(reply)
        if step.done:
            return step.reward
        messages += [{"role": "assistant", "content": reply}, {"role": "user", "content": step.observation}]
    return 0.0


def measure(name, run, model, n_episodes, out):
    with rollouts_of(run, model).workers(out) as workers:
        workers.play(new_episodes(range(4), 0.0), 0)  # This loads the tagger, and starts the server.
        started = time.monotonic()
        episodes = workers.play(new_episodes(range(n_episodes), 0.0), 0)
        seconds = time.monotonic() - started
    n_turns = sum(len(episode.turns) for episode in episodes)
    score = sum(episode.outcome for episode in episodes) / n_episodes
    print(
        f"{name}: {n_turns} turns in {seconds:.1f} s, {n_turns / seconds:.1f} a second, score {score:.4f}", flush=True
    )
    return n_turns / seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("--episodes", type=int, default=256)
    flags = parser.parse_args()
    os.environ["BENCHMARK_RUN"] = flags.run
    native = open_run(Path(flags.run))
    native.recipe = native.recipe.changed({"rollout.batch_size": flags.episodes, "rollout.history_turns": None})
    with tempfile.TemporaryDirectory() as scratch:
        rows = Path(scratch) / "tasks.jsonl"
        rows.write_text("".join(json.dumps({"task": task}) + "\n" for task in range(flags.episodes)))
        settings = {"agent.function": f"{__file__}:shopper", "tasks.train": str(rows), "tasks.test": str(rows)}
        through_agent = Run(native.recipe.changed(settings), Path(scratch))
        speeds = [
            measure(name, run, native.baseline_model, flags.episodes, Path(scratch))
            for name, run in (("Environment", native), ("Agent", through_agent))
        ]
    print(f"The agent has {speeds[1] / speeds[0]:.0%} of the environment's speed.")


if __name__ == "__main__":
    main()
