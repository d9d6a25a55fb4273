"""The queue of groups, and the producer that fills it while the policy changes."""

import json
import random
import threading
from collections import Counter
from contextlib import closing
from types import SimpleNamespace

import pytest
import torch
from helpers import make_worker, plain_logprobs

from spa_rl.config.recipe import Recipe
from spa_rl.config.training import LoraConfig
from spa_rl.data.episode import Turn
from spa_rl.envs.protocol import Step
from spa_rl.envs.task_pool import TaskPool
from spa_rl.models.policy import Policy
from spa_rl.models.weights import trainable
from spa_rl.rollout.producer import Producer
from spa_rl.rollout.queue import GroupQueue
from spa_rl.rollout.weights import CopiedWeights, SameWeights
from spa_rl.rollout.worker import Job, new_episodes
from spa_rl.runtime.migrations import upgrade_rl_state

ROUNDS, GROUPS, SIZE = 30, 4, 2


def new_queue(tasks=range(1000), **ppo):
    settings = {"live_rounds": ROUNDS, "episodes_per_round": GROUPS * SIZE, "batch_size": SIZE, "group_size": SIZE}
    recipe = Recipe().changed({f"ppo.{key}": value for key, value in (settings | ppo).items()})
    return GroupQueue(recipe, TaskPool([list(tasks)]), first_round=0)


def finish(job, version):
    """The rollouts of an odd task score alike."""
    turns = [Turn(observation="", reply="")]
    for start in job.starts:
        outcome = 0.0 if start.task % 2 else float(start.rollout)
        job.episodes.append(start.changed(turns=turns, outcome=outcome, policy_version=version))


def simulate(seed, kill_chance=0.0, **ppo):
    """Groups end in a random order, and tasks that divide by 8 rarely do. Returns the batches."""
    rng, queue = random.Random(seed), new_queue(**ppo)
    batches, in_flight = [], []
    while sum(len(group.sampled) for batch in batches for group in batch) < ROUNDS * GROUPS * SIZE:
        in_flight += [(job, len(batches)) for job in queue.admit(len(batches))]
        if (batch := queue.take_batch()) is None:
            assert in_flight, "the trainer waits for a group that nobody is sampling"
            [chosen] = rng.choices(in_flight, [20 if job.starts[0].task % 8 else 1 for job, _ in in_flight])
            in_flight.remove(chosen)
            finish(*chosen)
            continue
        batches.append(batch)
        if rng.random() < kill_chance:
            state = json.loads(json.dumps(queue.state()))
            queue, in_flight = new_queue(**ppo), []
            queue.restore(state, len(batches))
    return batches


@pytest.mark.parametrize("kill_chance", [0, 0.3])
@pytest.mark.parametrize("most_samplings", [None, 1, 3])
@pytest.mark.parametrize("staleness", [0, 1, 4])
def test_every_group_is_trained_once_and_none_is_too_old(staleness, most_samplings, kill_chance):
    dynamic = {"dynamic_sampling": True, "most_samplings": most_samplings} if most_samplings else {}
    for seed in range(5):
        batches = simulate(seed, kill_chance, staleness=staleness, **dynamic)
        assert sorted(group.id for batch in batches for group in batch) == list(range(ROUNDS * GROUPS))
        ages = [number - group.episodes[0].policy_version for number, batch in enumerate(batches) for group in batch]
        assert max(ages) == staleness or (kill_chance and max(ages) < staleness)
        for batch in batches:
            assert sum(not group.is_dropped for group in batch) <= GROUPS
            assert all(group.is_dropped == bool(most_samplings and group.task % 2) for group in batch)
        assert (len(batches) < ROUNDS) == (most_samplings == 3)


def test_slow_tasks_are_trained_as_often_as_without_staleness():
    synchronous, stale = (simulate(0, staleness=staleness) for staleness in (0, 4))
    assert Counter(g.task for batch in synchronous for g in batch) == Counter(g.task for batch in stale for g in batch)


def test_the_trainer_goes_on_without_a_slow_group_until_that_would_be_too_old():
    queue = new_queue(staleness=2)
    slow, *quick = queue.admit(0)
    for version in (0, 1, 2):
        for job in [*quick, *queue.admit(version)]:
            finish(job, version)
        quick = queue.admit(version)
        assert (queue.take_batch() is None) == (version == 2)
    finish(slow, 0)
    queue.admit(2)
    assert slow.episodes in [group.episodes for group in queue.take_batch()]


def test_two_groups_of_one_task_stay_apart():
    queue = new_queue(tasks=[6])
    for job in queue.admit(0):
        finish(job, 0)
    queue.admit(0)
    rollouts = [[episode.rollout for episode in group.episodes] for group in queue.take_batch()]
    assert rollouts == [[0, 1], [2, 3], [4, 5], [6, 7]]


def test_rounds_that_an_older_checkpoint_had_sampled_ahead_come_first():
    job = Job(new_episodes([2, 2, 4, 4, 6, 6, 8, 8], 1.0), 0)
    finish(job, 4)
    live = {"unspent": 16, "samplings": 6, "ahead": [[episode.model_dump() for episode in job.episodes]]}
    state = upgrade_rl_state({"counts": [5, 40, 40], "live": live}, 0.0, ROUNDS * GROUPS * SIZE, SIZE)
    queue = new_queue(staleness=1)
    queue.restore(state["live"], next_round=5)
    assert len(queue.admit(5)) == GROUPS
    assert [episode for group in queue.take_batch() for episode in group.episodes] == job.episodes


def test_environments_are_drawn_in_their_shares():
    pool = TaskPool([range(100), range(100, 200), range(200, 300)], [5, 2, 1])
    drawn = [task // 100 for start in range(0, 80, 4) for task in pool.draw(4, random.Random(start), start)]
    assert [drawn.count(number) for number in range(3)] == [50, 20, 10]


def gated_tasks(gate):
    """Every episode has three turns. Task 0 waits in its first step until the gate opens."""

    def opened(task):
        replies = []

        def step(reply):
            assert task or gate.wait(60)
            replies.append(reply)
            return Step("A page", done=len(replies) == 3)

        return SimpleNamespace(source=None, preamble=(), state="", reset=lambda: "A page", step=step, close=list)

    return SimpleNamespace(waits=True, open=opened)


def chosen_logprobs(model, episode, number):
    shown = episode.changed(turns=episode.turns[: number + 1])
    reply = shown.turns[-1].reply_ids
    return plain_logprobs(model, shown)[-len(reply) :].gather(1, torch.tensor(reply)[:, None])[:, 0].tolist()


@pytest.mark.parametrize("in_background", [False, True], ids=["on shared devices", "in the background"])
def test_new_weights_arrive_between_turns_and_each_turn_has_its_versions_probabilities(model, renderer, in_background):
    policy, gate = Policy(model, LoraConfig(rank=4)).language_model, threading.Event()
    weights = CopiedWeights(policy) if in_background else SameWeights()
    worker = make_worker(weights.model if in_background else policy, renderer, gated_tasks(gate), batch_size=16)
    queue = new_queue(tasks=range(4), staleness=1, live_rounds=2)
    versions = []

    def publish():
        versions.append([weight.detach().clone() for weight in trainable(policy)])
        weights.save(len(versions) - 1)
        producer.send(len(versions) - 1)

    with closing(Producer(worker, weights, queue, in_background)) as producer:
        publish()
        first = producer.next_batch()
        for weight in trainable(policy):
            weight.data += 0.1 * torch.randn_like(weight)
        publish()
        # A job of the trainer's is played by the newest version, and does not wait for the slow groups.
        producer.send(check := Job(new_episodes([1], 1.0), 0))
        assert producer.episodes_of(check)[0].turn_versions == [1, 1, 1]
        gate.set()
        slow = [episode for group in producer.next_batch() if group.task == 0 for episode in group.episodes]

    assert all(group.task for group in first) and [episode.turn_versions for episode in slow] == [[0, 1, 1]] * 4
    for number, version in enumerate(slow[0].turn_versions):
        for weight, saved in zip(trainable(policy), versions[version], strict=True):
            weight.data = saved
        assert slow[0].turns[number].logprobs == pytest.approx(chosen_logprobs(policy, slow[0], number), abs=1e-4)


def test_new_weights_wait_for_a_dev_check_and_an_error_reaches_the_trainer(model, renderer):
    gate, weights = threading.Event(), SameWeights()
    worker = make_worker(model, renderer, gated_tasks(gate))
    with closing(Producer(worker, weights, new_queue(live_rounds=0), in_background=True)) as producer:
        for message in (0, check := Job(new_episodes([0], 1.0), 0), 1):
            producer.send(message)
        gate.set()
        assert producer.episodes_of(check)[0].turn_versions == [0, 0, 0]
        worker.engine.collect = lambda: 1 / 0
        producer.send(check := Job(new_episodes([1], 1.0), 0))
        with pytest.raises(ZeroDivisionError):
            producer.episodes_of(check)
