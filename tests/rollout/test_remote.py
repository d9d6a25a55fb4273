"""The trainer's end of several nodes, on torch's real store. The test sends what the nodes would send."""

import socket
import time
from datetime import timedelta

import pytest
import torch.distributed as dist

from spa_rl.data.episode import Episode, Turn
from spa_rl.rollout import messages
from spa_rl.rollout.remote import RemoteWorker
from spa_rl.rollout.weights import version_folder
from spa_rl.rollout.worker import Job, new_episodes
from spa_rl.runtime.errors import STOP_ASKED, StopAsked, UserError
from spa_rl.runtime.nodes import Cluster


class Nodes:
    """A worker with the samplers `a` on node 1 and `b` on node 2."""

    def __init__(self, folder):
        listening = socket.create_server(("127.0.0.1", 0))
        port = listening.getsockname()[1]
        self.server = dist.TCPStore(
            "127.0.0.1", port, is_master=True, timeout=timedelta(seconds=5), master_listen_fd=listening.detach()
        )
        self.cluster = Cluster(host="127.0.0.1", port=port, prefix="run", folder=folder, node=0, silence_seconds=0.5)
        order = messages.SamplingOrder(model=folder, logs=folder, versions=folder)
        self.worker = RemoteWorker(self.cluster, order, [1, 2], join_seconds=0.1)
        self.store = self.cluster.connect()
        self.trainer = messages.trainers_mailbox(self.store, self.store.get(messages.SAMPLING_KEY).decode())
        self.join(1, "a")
        self.join(2, "b")
        self.worker.wait_until_ready()

    def join(self, node, name):
        self.trainer.send(messages.Heartbeat(node=node, samplers=[name]))
        self.trainer.send(messages.Ready(sampler=name, capacity=4))

    def settle(self):
        self.store.check(["anything"])  # A round trip, after which the store has all that was sent.
        self.worker.advance()
        self.worker.advance()
        self.worker._store.check(["anything"])

    def mail_of(self, name):
        self.settle()
        return list(messages.samplers_mailbox(self.store, name).receive())

    def finish(self, name, plays, reply="yes"):
        for play in plays:
            turns = [Turn(observation="", reply=reply)]
            episodes = messages.Episodes.of([start.changed(turns=turns, outcome=1.0) for start in play.starts.unpack()])
            self.trainer.send(
                messages.Played(sampler=name, number=play.number, episodes=episodes, environment_seconds=0)
            )
        self.settle()


@pytest.fixture
def nodes(tmp_path):
    return Nodes(tmp_path)


def test_a_silent_nodes_tasks_are_played_elsewhere_and_its_late_results_are_ignored(nodes):
    nodes.worker.start(job := Job(new_episodes([1, 1, 2, 2], 1.0), seed=7))
    first, second = nodes.mail_of("a"), nodes.mail_of("b")
    nodes.finish("a", first)
    time.sleep(0.6)
    nodes.trainer.send(messages.Heartbeat(node=1, samplers=["a"]))
    [again] = nodes.mail_of("a")
    assert (again.starts, again.seed) == (second[0].starts, 7)
    nodes.join(2, "b")
    nodes.finish("b", second, reply="late")
    assert not job.is_done and nodes.mail_of("b") == [messages.Command(kind="restart")]
    nodes.finish("a", [again])
    assert [(one.task, one.rollout, one.turns[0].reply) for one in job.episodes] == [
        (task, rollout, "yes") for task in (1, 2) for rollout in (0, 1)
    ]


def test_a_new_sampler_gets_the_newest_version_first_and_a_folder_stays_while_a_sampler_needs_it(nodes, tmp_path):
    for version in range(3):
        version_folder(tmp_path, version).mkdir()
        nodes.worker.change_weights(version, load=None)
    nodes.trainer.send(messages.Done(sampler="a", version=2))
    nodes.trainer.send(messages.Done(sampler="b", version=1))
    nodes.settle()
    assert [version_folder(tmp_path, version).exists() for version in range(3)] == [False, True, True]
    nodes.join(2, "c")
    nodes.settle()
    nodes.worker.start(Job(new_episodes([1, 2], 1.0), seed=0))
    version, play = nodes.mail_of("c")
    assert version == messages.NewVersion(version=2) and play.kind == "play"


def test_an_episode_larger_than_the_stores_limit_arrives_whole(nodes):
    nodes.worker.start(job := Job([Episode(task=1)], seed=0))
    nodes.finish("a", nodes.mail_of("a"), reply="é" * 5_000_000)
    assert job.episodes[0].turns[0].reply == "é" * 5_000_000 and nodes.server.num_keys() < 10


def test_an_error_stops_the_run_only_when_no_sampler_is_left(nodes):
    nodes.trainer.send(messages.Failed(sampler="a", error="Its GPU is gone."))
    nodes.settle()
    nodes.trainer.send(messages.Failed(sampler="b", error="The environment raised."))
    with pytest.raises(UserError, match="The environment raised"):
        nodes.settle()


def test_the_run_gives_up_when_no_node_comes_back(nodes):
    with pytest.raises(UserError, match="Every node that samples has been lost"):
        nodes.worker._wait_until(lambda: False)


def test_no_result_is_taken_after_a_signal(nodes):
    nodes.worker.start(job := Job([Episode(task=1)], seed=0))
    plays = nodes.mail_of("a")
    STOP_ASKED.set()
    try:
        with pytest.raises(StopAsked):
            nodes.finish("a", plays)
    finally:
        STOP_ASKED.clear()
    assert not job.episodes


def test_a_folder_that_is_not_shared_is_named(nodes):
    with pytest.raises(UserError, match="every node shares"):
        nodes.cluster.read_order("0" * 32, messages.SamplingOrder)
