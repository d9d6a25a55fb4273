"""The producer plays episodes for the trainer. Finished groups go one way, and versions of the policy go the other."""

import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from spa_rl.data.episode import Episode
from spa_rl.data.group import Group
from spa_rl.rollout.queue import GroupQueue
from spa_rl.rollout.sharing import SharedDevices
from spa_rl.rollout.weights import WeightStore
from spa_rl.rollout.worker import Job, Worker, in_task_order
from spa_rl.runtime import ranks
from spa_rl.runtime.errors import StopAsked

Result = TypeVar("Result")


class Producer:
    """Knows no rank and no optimizer.

    With `in_background`, it works in a thread of its own while the trainer updates. Otherwise it works in the trainer's
    thread whenever the trainer waits for it, and unfinished episodes pause during an update.
    """

    def __init__(self, worker: Worker, weights: WeightStore, queue: GroupQueue, in_background: bool) -> None:
        self.worker = worker
        self._weights = weights
        self._queue = queue
        self._has_weights = False
        # What the trainer has sent, in order: versions, and jobs such as a dev check.
        self._inbox: deque[int | Job] = deque()
        # The trainer's jobs that are under way. Each is played by one version, so the next version waits for them.
        self._jobs: list[Job] = []
        # Guards the queue, and tells the trainer to look at it again.
        self._changed = threading.Condition()
        self._error: BaseException | None = None
        self._is_closed = False
        self._thread = threading.Thread(target=self._work_in_background, daemon=True) if in_background else None
        if self._thread:
            self._thread.start()

    def send(self, message: int | Job) -> None:
        self._inbox.append(message)
        self.worker.wake()

    def next_batch(self) -> list[Group]:
        return self._wait_for(self._queue.take_batch, starts_groups=True)

    def episodes_of(self, job: Job) -> list[Episode]:
        return self._wait_for(lambda: in_task_order(job.episodes) if job.is_done else None, starts_groups=False)

    def queue_state(self) -> dict[str, Any]:
        with self._changed:
            return self._queue.state()

    def close(self) -> None:
        self._is_closed = True
        if self._thread:
            self.worker.wake()
            self._thread.join()
        self.worker.close()

    def _wait_for(self, look: Callable[[], Result | None], starts_groups: bool) -> Result:
        while True:
            # Slurm signals every process of a job. An episode whose environment was stopped must not be trained on.
            if starts_groups and self.worker.is_asked_to_stop():
                raise StopAsked
            if not self._thread:
                self._read_inbox()
                if starts_groups:
                    self._start_groups()
            with self._changed:
                result = look()
                if result is None and self._error:
                    raise self._error
                if result is None and self._thread:
                    self._changed.wait(timeout=1)  # A signal notifies nobody.
            if result is not None:
                break
            if not self._thread:
                self.worker.advance()
        if not self._thread:
            self.worker.finish_replies()  # The trainer may need the engine's model, or its GPU.
        return result

    def _work_in_background(self) -> None:
        try:
            while not self._is_closed:
                self._read_inbox()
                self._start_groups()
                self.worker.advance()
        except BaseException as error:
            with self._changed:
                self._error = error
                self._changed.notify()

    def _read_inbox(self) -> None:
        while self._inbox:
            message = self._inbox[0]
            self._jobs = [job for job in self._jobs if not job.is_done]
            if isinstance(message, Job):
                self.worker.start(message, first=True)
                self._jobs.append(message)
            elif self._jobs:
                return
            else:
                self.worker.change_weights(message, self._weights.load)
                self._has_weights = True
            self._inbox.popleft()

    def _start_groups(self) -> None:
        with self._changed:
            is_open = self._has_weights and not (self._thread and self.worker.is_asked_to_stop())
            jobs = self._queue.admit(self.worker.version) if is_open else []
            self._changed.notify()
        for job in jobs:
            self.worker.start(job)


@dataclass
class ProducerLink:
    """The trainer's end of the producer. Every rank makes the same calls, and gets the same results."""

    # None on the other ranks, where rank 0 has the only producer.
    producer: Producer | None
    weights: WeightStore
    on_every_rank: bool = False
    in_background: bool = False
    shared_devices: SharedDevices | None = None
    version: int | None = None

    @property
    def environment_seconds(self) -> float:
        return self.producer.worker.environment_seconds if self.producer else 0.0

    @property
    def idle_seconds(self) -> float:
        return self.producer.worker.idle_seconds if self.producer else 0.0

    def publish(self, version: int) -> None:
        """Send the policy as it stands, unless this version has been sent already."""
        if version != self.version:
            self.version = version
            self.weights.save(version)
            if self.producer:
                self.producer.send(version)

    def next_batch(self) -> list[Group]:
        return self._wait(Producer.next_batch)

    def start(self, job: Job) -> None:
        """Have the version that was published last play the job."""
        if self.producer:
            self.producer.send(job)

    def is_done(self, job: Job) -> bool:
        return self._ask(lambda _: job.is_done)

    def episodes_of(self, job: Job) -> list[Episode]:
        return self._wait(lambda producer: producer.episodes_of(job))

    def queue_state(self) -> dict[str, Any]:
        return self._ask(Producer.queue_state)

    def _wait(self, question: Callable[[Producer], Result]) -> Result:
        if not self.shared_devices:
            return self._ask(question)
        with self.shared_devices.lent_to_servers():
            return self._ask(question)

    def _ask(self, question: Callable[[Producer], Result]) -> Result:
        def ask() -> Result:
            assert self.producer
            return question(self.producer)

        return ask() if self.on_every_rank else ranks.run_on_rank_zero(ask)
