"""Agents with no model. They mark the floor and the ceiling of a split, and can demonstrate its tasks."""

import itertools
import random
from collections.abc import Callable, Iterator
from typing import Any

from spa_rl.envs.webshop.actions import search_for, split_action
from spa_rl.envs.webshop.catalogue import Product
from spa_rl.envs.webshop.copying import browse, copy, skim
from spa_rl.envs.webshop.goals import Goal, without_price
from spa_rl.envs.webshop.pages import RESULTS_PER_PAGE
from spa_rl.envs.webshop.reward import options_met
from spa_rl.envs.webshop.session import Session
from spa_rl.envs.webshop.transcript import Move, Transcript

# Given a visit, the turn limit and a source of chance. Each move is played before the next is asked for.
Agent = Callable[[Any, int, random.Random], Iterator[Move]]

_BUY = ("This is the one to buy.", "click[Buy Now]")


def rule_baseline(session: Session, max_turns: int, rng: random.Random) -> Iterator[Move]:
    """WebShop's own: search the instruction, and buy the first result with no options."""
    yield "I will search for the instruction.", search_for(session.goal.instruction)
    if session.listings:
        yield "I will open the first result.", f"click[{session.listings[0].asin}]"
        yield _BUY


def oracle(session: Session, max_turns: int, rng: random.Random) -> Iterator[Move]:
    """Knows the reward, and takes the best purchase that one search reaches in time."""
    best: list[Move] = []
    best_reward = -1.0
    for moves, reward in _routes(session, max_turns):
        if reward > best_reward:
            best = moves
            best_reward = reward
        if best_reward == 1:
            break
    return iter(best)


AGENTS: dict[str, Agent] = {"rule": rule_baseline, "copy": copy, "browse": browse, "skim": skim, "oracle": oracle}


def play_agent(name: str, visit: Any, max_turns: int, rng: random.Random) -> Transcript:
    """`rule` and `oracle` need a `Session`. The others read only pages, so a served shop's `Visit` will do."""
    transcript = Transcript(visit)
    for thought, action in itertools.islice(AGENTS[name](visit, max_turns, rng), max_turns):
        transcript.play(action, thought)
    return transcript


def _routes(session: Session, max_turns: int) -> Iterator[tuple[list[Move], float]]:
    """Yield the searches that lead to products.

    The instruction is tried before the hidden title, because a model can copy only the first.
    """
    shop = session.shop
    goal = session.goal
    for words in (without_price(goal.instruction), shop.product(goal.asin).title):
        search = search_for(words)
        for rank, document in enumerate(shop.search(split_action(search)[1])):
            # The search, the product and the purchase take a turn each.
            if (spare_turns := max_turns - 3 - rank // RESULTS_PER_PAGE) < 0:
                break
            product = shop.product(shop.listing(document).asin)
            values = _best_values(goal, product, spare_turns)
            moves: list[Move] = [
                ("I will search for what is wanted.", search),
                *[("Nothing here fits best.", "click[Next >]")] * (rank // RESULTS_PER_PAGE),
                ("This product fits.", f"click[{product.asin}]"),
                *[(f"I need {value}.", f"click[{value}]") for value in values],
                _BUY,
            ]
            yield moves, shop.score(goal, product, values).reward


def _best_values(goal: Goal, product: Product, at_most: int) -> list[str]:
    """Choose the fewest values that meet the most of the goal's options, with at most one value for each option."""
    # A value that two options share belongs to the later.
    owners = {value: name for name, values in product.options.items() for value in values}
    useful: dict[str, dict[frozenset[int], str]] = {name: {} for name in product.options}
    asked = set(goal.options.values() if isinstance(goal.options, dict) else goal.options)
    for value in sorted(owners, key=lambda value: value not in asked):
        if split_action(f"click[{value}]") == ("click", value) and (met := options_met(goal, [value])):
            useful[owners[value]].setdefault(met, value)
    nothing: tuple[frozenset[int], str] = (frozenset(), "")
    choices = itertools.product(*([nothing, *values.items()] for values in useful.values()))
    best = max(
        (choice for choice in choices if len(choice) - choice.count(nothing) <= at_most),
        key=lambda choice: (len(frozenset().union(*(met for met, _ in choice))), choice.count(nothing)),
    )
    return [value for met, value in best if met]
