"""The site and the report in headless Chromium. SPA_RL_TEST_SCREENSHOTS names a folder for pictures of them."""

import json
import os
import shutil
from pathlib import Path

import pytest
from helpers import load
from shop_sessions import serving

from spa_rl.cli import main
from spa_rl.data.episode import read_episodes, write_episodes
from spa_rl.data.experts import read_experts
from spa_rl.envs.webshop.importing import import_shop
from spa_rl.envs.webshop.shop import Shop
from spa_rl.envs.webshop.tasks import WebShopTasks

LOCAL = ("http://127.0.0.1:", "file:", "data:")
MARKUP = "\"'><img src=x onerror=alert(1)></button><script>alert(2)</script>{{7*7}}"


@pytest.fixture
def page(unavailable):
    """Every request must stay on loopback, and nothing may reach the console."""
    from playwright.sync_api import sync_playwright

    program = shutil.which("chromium") or shutil.which("chromium-browser") or unavailable("Chromium is not on PATH.")
    faults = []
    with sync_playwright() as playwright:
        opened = playwright.chromium.launch(executable_path=program).new_page()
        opened.on("console", lambda message: faults.append(message.text))
        opened.on("pageerror", lambda error: faults.append(error))
        opened.on("dialog", lambda dialog: faults.append(dialog.message))
        opened.on("request", lambda request: request.url.startswith(LOCAL) or faults.append(request.url))
        yield opened
    assert not faults


def look(page, name):
    for width in (390, 1200):
        page.set_viewport_size({"width": width, "height": 760})
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        if folder := os.environ.get("SPA_RL_TEST_SCREENSHOTS"):
            page.screenshot(path=Path(folder) / f"{name}-{width}.png")


def press(page, label):
    with page.expect_navigation():
        page.get_by_role("button", name=label, exact=True).click()


def search(page, url, task, query):
    page.goto(url)
    page.get_by_label("Task number").fill(str(task))
    press(page, "Start shopping")
    page.get_by_label("Search products").fill(query)
    look(page, "start")
    press(page, "Search")


def open_product(page, asin):
    with page.expect_navigation():
        page.locator(".card", has_text=asin).click()


def test_a_person_buys_a_real_product_and_the_episode_is_saved(page, real_shop_folders, tmp_path):
    shop, saved = Shop(real_shop_folders["synthetic"]), tmp_path / "people.jsonl"
    goal = shop.goal(0)
    with serving(real_shop_folders["synthetic"], "--save", str(saved)) as (url, _):
        search(page, url, 0, shop.product(goal.asin).title)
        assert page.locator("#instruction").inner_text() == goal.instruction
        look(page, "results")
        open_product(page, goal.asin)
        for label in [*goal.options.values(), "Features", "< Prev"]:
            press(page, label)
        assert set(page.get_by_role("button", pressed=True).all_inner_texts()) == set(goal.options.values())
        look(page, "item")
        press(page, "Buy Now")
        page.reload()
        look(page, "done")
        score = shop.score(goal, shop.product(goal.asin), goal.options.values())
        assert page.locator("#score").inner_text() == f"{score.reward:.2f}"
        assert page.locator("td").all_inner_texts() == list(score.parts.values())

    tasks = WebShopTasks(shop)
    [episode] = read_experts(saved, tasks.read_dialogue)
    env = tasks.open(episode.task)
    assert [env.step(turn.reply) for turn in episode.turns][-1].reward == score.reward > 0


def test_markup_in_products_goals_and_queries_stays_text(page, shop_folder, tmp_path):
    product = load(shop_folder / "items_shuffle.json")[0] | {
        "name": f"jacket {MARKUP}",
        "full_description": MARKUP,
        "small_description": [MARKUP],
        "customization_options": {MARKUP: [{"value": MARKUP.replace("/", "")}]},
    }
    (tmp_path / "items_shuffle.json").write_text(json.dumps([product]))
    (tmp_path / "items_ins_v2.json").write_text(json.dumps({product["asin"]: {"instruction": MARKUP}}))
    import_shop(tmp_path, tmp_path, "synthetic", ["jacket"], seed=0)

    def stays_text(selector):
        return MARKUP in page.locator(selector).inner_text() and not page.locator("script, img[onerror]").count()

    with serving(tmp_path) as (url, _):
        search(page, url, 0, MARKUP)
        assert all(map(stays_text, ["#instruction", "#query", ".title"]))
        open_product(page, product["asin"])
        assert stays_text("h1")
        for label in ("Description", "Features"):
            press(page, label)
            assert stays_text(".product p")
            press(page, "< Prev")
        press(page, MARKUP.replace("/", ""))
        press(page, "Buy Now")
        assert stays_text(".product p >> nth=0") and page.locator("#score").inner_text() == "1.00"


def test_the_report_filters_and_steps_through_an_episode_with_no_request(page, shopper):
    """SPA_RL_TEST_RUN names another run to open, such as the demo's."""
    run, requests = Path(os.environ.get("SPA_RL_TEST_RUN") or shopper.folder).resolve(), []
    page.on("request", lambda request: request.url.startswith("data:") or requests.append(request.url))
    page.goto((run / "report.html").as_uri())
    look(page, "report")
    assert all(image.evaluate("image => image.naturalWidth") for image in page.locator("img").all())

    short = [one for one in read_episodes(run / "eval_baseline") if "missing option" in one.shortfalls]
    page.select_option("[name=filter]", "baseline: missing option")
    assert page.inner_text("[role=status]").startswith(f"{len(short)} of ")
    page.select_option("[name=episode]", index=len(short) - 1)
    for number, turn in enumerate(short[-1].turns):
        if number:
            page.get_by_role("button", name="Next turn").click()
        assert page.locator(".current").first.locator("pre").all_text_contents() == [turn.observation, turn.reply]
    assert page.locator(".viewer h3").count() == 2 and "progress" in page.inner_text(".current >> nth=0")
    page.locator(".viewer").evaluate("viewer => viewer.scrollIntoView()")
    look(page, "viewer")
    page.select_option("[name=set]", "training")
    assert "advantage" in page.inner_text(".current") and len(requests) == 1


def test_markup_in_a_reply_a_page_or_a_recipe_stays_text_in_the_report(page, shopper, tmp_path):
    run = shutil.copytree(shopper.folder, tmp_path / "<b>run")
    episodes = read_episodes(run / "eval")
    episodes[0].turns[0].observation = episodes[0].turns[0].reply = MARKUP
    episodes[0].outcome, episodes[0].shortfalls = 0.5, [MARKUP]
    write_episodes(run / "eval", episodes)
    with (run / "recipe.toml").open("a") as recipe:
        recipe.write(f"# </pre>{MARKUP}")
    main(["report", str(run)])
    page.goto((run / "report.html").as_uri())
    page.select_option("[name=filter]", f"final: {MARKUP}")
    assert page.locator(".current").last.locator("pre").all_text_contents() == [MARKUP] * 2
    assert page.locator("script").count() == 1 and page.locator("img[src=x], b").count() == 0
