"""Starting, restarting and stopping the samplers of one node, as the trainer orders."""

import os
import signal
import sys
import time
import uuid
from dataclasses import dataclass

import torch.distributed as dist

from spa_rl.config.recipe import Recipe
from spa_rl.rollout import messages
from spa_rl.rollout.placement import devices_of_samplers, nodes_with_samplers, shares_devices
from spa_rl.runtime import world
from spa_rl.runtime.cores import own_cores
from spa_rl.runtime.errors import STOP_ASKED
from spa_rl.runtime.nodes import Cluster, read_key
from spa_rl.runtime.processes import Child

# The store's key for the id of the current stage's order.
STAGE_KEY = "stage"
# A sampler's exit statuses: it has reported its own error, or the trainer has told it to restart.
REPORTED_AN_ERROR = 2
TOLD_TO_RESTART = 3
_MOST_CRASHES = 3
_SECONDS_BETWEEN_HEARTBEATS = 1.0


@dataclass
class _Slot:
    devices: range
    # Each start has a new name, so that the trainer never takes a new sampler for one that it has dropped.
    name: str = ""
    process: Child | None = None
    n_crashes: int = 0


class Supervisor:
    def __init__(self, recipe: Recipe, cluster: Cluster) -> None:
        self._recipe = recipe
        self._cluster = cluster
        self._order_id = ""
        self._slots: list[_Slot] = []
        self._may_restart = True
        self._last_heartbeat = 0.0

    def follow(self, store: dist.Store, order_id: str) -> None:
        """Bring the samplers into line with the order that is in force, without waiting for any of them."""
        is_outdated = order_id != self._order_id
        for slot in self._slots:
            if slot.process and is_outdated:
                slot.process.stop_soon()
            if slot.process and (status := slot.process.exit_status) is not None:
                slot.process.stop()  # Its own children may still hold a GPU.
                slot.process = None
                if not is_outdated:
                    self._after_exit(store, slot, status)
        has_ended = is_outdated and not any(slot.process for slot in self._slots)
        if has_ended or time.monotonic() - self._last_heartbeat > self._heartbeat_seconds:
            self._send_heartbeat(store)
        if has_ended:
            self._begin(store, order_id)

    def stop(self) -> None:
        running = [slot.process for slot in self._slots if slot.process]
        for process in running:
            process.ask_to_stop()
        for process in running:
            process.stop()

    @property
    def _heartbeat_seconds(self) -> float:
        return min(_SECONDS_BETWEEN_HEARTBEATS, self._cluster.silence_seconds / 5)

    def _begin(self, store: dist.Store, order_id: str) -> None:
        self._order_id = order_id
        self._slots = []
        if not order_id:
            return
        stage = self._cluster.read_order(order_id, messages.SamplingOrder).stage
        if self._cluster.node in nodes_with_samplers(self._recipe, stage):
            self._slots = [_Slot(devices) for devices in devices_of_samplers(self._recipe, stage)]
        # On shared devices a new server could start while the ranks hold the GPUs.
        self._may_restart = not (stage == "ppo" and shares_devices(self._recipe))
        self._start(store, self._slots)

    def _after_exit(self, store: dist.Store, slot: _Slot, status: int) -> None:
        if status in (REPORTED_AN_ERROR, 128 + signal.SIGINT) or STOP_ASKED.is_set():
            return
        slot.n_crashes += status != TOLD_TO_RESTART
        if self._may_restart and slot.n_crashes < _MOST_CRASHES:
            self._start(store, [slot])
        else:
            cause = (
                "It was killed, probably because RAM ran out" if status == -9 else "Its message is in that node's log"
            )
            error = f"A sampler on node {self._cluster.node} ended with status {status}. {cause}."
            messages.trainers_mailbox(store, self._order_id).send(messages.Failed(sampler=slot.name, error=error))

    def _start(self, store: dist.Store, slots: list[_Slot]) -> None:
        for slot in slots:
            slot.name = uuid.uuid4().hex
        # The trainer must know a sampler's name before that sampler says anything.
        self._send_heartbeat(store, starting=slots)
        for slot in slots:
            arguments = [read_key(store, STAGE_KEY), self._order_id, slot.name]
            command = [sys.executable, "-m", "spa_rl.pipeline.cluster.sampler", *arguments]
            slot.process = Child(command, self._environment(slot))

    def _environment(self, slot: _Slot) -> dict[str, str]:
        threads = {"OMP_NUM_THREADS": str(max(own_cores() // len(self._slots), 1))}
        variables = threads | world.environment_without_rank() | self._cluster.as_environment()
        if os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1"):
            gpus = world.visible_gpus(self._recipe.hardware.devices)
            variables["CUDA_VISIBLE_DEVICES"] = ",".join(gpus[slot.devices.start : slot.devices.stop])
        return variables

    def _send_heartbeat(self, store: dist.Store, starting: list[_Slot] | None = None) -> None:
        self._last_heartbeat = time.monotonic()
        if self._slots:
            names = [slot.name for slot in self._slots if slot.process or slot in (starting or ())]
            heartbeat = messages.Heartbeat(node=self._cluster.node, samplers=names)
            messages.trainers_mailbox(store, self._order_id).send(heartbeat)
