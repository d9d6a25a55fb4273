"""RL on environments whose steps take very different times, with and without staleness.

A tiny random model is sampled and trained, through the real `ppo` stage. The environment sleeps through its steps, and
the credit method sleeps through each round, as a large model's update would.
"""

import argparse
import math
import random
import tempfile
import time
from pathlib import Path

TURNS = 4
GROUP = 4
EPISODES_PER_ROUND = 32
UPDATE_SECONDS = 0.5
# In the first benchmark, one task in so many is slow.
ONE_IN = 8


def step_seconds(task, kind):
    if kind == "stragglers":
        return [1.0 if task % ONE_IN == 0 else 0.05] * TURNS
    rng = random.Random(task)
    return [math.exp(rng.uniform(math.log(0.01), math.log(3))) for _ in range(TURNS)]


class Slow:
    n_tasks = 10_000
    waits = True

    def __init__(self, task, kind: str):
        self.task = task
        self.steps = step_seconds(task, kind)
        self.metrics = {"slow": float(task % ONE_IN == 0), "seconds": sum(self.steps)}

    def reset(self):
        return "Go on."

    def step(self, reply):
        # The dev tasks are quick, so that the figures are those of training alone.
        time.sleep(self.steps.pop() * (self.task >= 2))
        return "Go on.", len(reply) % 2, not self.steps, {"metrics": self.metrics}


def slow_credit(episodes, context):
    time.sleep(UPDATE_SECONDS)
    return [[turn.env_reward for turn in episode.turns] for episode in episodes]


def train(folder, kind, staleness, rounds, slots):
    """Return the log's line for each round."""
    from spa_rl.config.loading import load_recipe
    from spa_rl.pipeline.runner import run_pipeline
    from spa_rl.runtime.log import read_log

    settings = {"algorithm": "grpo", "model.name": str(folder / "model"), "model.max_context": 256}
    settings |= {"tasks.environment": f"{__file__}:Slow", "tasks.environment_options.kind": kind}
    settings |= {"tasks.test_tasks": 1, "tasks.dev_tasks": 1, "tasks.check_overlap": False}
    settings |= {"eval.tasks": 1, "ppo.dev_tasks": 1, "ppo.dev_every": rounds, "ppo.kl_weight": 0}
    settings |= {
        "rewards.credit": f"{__file__}:slow_credit",
        "rollout.max_reply_tokens": 2,
        "rollout.batch_size": slots,
    }
    settings |= {"ppo.group_size": GROUP, "ppo.episodes_per_round": EPISODES_PER_ROUND, "ppo.batch_size": 32}
    settings |= {"ppo.live_rounds": rounds, "ppo.staleness": staleness, "rewards.match_outcome": False}
    out = folder / f"{kind}-{staleness}"
    run_pipeline(load_recipe("smoke", settings), out, "ppo", overwrite=False)
    return read_log(out / "ppo")[1:]


def save_tiny_model(folder):
    from transformers import Qwen3ForCausalLM

    from spa_rl.config.training import PretrainConfig
    from spa_rl.models.tokenizer import train_tokenizer
    from spa_rl.trainers.pretrain.loop import tiny_config

    tokenizer = train_tokenizer(["Go on."], [], 300)
    tokenizer.save_pretrained(folder)
    Qwen3ForCausalLM(tiny_config(PretrainConfig(hidden_size=32), len(tokenizer), 256)).save_pretrained(folder)


def total(lines, key):
    return sum(line[key] for line in lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--rounds", type=int, default=32, help="of the first benchmark. The second has eight times more"
    )
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        save_tiny_model(folder / "model")
        for staleness in (0, 4):
            lines = train(folder, "stragglers", staleness, rounds, slots=5 * EPISODES_PER_ROUND)
            print(
                f"One task in {ONE_IN} is 20 times slower. Staleness {staleness}: {total(lines, 'seconds'):.0f} s, "
                f"slow tasks {total(lines, 'env/slow') / rounds:.1%} of the episodes trained on, "
                f"oldest token {max(line['staleness'] for line in lines)} rounds old",
                flush=True,
            )
        slots = 64
        lines = train(folder, "uneven", 16, 8 * rounds, slots)
        environment = total(lines, "env/seconds") * EPISODES_PER_ROUND / slots
        ideal = max(environment, total(lines, "seconds_training") + UPDATE_SECONDS * len(lines))
        seconds = total(lines, "seconds")
        print(f"Uneven steps, staleness 16: {seconds:.0f} s, where {ideal:.0f} s is ideal: {ideal / seconds:.0%}")


if __name__ == "__main__":
    main()
