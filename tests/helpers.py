import json

from spa_rl.config import RolloutSettings
from spa_rl.episode import Message
from spa_rl.exploration.local_engine import LocalEngine
from spa_rl.exploration.rollouts import Player, in_task_order

PREAMBLE = [
    Message(role="system", content="Be brief."),
    Message(role="user", content="Go shopping."),
    Message(role="assistant", content="OK"),
]


def make_player(model, renderer, tasks, max_context=2048, **settings):
    settings = RolloutSettings(**{"max_turns": 3, "max_reply_tokens": 6, "batch_size": 3} | settings)
    return Player(LocalEngine(model, settings.batch_size), renderer, tasks, settings, max_context)


def play(player, tasks=range(4), temperature=1.0, seed=0, policy_version=0):
    return in_task_order(player.play(tasks, temperature, seed, policy_version))


def load(path):
    return json.loads(path.read_text(encoding="utf-8"))


def summary(run_folder, stage):
    return load(run_folder / stage / "stage.json")["summary"]
