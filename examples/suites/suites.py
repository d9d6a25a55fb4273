"""Two suites from PyPI as environments. They need `pip install reasoning-gym textarena`."""

import reasoning_gym
import textarena
from reasoning_gym.utils import extract_answer


class Reasoning:
    n_tasks = 2000
    rules = "Solve the problem. Give your final answer as <answer>...</answer>."

    def __init__(self, task: int, dataset: str = "chain_sum"):
        self.dataset = reasoning_gym.create_dataset(dataset, seed=0, size=self.n_tasks)
        self.entry = self.dataset[task]

    def reset(self) -> str:
        return self.entry["question"]

    def step(self, reply: str):
        return "", self.dataset.score_answer(extract_answer(reply), self.entry), True


class Arena:
    n_tasks = 2000

    def __init__(self, task: int, game: str = "FrozenLake-v0-random-train"):
        self.env = textarena.make(game)
        self.env.reset(num_players=1, seed=task)
        self.task_key = str(self.env.state.game_state)  # Two seeds may deal the same game.

    def reset(self) -> str:
        return self.env.get_observation()[1]

    def step(self, reply: str):
        done, _ = self.env.step(reply)
        return self.env.get_observation()[1], self.env.close()[0][0] if done else 0.0, done
