"""A catalogue of any size in WebShop's official layout, with the text lengths and word frequencies of the real one.

Each product is modelled on one of the 1,000 real ones. It keeps that one's options, its number of words in each field,
and half of the words themselves, so that products cluster by topic. The other half are drawn from all real words by
their frequency. A word that the real products use only once stands for the unseen ones (the Good-Turing estimate), and
becomes an invented word from a Zipf distribution, so that the vocabulary grows with the catalogue.
"""

import json
import string
from collections import Counter
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from spa_rl.envs.webshop.catalogue import ATTRIBUTES_FILE, HUMAN_GOALS_FILE, PRODUCTS_FILE, small_twin
from spa_rl.runtime.console import track
from spa_rl.runtime.files import read_json, write_json

FULL_SIZE, _FULL_GOALS, _BYTES_PER_PRODUCT = 1_181_436, 12_087, 4650
_KEPT_SHARE = 0.5
_TAIL_EXPONENT, _TAIL_OFFSET = 1.8, 10_000


def write_catalogue(real_data: Path, out: Path, n_products: int, seed: int = 0) -> None:
    rng = np.random.default_rng(seed)
    real = read_json(real_data / small_twin(PRODUCTS_FILE))
    real_annotations = read_json(real_data / small_twin(ATTRIBUTES_FILE))
    wordsmith = _Wordsmith([_texts(product) for product in real], rng)
    n_goals = max(round(n_products * _FULL_GOALS / FULL_SIZE), 1)
    annotations, goals = {}, {}

    out.mkdir(parents=True)
    with (out / PRODUCTS_FILE).open("w", encoding="utf-8") as stream:
        for number, serial in enumerate(track(rng.permutation(n_products), "generating products")):
            model = int(rng.integers(len(real)))
            name, description, *bullets = wordsmith.rewrite(model)
            asin = f"B{serial:09d}"
            product = real[model] | {
                "asin": asin,
                "name": name,
                "full_description": description,
                "small_description": bullets,
            }
            annotations[asin] = annotation = real_annotations.get(real[model]["asin"], {})
            if "instruction" in annotation and len(goals) < n_goals:
                goals[asin] = [_goal(product, annotation, rng)]
            # The real file is this large because of keys that the shop never reads.
            text = json.dumps(product)
            padding = ', "images": ' + json.dumps(["x" * 76] * max((_BYTES_PER_PRODUCT - len(text)) // 80, 0))
            stream.write(("," if number else "[") + text[:-1] + padding + "}")
        stream.write("]")
    with (out / ATTRIBUTES_FILE).open("w", encoding="utf-8") as stream:
        json.dump(annotations, stream)
    write_json(out / HUMAN_GOALS_FILE, goals)


def _texts(product: dict[str, Any]) -> list[list[str]]:
    bullets = product["small_description"]
    texts = [product["name"], product["full_description"], *([bullets] if isinstance(bullets, str) else bullets)]
    return [text.split() for text in texts]


def _goal(product: dict[str, Any], annotation: dict[str, Any], rng: np.random.Generator) -> dict[str, Any]:
    """Worded as a template goal. Those are longer than people's, and so the harder queries."""
    options = {
        name.lower(): values[rng.integers(len(values))]["value"].strip().lower()
        for name, values in (product["customization_options"] or {}).items()
        if values
    }
    wanted = ", and ".join(f"{name}: {value}" for name, value in options.items())
    return {
        "instruction": annotation["instruction"] + (f" with {wanted}" if wanted else ""),
        "instruction_attributes": annotation["instruction_attributes"],
        "instruction_options": list(options.values()),
    }


class _Wordsmith:
    def __init__(self, products: list[list[list[str]]], rng: np.random.Generator) -> None:
        self._rng = rng
        self._words = [np.array([word for text in texts for word in text], dtype=object) for texts in products]
        self._ends = [np.cumsum([len(text) for text in texts]) for texts in products]
        self._pool = np.concatenate(self._words)
        counts = Counter(_bare(word) for word in self._pool)
        self._rare = np.array([counts[_bare(word)] == 1 for word in self._pool])

    def rewrite(self, model: int) -> Iterator[str]:
        words, rng = self._words[model].copy(), self._rng
        (places,) = (rng.random(len(words)) > _KEPT_SHARE).nonzero()
        drawn = rng.integers(len(self._pool), size=len(places))
        words[places] = self._pool[drawn]
        unseen = places[self._rare[drawn]]
        ranks = _TAIL_OFFSET * (1 + rng.pareto(_TAIL_EXPONENT - 1, len(unseen)))
        words[unseen] = [_invented(int(rank)) for rank in ranks]
        listed, ends = words.tolist(), self._ends[model]
        return (" ".join(listed[start:end]) for start, end in zip([0, *ends], ends, strict=False))


def _bare(word: str) -> str:
    return word.lower().strip(string.punctuation)


@cache
def _syllables() -> list[str]:
    return [consonant + vowel for consonant in "bcdfghjklmnpqrstvwxz" for vowel in "aeiou"]


def _invented(rank: int) -> str:
    return "".join(_syllables()[rank // 100**place % 100] for place in range((len(str(rank)) + 1) // 2))
