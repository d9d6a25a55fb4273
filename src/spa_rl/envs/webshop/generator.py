"""A small seeded shop, written in the official layout and imported like any other."""

import itertools
import random
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from spa_rl.data.experts import DEMONSTRATIONS_FILE
from spa_rl.envs.webshop import catalogue
from spa_rl.envs.webshop.demonstrations import demonstrate
from spa_rl.envs.webshop.importing import import_shop
from spa_rl.envs.webshop.shop import Shop
from spa_rl.runtime.console import track
from spa_rl.runtime.files import write_json


@dataclass(frozen=True)
class _Department:
    name: str
    nouns: tuple[str, ...]
    attributes: tuple[str, ...]
    options: tuple[str, ...]


_DEPARTMENTS = (
    _Department(
        "Clothing",
        ("jacket", "sweater", "shirt", "dress"),
        ("breathable", "washable", "stretchy", "organic", "quilted", "reversible", "thermal", "seamless"),
        ("color", "size"),
    ),
    _Department(
        "Outdoors",
        ("backpack", "tent", "hammock", "umbrella"),
        ("waterproof", "lightweight", "foldable", "rugged", "reflective", "padded", "windproof", "compact"),
        ("color", "size"),
    ),
    _Department(
        "Home",
        ("blanket", "pillow", "curtain", "rug"),
        ("fluffy", "handmade", "hypoallergenic", "woven", "fireproof", "recycled", "vintage", "durable"),
        ("color", "pattern", "size"),
    ),
)
_OPTION_VALUES = {
    "color": ("black", "white", "red", "blue", "green", "yellow"),
    "pattern": ("striped", "floral", "plain", "checked"),
    "size": ("small", "medium", "large", "jumbo"),
}
_VALUES_PER_OPTION = {"color": 4, "pattern": 2, "size": 3}
_BRANDS = ("Alder", "Brisk", "Corva", "Dunmore", "Elko", "Fenwick", "Garnet", "Halden")
# A goal with one attribute fits several products, and the first result may lack its options.
_SHARE_OF_VAGUE_GOALS = 0.25


def generate_shop(out: Path, n_products: int, seed: int, n_adverts: int = 0) -> dict[str, float]:
    """Fill the folder `out` with a shop and one demonstration a task."""
    rng = random.Random(seed)
    products = []
    annotations = {}
    kinds = _product_kinds(rng)
    for number, (department, noun, attributes) in zip(range(n_products), itertools.cycle(kinds)):
        asin = f"B{number:09d}"
        options = {name: rng.sample(_OPTION_VALUES[name], _VALUES_PER_OPTION[name]) for name in department.options}
        products.append(_raw_product(asin, department, noun, attributes, options, rng))
        wanted = attributes[:1] if rng.random() < _SHARE_OF_VAGUE_GOALS else attributes
        instruction = f"Find me a {' '.join(wanted)} {noun}"
        annotations[asin] = {"attributes": attributes, "instruction": instruction, "instruction_attributes": wanted}
    for number, (department, noun) in zip(range(n_adverts), itertools.cycle(_advertised_nouns())):
        products.append(_raw_advert(f"B{n_products + number:09d}", department, noun))
    write_json(out / catalogue.PRODUCTS_FILE, products)
    write_json(out / catalogue.ATTRIBUTES_FILE, annotations)
    write_json(out / catalogue.HUMAN_GOALS_FILE, {})
    nouns = [noun for department in _DEPARTMENTS for noun in department.nouns]
    import_shop(out, out, "synthetic", nouns, seed)

    shop = Shop(out)
    records = [demonstrate(shop, task, rng) for task in track(range(shop.about.n_tasks), "demonstrations")]
    write_json(out / DEMONSTRATIONS_FILE, records)
    return {
        "products": len(products),
        "tasks": len(records),
        "demonstration_score": fmean(record["reward"] for record in records),
    }


def _product_kinds(rng: random.Random) -> list[tuple[_Department, str, list[str]]]:
    kinds = [
        (department, noun, rng.sample(pair, 2))
        for department in _DEPARTMENTS
        for noun in department.nouns
        for pair in itertools.combinations(department.attributes, 2)
    ]
    rng.shuffle(kinds)
    return kinds


def _raw_product(
    asin: str,
    department: _Department,
    noun: str,
    attributes: list[str],
    options: dict[str, list[str]],
    rng: random.Random,
) -> dict[str, Any]:
    brand = rng.choice(_BRANDS)
    return {
        "asin": asin,
        "name": f"{brand} {' '.join(attributes)} {noun}",
        "full_description": f"This {noun} is made by {brand}.",
        "small_description": [f"It is {attribute}." for attribute in attributes],
        "pricing": f"${rng.randrange(14, 50, 5)}.99",
        "query": noun,
        "product_category": f"{department.name} \u203a {noun.title()}",
        "customization_options": {
            name.title(): [{"value": value, "image": None} for value in values] for name, values in options.items()
        },
    }


def _advertised_nouns() -> list[tuple[_Department, str]]:
    """The departments take turns."""
    by_department = [[(department, noun) for noun in department.nouns] for department in _DEPARTMENTS]
    return [pair for turn in zip(*by_department, strict=True) for pair in turn]


def _raw_advert(asin: str, department: _Department, noun: str) -> dict[str, Any]:
    """Make an advert, which repeats the words of instructions so that it ranks first.

    It has no options, and no goal asks for it.
    """
    values = [value for name in department.options for value in _OPTION_VALUES[name]]
    keywords = [*[noun] * 4, *department.attributes, *department.options, *values]
    return {
        "asin": asin,
        "name": f"Sponsored {noun} poster",
        "full_description": " ".join(keywords * 4),
        "small_description": [],
        "pricing": "$4.99",
        "query": noun,
        "product_category": f"{department.name} \u203a {noun.title()}",
        "customization_options": None,
    }
