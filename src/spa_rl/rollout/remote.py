"""The samplers of several nodes, made to look like one rollout worker.

A sampler is a process with an engine and environments of its own. Work goes to it in parcels: the episodes of one task.
A parcel counts only when its sampler returns all of it. If that sampler is lost first, another one plays the parcel
from its start, with the same seeds. So no episode is lost, counted twice or scored 0.
"""

import shutil
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import count, groupby

from spa_rl.data.episode import Episode
from spa_rl.rollout import messages
from spa_rl.rollout.weights import version_folder
from spa_rl.rollout.worker import Job, Worker
from spa_rl.runtime.console import say, warn
from spa_rl.runtime.errors import STOP_ASKED, StopAsked, UserError
from spa_rl.runtime.nodes import Cluster

_SECONDS_BETWEEN_LOOKS = 0.01


@dataclass
class _Parcel:
    job: Job
    starts: list[Episode]
    first: bool


@dataclass
class _Sampler:
    node: int
    # 0 until its engine is ready.
    capacity: int = 0
    parcels: dict[int, _Parcel] = field(default_factory=dict)
    # The oldest version whose folder it may still read.
    version: int | None = None
    owes_an_answer: bool = False

    @property
    def load(self) -> float:
        return sum(len(parcel.starts) for parcel in self.parcels.values()) / self.capacity


class RemoteWorker(Worker):
    """Starts samplers on the given nodes, and stops them when it is closed."""

    def __init__(
        self, cluster: Cluster, order: messages.SamplingOrder, nodes: Sequence[int], join_seconds: float
    ) -> None:
        super().__init__()
        self._order = order
        self._silence_seconds = cluster.silence_seconds
        self._join_seconds = join_seconds
        self._store = cluster.connect()
        order_id = cluster.write_order(order)
        self._mailbox = messages.trainers_mailbox(self._store, order_id)
        self._store.set(messages.SAMPLING_KEY, order_id)
        # When each node that is not counted as lost was last heard, and the nodes that have not yet been heard.
        self._heard = dict.fromkeys(nodes, time.monotonic())
        self._unheard = set(nodes)
        self._samplers: dict[str, _Sampler] = {}
        self._dropped: set[str] = set()
        self._waiting: deque[_Parcel] = deque()
        self._numbers = count()
        # The versions whose folders exist, oldest first.
        self._versions: list[int] = []
        self._last_error = ""
        self._without_samplers_since: float | None = None
        self._is_closed = False

    def wait_until_ready(self) -> None:
        """Wait for all the samplers, so that the first round is shared among them."""

        def is_ready() -> bool:
            capacities = [sampler.capacity for sampler in self._samplers.values()]
            return bool(capacities) and all(capacities) and not self._unheard

        self._wait_until(is_ready)
        say(f"  {len(self._samplers)} sampler(s) are ready, on nodes {sorted(self._heard)}")

    def start(self, job: Job, first: bool = False) -> None:
        parcels = [_Parcel(job, list(own), first) for _, own in groupby(job.starts, lambda start: start.task)]
        if first:
            self._waiting.extendleft(reversed(parcels))
        else:
            self._waiting.extend(parcels)

    def advance(self) -> None:
        self._hand_out_parcels()
        self._set_idle(not self._waiting and not any(sampler.parcels for sampler in self._samplers.values()))
        self._look()

    def finish_replies(self) -> None:
        """The samplers' engines use nothing of the trainer's, so they go on."""

    def change_weights(self, version: int, load: Callable[[int], None]) -> None:
        """Make each sampler load the version from its folder, before any parcel that is sent later."""
        self.version = version
        self._versions.append(version)
        for name, sampler in self._samplers.items():
            if sampler.capacity:
                self._send_version(name)

    def command(self, kind: str) -> None:
        """Have every sampler's engine sleep or wake, and wait until they all have."""
        for name, sampler in self._samplers.items():
            sampler.owes_an_answer = True
            self._send(name, messages.Command.model_validate({"kind": kind}))
        self._wait_until(lambda: not any(sampler.owes_an_answer for sampler in self._samplers.values()))

    def close(self) -> None:
        """Wait until the samplers have ended, since the next stage needs their GPUs."""
        if self._is_closed:
            return
        self._is_closed = True
        self._store.set(messages.SAMPLING_KEY, "")
        while self._samplers:
            self._read_mail()
            time.sleep(_SECONDS_BETWEEN_LOOKS)

    def _wait_until(self, is_done: Callable[[], bool]) -> None:
        while not is_done():
            self._look()

    def _look(self) -> None:
        # The same signal may have stopped the samplers and their environments, so later results are not to be trusted.
        if STOP_ASKED.is_set():
            raise StopAsked
        if not self._read_mail():
            self._require_a_sampler()
            self._news.wait(_SECONDS_BETWEEN_LOOKS)
            self._news.clear()

    def _read_mail(self) -> bool:
        """Return whether there was any mail. Silence is judged only when all of it has been read."""
        started = time.monotonic()
        mail = list(self._mailbox.receive())
        for message in mail:
            if isinstance(message, messages.Heartbeat):
                self._take_heartbeat(message)
            elif isinstance(message, messages.Failed):
                self._last_error = message.error
                self._drop(message.sampler, f"has failed: {message.error}")
            elif message.sampler in self._samplers:
                self._take(message)
        for node, heard in list(self._heard.items()):
            if started - heard > self._silence_seconds:
                del self._heard[node]
                self._unheard.discard(node)
                self._drop_samplers(node, (), f"has been silent for {self._silence_seconds:g} seconds.")
        return bool(mail)

    def _take_heartbeat(self, heartbeat: messages.Heartbeat) -> None:
        self._heard[heartbeat.node] = time.monotonic()
        self._unheard.discard(heartbeat.node)
        self._drop_samplers(heartbeat.node, heartbeat.samplers, "has ended.")
        for name in heartbeat.samplers:
            if name not in self._dropped:
                self._samplers.setdefault(name, _Sampler(heartbeat.node))

    def _take(self, message: messages.Ready | messages.Done | messages.Played) -> None:
        sampler = self._samplers[message.sampler]
        if isinstance(message, messages.Ready):
            sampler.capacity = message.capacity
            self._last_error = ""
            if self._versions:
                say(f"  A sampler on node {sampler.node} joins, with version {self.version} of the policy.")
                self._send_version(message.sampler)
        elif isinstance(message, messages.Played):
            sampler.parcels.pop(message.number).job.episodes += message.episodes.unpack()
            self.environment_seconds += message.environment_seconds
        elif message.version is None:
            sampler.owes_an_answer = False
        else:
            sampler.version = message.version
            self._delete_old_versions()

    def _drop_samplers(self, node: int, still_running: Sequence[str], reason: str) -> None:
        for name, sampler in list(self._samplers.items()):
            if sampler.node == node and name not in still_running:
                self._drop(name, reason)

    def _drop(self, name: str, reason: str) -> None:
        """Forget a sampler for good. Whatever it sends later is ignored."""
        self._dropped.add(name)
        sampler = self._samplers.pop(name, None)
        if not sampler or self._is_closed:
            return
        self._send(name, messages.Command(kind="restart"))
        self._waiting.extendleft(reversed(sampler.parcels.values()))
        warn(f"A sampler on node {sampler.node} {reason} Its {len(sampler.parcels)} unfinished tasks start again.")

    def _require_a_sampler(self) -> None:
        if self._samplers or self._unheard:
            self._without_samplers_since = None
            return
        if self._last_error:
            raise UserError(f"No sampler is left. The last one failed with this error: {self._last_error}")
        if self._without_samplers_since is None:
            self._without_samplers_since = time.monotonic()
            warn(f"No sampler is left. The run waits {self._join_seconds:g} seconds for a node to come back.")
        elif time.monotonic() - self._without_samplers_since > self._join_seconds:
            raise UserError("Every node that samples has been lost. Run the same command again to resume.")

    def _hand_out_parcels(self) -> None:
        while self._waiting:
            loads = {name: sampler.load for name, sampler in self._samplers.items() if sampler.capacity}
            if not loads or min(loads.values()) >= 1:
                return
            name = min(loads, key=loads.__getitem__)
            number = next(self._numbers)
            parcel = self._samplers[name].parcels[number] = self._waiting.popleft()
            play = messages.Play(
                number=number,
                starts=messages.Episodes.of(parcel.starts),
                seed=parcel.job.seed,
                first=parcel.first,
                top_p=self.top_p,
                top_k=self.top_k,
            )
            self._send(name, play)

    def _send_version(self, name: str) -> None:
        if self._samplers[name].version is None:
            self._samplers[name].version = self.version
        self._send(name, messages.NewVersion(version=self.version))

    def _send(self, name: str, message: messages.ToSampler) -> None:
        messages.samplers_mailbox(self._store, name).send(message)

    def _delete_old_versions(self) -> None:
        assert self._order.versions
        oldest = min(sampler.version for sampler in self._samplers.values() if sampler.version is not None)
        while self._versions[0] < oldest:
            # A network disk keeps a folder in which a lost sampler still has a file open.
            shutil.rmtree(version_folder(self._order.versions, self._versions.pop(0)), ignore_errors=True)


@dataclass
class RemoteEngines:
    """Gives `SharedDevices` the engines of all the samplers as one."""

    worker: RemoteWorker

    def sleep(self) -> None:
        self.worker.command("sleep")

    def wake(self) -> None:
        self.worker.command("wake")
