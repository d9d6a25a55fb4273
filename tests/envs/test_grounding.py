import json
import shutil

import pytest
from helpers import load

from spa_rl.envs.webshop.dialogue import NO_ACTION_NOTICE, find_action
from spa_rl.envs.webshop.importing import import_shop
from spa_rl.envs.webshop.shop import Shop
from spa_rl.envs.webshop.tasks import WebShopEnv


def on_item_page(shop):
    env = WebShopEnv(shop.visit(0))
    product = shop.product(env.visit.goal.asin)
    assert env.step(f"Action: search[{product.title}]").grounding.score == 1
    assert env.step(f"Action: click[{product.asin}]").grounding.score == 1
    return env, product


@pytest.mark.parametrize(
    ("reply", "action"),
    [
        ("Thought: hm\nAction: click[red]", "click[red]"),
        ("Thought:\nhm\n\nAction: \nclick[red] \n\nNext, the size.", "click[red]"),
        ("<think>Action: click[blue]</think>\nAction: search[men [slim] fit]", "search[men [slim] fit]"),
        ("<think>Action: click[blue]", None),
        ("click[red]", None),
    ],
)
def test_the_action_is_found_in_a_reply(reply, action):
    assert find_action(reply) == action


def test_choosing_an_option_changes_the_state_though_not_the_text(shop):
    env, product = on_item_page(shop)
    first, again = (env.step(f"Action: click[{product.options['color'][0]}]") for _ in range(2))
    assert first.observation == again.observation
    assert (first.grounding.state_changed, first.grounding.score) == (True, 1)
    assert (again.grounding.state_changed, again.grounding.valid) == (False, True)
    assert again.grounding.score == pytest.approx(0.8125)


@pytest.mark.parametrize(
    ("action", "score"),
    [
        ("click[purple]", 0.35),
        ("click[color]", 0.35),  # On the page as text, but not a label.
        ("search[tent]", 0.35),  # This page has no search box.
        ("click[ ]", 0),
        ("Click[Buy Now]", 0),
        ("dance", 0),
    ],
)
def test_an_action_that_the_page_does_not_offer_is_invalid(shop, action, score):
    step = on_item_page(shop)[0].step(f"Action: {action}")
    assert (step.grounding.valid, step.grounding.score, step.done) == (False, score, False)


def test_a_reply_with_no_action_gets_a_notice_and_an_invalid_check(shop):
    step = on_item_page(shop)[0].step("I would like to buy it.")
    assert (step.observation, step.grounding.action, step.grounding.valid) == (NO_ACTION_NOTICE, None, False)


def test_a_title_that_says_loading_does_not_make_a_click_invalid(shop_folder, tmp_path):
    folder = shutil.copytree(shop_folder, tmp_path / "shop")
    products = [product | {"name": f"Top loading {product['name']}"} for product in load(folder / "items_shuffle.json")]
    (folder / "items_shuffle.json").write_text(json.dumps(products))
    import_shop(folder, folder, "synthetic", ["jacket"], seed=0)
    env, _ = on_item_page(Shop(folder))
    assert "loading" in env.reset()
    assert env.step("Action: click[Buy Now]").grounding.valid
