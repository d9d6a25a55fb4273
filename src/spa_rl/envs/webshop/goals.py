"""Goals, made with the original's random draws in the original's order."""

import itertools
import math
import random
import re
from array import array
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal

from pydantic import BaseModel

from spa_rl.envs.webshop.catalogue import Annotations, HumanInstruction, Product
from spa_rl.runtime.errors import UserError

GoalKind = Literal["human", "synthetic"]

_PRICE_LIMITS = [10.0 * step for step in range(1, 100)]
_NO_LIMIT = 1_000_000.0
_PRICE_CLAUSE = re.compile(r", and price lower than [\d.]+ dollars$")
_SHUFFLE_SEED = 233
# WebShop's real products have 7 synthetic goals on average.
_GOALS_FOR_EACH_PRODUCT = 100
_SPARE_GOALS = 100_000


class Goal(BaseModel):
    asin: str
    instruction: str
    attributes: list[str]
    # People named values alone. Templates name each option too, and are scored differently for it.
    options: list[str] | dict[str, str]
    price_limit: float


def human_goals(
    products: Iterable[Product], instructions: dict[str, list[HumanInstruction]], rng: random.Random
) -> Iterator[Goal]:
    for product in products:
        for written in instructions.get(product.asin, []):
            if written.instruction_attributes:
                limit, clause = _draw_limit(product.price, rng)
                yield Goal(
                    asin=product.asin,
                    instruction=written.instruction.strip(".") + clause,
                    attributes=written.instruction_attributes,
                    options=written.instruction_options,
                    price_limit=limit,
                )


def synthetic_goals(products: Iterable[Product], annotations: Annotations, rng: random.Random) -> Iterator[Goal]:
    allowed = _SPARE_GOALS
    for product in products:
        allowed += _GOALS_FOR_EACH_PRODUCT
        template = annotations.of(product.asin)
        if template.instruction is None:
            continue
        limit, clause = _draw_limit(product.price, rng)
        names = sorted(product.options)
        n_goals = math.prod(len(product.options[name]) for name in names)
        allowed -= n_goals
        if allowed < 0:
            raise UserError(
                f"The options of product {product.asin} combine into {n_goals:,} synthetic goals. The limit for a shop "
                f"is {_SPARE_GOALS:,}, and {_GOALS_FOR_EACH_PRODUCT} more for each product. Remove some options."
            )
        for values in itertools.product(*(product.options[name] for name in names)):
            options = dict(zip(names, values, strict=True))
            wanted = ", and ".join(f"{name}: {value}" for name, value in options.items())
            yield Goal(
                asin=product.asin,
                instruction=template.instruction + (f" with {wanted}" if wanted else "") + clause,
                attributes=template.instruction_attributes or [],
                options=options,
                price_limit=limit,
            )


def task_order(n_goals: int) -> Sequence[int]:
    """Return, for each task id, the position of its goal in the order in which the goals were made."""
    order = array("q", range(n_goals))
    random.Random(_SHUFFLE_SEED).shuffle(order)
    return order


def without_price(instruction: str) -> str:
    """The part of an instruction that is the same under every draw of prices."""
    return _PRICE_CLAUSE.sub("", instruction).strip()


def _draw_limit(price: float, rng: random.Random) -> tuple[float, str]:
    candidates = [limit for limit in _PRICE_LIMITS if limit > price][:4]
    if len(candidates) < 2:
        return _NO_LIMIT, ""
    limit = max(rng.sample(candidates, 2))
    return limit, f", and price lower than {limit:.2f} dollars"
