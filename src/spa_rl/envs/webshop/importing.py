"""Making a shop from the official files, in one pass over them and in bounded memory."""

import random
import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from spa_rl.envs.webshop import catalogue
from spa_rl.envs.webshop.goals import GoalKind, human_goals, synthetic_goals
from spa_rl.envs.webshop.indexing import IndexWriter
from spa_rl.envs.webshop.nouns import SpacyTagger, load_spacy
from spa_rl.envs.webshop.shop import INDEX_FILE, MANIFEST_FILE, STORE_FILE, Manifest
from spa_rl.envs.webshop.store import StoreWriter
from spa_rl.runtime.console import track
from spa_rl.runtime.errors import UserError
from spa_rl.runtime.files import first_and_last, open_input, write_json


def check_official_files(data_dir: Path, goal_kind: GoalKind, tagger: str | list[str]) -> Path:
    """Check the official files as far as is possible without reading them, and return the product file."""
    products_path = catalogue.find_official_file(data_dir, catalogue.PRODUCTS_FILE)
    catalogue.find_official_file(data_dir, catalogue.ATTRIBUTES_FILE)
    if goal_kind == "human":
        open_input(data_dir / catalogue.HUMAN_GOALS_FILE).close()
    if (ends := first_and_last(products_path)).startswith(b"[") and ends != b"[]":
        raise UserError(f"{products_path} is cut off: its array of products never ends. Download it again.")
    if isinstance(tagger, str):
        SpacyTagger(tagger)
    return products_path


def import_shop(data_dir: Path, out: Path, goal_kind: GoalKind, tagger: str | list[str], seed: int) -> Manifest:
    """Write the shop of the official files in `data_dir` into the existing folder `out`. The manifest comes last."""
    products_path = check_official_files(data_dir, goal_kind, tagger)
    if isinstance(tagger, str):
        tagger = str(Path(tagger).resolve()) if Path(tagger).exists() else tagger
        load_spacy(tagger)  # Fail now, not at the first purchase.

    with _writing(out) as (store, scratch):
        counts = _store_products_and_goals(store, products_path, goal_kind, random.Random(seed))
        products = track(store.list_products(), "indexing", counts["n_products"])
        index = IndexWriter((product.indexed_text for product in products), scratch)
        fingerprint = store.seal()
        store.add_terms(index.terms())
        index.write(out / INDEX_FILE, fingerprint)
    sizes = {name: (out / name).stat().st_size for name in (STORE_FILE, INDEX_FILE)}
    manifest = Manifest(fingerprint=fingerprint, sizes=sizes, goals=goal_kind, seed=seed, tagger=tagger, **counts)
    write_json(out / MANIFEST_FILE, manifest.model_dump())
    return manifest


def _store_products_and_goals(
    store: StoreWriter, products_path: Path, goal_kind: GoalKind, rng: random.Random
) -> dict[str, Any]:
    folder = products_path.parent
    written = catalogue.read_human_instructions(folder / catalogue.HUMAN_GOALS_FILE) if goal_kind == "human" else {}
    annotations = catalogue.Annotations(catalogue.find_official_file(folder, catalogue.ATTRIBUTES_FILE))
    reader = catalogue.ProductReader(products_path, annotations, rng)
    n_products = store.add_products(reader)
    # A second pass, because the original draws every price before any price limit.
    products = track(store.products_in_file_order(), "making goals", n_products)
    n_goals = store.add_goals(
        human_goals(products, written, rng) if goal_kind == "human" else synthetic_goals(products, annotations, rng)
    )
    if not n_goals:
        raise UserError(f"No product in {products_path} has a {goal_kind} goal. Check that the files belong together.")
    return {"n_products": n_products, "n_skipped_products": reader.skipped, "n_goals": n_goals}


@contextmanager
def _writing(out: Path) -> Iterator[tuple[StoreWriter, Path]]:
    """A failed import leaves none of its gigabytes behind."""
    try:
        with closing(StoreWriter(out / STORE_FILE)) as store, tempfile.TemporaryDirectory(dir=out) as scratch:
            yield store, Path(scratch)
    except BaseException as error:
        for name in (STORE_FILE, INDEX_FILE):
            (out / name).unlink(missing_ok=True)
        if isinstance(error, OSError | sqlite3.OperationalError):
            raise UserError(f"Cannot write the shop in {out}: {error}. Free some space, and import again.") from error
        raise
