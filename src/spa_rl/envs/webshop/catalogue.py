"""Products, and the official files that they are read from."""

import random
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel, RootModel, field_validator

from spa_rl.runtime.errors import NotHereError, UserError
from spa_rl.runtime.files import read_json, stream_entries, stream_records, validate

PRODUCTS_FILE = "items_shuffle.json"
ATTRIBUTES_FILE = "items_ins_v2.json"
HUMAN_GOALS_FILE = "items_human_ins.json"
_PRICE_WHEN_MISSING = 100.0
_LONGEST_ASIN = 10


class Product(BaseModel):
    asin: str
    title: str
    description: str
    bullets: list[str]
    query: str
    category: str
    options: dict[str, list[str]]
    attributes: list[str]
    price: float
    price_tag: str

    @property
    def indexed_text(self) -> str:
        options = ", and ".join(f"{name}: {', '.join(values)}" for name, values in self.options.items())
        return " ".join([self.title, self.description, *self.bullets[:1], options]).lower()


class _OptionValue(BaseModel):
    value: str


class _RawProduct(BaseModel):
    asin: str
    name: str
    full_description: str
    small_description: list[str] | str
    query: str
    product_category: str
    pricing: list[float]
    customization_options: dict[str, list[_OptionValue] | None]

    @field_validator("asin", mode="before")
    @classmethod
    def _missing_is_nan(cls, asin: object) -> object:
        """Spell a missing id as `nan`, as the official files do."""
        return "nan" if asin is None else asin

    @field_validator("full_description", "small_description", "product_category", mode="before")
    @classmethod
    def _missing_is_empty(cls, text: object) -> object:
        return "" if text is None else text

    @field_validator("pricing", mode="before")
    @classmethod
    def _read_prices(cls, text: object) -> list[float]:
        if not text:
            return []
        try:
            prices = [float(re.sub(r"[^\d.]", "", part)) for part in str(text).split("$")[1:]]
        except ValueError:
            prices = []
        if not prices:
            raise ValueError(f"cannot read a price such as $8.50 in {text!r}")
        return prices[:2]

    @field_validator("customization_options", mode="before")
    @classmethod
    def _empty_means_none(cls, options: object) -> object:
        return options or {}


class Annotation(BaseModel):
    """A product's entry in the attribute file."""

    attributes: list[str] = ["DUMMY_ATTR"]
    instruction: str | None = None
    instruction_attributes: list[str] | None = None


class HumanInstruction(BaseModel):
    instruction: str
    instruction_attributes: list[str]
    instruction_options: list[str]


def small_twin(name: str) -> str:
    return name.replace(".json", "_1000.json")


def find_official_file(folder: Path, name: str) -> Path:
    """The full-size file or its 1,000-product twin. Having both is ambiguous."""
    candidates = [folder / name, folder / small_twin(name)]
    found = [path for path in candidates if path.is_file()]
    if not found:
        raise NotHereError(
            f"{folder} has no {name}. Put WebShop's {name} (or {candidates[1].name}) there, "
            "as `spa-rl shop download` does. If the files are in another folder, a run takes it as shop.data=FOLDER."
        )
    if len(found) > 1:
        raise UserError(f"{folder} has both {name} and {candidates[1].name}. Keep each size in its own folder.")
    return found[0]


class Annotations:
    """The attribute file. Its million entries are held as JSON, which is far smaller than objects."""

    def __init__(self, path: Path) -> None:
        self._entries = {asin: entry.model_dump_json() for asin, entry in stream_entries(path, Annotation)}

    def of(self, asin: str) -> Annotation:
        return Annotation.model_validate_json(self._entries.get(asin, "{}"))


def read_human_instructions(path: Path) -> dict[str, list[HumanInstruction]]:
    return validate(RootModel[dict[str, list[HumanInstruction]]], read_json(path), str(path)).root


@dataclass
class ProductReader:
    """Yields the products that the original keeps, and counts the ones that it skips."""

    path: Path
    annotations: Annotations
    rng: random.Random
    skipped: int = 0

    def __iter__(self) -> Iterator[Product]:
        seen = set()
        for raw in stream_records(self.path, _RawProduct, "reading products (MB)"):
            if raw.asin == "nan" or len(raw.asin) > _LONGEST_ASIN or raw.asin in seen:
                self.skipped += 1
                continue
            seen.add(raw.asin)
            yield self._clean(raw)

    def _clean(self, raw: _RawProduct) -> Product:
        prices = raw.pricing or [_PRICE_WHEN_MISSING]
        return Product(
            asin=raw.asin,
            title=raw.name,
            description=raw.full_description,
            bullets=[raw.small_description] if isinstance(raw.small_description, str) else raw.small_description,
            query=raw.query.lower().strip(),
            category=raw.product_category,
            options={
                name.lower(): [option.value.strip().replace("/", " | ").lower() for option in values]
                for name, values in raw.customization_options.items()
                if values is not None
            },
            attributes=self.annotations.of(raw.asin).attributes,
            price=self.rng.uniform(*prices) if len(prices) == 2 else prices[0],
            price_tag=" to ".join(f"${price}" for price in prices),
        )
