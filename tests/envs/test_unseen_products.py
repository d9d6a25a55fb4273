"""The protocol that splits by product, and the savings that let a pretrained model train on it with a CPU."""

from collections import Counter
from pathlib import Path

import gymnasium
import numpy as np
import pytest

from spa_rl import load_recipe
from spa_rl.eval.statistics import paired_difference
from spa_rl.pipeline.run import Run
from spa_rl.pipeline.stages.experts import leave_out_held_out


@pytest.fixture(scope="module")
def run(real_shop_folders):
    return Run(load_recipe("webshop-1k-smol", {"shop.path": str(real_shop_folders["synthetic"])}), Path())


def test_no_held_out_product_is_the_target_of_a_training_goal_or_of_a_demonstration(run, data):
    source = run.source
    splits = source.splits
    test, dev, train = (Counter(map(source.cluster_of, own)) for own in (splits.test, splits.dev, splits.train))
    assert (test.total(), dev.total(), train.total()) == (302, 124, 1356) and max((test + dev).values()) == 4
    assert not (test & dev or test & train or dev & train)
    file = data / "webshop-1k/webshop_sft.json"
    kept, counts = leave_out_held_out(run, source.read_experts(file, []), file)
    targets = {source.cluster_of(task) for episode in kept for task in source.tasks_worded_like(episode)}
    assert counts["left_out_by_product"] and targets and not targets & (test + dev).keys()


def test_a_brief_page_numbers_its_results_and_a_click_on_a_number_opens_that_product(run):
    env = run.source.tasks.open(run.source.splits.train[0])
    env.reset()
    env.step("Action: search[shirt]")
    wanted = env.visit.page.products[1]
    assert not env.step("Action: click[5]").grounding.valid
    assert env.step("Action: click[2]").grounding.valid
    plain = run.source.shop.visit(run.source.splits.train[0])
    plain.act("search[shirt]")
    plain.act(f"click[{wanted}]")
    assert env.visit.page == plain.page


def test_gymnasium_takes_the_numbers_that_a_brief_page_shows(shop_folder):
    env = gymnasium.make("spa_rl/WebShop-v0", shop=str(shop_folder), observation="brief")
    env.reset(options={"task": 0})
    assert "1" in env.step("search[jacket]")[4]["clickables"]
    assert "buy now" in env.step("click[1]")[4]["clickables"]


def test_an_interval_over_products_covers_the_truth_where_one_over_tasks_does_not():
    rng = np.random.default_rng(0)
    products = np.repeat(np.arange(40), 8).tolist()
    covered = Counter()
    for _ in range(40):
        result = paired_difference([0] * 320, rng.normal(0, 0.2, 40)[products].tolist(), products)
        covered["products"] += result["ci_low"] <= 0 <= result["ci_high"]
        covered["tasks"] += result["over_tasks"][0] <= 0 <= result["over_tasks"][1]
    assert covered["products"] >= 35 and covered["tasks"] <= 28
