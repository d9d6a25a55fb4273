"""A shop on disk: importing one from the official files, and opening it."""

import random
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from spa_rl.console import track
from spa_rl.envs.webshop import catalogue
from spa_rl.envs.webshop.catalogue import Product
from spa_rl.envs.webshop.goals import Goal, human_goals, in_task_order, synthetic_goals
from spa_rl.envs.webshop.nouns import LexiconTagger, SpacyTagger, Tagger
from spa_rl.envs.webshop.reward import Score, score_purchase
from spa_rl.envs.webshop.search import SearchIndex
from spa_rl.errors import UserError
from spa_rl.files import (
    digest,
    open_input,
    read_json,
    stream_records,
    validate,
    whole_folder,
    write_json,
    write_records,
)

GoalKind = Literal["human", "synthetic"]

_MANIFEST = "shop.json"
_PRODUCTS, _GOALS, _INDEX = _PARTS = "products.jsonl", "goals.jsonl", "index.npz"
_RAM_PER_PRODUCT, _OFFICIAL_BYTES_PER_PRODUCT = 6000, 4600
_REMEDY = "Make the shop with `spa-rl shop import` or `spa-rl shop generate`."


class Manifest(BaseModel):
    version: Literal[1] = 1
    # Names the products and goals, and is the same on every machine.
    fingerprint: str
    # Ties the three files together.
    checksum: str
    goals: GoalKind
    seed: int
    # A spaCy model's name or folder, or a generated shop's own nouns.
    tagger: str | list[str]
    n_products: int
    n_skipped_products: int
    n_goals: int

    @property
    def figures(self) -> dict[str, int]:
        return {"products": self.n_products, "skipped": self.n_skipped_products, "tasks": self.n_goals}


class Shop:
    """Read-only, and shared by every session of a process."""

    def __init__(self, folder: Path) -> None:
        self.manifest = _read_manifest(folder)
        if digest(*(folder / name for name in _PARTS)) != self.manifest.checksum:
            raise UserError(f"The products, goals and index in {folder} do not belong together. {_REMEDY}")
        self.tagger = _load_tagger(self.manifest.tagger)
        self._documents = list(stream_records(folder / _PRODUCTS, Product))
        self.products = {product.asin: product for product in self._documents}
        self.goals = list(stream_records(folder / _GOALS, Goal))
        self._index = SearchIndex.load(folder / _INDEX)

    def goal(self, task: int) -> Goal:
        if not 0 <= task < len(self.goals):
            raise UserError(f"There is no task {task}. This shop has tasks 0 to {len(self.goals) - 1}.")
        return self.goals[task]

    def search(self, query: str) -> list[Product]:
        return [self._documents[document] for document in self._index.search(query)]

    def score(self, goal: Goal, bought: Product, chosen: Iterable[str]) -> Score:
        return score_purchase(goal, self.products[goal.asin], bought, chosen, self.tagger)


def _read_manifest(folder: Path) -> Manifest:
    for name in (_MANIFEST, *_PARTS):
        if not (folder / name).is_file():
            raise UserError(f"{folder} is not a whole shop: {folder / name} is missing. {_REMEDY}")
    return validate(Manifest, read_json(folder / _MANIFEST), str(folder / _MANIFEST))


def check_shop_folder(folder: Path) -> str:
    """Without reading the catalogue."""
    manifest = _read_manifest(folder)
    _load_tagger(manifest.tagger)
    return f"{manifest.n_products} products in {folder}"


def check_official_files(data_dir: Path, goal_kind: GoalKind, tagger: str) -> str:
    """Without reading them."""
    products_path = catalogue.find_official_file(data_dir, catalogue.PRODUCTS_FILE)
    catalogue.find_official_file(data_dir, catalogue.ATTRIBUTES_FILE)
    if goal_kind == "human":
        open_input(data_dir / catalogue.HUMAN_GOALS_FILE).close()
    _load_tagger(tagger)
    return str(products_path)


def ram_when_open(folder: Path, data_dir: Path | None) -> int:
    """An estimate in bytes, from the shop or else from the official files that it will be made of."""
    if (folder / _MANIFEST).is_file():
        return _read_manifest(folder).n_products * _RAM_PER_PRODUCT
    files = data_dir.glob(catalogue.PRODUCTS_FILE.replace(".json", "*.json")) if data_dir else []
    return sum(path.stat().st_size for path in files) // _OFFICIAL_BYTES_PER_PRODUCT * _RAM_PER_PRODUCT


@contextmanager
def new_shop_folder(out: Path) -> Iterator[Path]:
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UserError(f"{out} already exists. Choose another --out, or delete it.")
    with whole_folder(out) as folder:
        yield folder


def import_shop(data_dir: Path, out: Path, goal_kind: GoalKind, tagger: str | list[str], seed: int) -> Manifest:
    """Write the shop of the official files in `data_dir` into the existing folder `out`."""
    products_path = catalogue.find_official_file(data_dir, catalogue.PRODUCTS_FILE)
    annotations = catalogue.read_annotations(catalogue.find_official_file(data_dir, catalogue.ATTRIBUTES_FILE))
    written = catalogue.read_human_instructions(data_dir / catalogue.HUMAN_GOALS_FILE) if goal_kind == "human" else {}
    if isinstance(tagger, str) and Path(tagger).exists():
        tagger = str(Path(tagger).resolve())
    _load_tagger(tagger)  # Fail now, not at the first purchase.

    rng = random.Random(seed)
    reader = catalogue.ProductReader(products_path, annotations, rng)
    products = list(track(reader, "reading products"))
    goals = in_task_order(
        human_goals(products, written, rng) if goal_kind == "human" else synthetic_goals(products, annotations, rng)
    )
    if not goals:
        raise UserError(f"No product in {products_path} has a {goal_kind} goal. Check that the files belong together.")

    products.sort(key=lambda product: product.asin)  # Search breaks ties by position.
    write_records(out / _PRODUCTS, products)
    write_records(out / _GOALS, goals)
    SearchIndex.build(product.indexed_text for product in track(products, "indexing")).save(out / _INDEX)
    manifest = Manifest(
        fingerprint=digest(out / _PRODUCTS, out / _GOALS),
        checksum=digest(*(out / name for name in _PARTS)),
        goals=goal_kind,
        seed=seed,
        tagger=tagger,
        n_products=len(products),
        n_skipped_products=reader.skipped,
        n_goals=len(goals),
    )
    write_json(out / _MANIFEST, manifest.model_dump())
    return manifest


def _load_tagger(source: str | list[str]) -> Tagger:
    return SpacyTagger(source) if isinstance(source, str) else LexiconTagger(source)
