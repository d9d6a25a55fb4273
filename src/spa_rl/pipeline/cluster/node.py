"""A node of a run: it joins the others, tells them that it is alive, and notices when one of them is lost."""

import os
import shutil
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch.distributed as dist
from pydantic import BaseModel

from spa_rl.config.recipe import Recipe
from spa_rl.pipeline.cluster.place import Place, interface_toward, own_address_toward
from spa_rl.pipeline.cluster.supervisor import STAGE_KEY, Supervisor
from spa_rl.rollout.messages import SAMPLING_KEY
from spa_rl.runtime import nodes
from spa_rl.runtime.console import say, warn
from spa_rl.runtime.errors import UserError
from spa_rl.runtime.nodes import Cluster, read_key
from spa_rl.runtime.seeds import derive_seed

ORDERS_FOLDER = ".nodes"
TICK_SECONDS = 0.2
_SECONDS_TO_LEAVE = 20
_PROBE_BYTES = 4 << 20


class _Welcome(BaseModel):
    """The version and the settings of node 0. The settings are digests, since they may be long or private."""

    version: str
    settings: dict[str, int]

    @classmethod
    def of(cls, recipe: Recipe) -> "_Welcome":
        return cls(
            version=version("spa-rl"), settings={key: derive_seed(value) for key, value in recipe.flat().items()}
        )


class CheckIn(BaseModel):
    """The results of the checks that a node makes when it joins."""

    host: str = ""
    address: str = ""
    problem: str = ""
    round_trip_seconds: float = 0.0
    bytes_per_second: float = 0.0


class Node:
    """A thread keeps the node's heartbeat going, reads the other nodes' heartbeats, and supervises its samplers."""

    def __init__(self, recipe: Recipe, cluster: Cluster) -> None:
        self.recipe = recipe
        self.cluster = cluster
        self.number = cluster.node
        self.store = cluster.connect(recipe.hardware.join_seconds)
        # The id of the stage's order, and how the run has ended, as the thread last read them.
        self.stage_id = self.ending = ""
        self._watched = range(1, recipe.hardware.nodes) if self.number == 0 else range(1)
        self._heard = dict.fromkeys(self._watched, time.monotonic())
        self._problems: dict[int, str] = {}
        self._error: Exception | None = None
        self._leaving = threading.Event()
        self._supervisor = Supervisor(recipe, cluster)
        self._thread = threading.Thread(target=self._keep_in_touch, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def leave(self) -> None:
        self._leaving.set()
        self._thread.join(_SECONDS_TO_LEAVE)  # Over a cut link, the thread never returns.
        self._supervisor.stop()

    def is_silent(self, node: int, seconds: float | None = None) -> bool:
        return time.monotonic() - self._heard[node] > (seconds or self.cluster.silence_seconds)

    def require_training_nodes(self) -> None:
        """Raise an error if a node that the ranks need has failed or is lost."""
        hardware = self.recipe.hardware
        if self.number and self.ending:
            raise UserError("The run has ended on node 0, whose message says why.")
        if self._error:
            raise UserError(f"Node {self.number} has lost node 0 ({self._error}). The same command resumes the run.")
        # A rollout node waits longer, since the run goes on without it and takes it back when its link returns.
        seconds = hardware.silence_seconds if self.number < hardware.training_nodes else hardware.join_seconds
        for node in self._watched:
            if node < hardware.training_nodes and node in self._problems:
                raise UserError(f"Node {node} has failed: {self._problems[node]}")
            if node < hardware.training_nodes and self.is_silent(node, seconds):
                raise UserError(
                    f"Training node {node} has been silent for {seconds:g} seconds. The same command resumes the run."
                )

    def rank_variables(self) -> dict[str, str]:
        """Return what this node's ranks need in order to reach those of the other training nodes."""
        # Left alone, gloo uses the address of the machine's own name, which is often on loopback.
        other = self.check_in_of(1) if self.number == 0 else None
        interface = os.environ.get("GLOO_SOCKET_IFNAME") or interface_toward(
            other.address if other else self.cluster.host
        )
        return {
            "GLOO_SOCKET_IFNAME": interface,
            "MASTER_ADDR": self.cluster.host,
            "MASTER_PORT": str(self.cluster.port),
        }

    def check_in_of(self, node: int) -> CheckIn | None:
        text = read_key(self.store, f"check-in/{node}")
        return CheckIn.model_validate_json(text) if text else None

    def wait_for_check_ins(self) -> dict[int, CheckIn]:
        """Wait on node 0 for the other nodes, and return what each has found."""
        seconds = self.recipe.hardware.join_seconds
        deadline = time.monotonic() + seconds
        say(f"Waiting for {len(self._watched)} other node(s) at {self.cluster.host}:{self.cluster.port}")
        while not all(map(self.check_in_of, self._watched)) and time.monotonic() < deadline:
            time.sleep(TICK_SECONDS)
        absent = CheckIn(problem=f"It did not join in hardware.join_seconds ({seconds:g}). Check that it has started.")
        self._heard |= {node: time.monotonic() for node in self._watched if self.check_in_of(node)}
        return {node: self.check_in_of(node) or absent for node in self._watched}

    def require_check_ins(self) -> None:
        """Wait until the other nodes are ready.

        A run may start without a rollout node that has not joined, if another one has.
        """
        check_ins = self.wait_for_check_ins()
        rollout_nodes = range(self.recipe.hardware.training_nodes, self.recipe.hardware.nodes)
        can_sample = any(not check_ins[node].problem for node in rollout_nodes)
        for node, check_in in check_ins.items():
            if check_in.problem and node in rollout_nodes and can_sample and not check_in.host:
                warn(f"The run starts without rollout node {node}. {check_in.problem}")
            elif check_in.problem:
                raise UserError(f"Node {node} is not ready. {check_in.problem}")

    def check_in(self, check_machine: Callable[[], object]) -> CheckIn:
        """Check the shared folder, the settings and this machine, and tell node 0. Every other node calls this."""
        found = CheckIn(host=socket.gethostname(), address=own_address_toward(self.cluster.host))
        try:
            theirs = self.cluster.read_order(self.store.get("welcome").decode(), _Welcome)
            _require_same(_Welcome.of(self.recipe), theirs)
            check_machine()
        except UserError as error:
            found.problem = str(error)
        found.round_trip_seconds = min(_seconds_of(lambda: self.store.add("probe", 0)) for _ in range(5))
        self.store.set(f"probe/{self.number}", "0" * _PROBE_BYTES)
        found.bytes_per_second = _PROBE_BYTES / _seconds_of(lambda: self.store.get(f"probe/{self.number}"))
        self.store.delete_key(f"probe/{self.number}")
        self.store.delete_key(f"left/{self.number}")
        self.store.set(f"check-in/{self.number}", found.model_dump_json())
        self._heard[0] = time.monotonic()
        return found

    def end_run(self, ending: str) -> None:
        """Tell the other nodes that the run has ended, and keep node 0's store open until they have heard."""
        self.store.set("ending", ending)
        deadline = time.monotonic() + _SECONDS_TO_LEAVE
        for node in self._watched:
            while time.monotonic() < deadline and not (self.store.check([f"left/{node}"]) or self.is_silent(node)):
                time.sleep(TICK_SECONDS)

    def _keep_in_touch(self) -> None:
        try:
            store = self.cluster.connect()
            counts: dict[int, int] = {}
            while not self._leaving.wait(TICK_SECONDS):
                store.add(f"heartbeat/{self.number}", 1)
                for node in self._watched:
                    count = store.add(f"heartbeat/{node}", 0)
                    if count != counts.get(node, 0):
                        counts[node] = count
                        self._heard[node] = time.monotonic()
                    if problem := read_key(store, f"problem/{node}"):
                        self._problems[node] = problem
                self.stage_id = read_key(store, STAGE_KEY)
                self.ending = read_key(store, "ending")
                self._supervisor.follow(store, read_key(store, SAMPLING_KEY))
            self._supervisor.follow(store, "")
            store.set(f"left/{self.number}", "")
        except Exception as error:
            self._error = UserError(str(error).partition("\n")[0])


@contextmanager
def open_node(recipe: Recipe, place: Place, folder: Path) -> Iterator[Node]:
    """Join the run's store, which node 0 opens first."""
    cluster = Cluster(
        host=place.host,
        port=place.port,
        prefix=f"spa-rl/{place.attempt}",
        folder=folder.absolute() / ORDERS_FOLDER,
        node=place.node,
        silence_seconds=recipe.hardware.silence_seconds,
    )
    with ExitStack() as stack:
        try:
            # The server closes with this object, so it is kept until the block ends.
            server = _open_store(place) if place.node == 0 and not place.has_store else None
            node = Node(recipe, cluster)
        except (dist.DistError, OSError) as error:
            raise UserError(
                f"Node {place.node} cannot use {place.host}:{place.port} ({str(error).splitlines()[0]}). Check that "
                "node 0 has started and that the nodes can reach that port. MASTER_ADDR and MASTER_PORT choose another."
            ) from error
        if place.node == 0:
            shutil.rmtree(cluster.folder, ignore_errors=True)
            stack.callback(shutil.rmtree, cluster.folder, ignore_errors=True)
            node.store.set("welcome", cluster.write_order(_Welcome.of(recipe)))
        nodes.current = cluster
        stack.callback(setattr, nodes, "current", None)
        node.start()
        stack.callback(node.leave)
        yield node
    del server


def _open_store(place: Place) -> dist.Store:
    options: dict[str, Any] = {"wait_for_workers": False, "timeout": timedelta(seconds=60)}
    if place.host == "127.0.0.1":  # torch alone would listen on every interface.
        options["master_listen_fd"] = socket.create_server((place.host, place.port)).detach()
    return dist.TCPStore(place.host, place.port, is_master=True, **options)


def report_problem(node: Node, error: UserError) -> None:
    """Tell node 0 why this node is leaving, unless the link is what has failed."""
    with suppress(dist.DistError):
        if not node.is_silent(0):
            node.store.set(f"problem/{node.number}", str(error))


def _require_same(ours: _Welcome, theirs: _Welcome) -> None:
    if ours.version != theirs.version:
        raise UserError(
            f"This node has spa-rl {ours.version}, and node 0 has {theirs.version}. Install the same version."
        )
    keys = ours.settings | theirs.settings
    if different := [key for key in keys if ours.settings.get(key) != theirs.settings.get(key)]:
        raise UserError(
            f"Its settings differ from node 0's in {', '.join(different)}. Run the same command on each node."
        )


def _seconds_of(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started
