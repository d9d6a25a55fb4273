import json
from contextlib import contextmanager

import torch
from transformers import Qwen3ForCausalLM

from spa_rl.config.rollout import RolloutConfig
from spa_rl.config.training import PretrainConfig
from spa_rl.data.episode import Episode, Message, Turn
from spa_rl.envs.task_pool import TaskPool
from spa_rl.rollout.engines.local.engine import LocalEngine
from spa_rl.rollout.factory import RolloutFactory
from spa_rl.rollout.queue import GroupQueue
from spa_rl.rollout.worker import Job, RolloutWorker, in_task_order, new_episodes
from spa_rl.runtime.log import read_log
from spa_rl.runtime.ranks import DEVICE
from spa_rl.trainers.pretrain.loop import tiny_config

PREAMBLE = [
    Message(role="system", content="Be brief."),
    Message(role="user", content="Go shopping."),
    Message(role="assistant", content="OK"),
]


def untrained_model(renderer, hidden_size=32, **options):
    """With grouped key heads as in Qwen3-8B, and weights large enough for context to matter."""
    config = tiny_config(PretrainConfig(hidden_size=hidden_size), len(renderer.tokenizer), 2048, renderer.end_id)
    config.update({"num_key_value_heads": 2, "initializer_range": 0.2} | options)
    torch.manual_seed(0)
    return Qwen3ForCausalLM(config).to(DEVICE)


def related_episodes(rng, count, vocabulary=3):
    """Each takes some turns of an earlier one, so there are twins, prefixes, and long and short branches."""

    def tokens(most):
        return rng.choices(range(vocabulary), k=rng.randint(1, most))

    episodes = []
    for _ in range(count):
        turns = rng.choice(episodes).turns[: rng.randint(0, 4)] if episodes else []
        for _ in range(rng.randint(0 if turns else 1, 2)):
            turns = [*turns, Turn(observation="", reply="", context_ids=tokens(25), reply_ids=tokens(5))]
        episodes.append(Episode(task=0, turns=turns))
    return episodes


def make_worker(model, renderer, tasks, max_context=2048, **settings):
    settings = RolloutConfig(**{"max_turns": 3, "max_reply_tokens": 6, "batch_size": 3} | settings)
    return RolloutWorker(LocalEngine(model, settings.batch_size), renderer, tasks, settings, max_context)


def play(worker, tasks=range(4), temperature=1.0, seed=0, policy_version=0):
    worker.version = policy_version
    return in_task_order(worker.rollout(new_episodes(tasks, temperature), seed))


def with_turn(episode, number, **fields):
    return episode.changed(
        turns=[*episode.turns[:number], episode.turns[number].changed(**fields), *episode.turns[number + 1 :]]
    )


def paying(episode, reward):
    """Give every turn the same step reward."""
    return episode.with_turn_values(reward=[float(reward)] * len(episode.turns))


@contextmanager
def producer_link(recipe, source, model_folder, renderer, policy, out):
    """Yield the link, and a function that samples some tasks with the policy as it then stands."""
    queue = GroupQueue(recipe, TaskPool([]), first_round=0)
    with RolloutFactory(recipe, source, model_folder, renderer).producer(policy, queue, out) as link:

        def sample(tasks, temperature, version):
            link.publish(version)
            link.start(job := Job(new_episodes(tasks, temperature), 0))
            return link.episodes_of(job)

        yield link, sample


def generate(engine, requests):
    samples = {}
    for request in requests:
        engine.submit(request)
    while len(samples) < len(requests):
        samples |= engine.collect()
    for request in requests:
        engine.release(request.key)
    return [samples[request.key] for request in requests]


def plain_logprobs(model, episode):
    """Every reply position's distribution, from one ordinary forward pass with no cache."""
    with torch.no_grad():
        logits = model(torch.tensor([episode.token_ids], device=model.device)).logits[0].cpu() / (
            episode.temperature or 1
        )
    return logits.log_softmax(-1)[[position - 1 for span in episode.reply_spans for position in span]]


def replies(episodes):
    return [[turn.reply_ids for turn in episode.turns] for episode in episodes]


def load(path):
    return json.loads(path.read_text(encoding="utf-8"))


def summary(run_folder, stage):
    return load(run_folder / stage / "stage.json")["summary"]


def ppo_log(run_folder):
    return read_log(run_folder / "ppo")
