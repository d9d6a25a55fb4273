"""An open shop. Its files are mapped, so opening is quick and processes share one copy."""

import sqlite3
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from spa_rl.envs.webshop.catalogue import Product
from spa_rl.envs.webshop.goals import Goal, GoalKind
from spa_rl.envs.webshop.lucene import LuceneSearcher
from spa_rl.envs.webshop.nouns import LexiconTagger, SpacyTagger, Tagger
from spa_rl.envs.webshop.reward import Score, score_purchase
from spa_rl.envs.webshop.search import Searcher, SearchIndex
from spa_rl.envs.webshop.session import Session
from spa_rl.envs.webshop.store import Store
from spa_rl.envs.webshop.storefront import About
from spa_rl.runtime.errors import NotHereError, UserError
from spa_rl.runtime.files import read_json, validate

MANIFEST_FILE = "shop.json"
STORE_FILE = "catalogue.sqlite"
INDEX_FILE = "postings.bin"
_NOUNS_FILE = "nouns.sqlite"
_REMEDY = "Make the shop with `spa-rl shop import` or `spa-rl shop generate`."


class Manifest(BaseModel):
    version: Literal[2] = 2
    # Names the products and goals. The store and the index carry it too.
    fingerprint: str
    # In bytes. They find a copy that was cut off, without reading it.
    sizes: dict[str, int]
    goals: GoalKind
    seed: int
    # A spaCy model's name or folder, or a generated shop's own nouns.
    tagger: str | list[str]
    n_products: int
    n_skipped_products: int
    n_goals: int

    @property
    def metrics(self) -> dict[str, int]:
        return {"products": self.n_products, "skipped": self.n_skipped_products, "tasks": self.n_goals}


class Shop:
    remote = False

    def __init__(self, folder: Path, lucene_index: Path | None = None) -> None:
        self._arguments = folder, lucene_index
        self.manifest = manifest = _read_manifest(folder)
        try:
            store = Store(folder / STORE_FILE)
        except sqlite3.Error as error:
            raise UserError(f"{folder / STORE_FILE} is damaged ({error}). {_REMEDY}") from error
        index = SearchIndex(folder / INDEX_FILE, manifest.n_products, store.postings_of)
        if not manifest.fingerprint == store.fingerprint == index.fingerprint:
            raise UserError(f"The files in {folder} do not belong together. {_REMEDY}")
        searcher: Searcher = (
            LuceneSearcher(lucene_index, manifest.n_products, store.document_of) if lucene_index else index
        )
        self.tagger = _open_tagger(manifest.tagger, folder / _NOUNS_FILE)
        self.about = About(
            shop=manifest.fingerprint,
            tagger=self.tagger.name,
            search=searcher.name,
            goals=manifest.goals,
            n_products=manifest.n_products,
            n_tasks=manifest.n_goals,
        )
        self._store = store
        self.search = searcher.search
        self.listing = store.listing
        self.product = store.product

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy, as for a worker process, opens the same files."""
        return Shop, self._arguments

    def goal(self, task: int) -> Goal:
        if not 0 <= task < self.about.n_tasks:
            raise UserError(f"There is no task {task}. This shop has tasks 0 to {self.about.n_tasks - 1}.")
        return self._store.goal(task)

    def visit(self, task: int) -> Session:
        return Session(self, task)

    def tasks_worded(self, wording: str) -> list[int]:
        return self._store.tasks_worded(wording)

    def score(self, goal: Goal, bought: Product, chosen: Iterable[str]) -> Score:
        return score_purchase(goal, self.product(goal.asin), bought, chosen, self.tagger)


def _read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST_FILE
    _require_file(path)
    stored = read_json(path)
    if isinstance(stored, dict) and stored.get("version") != 2:
        raise UserError(f"{folder} has shop format {stored.get('version')}, and this spa-rl reads 2. {_REMEDY}")
    manifest = validate(Manifest, stored, str(path))
    for name, size in manifest.sizes.items():
        _require_file(folder / name)
        if (folder / name).stat().st_size != size:
            raise UserError(f"The files in {folder} do not belong together, or {name} was cut off. {_REMEDY}")
    return manifest


def _require_file(path: Path) -> None:
    if not path.is_file():
        raise NotHereError(f"{path.parent} is not a whole shop: {path} is missing. {_REMEDY}")


def _open_tagger(source: str | list[str], memory: Path) -> Tagger:
    return SpacyTagger(source, memory) if isinstance(source, str) else LexiconTagger(source)
