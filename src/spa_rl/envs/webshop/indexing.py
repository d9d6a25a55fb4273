"""Building the search index in bounded memory, with Lucene's arithmetic for BM25."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from itertools import count, pairwise
from pathlib import Path

import numpy as np

from spa_rl.envs.webshop.analysis import analyse
from spa_rl.envs.webshop.search import DOCUMENT, SCORE
from spa_rl.runtime.console import track

_K1 = np.float32(0.9)
_B = np.float32(0.4)
_EXACT_LENGTHS = 24
_POSTINGS_IN_MEMORY = 4_000_000


class IndexWriter:
    """Sorts postings in runs on disk, then merges the runs one range of terms at a time."""

    def __init__(self, texts: Iterable[str], scratch: Path) -> None:
        self._scratch = scratch
        self._term_numbers: dict[str, int] = defaultdict(count().__next__)
        self._lengths = array("i")
        self._runs: list[Path] = []
        self._counts = np.zeros(0, np.int64)  # How many documents hold each term.

        terms, documents, frequencies = columns = array("i"), array("i"), array("i")
        for document, text in enumerate(texts):
            found = Counter(analyse(text))
            self._lengths.append(found.total())
            terms.extend(map(self._term_numbers.__getitem__, found))
            documents.extend(array("i", [document]) * len(found))
            frequencies.extend(found.values())
            if len(terms) >= _POSTINGS_IN_MEMORY:
                self._spill(np.array(columns))
                del terms[:], documents[:], frequencies[:]
        self._spill(np.array(columns))
        self._starts = np.concatenate([[0], np.cumsum(self._counts)])

    def terms(self) -> Iterator[tuple[str, int, int]]:
        """Yield each term, with the start and the stop of its postings."""
        for term in sorted(self._term_numbers):
            number = self._term_numbers[term]
            yield term, int(self._starts[number]), int(self._starts[number + 1])

    def write(self, path: Path, fingerprint: str) -> None:
        """The fingerprint, every posting's document, then every posting's score."""
        lengths = np.array(self._lengths)
        counts = self._counts
        total = int(self._starts[-1])
        n_indexed = int(np.count_nonzero(lengths)) or 1
        idf = np.log(1 + (n_indexed - counts + 0.5) / (counts + 0.5)).astype(np.float32)
        stored = np.array([_stored_length(length) for length in self._lengths], dtype=np.float32)
        norms = _K1 * (1 - _B + _B * stored / np.float32((sum(self._lengths) or 1) / n_indexed))

        cuts = np.unique(np.searchsorted(self._starts, [*range(0, total, _POSTINGS_IN_MEMORY), total]))
        with path.open("wb") as stream:
            header = stream.write(fingerprint.encode())
            for first, stop in track(list(pairwise(cuts)), "writing the index"):
                terms, documents, frequencies = _by_term(np.hstack([_cut(run, first, stop) for run in self._runs]))
                saturation = frequencies / (frequencies + norms[documents].astype(np.float64))
                stream.seek(header + int(self._starts[first]) * DOCUMENT.itemsize)
                stream.write(documents.astype(DOCUMENT).tobytes())
                stream.seek(header + total * DOCUMENT.itemsize + int(self._starts[first]) * SCORE.itemsize)
                stream.write((idf[terms] * saturation.astype(np.float32)).astype(SCORE).tobytes())

    def _spill(self, postings: np.ndarray) -> None:
        counts = np.bincount(postings[0], minlength=len(self._term_numbers))
        counts[: len(self._counts)] += self._counts
        self._counts = counts
        self._runs.append(self._scratch / f"{len(self._runs)}.npy")
        np.save(self._runs[-1], _by_term(postings))


def _by_term(postings: np.ndarray) -> np.ndarray:
    return postings.take(np.argsort(postings[0], kind="stable"), axis=1)


def _cut(run: Path, first_term: int, stop_term: int) -> np.ndarray:
    postings = np.load(run, mmap_mode="r")
    start, stop = np.searchsorted(postings[0], np.array([first_term, stop_term], postings.dtype))
    return np.array(postings[:, start:stop])


def _stored_length(length: int) -> int:
    """Lucene keeps a length in one byte: past 24, only the four leading bits of the excess."""
    if length < _EXACT_LENGTHS:
        return length
    excess = length - _EXACT_LENGTHS
    lost_bits = max(excess.bit_length() - 4, 0)
    return _EXACT_LENGTHS + (excess >> lost_bits << lost_bits)
