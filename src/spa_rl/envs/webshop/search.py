"""BM25 with Lucene's arithmetic, so that results come in the original's order."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from spa_rl.envs.webshop.analysis import analyse

MAX_RESULTS = 50
_K1, _B = np.float32(0.9), np.float32(0.4)
_EXACT_LENGTHS = 24


@dataclass
class SearchIndex:
    """Postings of term number `t` are `documents[starts[t]:starts[t + 1]]`, with their scores."""

    term_numbers: dict[str, int]
    starts: np.ndarray
    documents: np.ndarray
    scores: np.ndarray
    n_documents: int

    @classmethod
    def build(cls, texts: Iterable[str]) -> "SearchIndex":
        postings: dict[str, list[tuple[int, int]]] = defaultdict(list)
        lengths = []
        for document, text in enumerate(texts):
            terms = analyse(text)
            lengths.append(len(terms))
            for term, frequency in Counter(terms).items():
                postings[term].append((document, frequency))

        documents, frequencies = np.array([entry for entries in postings.values() for entry in entries]).T
        counts = np.array([len(entries) for entries in postings.values()])
        n_indexed = np.count_nonzero(lengths)
        idf = np.log(1 + (n_indexed - counts + 0.5) / (counts + 0.5)).astype(np.float32)
        stored = np.array([_stored_length(length) for length in lengths], dtype=np.float32)
        norms = _K1 * (1 - _B + _B * stored / np.float32(sum(lengths) / n_indexed))
        saturation = frequencies / (frequencies + norms[documents].astype(np.float64))
        return cls(
            term_numbers={term: number for number, term in enumerate(postings)},
            starts=np.concatenate([[0], np.cumsum(counts)]),
            documents=documents.astype(np.int32),
            scores=np.repeat(idf, counts) * saturation.astype(np.float32),
            n_documents=len(lengths),
        )

    def search(self, query: str) -> list[int]:
        """The best documents that hold any term. Ties go to the earlier document."""
        totals = np.zeros(self.n_documents)
        for term, repeats in Counter(analyse(query)).items():
            if (number := self.term_numbers.get(term)) is not None:
                postings = slice(self.starts[number], self.starts[number + 1])
                totals[self.documents[postings]] += repeats * self.scores[postings]
        matches = np.flatnonzero(totals)
        order = np.argsort(-totals[matches].astype(np.float32), kind="stable")
        return matches[order[:MAX_RESULTS]].tolist()

    def save(self, path: Path) -> None:
        np.savez(
            path,
            terms=np.frombuffer("\n".join(self.term_numbers).encode(), dtype=np.uint8),
            starts=self.starts,
            documents=self.documents,
            scores=self.scores,
            n_documents=self.n_documents,
        )

    @classmethod
    def load(cls, path: Path) -> "SearchIndex":
        with np.load(path) as stored:
            terms = stored["terms"].tobytes().decode().split("\n")
            return cls(
                term_numbers={term: number for number, term in enumerate(terms)},
                starts=stored["starts"],
                documents=stored["documents"],
                scores=stored["scores"],
                n_documents=int(stored["n_documents"]),
            )


def _stored_length(length: int) -> int:
    """Lucene keeps a length in one byte: past 24, only the four leading bits of the excess."""
    if length < _EXACT_LENGTHS:
        return length
    excess = length - _EXACT_LENGTHS
    lost_bits = max(excess.bit_length() - 4, 0)
    return _EXACT_LENGTHS + (excess >> lost_bits << lost_bits)
