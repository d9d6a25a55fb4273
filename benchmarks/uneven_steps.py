"""Rollouts whose steps take from 0.1 to 30 seconds, on the local engine with a tiny model, against the ideal.

The ideal has every slot in a step at every moment, and sampling that takes no time.
"""

import argparse
import math
import random
import time
from types import SimpleNamespace

from transformers import Qwen3ForCausalLM

from spa_rl.config.rollout import RolloutConfig
from spa_rl.config.training import PretrainConfig
from spa_rl.data.renderer import Prompt, Renderer
from spa_rl.envs import grounding
from spa_rl.envs.protocol import Step
from spa_rl.models.tokenizer import train_tokenizer
from spa_rl.rollout.engines.local.engine import LocalEngine
from spa_rl.rollout.sampler import Sampler
from spa_rl.rollout.worker import RolloutWorker, new_episodes
from spa_rl.trainers.pretrain.loop import tiny_config

TURNS = 4
GROUP = 4
# One task in so many is a straggler, all of whose steps take the longest time.
STRAGGLERS = 16


def steps_of(task, straggling):
    rng = random.Random(task)
    if straggling:
        return [30 if task % STRAGGLERS == 0 else rng.uniform(0.1, 3) for _ in range(TURNS)]
    return [math.exp(rng.uniform(math.log(0.1), math.log(30))) for _ in range(TURNS)]


class Slow:
    source, preamble, state = None, (), ""

    def __init__(self, seconds):
        self.seconds = seconds

    def reset(self):
        return "Go on."

    def step(self, reply):
        time.sleep(self.seconds.pop())
        return Step("Go on.", grounding.well_formed(reply), done=not self.seconds)

    def close(self):
        pass


def timed(tasks, slots, straggling, spare=0):
    tokenizer = train_tokenizer(["Go on."], [], 300)
    engine = LocalEngine(Qwen3ForCausalLM(tiny_config(PretrainConfig(), len(tokenizer), 256)), slots)
    slow = SimpleNamespace(waits=True, open=lambda task: Slow(steps_of(task, straggling)))
    worker = RolloutWorker(
        engine, Renderer(tokenizer, Prompt(preamble=[])), slow, RolloutConfig(max_reply_tokens=8), 256
    )
    started = time.monotonic()
    episodes = Sampler(worker, shared=False).start(new_episodes(tasks, 1.0), 0, GROUP, spare)()
    return time.monotonic() - started, [sum(steps_of(episode.task, straggling)) for episode in episodes]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=1024)
    parser.add_argument("--slots", type=int, default=64)
    flags = parser.parse_args()
    seconds, lengths = timed(range(flags.episodes), flags.slots, straggling=False)
    ideal = max(sum(lengths) / flags.slots, *lengths)
    print(
        f"{len(lengths)} episodes in {seconds:.0f} s, where {ideal:.0f} s is ideal: {ideal / seconds:.0%}", flush=True
    )
    for spare in (0, 2):
        tasks = [task for task in range(STRAGGLERS + spare) for _ in range(GROUP)]
        seconds, lengths = timed(tasks, len(tasks), straggling=True, spare=spare)
        print(f"A round of {len(lengths)} with stragglers, and {spare} spare groups: {seconds:.0f} s", flush=True)


if __name__ == "__main__":
    main()
