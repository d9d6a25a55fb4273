"""Searching a Lucene index that pyserini built, for users who already have one."""

from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from spa_rl.envs.webshop.search import MAX_RESULTS
from spa_rl.runtime.errors import UserError

_REMEDY = "Name the index that was built from this shop's product file, or leave it out to use the built-in search."


def check_lucene_index(index: Path) -> None:
    """Check the index's files without starting Java."""
    if not any(index.glob("segments_*")):
        raise UserError(f"{index} is not a Lucene index: it has no segments file. {_REMEDY}")
    if not find_spec("pyserini"):
        raise UserError("A Lucene index needs pyserini and Java 21. Install spa-rl with its `pyserini` extra.")


def java_class(name: str) -> Any:
    """Not through `pyserini.search`, which loads torch and wants an OpenAI key."""
    try:
        from pyserini.pyclass import autoclass

        return autoclass(name)
    except Exception as error:  # pyjnius raises a plain Exception where there is no Java.
        raise UserError(f"pyserini could not start ({_first_line(error)}). Set JAVA_HOME to a Java 21.") from error


class LuceneSearcher:
    name = "lucene"

    def __init__(self, index: Path, n_products: int, document_of: Callable[[str], int | None]) -> None:
        check_lucene_index(index)
        searcher = java_class("io.anserini.search.SimpleSearcher")
        from jnius import JavaException

        try:
            self._searcher = searcher(str(index))
        except JavaException as error:
            raise UserError(f"Lucene cannot open {index} ({_first_line(error)}). {_REMEDY}") from error
        if (size := self._searcher.get_total_num_docs()) != n_products:
            raise UserError(f"{index} holds {size} products, and the shop {n_products}. {_REMEDY}")
        self._index = index
        self._document_of = document_of

    def search(self, query: str) -> list[int]:
        return [self._document(hit.docid) for hit in self._searcher.search(query, MAX_RESULTS)]

    def _document(self, asin: str) -> int:
        if (document := self._document_of(asin)) is None:
            raise UserError(f"{self._index} holds the product {asin}, and the shop does not. {_REMEDY}")
        return document


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]
