"""Agents that only copy words from the pages. They are given the page, and never the goal or the reward."""

import random
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from spa_rl.envs.webshop.actions import search_for
from spa_rl.envs.webshop.goals import without_price
from spa_rl.envs.webshop.pages import Page, options_on
from spa_rl.envs.webshop.storefront import Visit
from spa_rl.envs.webshop.transcript import Move

_STATED_VALUE = re.compile(r"[a-z]: (.+?)(?=, and [^:,]+: |$)")
# Well under a half, so that a model that imitates `browse` stays with the first result when it is greedy.
_CHANCE_OF_LEAVING = 0.25
# For the first three results. The later chances are higher, so that demonstrations often reach the end of the route.
_CHANCES_OF_SKIM = (0.25, 0.45, 0.45)
# Every reply at the end of `skim`'s route has this remark. So RL's lesson, to leave after "missing", stops there.
_LAST_REMARK = "last try."
# To go back, open a product, choose three options and buy.
_TURNS_FOR_ANOTHER = 6


class _Stop(NamedTuple):
    """A product on a teacher's route."""

    product: str
    chance_of_leaving: float
    # Given whether the clicked value was offered, and whether the teacher now leaves.
    remark_on: Callable[[bool, bool], str]
    opening_remark: str | None = None


def copy(visit: Visit, max_turns: int, rng: random.Random) -> Iterator[Move]:
    """Search the instruction less its price, open the first result, and choose the options that it names."""
    wanted = without_price(visit.page.instruction)
    yield None, search_for(wanted)
    if results := visit.page.products:
        yield None, f"click[{results[0]}]"
        # The search, the product and the purchase take a turn each.
        for label in named_options(visit.page, wanted)[: max(max_turns - 3, 0)]:
            yield None, f"click[{label}]"
        yield None, "click[Buy Now]"


def browse(visit: Visit, max_turns: int, rng: random.Random) -> Iterator[Move]:
    """A teacher for RL, which cannot learn a move that is never tried.

    It searches as `copy` does, and clicks each `name: value` of the instruction, offered or not. It remarks on
    whether that worked and then, at random and whatever it saw, may leave the product for the next result.
    """
    yield None, search_for(without_price(visit.page.instruction))
    route = [_Stop(product, _CHANCE_OF_LEAVING, _full_remark) for product in visit.page.products]
    yield from _leave_at_random(visit, route, max_turns - 1, rng)


def skim(visit: Visit, max_turns: int, rng: random.Random) -> Iterator[Move]:
    """Shop as `browse` does, but after leaving the third product, go back to the first one and buy it.

    The first result is usually the best near miss, so with this route a needless search costs little. The remarks
    are short, and a model that imitates them decides whether to leave in the token right after it says what it saw.
    """
    yield None, search_for(without_price(visit.page.instruction))
    products = visit.page.products
    route = [_Stop(product, chance, _short_remark) for product, chance in zip(products, _CHANCES_OF_SKIM, strict=False)]
    if len(route) > 1:
        route.append(_Stop(products[0], 0.0, lambda was_offered, leaves: _LAST_REMARK, opening_remark=_LAST_REMARK))
    yield from _leave_at_random(visit, route, max_turns - 1, rng)


def _full_remark(was_offered: bool, leaves: bool) -> str:
    return "That is chosen." if was_offered else "That is not offered."


def _short_remark(was_offered: bool, leaves: bool) -> str:
    return ("chosen" if was_offered else "missing") + (", next product." if leaves else ".")


def _leave_at_random(visit: Visit, route: list[_Stop], turns_left: int, rng: random.Random) -> Iterator[Move]:
    values = _STATED_VALUE.findall(without_price(visit.page.instruction))
    for stop in route:
        remark = stop.opening_remark
        yield remark, f"click[{stop.product}]"
        turns_left -= 1
        for value in values[: max(turns_left - 1, 0)]:
            is_offered = visit.page.offers(value.lower())
            yield remark, f"click[{value}]"
            turns_left -= 1
            may_leave = turns_left >= _TURNS_FOR_ANOTHER and stop is not route[-1]
            leaves = may_leave and rng.random() < stop.chance_of_leaving
            # A small model learns to ignore what no reply depends on, and RL could not then make use of it.
            remark = stop.remark_on(is_offered, leaves)
            if leaves:
                yield remark, "click[< Prev]"
                turns_left -= 1
                break
        else:
            yield remark, "click[Buy Now]"
            return


def named_options(page: Page, instruction: str) -> list[str]:
    """Return the label that the instruction names for each option of a product, in the instruction's order."""
    text = instruction.lower()
    chosen: dict[str, int] = {}
    for name, labels in options_on(page).items():
        # A mention after the option's own name beats any other, and then the longest label wins.
        mentions = [
            (text[: match.start()].endswith(f"{name}: "), len(label), match.start(), label)
            for label in labels
            if label in text and page.offers(label)
            for match in re.finditer(rf"(?<![\w'.]){re.escape(label)}(?!\w|\.\d)", text)
        ]
        if mentions:
            *_, position, label = max(mentions)
            chosen[label] = position
    return sorted(chosen, key=chosen.__getitem__)
