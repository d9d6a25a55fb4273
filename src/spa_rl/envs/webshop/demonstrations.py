"""A scripted shopper for generated shops, careless on purpose, as people are."""

import random
from collections.abc import Iterator
from typing import Any

from spa_rl.envs.webshop.session import Session
from spa_rl.envs.webshop.shop import Shop
from spa_rl.envs.webshop.transcript import Transcript

_CHANCE_OF_FIRST_RESULT = 0.9
_CHANCE_OF_CHOOSING = {"color": 0.75, "pattern": 0.3, "size": 0.35}


def demonstrate(shop: Shop, task: int, rng: random.Random) -> dict[str, Any]:
    """Play one episode on the live pages, and return it as a record of `webshop_sft.json`."""
    transcript = Transcript(shop.visit(task))
    for thought, action in _moves(transcript.session, rng):
        transcript.play(action, thought)
    return transcript.as_record("scripted")


def _moves(session: Session, rng: random.Random) -> Iterator[tuple[str, str]]:
    goal = session.goal
    assert isinstance(goal.options, dict)
    yield "look around", f"search[{' '.join(goal.attributes)} {session.shop.product(goal.asin).query}]"
    results = session.listings
    product = results[0] if rng.random() < _CHANCE_OF_FIRST_RESULT else rng.choice(results[:3])
    yield "open one", f"click[{product.asin}]"
    for name, value in goal.options.items():
        if value in session.page.clickables and rng.random() < _CHANCE_OF_CHOOSING[name]:
            yield f"choose {name}: {value}", f"click[{value}]"
    yield "good enough", "click[Buy Now]"
