"""Reading a report."""

import io
import os
import re
from pathlib import Path

import numpy as np
import pytest
import tomli_w
from browsing import MARKUP, NARROW, browser, has_focus, look, page  # noqa: F401
from edited_runs import copy_of, played, report_of, set_evaluations, set_log
from helpers import load
from PIL import Image
from vision_models import noise

from spa_rl.config.loading import load_recipe, read_toml
from spa_rl.data.episode import read_episodes, write_episodes
from spa_rl.data.images import content_of
from spa_rl.report.page import write_live_report

# ruff: noqa: F811


def show(page, run):
    report_of(run)
    page.goto((run / "report.html").as_uri())
    wait_for_viewer(page)


def wait_for_viewer(page):
    page.wait_for_selector(".count:not(:empty)")


def listed(page):
    return page.locator(".entries b").all_inner_texts()


def is_in_view(page, selector):
    """Whole, and clear of the buttons that stay at the top."""
    boxes = "all => all.map(one => document.querySelector(one).getBoundingClientRect().toJSON())"
    box, buttons = page.evaluate(boxes, [selector, ".steps"])
    return buttons["bottom"] - 1 <= box["top"] and box["bottom"] <= page.viewport_size["height"] + 1


@pytest.fixture
def run(shopper, tmp_path):
    return copy_of(shopper.folder, tmp_path / "run")


@pytest.fixture
def striped_run(run):
    """Of 240 tasks, the final model fails 80 that say "striped" and 8 others. It parts ways at the 7th of 12 turns."""
    replies = [f"step {number}" for number in range(12)]
    baseline, final = [], []
    for task in range(240):
        instruction = f"Fold {'striped' if task % 3 == 0 else 'plain'} cloth number {task}."
        solved = task % 3 and task % 30 != 1
        baseline.append(played(task, 0.5, instruction, replies))
        final.append(played(task, 1 if solved else 0.25, instruction, [*replies[:6], f"Crease {task}!"]))
    set_evaluations(run, baseline, final)
    return run


def test_the_report_filters_and_steps_through_an_episode_with_no_request(page, shopper):
    """SPA_RL_TEST_RUN names another run to open, such as the demo's."""
    run, requests = Path(os.environ.get("SPA_RL_TEST_RUN") or shopper.folder).resolve(), []
    page.on("request", lambda request: request.url.startswith("data:") or requests.append(request.url))
    page.goto((run / "report.html").as_uri())
    wait_for_viewer(page)
    look(page, "report")
    assert all(image.evaluate("image => image.naturalWidth") for image in page.locator("img").all())
    assert {"User intervention", "credit", "grounding", "advantage"} <= set(page.locator("dt").all_inner_texts())

    baseline = read_episodes(run / "eval_baseline")
    cause = next(name for one in baseline for name in one.shortfalls if name.startswith("missing option: "))
    short = [one for one in baseline if cause in one.shortfalls]
    page.locator(".causes tr", has_text=cause).get_by_role("link").first.click()
    page.wait_for_selector(f".count:text-matches('^{len(short)} of ')")
    page.locator(".entries a").nth(min(len(short), 100) - 1).click()
    episode = short[:100][-1]
    assert f" [SEP] {page.inner_text('.instruction')} [SEP] " in episode.turns[0].observation
    for number, turn in enumerate(episode.turns):
        if number:
            page.get_by_role("button", name="Next turn").click()
        assert page.locator(".current .turn").first.locator("pre").all_text_contents() == [turn.observation, turn.reply]
    assert cause in page.inner_text(".outcomes") and "credit" in page.inner_text(".current")
    look(page, "viewer")
    page.select_option("[name=set]", "training")
    assert "advantage" in page.inner_text(".current") and len(requests) == 1


def test_what_the_failures_share_is_said_and_can_be_filtered_and_searched(page, striped_run):
    show(page, striped_run)
    finding = "80 of the 88 tasks that still fail have striped in their first observation, against 0 of the 152"
    assert page.locator(".findings p").count() == 1 and finding in page.inner_text(".findings")
    page.get_by_role("link", name="80 of the 88").click()
    page.wait_for_selector(".count:has-text('80 of 240')")
    assert page.locator(".entries span").all_inner_texts()[:2] == [f"Fold striped cloth number {n}." for n in (0, 3)]
    for name, count in (("solved", 152), ("worsened", 88), ("still failing", 88)):
        page.select_option("[name=show]", name)
        assert page.inner_text(".count") == f"{count} of 240 episodes."
    page.get_by_role("searchbox").fill("PLAIN cloth")
    assert listed(page) == [f"Task {task}: 50 to 25" for task in range(1, 240, 30)]
    page.get_by_role("searchbox").fill("crease 31!")
    assert listed(page) == ["Task 31: 50 to 25", "Task 231: 50 to 25"]
    page.get_by_role("searchbox").fill("nowhere")
    assert not listed(page) and page.locator(".episode").is_hidden()


def test_an_episodes_address_survives_a_reload_and_its_turns_stay_in_view(page, striped_run):
    page.set_viewport_size(NARROW)
    show(page, striped_run)
    page.select_option("[name=show]", "solved")
    page.locator(".entries button").click()
    page.locator(".entries a", has_text="Task 200:").click()
    page.get_by_role("button", name="They first differ at turn 7").click()
    page.reload()
    wait_for_viewer(page)
    assert page.inner_text(".episode h3") == "Task 200" and page.input_value("[name=show]") == "solved"
    assert page.locator(".current .reply").all_inner_texts() == ["step 6", "Crease 200!"]
    assert page.locator(".parting").count() == page.locator(".current .parting").count() == 1
    assert page.locator(".current .turn b").all_inner_texts() == ["Baseline", "Final"] and is_in_view(page, ".current")

    for name, turns in (("Next turn", [*range(8, 13), 12]), ("Previous turn", range(11, 6, -1))):
        page.get_by_role("button", name=name).focus()
        for turn in turns:
            page.keyboard.press("Enter")
            assert page.inner_text(".place") == f"Turn {turn} of 12" and is_in_view(page, ".current")
        assert has_focus(page.get_by_role("button", name=name))
    page.go_back()
    page.wait_for_selector(".episode h3:text-is('Task 2')")


def test_a_run_under_way_shows_its_rounds_and_its_guards(page, shopper, tmp_path):
    run = copy_of(shopper.folder, tmp_path / "run", ["eval_baseline"])
    rounds = [{"round": number, "source": "stored", "kl": 0.7 * number, "sampled": 2} for number in (1, 2)]
    rounds += [{"round": number, "source": "live", "kl": 0.1, "sampled": 3} for number in (3, 4)]
    rounds[1] |= {"dev_score": 0.5, "guards": ["kl"]}
    rounds[3] |= {"dev_score": 0.6}
    set_log(run / "ppo.partial", [{"round": 0, "dev_score": 0.4}, *rounds])
    write_episodes(run / "ppo.partial", [played(task, 1) for task in (5, 6, 7, 7, 8)])
    show(page, run)
    assert re.fullmatch(r"No verdict yet: .* Baseline score: \d+\.\d\.", page.inner_text(".verdict"))
    assert "Round 2, on stored episodes: KL was 1.4 a token, over the limit of 1 " in page.inner_text(".guards")
    assert page.inner_text(".stored").startswith("Rounds 1 to 2 are shaded")
    assert page.locator(".current .turn b").all_inner_texts() == ["Baseline"]
    look(page, "under-way")
    page.select_option("[name=set]", "training")
    page.select_option("[name=round]", "2")
    assert listed(page) == ["Round 2, stored, task 5: 100", "Round 2, stored, task 6: 100"]
    page.select_option("[name=round]", "4")
    page.locator(".entries a").nth(1).click()
    page.reload()
    wait_for_viewer(page)
    assert page.locator(".entries a").evaluate_all("links => links.map(a => a.ariaCurrent)") == [
        "false",
        "true",
        "false",
    ]


def test_a_run_with_no_gain_claims_none(page, run):
    episodes = read_episodes(run / "eval_baseline")
    set_evaluations(run, episodes, episodes)
    show(page, run)
    assert "No gain can be claimed" in page.inner_text(".verdict") and not page.locator(".gain, .findings").count()
    assert page.inner_text("[name=parting]") == "Both act alike" and not page.locator(".parting").count()
    page.select_option("[name=show]", "improved")
    assert page.inner_text(".count") == "0 of 8 episodes."


def test_harness_errors_are_shown_and_are_not_failures_of_the_model(page, run):
    baseline = [played(task, 0) for task in range(4)]
    broken = [played(task, None, replies=(), ending="harness_error", error="No answer.") for task in range(4)]
    set_evaluations(run, baseline, [*broken[:2], played(2, 0), played(3, 1)])
    show(page, run)
    assert "2 tasks with a harness error are left out" in page.inner_text(".verdict")
    assert "Final: no score · harness error\nNo answer." in page.inner_text(".outcomes")
    look(page, "harness-errors")
    for name, tasks in (("still failing", ["Task 2: 0 to 0"]), ("worsened", [])):
        page.select_option("[name=show]", name)
        assert listed(page) == tasks
    set_evaluations(run, broken, broken)
    show(page, run)
    assert "every task met a harness error" in page.inner_text(".verdict")
    assert page.inner_text(".place") == "No turn was played"


def test_each_rollout_of_a_task_has_its_own_entry_and_address(page, run):
    def rollouts(solved):
        return [played(task, int(n < solved), replies=[f"try {n}"], rollout=n) for task in (4, 9) for n in range(3)]

    set_evaluations(run, rollouts(0), rollouts(2))
    show(page, run)
    assert "pass@3" in page.inner_text(".wide") and "pass@k" in page.locator("dt").all_inner_texts()
    page.select_option("[name=show]", "solved")
    assert listed(page) == [f"Task {task}, rollout {number}: 0 to 100" for task in (4, 9) for number in (1, 2)]
    other = page.context.new_page()
    other.goto(page.locator(".entries a").last.evaluate("link => link.href"))
    wait_for_viewer(other)
    assert other.inner_text(".episode h3") == "Task 9, rollout 2"
    assert other.locator(".reply").all_inner_texts() == ["try 1"] * 2


@pytest.mark.parametrize(("key", "identity"), [("environment", "environment"), ("train", "test_set")])
def test_a_run_on_other_tasks_has_none_of_the_shops_words(page, run, key, identity):
    settings = read_toml(run / "recipe.toml")
    settings["tasks"] |= {"environment": "mine"} if key == "environment" else {"train": "mine", "test": "mine"}
    settings["model"]["name"] = "a/b"
    (run / "recipe.toml").write_text(tomli_w.dumps(settings))
    episodes = [played(0, 0.25, ending="max_turns"), played(1, 1)]
    set_evaluations(run, episodes, episodes, **{identity: "mine"})
    show(page, run)
    text = page.locator("article").text_content()
    assert "never finished" in text and not re.findall(r"(?i)bought|purchase|product|\boption\b|page|webshop", text)


def test_markup_in_a_reply_a_page_or_a_recipe_stays_text_in_the_report(page, shopper, tmp_path):
    run = copy_of(shopper.folder, tmp_path / "<i>run")
    episodes = read_episodes(run / "eval")
    episodes[0].turns[0] = episodes[0].turns[0].changed(observation=MARKUP, reply=MARKUP)
    episodes[0] = episodes[0].changed(error=MARKUP, outcome=0.5, shortfalls=[MARKUP])
    set_evaluations(run, episodes, episodes)
    with (run / "recipe.toml").open("a") as recipe:
        recipe.write(f"# </pre>{MARKUP}")
    show(page, run)
    page.locator(".causes tr", has_text=MARKUP).get_by_role("link").last.click()
    page.wait_for_selector(".count:has-text('1 of 8')")
    page.get_by_role("searchbox").fill(MARKUP)
    page.reload()
    wait_for_viewer(page)
    assert page.locator(".current .turn").last.locator("pre").all_text_contents() == [MARKUP] * 2
    assert page.inner_text(".entries span") == MARKUP
    assert page.locator("script").count() == 1 and page.locator("img[src=x], i").count() == 0


def test_an_observations_images_stand_where_their_marks_do(page, run):
    shown = content_of(["Is ", noise(600, 300), " like ", noise(20, 20), "?"])
    episodes = [played(task, task % 2, shown, images=shown.images) for task in range(4)]
    set_evaluations(run, episodes, episodes)
    show(page, run)
    page.locator(".entries a").first.click()
    observation = page.locator(".observation").first
    assert "image:" not in page.inner_text("body") and " like " in observation.inner_text()
    widths = "all => Promise.all(all.map(image => image.decode().then(() => image.naturalWidth)))"
    assert observation.locator("img").evaluate_all(widths) == [384, 20]


def test_search_finds_a_tasks_number_words_in_any_order_and_observations(page, run):
    instructions = {5: "Pay 73 dollars.", 73: "A tent that is green.", 9: "A green tent.", 11: "A red tent."}
    episodes = [played(task, 0, text) for task, text in instructions.items()]
    episodes[3].turns[1] = episodes[3].turns[1].changed(observation="Sold out.")
    set_evaluations(run, episodes, episodes)
    show(page, run)
    expected = {"73": [73, 5], "Task 73": [73], "green tent": [9, 73], '"green tent"': [9], "sold OUT": [11]}
    for query, tasks in expected.items():
        page.get_by_role("searchbox").fill(query)
        assert listed(page) == [f"Task {task}: 0 to 0" for task in tasks]


def test_next_turn_is_at_hand_for_the_keyboard_and_stays_under_the_mouse(page, striped_run):
    show(page, striped_run)
    forward = page.get_by_role("button", name="Next turn")
    page.get_by_role("searchbox").focus()
    for key in ("Tab", "ArrowDown", "ArrowDown", "Enter"):
        page.keyboard.press(key)
    assert page.inner_text(".episode h3") == "Task 2" and has_focus(forward)
    for _ in range(2):
        page.keyboard.press("Shift+Tab")
    assert has_focus(page.locator(".entries a[aria-current=true]"))

    shared = page.context.new_page()
    shared.goto(f"{page.url.partition('#')[0]}#run=1&episode=200.1")
    wait_for_viewer(shared)
    shared.keyboard.press("Enter")
    assert shared.inner_text(".place") == "Turn 2 of 12"

    page.evaluate("scrollBy(0, document.querySelector('.steps').getBoundingClientRect().top - 400)")
    box = forward.bounding_box()
    for turn in range(2, 13):
        page.mouse.click(box["x"] + 5, box["y"] + 5)
        assert page.inner_text(".place") == f"Turn {turn} of 12" and forward.bounding_box() == box


def test_the_report_defines_its_terms_and_each_turns_figures_are_the_runs(page, shopper):
    run = shopper.folder
    page.goto((run / "report.html").as_uri())
    wait_for_viewer(page)
    terms = page.locator("dt").all_inner_texts()
    headings = page.locator(".wide th").all_inner_texts()[1:]
    assert len(headings) == 7 and set(headings) <= set(terms) and "baseline" not in " ".join(headings[1:]).lower()
    assert all(label.startswith(tuple(terms)) for label in page.locator(".wide td:first-child").all_inner_texts())
    assert page.inner_text(".algorithm") == "Algorithm: SPA-RL" and "for round 3." in page.inner_text(".kept")
    correlation = load(run / "audit" / "audit.json")["placement"]["progress"]["correlation"]
    note = page.inner_text(".credit-note")
    assert "need not sum" in note and f"was {correlation:.2f}" in note and ("Warning" in note) == (correlation < 0.3)

    def check(episodes, side):
        for number, episode in enumerate(episodes[:4]):
            page.locator(".entries a").nth(number).click()
            lines = page.locator(f".turns .turn:nth-of-type({side}):not(.ended) small:not(.fault)").all_inner_texts()
            for line, turn in zip(lines, episode.turns, strict=True):
                shown = {name: float(value) for name, value in (part.split() for part in line.split(" · ")[1:])}
                expected = {"credit": 100 * turn.credit, "paid": 100 * turn.env_reward, "reward": 100 * turn.reward}
                expected |= {"grounding": turn.grounding.score}
                expected |= {} if turn.advantage is None else {"advantage": turn.advantage}
                assert shown == pytest.approx(expected, abs=0.051)

    check(read_episodes(run / "credit" / "eval_baseline"), side=1)
    check(read_episodes(run / "credit" / "eval"), side=2)
    page.select_option("[name=set]", "training")
    check(read_episodes(run / "ppo"), side=1)


def test_curves_that_coincide_each_show_in_their_legends_colour(page, run):
    lines = [{"round": n, "source": "live", "outcome": n / 30, "training_return": n / 30} for n in range(1, 30)]
    set_log(run / "ppo", lines)
    show(page, run)
    picture = np.array(Image.open(io.BytesIO(page.locator(".charts img").first.screenshot())).convert("RGB"), int)
    above_the_legend = picture[: len(picture) * 2 // 3]
    for colour in ((0x1F, 0x77, 0xB4), (0xFF, 0x7F, 0x0E)):
        assert (np.abs(above_the_legend - colour).max(axis=-1) < 30).sum() > 100


def test_a_live_report_reloads_itself_in_place_until_the_run_has_ended(page, striped_run):
    recipe = load_recipe(striped_run / "recipe.toml")
    write_live_report(striped_run, recipe, "sft")
    page.clock.install()
    page.goto((striped_run / "report.html").as_uri() + "#run=1&episode=7.1&turn=3")
    wait_for_viewer(page)
    page.evaluate("scrollTo(0, 150)")
    write_live_report(striped_run, recipe, "ppo")
    page.clock.fast_forward(31_000)
    page.wait_for_selector(".live b:text-is('ppo')")
    wait_for_viewer(page)
    assert page.inner_text(".place") == "Turn 3 of 12" and page.evaluate("scrollY") == 150
    report_of(striped_run)
    page.clock.fast_forward(31_000)
    page.wait_for_selector(".live", state="detached")
