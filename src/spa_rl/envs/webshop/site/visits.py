"""The visits that a server has open. One that is left idle expires."""

import secrets
import threading
import time
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from werkzeug.exceptions import NotFound, ServiceUnavailable

Held = TypeVar("Held")

MOST_VISITS = 10_000


@dataclass
class _Entry(Generic[Held]):
    held: Held
    used: float
    lock: threading.Lock = field(default_factory=threading.Lock)


class Visits(Generic[Held]):
    def __init__(self, idle_seconds: float) -> None:
        self._idle_seconds = idle_seconds
        # The longest idle come first.
        self._entries: OrderedDict[str, _Entry[Held]] = OrderedDict()
        self._lock = threading.Lock()

    def __len__(self) -> int:
        with self._lock:
            self._expire()
            return len(self._entries)

    def add(self, held: Held) -> str:
        key = secrets.token_urlsafe(16)
        with self._lock:
            self._expire()
            if len(self._entries) >= MOST_VISITS:
                raise ServiceUnavailable(f"{MOST_VISITS} sessions are open, which is the limit. Close some.")
            self._entries[key] = _Entry(held, time.monotonic())
        return key

    @contextmanager
    def using(self, key: str) -> Iterator[Held]:
        """Hold a visit for one request. Other requests for that visit wait."""
        with self._lock:
            self._expire()
            if (entry := self._entries.get(key)) is None:
                raise NotFound(
                    f"There is no such session. It has ended, or was idle for {self._idle_seconds:g} seconds. "
                    "Start a new one."
                )
            entry.used = time.monotonic()
            self._entries.move_to_end(key)
        with entry.lock:
            yield entry.held

    def remove(self, key: str) -> None:
        with self._lock:
            self._entries.pop(key, None)

    def _expire(self) -> None:
        oldest_allowed = time.monotonic() - self._idle_seconds
        while self._entries and next(iter(self._entries.values())).used < oldest_allowed:
            self._entries.popitem(last=False)
