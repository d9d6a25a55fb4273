"""Gymnasium's `Text`, for pages of any alphabet and length, and their way through `AsyncVectorEnv`'s shared memory."""

import multiprocessing
import string
from collections.abc import Sequence
from typing import Any

from gymnasium.spaces import Text
from gymnasium.vector.utils import create_shared_memory, read_from_shared_memory, write_to_shared_memory

_SHARED_BYTES = 1 << 20


class AnyText(Text):
    """Samples printable ASCII, and holds any string: real pages have no fixed alphabet."""

    def __init__(self) -> None:
        super().__init__(max_length=100, charset=string.printable)

    def contains(self, x: Any) -> bool:
        return isinstance(x, str)


class _SharedPages(Sequence[str]):
    """`AsyncVectorEnv` asks for its observations once, and expects them to follow the memory. It gives out copies."""

    def __init__(self, n_envs: int, context: Any) -> None:
        self._pages = [context.RawArray("c", _SHARED_BYTES) for _ in range(n_envs)]
        self._lengths = context.RawArray("i", n_envs)

    def __len__(self) -> int:
        return len(self._pages)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return tuple(self)[index]
        return self._pages[index][: self._lengths[index]].decode(errors="surrogatepass")

    def __deepcopy__(self, memo: object) -> tuple[str, ...]:
        return tuple(self)

    def write(self, index: int, page: str) -> None:
        encoded = page.encode(errors="surrogatepass")
        if len(encoded) > _SHARED_BYTES:
            raise ValueError(f"A page of {len(encoded)} bytes does not fit shared memory. Pass shared_memory=False.")
        self._pages[index][: len(encoded)] = encoded
        self._lengths[index] = len(encoded)


def _share(space: AnyText, n: int = 1, ctx: Any = multiprocessing) -> Any:
    return _SharedPages(n, ctx)


create_shared_memory.register(AnyText, _share)
read_from_shared_memory.register(AnyText, lambda space, pages, n=1: pages)
write_to_shared_memory.register(AnyText, lambda space, index, page, pages: pages.write(index, page))
