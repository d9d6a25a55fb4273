"""A person's visit to the shop's site."""

import json
from types import SimpleNamespace

import pytest
from browsing import MARKUP, NARROW, browser, has_focus, look, page  # noqa: F401
from helpers import load
from shop_sessions import serving

from spa_rl.data.experts import read_experts
from spa_rl.envs.webshop.importing import import_shop
from spa_rl.envs.webshop.shop import Shop
from spa_rl.envs.webshop.tasks import WebShopTasks

# ruff: noqa: F811


@pytest.fixture(scope="module")
def site(real_shop_folders, tmp_path_factory):
    folder = real_shop_folders["synthetic"]
    saved = tmp_path_factory.mktemp("saved") / "people.jsonl"
    with serving(folder, "--save", str(saved)) as (url, _):
        yield SimpleNamespace(url=url, shop=Shop(folder), saved=saved)


def button(page, label):
    return page.get_by_role("button", name=label, exact=True)


def settle(page):
    page.wait_for_selector("html[aria-busy=false]")


def press(page, label):
    button(page, label).click()
    settle(page)


def start(page, url, task):
    page.goto(url)
    page.get_by_label("Task number").fill(str(task))
    with page.expect_navigation():
        button(page, "Start shopping").click()


def search(page, query):
    page.get_by_label("Search products").fill(query)
    press(page, "Search")


def open_product(page, asin):
    page.locator(".card", has_text=asin).click()
    settle(page)


def reach_product(page, site, task):
    goal = site.shop.goal(task)
    start(page, site.url, task)
    search(page, site.shop.product(goal.asin).title)
    open_product(page, goal.asin)


def last_saved(site):
    record = json.loads(site.saved.read_text().splitlines()[-1])
    return [said["value"].removeprefix("Action: ") for said in record["conversations"][1::2]]


def test_a_person_buys_a_real_product_and_the_episode_is_saved(page, site):
    shop = site.shop
    goal = shop.goal(0)
    start(page, site.url, 0)
    look(page, "start")
    search(page, shop.product(goal.asin).title)
    assert page.locator("#instruction").inner_text() == goal.instruction
    look(page, "results")
    open_product(page, goal.asin)
    for label in [*goal.options.values(), "Features", "< Prev"]:
        press(page, label)
    assert set(page.get_by_role("button", pressed=True).all_inner_texts()) == set(goal.options.values())
    look(page, "item")
    press(page, "Buy Now")
    page.reload()
    score = shop.score(goal, shop.product(goal.asin), goal.options.values())
    assert page.locator("#score").inner_text() == f"{score.reward:.2f}"
    assert page.locator("#parts td").all_inner_texts() == list(score.parts.values())
    assert page.inner_text("#saving") == "This visit was saved."

    tasks = WebShopTasks(shop)
    episode = list(read_experts(site.saved, tasks.read_dialogue))[-1]
    env = tasks.open(episode.task)
    assert [env.step(turn.reply) for turn in episode.turns][-1].reward == score.reward > 0


@pytest.mark.parametrize(
    ("task", "chosen", "total", "counted"),
    [
        (73, ["fashion black woman", "16x20 inch"], "1 of 2", ["no A quirk: you chose what was asked.", "yes"]),
        (1, ["blue", "large"], "1 of 2", ["no", "yes A quirk: large passes for it."]),
    ],
)
def test_the_receipt_says_which_option_counted_and_where_a_quirk_decided(page, site, task, chosen, total, counted):
    reach_product(page, site, task)
    for label in [*chosen, "Buy Now"]:
        press(page, label)
    assert page.inner_text("#parts tr:has-text('Options') td") == total
    asked = [f"{name}: {value}" for name, value in site.shop.goal(task).options.items()]
    cells = [cell for row in zip(asked, chosen, counted, strict=True) for cell in row]
    assert page.locator("#options td").all_text_contents() == cells
    look(page, f"done-{task}")


def test_the_pager_counts_pages_and_stops_at_the_last(page, site):
    start(page, site.url, 1)
    search(page, "women")
    for number in range(1, 6):
        if number > 1:
            press(page, "Next >")
        assert page.inner_text("#pager").startswith(f"Page {number} of 5 · 50 results")
    assert page.locator(".card").count() == 10 and button(page, "Next >").is_disabled()
    press(page, "Back to Search")
    search(page, "zzzzqq")
    assert page.inner_text("#pager").startswith("0 results") and button(page, "Next >").is_disabled()


def test_options_keep_the_scroll_and_the_focus_and_quick_clicks_all_count(page, site):
    page.set_viewport_size(NARROW)
    reach_product(page, site, 1)
    button(page, "3x-large").scroll_into_view_if_needed()
    scrolled = page.evaluate("scrollY")
    press(page, "3x-large")
    assert page.evaluate("scrollY") == scrolled > 0 and has_focus(button(page, "3x-large"))
    # In one task of the browser, so that no answer can come between them.
    page.evaluate(
        "labels => labels.forEach(label => document.querySelector(`[value='${label}']`).click())",
        ["black", "small", "Buy Now", "wine"],
    )
    settle(page)
    assert last_saved(site)[2:] == ["click[3x-large]", "click[black]", "click[small]", "click[Buy Now]"]
    assert "was not played" in page.inner_text("#notice")


def test_a_click_in_a_stale_tab_is_not_played_and_the_tab_says_so(page, site):
    reach_product(page, site, 1)
    stale = page.context.new_page()
    stale.goto(page.url)
    press(page, "black")
    press(stale, "Buy Now")
    assert "was not played" in stale.inner_text("#notice") and stale.inner_text("#status").endswith("Actions: 3")
    assert stale.get_by_role("button", pressed=True).all_inner_texts() == ["black"]
    look(stale, "stale")
    press(stale, "small")
    assert not stale.inner_text("#notice") and stale.inner_text("#status").endswith("Actions: 4")


def test_the_browsers_back_plays_the_way_back_and_then_leaves(page, site):
    def go(steps, expected):
        page.evaluate("steps => history.go(steps)", steps)
        page.wait_for_selector(expected)
        settle(page)

    reach_product(page, site, 1)
    for label in ("black", "Features", "< Prev", "Description"):
        press(page, label)
    page.reload()
    go(-1, ".option[aria-pressed=true]")
    go(-1, "#pager")
    go(1, "#notice:has-text('Forward cannot')")
    go(-1, "[name=query]")
    asin = site.shop.goal(1).asin
    search(page, site.shop.product(asin).title)
    open_product(page, asin)
    press(page, "Buy Now")
    assert last_saved(site)[5:9] == ["click[Description]", "click[< Prev]", "click[< Prev]", "click[Back to Search]"]
    page.go_back()
    assert page.url == f"{site.url}/"


def test_a_visit_that_could_not_be_saved_says_so_until_it_is(page, site):
    reach_product(page, site, 1)
    kept = site.saved.rename(site.saved.with_name("kept"))
    site.saved.mkdir()
    try:
        press(page, "Buy Now")
        page.reload()
        assert page.inner_text("#saving").startswith("This visit was not saved. Cannot write")
        look(page, "unsaved")
    finally:
        site.saved.rmdir()
        kept.rename(site.saved)
    n_before = site.saved.read_text().count("\n")
    press(page, "Try to save again")
    assert page.inner_text("#saving") == "This visit was saved."
    assert site.saved.read_text().count("\n") == n_before + 1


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
        return MARKUP in page.locator(selector).inner_text() and not page.locator("body script, img[onerror]").count()

    with serving(tmp_path) as (url, _):
        start(page, url, 0)
        search(page, MARKUP)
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
        assert MARKUP.replace("/", "") in page.inner_text("#options")


def test_a_double_click_plays_once(page, site):
    goal = site.shop.goal(1)
    start(page, site.url, 1)
    search(page, site.shop.product(goal.asin).title)
    open_product(page, goal.asin)
    # The second click of a double-click on the result, which has landed on the next page's button.
    button(page, "Buy Now").dispatch_event("click", {"detail": 2})
    settle(page)
    assert button(page, "Buy Now").is_visible() and page.locator("[name=turn]").first.input_value() == "2"


@pytest.mark.parametrize("width", [320, 1200])
def test_the_pagers_buttons_keep_their_places_and_going_back_keeps_the_keyboards(page, site, width):
    page.set_viewport_size({"width": width, "height": 700})
    start(page, site.url, 1)
    search(page, "women")
    places = {label: button(page, label).bounding_box() for label in ("< Prev", "Next >")}
    assert places["< Prev"]["y"] == places["Next >"]["y"]
    button(page, "Next >").focus()
    for _ in range(4):
        assert has_focus(button(page, "Next >"))
        page.keyboard.press("Enter")
        settle(page)
        assert {label: button(page, label).bounding_box() for label in places} == places
    card = page.locator(".card").nth(6)
    card.click()
    settle(page)
    assert button(page, "< Prev").bounding_box() == places["< Prev"]
    press(page, "Features")
    press(page, "< Prev")
    assert has_focus(button(page, "Features"))
    page.evaluate("history.back()")
    page.wait_for_selector("#pager")
    settle(page)
    assert has_focus(card) and page.inner_text("#pager").startswith("Page 5")


def test_a_purchase_says_that_it_is_under_way_and_a_low_score_is_explained(page, site):
    goal = site.shop.goal(1)
    wanted = site.shop.product(goal.asin)
    start(page, site.url, 1)
    search(page, "table")
    visit = site.shop.visit(1)
    visit.act("search[table]")
    products = [site.shop.product(listing.asin) for listing in visit.listings]
    bought = next(one for one in products if not site.shop.score(goal, one, []).type_factor)
    open_product(page, bought.asin)
    held = []
    page.route("**/visit/*", lambda route: held.append(route), times=1)
    button(page, "Buy Now").click()
    page.wait_for_selector("#notice:has-text('Buying')")
    held[0].continue_()
    page.wait_for_selector("#score")
    told = page.inner_text("#explanations")
    assert page.inner_text("#score") == "0.00" and not page.inner_text("#notice")
    assert "another type of product" in told and wanted.title in told and f"“{goal.attributes[0]}” is not in" in told
    look(page, "explained")


def test_a_price_range_is_explained(page, site):
    task = next(task for task in range(500) if " to " in site.shop.product(site.shop.goal(task).asin).price_tag)
    product = site.shop.product(site.shop.goal(task).asin)
    reach_product(page, site, task)
    press(page, "Buy Now")
    told = page.inner_text("#explanations")
    assert product.price_tag in told and f"that price is ${product.price:.2f}" in told and "attribute" not in told
