"""Measuring what each turn really added, to audit an estimator. Training code must not import this module."""

from itertools import pairwise

from spa_rl.data.episode import Episode
from spa_rl.envs.webshop.pages import Style
from spa_rl.envs.webshop.shop import Shop
from spa_rl.envs.webshop.storefront import Storefront
from spa_rl.envs.webshop.tasks import WebShopEnv


def true_progress(shop: Storefront, episode: Episode, style: Style) -> list[float]:
    """How each turn changed the reward of buying the open product as it stands. With none open, that is 0."""
    assert episode.task is not None and isinstance(shop, Shop)
    session = shop.visit(episode.task)
    worths = [0.0]
    env = WebShopEnv(session, style)
    for turn in episode.turns:
        env.step(turn.reply)
        product = session.state.product
        chosen = session.state.chosen
        worths.append(shop.score(session.goal, product, chosen.values()).reward if product else 0.0)
    return [after - before for before, after in pairwise(worths)]
