"""Agents that only copy words from the pages. They are given the page, and never the goal or the reward."""

import random
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import repeat

from spa_rl.envs.webshop.actions import search_for
from spa_rl.envs.webshop.goals import without_price
from spa_rl.envs.webshop.pages import Page, options_on
from spa_rl.envs.webshop.storefront import Visit
from spa_rl.envs.webshop.transcript import Move

_STATED_VALUE = re.compile(r"[a-z]: (.+?)(?=, and [^:,]+: |$)")
# Well under a half, so that a model that imitates `browse` stays with the first result when it is greedy.
_CHANCE_OF_LEAVING = 0.25
# For each product that `skim` opens. It often reaches the last one, and always buys there. A model that had never seen
# that would learn from RL to leave every product that lacks an option, and would run out of turns.
_CHANCES_OF_SKIM = (0.25, 0.45, 0.0)
# To go back, open a product, choose three options and buy.
_TURNS_FOR_ANOTHER = 6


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
    return _leave_at_random(visit, max_turns, rng, repeat(_CHANCE_OF_LEAVING), _full_remark)


def skim(visit: Visit, max_turns: int, rng: random.Random) -> Iterator[Move]:
    """Shop as `browse` does, but open at most three products, and say in a short remark when leaving one.

    A model that imitates it decides whether to leave in the token right after the word that says what it saw.
    """
    return _leave_at_random(visit, max_turns, rng, _CHANCES_OF_SKIM, _short_remark)


def _full_remark(was_offered: bool, leaves: bool) -> str:
    return "That is chosen." if was_offered else "That is not offered."


def _short_remark(was_offered: bool, leaves: bool) -> str:
    return ("chosen" if was_offered else "missing") + (", next product." if leaves else ".")


def _leave_at_random(
    visit: Visit, max_turns: int, rng: random.Random, chances: Iterable[float], remark_on: Callable[[bool, bool], str]
) -> Iterator[Move]:
    wanted = without_price(visit.page.instruction)
    yield None, search_for(wanted)
    turns_left = max_turns - 1
    results = visit.page.products
    for result, chance in zip(results, chances, strict=False):
        yield None, f"click[{result}]"
        turns_left -= 1
        remark = None
        for value in _STATED_VALUE.findall(wanted)[: max(turns_left - 1, 0)]:
            is_offered = visit.page.offers(value.lower())
            yield remark, f"click[{value}]"
            turns_left -= 1
            leaves = turns_left >= _TURNS_FOR_ANOTHER and result != results[-1] and rng.random() < chance
            # A small model learns to ignore what no reply depends on, and RL could not then make use of it.
            remark = remark_on(is_offered, leaves)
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
