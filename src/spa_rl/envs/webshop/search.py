"""BM25 over a mapped file of postings, with results in the original's order."""

import mmap
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

import numpy as np

from spa_rl.envs.webshop.analysis import analyse

MAX_RESULTS = 50
DOCUMENT = np.dtype("<i4")
SCORE = np.dtype("<f4")
_FINGERPRINT_BYTES = 16
_GROUPS = 2048


class Searcher(Protocol):
    """A searcher ranks the products for a query. Results record its `name`, since rankings may differ."""

    name: str

    def search(self, query: str) -> list[int]:
        """The best documents that hold any term. Ties go to the earlier document."""


class SearchIndex:
    name = "built-in"

    def __init__(self, path: Path, n_documents: int, postings_of: Callable[[str], slice | None]) -> None:
        with path.open("rb") as stream:
            mapped = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
        self.fingerprint = mapped[:_FINGERPRINT_BYTES].decode(errors="replace")
        n_postings = (len(mapped) - _FINGERPRINT_BYTES) // (DOCUMENT.itemsize + SCORE.itemsize)
        self._documents = np.frombuffer(mapped, DOCUMENT, n_postings, _FINGERPRINT_BYTES)
        self._scores = np.frombuffer(mapped, SCORE, n_postings, _FINGERPRINT_BYTES + self._documents.nbytes)
        self._postings_of = postings_of
        self._n_documents = n_documents

    def search(self, query: str) -> list[int]:
        # Lucene sums in 64 bits, and ranks in 32.
        totals = np.zeros(self._n_documents)
        for term, repeats in Counter(analyse(query)).items():
            if postings := self._postings_of(term):
                scores = self._scores[postings] if repeats == 1 else repeats * self._scores[postings]
                np.add.at(totals, self._documents[postings], scores.astype(np.float64))
        return _best(totals.astype(np.float32))


def _best(totals: np.ndarray) -> list[int]:
    """Select the best documents.

    The 50th best of the groups' bests is a floor for the 50th best of all, and far quicker to find.
    """
    rows = len(totals) // _GROUPS
    bests = totals[: rows * _GROUPS].reshape(rows, _GROUPS).max(axis=0) if rows else totals
    floor = np.partition(bests, -MAX_RESULTS)[-MAX_RESULTS] if len(bests) > MAX_RESULTS else 0
    (candidates,) = (totals >= floor if floor else totals).nonzero()
    return candidates[(-totals[candidates]).argsort(kind="stable")[:MAX_RESULTS]].tolist()
