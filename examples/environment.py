"""An environment of your own, with a reward on each step, its own word on success, a metric and an argument."""

import json
import random
from pathlib import Path

import spa_rl

PAGE = "Go left or right."


class Corridor:
    n_tasks = 800

    def __init__(self, task: int, length: int = 3):
        self.length = length
        self.position = 0

    def reset(self) -> str:
        return PAGE

    def step(self, reply: str):
        move = {"left": -1, "right": 1}.get(reply.strip(), 0)
        self.position += move
        arrived = self.position == self.length
        info = {"valid": move != 0, "success": arrived, "metrics": {"distance": self.length - self.position}}
        return PAGE, move / self.length, arrived, info


if __name__ == "__main__":
    # A tiny model must first learn to talk, so it imitates a walker who goes left more often than right.
    walks = [random.Random(seed).choices(["left", "right"], weights=[2, 1], k=6) for seed in range(80)]
    records = [{"task": None, "turns": [{"observation": PAGE, "reply": move} for move in walk]} for walk in walks]
    Path("walks.json").write_text(json.dumps(records))
    settings = {"algorithm": "gigpo", "sft.data": "walks.json", "rollout.max_reply_tokens": 3, "pretrain.steps": 80}
    settings |= {"tasks.environment": f"{__file__}:Corridor", "tasks.environment_options.length": 4}
    # Every task is the same corridor, so the test tasks are training tasks too. A real environment must not set this.
    settings |= {"tasks.check_overlap": False, "eval.tasks": 20}
    settings |= {"ppo.live_rounds": 10, "ppo.episodes_per_round": 16, "ppo.temperature": 1, "ppo.learning_rate": 3e-3}
    print(spa_rl.train(spa_rl.load_recipe("smoke", settings), "runs/corridor")["changes"]["env/distance"])
