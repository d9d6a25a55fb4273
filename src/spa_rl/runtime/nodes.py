"""How the nodes of a run reach each other: through torch's TCP store, and through the run's shared folder.

Like NCCL, the store has no password. So it carries only JSON, and never a path, a setting or anything that names code.
Those are written to the shared folder, as an order, and the store carries the order's id.
"""

import os
import socket
import time
import uuid
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from typing import Generic, TypeVar

import torch.distributed as dist
from pydantic import BaseModel, TypeAdapter

from spa_rl.runtime.errors import UserError
from spa_rl.runtime.files import write_text

Message = TypeVar("Message")
Order = TypeVar("Order", bound=BaseModel)

# The store refuses a value of more than 8 MiB.
_PART_BYTES = 4 << 20
# It gives a node's child processes their `Cluster`.
_VARIABLE = "SPA_RL_CLUSTER"


class Cluster(BaseModel):
    """Where the nodes of one run meet, as one node sees it."""

    host: str
    port: int
    # A launcher's store outlives a restart, so each attempt has its own keys.
    prefix: str
    # A folder inside the run's, for the orders.
    folder: Path
    node: int
    silence_seconds: float

    def connect(self, seconds: float = 1800) -> dist.Store:
        """Open a new connection. A thread that may wait on the store needs one of its own."""
        return dist.PrefixStore(self.prefix, dist.TCPStore(self.host, self.port, timeout=timedelta(seconds=seconds)))

    def write_order(self, order: BaseModel) -> str:
        """Put an order in the shared folder, and return its id."""
        order_id = uuid.uuid4().hex
        write_text(self.folder / f"{order_id}.json", order.model_dump_json())
        return order_id

    def read_order(self, order_id: str, kind: type[Order]) -> Order:
        path = self.folder / f"{uuid.UUID(order_id).hex}.json"
        self.wait_for(path)
        return kind.model_validate_json(path.read_bytes())

    def wait_for(self, path: Path) -> None:
        """Wait for a file that another node has written. A network disk may show it late."""
        deadline = time.monotonic() + self.silence_seconds
        while not path.exists():
            if time.monotonic() > deadline:
                raise UserError(
                    f"Node {self.node} ({socket.gethostname()}) cannot see {path}, which node 0 has written. "
                    "Give --out a folder that every node shares, under the same path."
                )
            time.sleep(0.1)

    def as_environment(self) -> dict[str, str]:
        return {_VARIABLE: self.model_dump_json()}


# The cluster that this process works in. The variable is removed so that users' programs do not inherit it.
current: Cluster | None = Cluster.model_validate_json(os.environ.pop(_VARIABLE)) if _VARIABLE in os.environ else None


def read_key(store: dist.Store, key: str) -> str:
    """Return a key's text, or "" if it has not been set. The store's own `get` would wait for it."""
    return store.get(key).decode() if store.check([key]) else ""


class Mailbox(Generic[Message]):
    """A queue of messages in the store. It may have many senders, and has one receiver."""

    def __init__(self, store: dist.Store, name: str, kind: TypeAdapter[Message]) -> None:
        self._store = store
        self._name = name
        self._kind = kind

    def send(self, message: Message) -> None:
        """Send a message.

        A long message is stored in parts first, so a sender that dies never leaves half a message in the queue.
        """
        data = self._kind.dump_json(message)
        if len(data) > _PART_BYTES:
            keys = []
            for start in range(0, len(data), _PART_BYTES):
                keys.append(f"part/{uuid.uuid4().hex}")
                self._store.set(keys[-1], data[start : start + _PART_BYTES])  # type: ignore[arg-type]
            data = " ".join(keys).encode()
        self._store.queue_push(self._name, data)

    def receive(self) -> Iterator[Message]:
        """Yield the messages that have arrived, without waiting for more."""
        for _ in range(self._store.queue_len(self._name)):
            data = self._store.queue_pop(self._name)
            if data.startswith(b"part/"):
                keys = data.decode().split()
                data = b"".join(map(self._store.get, keys))
                for key in keys:
                    self._store.delete_key(key)
            yield self._kind.validate_json(data)
