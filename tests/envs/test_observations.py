import json

import gymnasium
import pytest
from helpers import load

import spa_rl.envs  # noqa: F401
from spa_rl.data.episode import Episode
from spa_rl.data.experts import read_experts
from spa_rl.envs.webshop.pages import Style
from spa_rl.envs.webshop.tasks import WebShopTasks
from spa_rl.manual.formats import messages_of
from spa_rl.runtime.errors import UserError

STYLES = [
    Style("compact"),
    Style("compact", list_actions=True),
    Style("compact_feedback"),
    Style("text_rich"),
    Style("text", list_actions=True),
    Style("text_rich", list_actions=True),
]


def test_rich_pages_mark_buttons_and_what_was_clicked(shop, shop_folder):
    env = gymnasium.make("spa_rl/WebShop-v0", shop=shop_folder, observation="text_rich")
    goal = shop.goal(0)
    colour, product = goal.options["color"], shop.product(goal.asin)
    assert env.reset(options={"task": 0})[0] == f"WebShop\nInstruction:\n{goal.instruction}\n[button] Search [button_]"
    listing = f"] {goal.asin} [{{}}button_]\n{product.title}\n{product.price_tag}"
    assert listing.format("") in env.step(f"search[{product.title}]")[0]
    assert f"\ncolor\n  [button] {product.options['color'][0]} [button_]\n" in env.step(f"click[{goal.asin}]")[0]
    page = env.step(f"click[{colour}]")[0]
    assert page.startswith(f"You have clicked {colour}.\nInstruction:") and page.endswith("[button] Buy Now [button_]")
    assert f"  [clicked button] {colour} [clicked button_]" in page and page.count("[clicked button]") == 1
    assert listing.format("clicked ") in env.step("click[< prev]")[0]


def test_the_listed_actions_are_the_pages_own(shop_folder):
    env = gymnasium.make("spa_rl/WebShop-v0", shop=shop_folder, list_actions=True)
    assert env.reset(options={"task": 0})[0].endswith("[SEP] Search\nAvailable actions: search[keywords]")
    page, *_, info = env.step("search[jacket]")
    assert page.rpartition("Available actions: ")[2].split(", ") == [f"click[{label}]" for label in info["clickables"]]


def test_an_unknown_mode_is_refused(shop_folder):
    with pytest.raises(UserError, match="text, text_rich"):
        gymnasium.make("spa_rl/WebShop-v0", shop=shop_folder, observation="html")


@pytest.mark.parametrize("style", STYLES, ids=lambda style: style.name)
@pytest.mark.slow
def test_expert_pages_are_brought_to_what_the_live_shop_shows(shop, shop_folder, style):
    tasks = WebShopTasks(shop, style)
    assert tasks.identity["observation"] == style.name
    for episode in read_experts(shop_folder / "webshop_sft.json", tasks.read_dialogue):
        env = tasks.open(episode.task)
        assert episode.task in tasks.tasks_matching(env.reset())
        live = [env.reset(), *(env.step(turn.reply).observation for turn in episode.turns)]
        assert [turn.observation for turn in episode.turns] == live[:-1]


def test_an_expert_page_that_this_shop_does_not_show_is_named(shop, shop_folder, tmp_path):
    records = load(shop_folder / "webshop_sft.json")[:2]
    records[1]["conversations"][2]["value"] += " [SEP] B0ELSEWHERE"
    (tmp_path / "experts.json").write_text(json.dumps(records))
    with pytest.raises(UserError, match=r"record 2: it cannot be shown as text_rich, because its page 2"):
        list(read_experts(tmp_path / "experts.json", WebShopTasks(shop, Style("text_rich")).read_dialogue))


def test_compact_pages_repeat_neither_the_instruction_nor_an_unchanged_page(shop, shop_folder):
    env, goal = gymnasium.make("spa_rl/WebShop-v0", shop=shop_folder, observation="compact"), shop.goal(0)
    assert goal.instruction in env.reset(options={"task": 0})[0]
    actions = [f"search[{shop.product(goal.asin).title}]", f"click[{goal.asin}]", f"click[{goal.options['color']}]"]
    results, item, chosen, start = (env.step(action)[0] for action in [*actions, "click[back to search]"])
    assert results.startswith("Back to Search [SEP] Page 1") and item.startswith("Back to Search [SEP] < Prev")
    assert (chosen, start) == ("The same page.", "WebShop [SEP] Search")


def test_feedback_tells_a_click_that_chose_an_option_from_one_that_did_nothing(shop, shop_folder):
    env, goal = gymnasium.make("spa_rl/WebShop-v0", shop=shop_folder, observation="compact_feedback"), shop.goal(0)
    env.reset(options={"task": 0})
    env.step(f"search[{shop.product(goal.asin).title}]")
    env.step(f"click[{goal.asin}]")
    assert env.step("click[no such colour]")[0] == "The same page."
    assert env.step(f"click[{goal.options['color']}]")[0] == "The option is chosen."
    assert env.step("click[< prev]")[0].startswith("Back to Search [SEP] Page 1")


@pytest.mark.parametrize("mode", ["compact", "compact_feedback"])
def test_compact_records_come_back_whole_in_another_mode(shop, experts, mode):
    for expert in experts[:30]:
        compact = WebShopTasks(shop, Style(mode)).read_dialogue(messages_of([], expert))
        assert WebShopTasks(shop).read_dialogue(messages_of([], Episode(task=0, turns=compact))) == expert.turns
