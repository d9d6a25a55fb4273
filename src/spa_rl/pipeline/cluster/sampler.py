"""A sampler's program. It runs an engine and environments on one node, and plays the parcels that it is sent."""

import sys
import threading
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import torch.distributed as dist

from spa_rl.pipeline.cluster.supervisor import REPORTED_AN_ERROR, TOLD_TO_RESTART
from spa_rl.pipeline.launch import StageOrder
from spa_rl.pipeline.rendering import rollouts_of
from spa_rl.rollout import messages
from spa_rl.rollout.weights import version_folder
from spa_rl.rollout.worker import Job, RolloutWorker
from spa_rl.runtime import nodes
from spa_rl.runtime.errors import UserError, run_command
from spa_rl.runtime.nodes import Cluster, Mailbox

_SECONDS_BETWEEN_LOOKS = 0.01


class Sampler:
    def __init__(
        self,
        name: str,
        worker: RolloutWorker,
        load_version: Callable[[int], None],
        trainer: Mailbox[messages.ToTrainer],
    ) -> None:
        self._name = name
        self._worker = worker
        self._load_version = load_version
        self._trainer = trainer
        self._inbox: deque[messages.ToSampler] = deque()
        self._jobs: dict[int, Job] = {}
        self._reported_seconds = 0.0
        self._is_asleep = False
        self._has_mail = threading.Event()

    def listen(self, mailbox: Mailbox[messages.ToSampler], closed: threading.Event) -> None:
        """Run in a thread of its own, since the worker may be waiting for an environment."""
        while not closed.wait(_SECONDS_BETWEEN_LOOKS):
            try:
                mail = list(mailbox.receive())
            except dist.DistError:
                mail = [messages.Command(kind="restart")]
                closed.set()
            if mail:
                self._inbox.extend(mail)
                self._has_mail.set()
                self._worker.wake()

    def serve(self) -> None:
        """Play until the trainer says to restart."""
        self._trainer.send(messages.Ready(sampler=self._name, capacity=self._worker.engine.capacity))
        while True:
            self._has_mail.clear()
            if messages.Command(kind="restart") in list(self._inbox):
                return
            while self._inbox:
                self._take(self._inbox.popleft())
            if self._is_asleep:
                self._has_mail.wait()
            else:
                self._worker.advance()
                self._return_finished_parcels()

    def _take(self, message: messages.ToSampler) -> None:
        worker = self._worker
        if isinstance(message, messages.Play):
            worker.top_p = message.top_p
            worker.top_k = message.top_k
            self._jobs[message.number] = Job(message.starts.unpack(), message.seed)
            worker.start(self._jobs[message.number], message.first)
        elif isinstance(message, messages.NewVersion):
            worker.change_weights(message.version, self._load_version)
            self._trainer.send(messages.Done(sampler=self._name, version=message.version))
        elif message.kind == "restart":
            sys.exit(TOLD_TO_RESTART)
        else:
            worker.finish_replies()
            getattr(worker.engine, message.kind)()
            self._is_asleep = message.kind == "sleep"
            self._trainer.send(messages.Done(sampler=self._name))

    def _return_finished_parcels(self) -> None:
        for number in [number for number, job in self._jobs.items() if job.is_done]:
            episodes = messages.Episodes.of(self._jobs.pop(number).episodes)
            seconds = self._worker.environment_seconds - self._reported_seconds
            self._reported_seconds += seconds
            self._trainer.send(
                messages.Played(sampler=self._name, number=number, episodes=episodes, environment_seconds=seconds)
            )


def _sample(cluster: Cluster, stage_id: str, order_id: str, name: str, trainer: Mailbox[messages.ToTrainer]) -> None:
    stage = cluster.read_order(stage_id, StageOrder)
    run = stage.run
    if stage.stage in ("eval_baseline", "eval"):
        run.recipe = run.recipe.for_evaluation()
    order = cluster.read_order(order_id, messages.SamplingOrder)
    with ExitStack() as stack:
        logs = order.logs / f"node-{cluster.node}"
        worker, use_folder = rollouts_of(run, order.model).worker_of_a_sampler(order.stage, logs, stack)

        def load_version(version: int) -> None:
            folder = version_folder(order.versions or Path(), version)
            cluster.wait_for(folder)
            use_folder(folder)

        sampler = Sampler(name, worker, load_version, trainer)
        closed = threading.Event()
        mailbox = messages.samplers_mailbox(cluster.connect(), name)
        listener = threading.Thread(target=sampler.listen, args=(mailbox, closed), daemon=True)
        listener.start()
        stack.callback(listener.join, 1)
        stack.callback(closed.set)
        sampler.serve()


def _be_a_sampler(stage_id: str, order_id: str, name: str) -> None:
    cluster = nodes.current
    assert cluster
    trainer = messages.trainers_mailbox(cluster.connect(), order_id)
    try:
        _sample(cluster, stage_id, order_id, name, trainer)
    except UserError as error:
        trainer.send(messages.Failed(sampler=name, error=str(error)))
        sys.exit(REPORTED_AN_ERROR)
    sys.exit(TOLD_TO_RESTART)


if __name__ == "__main__":
    run_command(lambda: _be_a_sampler(*sys.argv[1:]))
