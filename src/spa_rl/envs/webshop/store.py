"""A shop's products, goals and vocabulary in one SQLite file, which every process maps and none loads."""

import hashlib
import sqlite3
import threading
from collections.abc import Iterable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from spa_rl.envs.webshop.catalogue import Product
from spa_rl.envs.webshop.goals import Goal, task_order, without_price

_SCHEMA = """
PRAGMA page_size = 16384;
PRAGMA journal_mode = OFF;
PRAGMA cache_size = -131072;
CREATE TABLE about (fingerprint TEXT);
CREATE TABLE products (asin TEXT UNIQUE, record TEXT);
CREATE TABLE listings (document INTEGER PRIMARY KEY, asin TEXT UNIQUE, title TEXT, price_tag TEXT);
CREATE TABLE goals (number INTEGER PRIMARY KEY, wording TEXT, record TEXT);
CREATE INDEX goals_by_wording ON goals (wording);
CREATE TABLE tasks (task INTEGER PRIMARY KEY, goal INTEGER UNIQUE);
CREATE TABLE terms (term TEXT PRIMARY KEY, start INTEGER, stop INTEGER) WITHOUT ROWID;
"""
_GOALS = "tasks JOIN goals ON goal = number"


class Listing(NamedTuple):
    """A product as a results page shows it."""

    asin: str
    title: str
    price_tag: str


class Store:
    """Read-only, and safe to share between threads. Its caches are bounded, so memory levels off."""

    def __init__(self, path: Path) -> None:
        uri = f"{path.resolve().as_uri()}?mode=ro&immutable=1"
        self._database = sqlite3.connect(uri, uri=True, check_same_thread=False)
        self._lock = threading.Lock()
        self._database.execute(f"PRAGMA mmap_size = {path.stat().st_size}")
        [(self.fingerprint,)] = self._rows("SELECT fingerprint FROM about")
        self.product = lru_cache(1 << 11)(self._product)
        self.listing = lru_cache(1 << 14)(self._listing)
        self.postings_of = lru_cache(1 << 16)(self._postings_of)

    def goal(self, task: int) -> Goal:
        [(record,)] = self._rows(f"SELECT record FROM {_GOALS} WHERE task = ?", task)
        return Goal.model_validate_json(record)

    def tasks_worded(self, wording: str) -> list[int]:
        return sorted(task for (task,) in self._rows(f"SELECT task FROM {_GOALS} WHERE wording = ?", wording))

    def document_of(self, asin: str) -> int | None:
        rows = self._rows("SELECT document FROM listings WHERE asin = ?", asin)
        return rows[0][0] if rows else None

    def _product(self, asin: str) -> Product:
        [(record,)] = self._rows("SELECT record FROM products WHERE asin = ?", asin)
        return Product.model_validate_json(record)

    def _listing(self, document: int) -> Listing:
        return Listing(*self._rows("SELECT asin, title, price_tag FROM listings WHERE document = ?", document)[0])

    def _postings_of(self, term: str) -> slice | None:
        rows = self._rows("SELECT start, stop FROM terms WHERE term = ?", term)
        return slice(*rows[0]) if rows else None

    def _rows(self, query: str, *values: object) -> list[Any]:
        with self._lock:
            return self._database.execute(query, values).fetchall()


class StoreWriter:
    """Call its methods in the order in which they stand."""

    def __init__(self, path: Path) -> None:
        path.unlink(missing_ok=True)
        self._database = sqlite3.connect(path)
        self._database.executescript(_SCHEMA)
        self._hash = hashlib.sha256()

    def add_products(self, products: Iterable[Product]) -> int:
        rows = ((product.asin, product.model_dump_json()) for product in products)
        return self._database.executemany("INSERT INTO products VALUES (?, ?)", rows).rowcount

    def products_in_file_order(self) -> Iterator[Product]:
        return map(Product.model_validate_json, self._records("products ORDER BY rowid"))

    def add_goals(self, goals: Iterable[Goal]) -> int:
        rows = ((number, without_price(goal.instruction), goal.model_dump_json()) for number, goal in enumerate(goals))
        count = self._database.executemany("INSERT INTO goals VALUES (?, ?, ?)", rows).rowcount
        self._database.executemany("INSERT INTO tasks VALUES (?, ?)", enumerate(task_order(count)))
        return count

    def list_products(self) -> Iterator[Product]:
        """Number the products as documents, and yield each. They go by asin, because search breaks ties by number."""
        for document, record in enumerate(self._hashed("products ORDER BY asin")):
            product = Product.model_validate_json(record)
            listing = (document, product.asin, product.title, product.price_tag)
            self._database.execute("INSERT INTO listings VALUES (?, ?, ?, ?)", listing)
            yield product

    def seal(self) -> str:
        """The fingerprint of the products and goals, which is the same on every machine."""
        for _ in self._hashed(f"{_GOALS} ORDER BY task"):
            pass
        fingerprint = self._hash.hexdigest()[:16]
        self._database.execute("INSERT INTO about VALUES (?)", (fingerprint,))
        return fingerprint

    def add_terms(self, terms: Iterable[tuple[str, int, int]]) -> None:
        self._database.executemany("INSERT INTO terms VALUES (?, ?, ?)", terms)
        self._database.commit()

    def close(self) -> None:
        self._database.close()

    def _records(self, source: str) -> Iterator[str]:
        return (record for (record,) in self._database.execute(f"SELECT record FROM {source}"))

    def _hashed(self, source: str) -> Iterator[str]:
        for record in self._records(source):
            self._hash.update(f"{record}\n".encode())
            yield record
