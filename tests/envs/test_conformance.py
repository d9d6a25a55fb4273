"""The shop against recordings of the original environment."""

import gzip
import json
import re
import shutil
import subprocess
import sys

import gymnasium
import pytest
from nltk.stem.porter import PorterStemmer

import spa_rl.envs  # noqa: F401
from spa_rl.envs.webshop.goals import Goal
from spa_rl.envs.webshop.nouns import SpacyTagger
from spa_rl.envs.webshop.reward import score_purchase
from spa_rl.envs.webshop.shop import Shop
from spa_rl.envs.webshop.stemmer import stem


@pytest.fixture(scope="module")
def shops(real_shop_folders):
    return {goals: Shop(folder) for goals, folder in real_shop_folders.items()}


def recorded(data, name):
    with gzip.open(data / "webshop-1k" / "conformance" / f"{name}.jsonl.gz") as lines:
        return [json.loads(line) for line in lines]


def as_goal(record):
    return Goal(
        asin=record["asin"],
        instruction=record.get("instruction_text", ""),
        attributes=record["attributes"],
        options=record["goal_options"],
        price_limit=record["price_upper"],
    )


def test_every_goal_is_the_originals(data, shops):
    records = recorded(data, "goals")
    assert len(records) == sum(shop.about.n_tasks for shop in shops.values()) == 6923
    for record in records:
        assert shops[record["goals"]].goal(record["task"]) == as_goal(record)


@pytest.mark.parametrize("tagger_name", ["en_core_web_sm", "en_core_web_lg"])
@pytest.mark.slow
def test_every_purchase_earns_the_originals_reward(data, shops, spacy_model, tagger_name):
    product, tagger = shops["synthetic"].product, SpacyTagger(spacy_model(tagger_name))
    records = recorded(data, "purchases")
    assert len(records) == 1500
    for record in records:
        goal = as_goal(record["goal"])
        bought = product(record["asin"]).model_copy(update={"price": record["price"]})
        score = score_purchase(goal, product(goal.asin), bought, record["options"].values(), tagger)
        ours = {"reward": score.reward, "r_type": score.type_factor, "title_score": score.title_score}
        assert ours == pytest.approx(record[tagger_name]), record


def test_searches_give_the_originals_fifty_results_in_order(data, shops):
    shop = shops["synthetic"]
    same = [
        [shop.listing(document).asin for document in shop.search(record["query"])] == record["asins"]
        for record in recorded(data, "searches")
    ]
    print(f"{sum(same)} of {len(same)} searches")
    assert sum(same) >= 0.995 * len(same) > 900


def test_episodes_replay_step_for_step(data, real_shop_folders):
    envs = {goals: gymnasium.make("spa_rl/WebShop-v0", shop=folder) for goals, folder in real_shop_folders.items()}
    same = []
    for episode in recorded(data, "episodes"):
        env = envs[episode["goals"]]
        assert env.reset(options={"task": episode["task"]})[0] == episode["start"]
        for step in episode["steps"]:
            page, reward, done, truncated, info = env.step(step["action"])
            # After its first line, the original's last page is about Mechanical Turk.
            compared = slice(1 if done else None)
            same.append(
                page.split(" [SEP] ")[compared] == step["observation"].split(" [SEP] ")[compared]
                and (reward, done, truncated) == (pytest.approx(step["reward"]), step["done"], False)
                and (info["clickables"], info["has_search_bar"]) == (step["clickables"], step["has_search_bar"])
            )
    print(f"{sum(same)} of {len(same)} steps")
    assert sum(same) >= 0.995 * len(same) > 1700


def test_the_stemmer_equals_nltks_port_of_the_reference_program(data):
    text = (data / "webshop-1k" / "items_shuffle_1000.json").read_text() + (data / "gsm8k" / "test.jsonl").read_text()
    words = set(re.findall(r"\w+", text.lower()))
    endings = "s ies ed eed ing y ly bly logy ational ization ness ful ement ion ll e yy".split()
    words |= {word + ending for word in sorted(words)[::20] for ending in endings} | {*endings}
    reference = PorterStemmer(PorterStemmer.MARTIN_EXTENSIONS)
    assert len(words) > 30_000 and [word for word in words if stem(word) != reference.stem(word)] == []


BUY = """
import sys, pathlib
from spa_rl.envs.webshop.shop import Shop
shop = Shop(pathlib.Path(sys.argv[1]))
goal = shop.goal(0)
print("spacy" in sys.modules, shop.score(goal, shop.product(goal.asin), []).title_score, "spacy" in sys.modules)
"""


@pytest.mark.slow
def test_a_title_is_tagged_when_first_needed_and_remembered_by_other_processes(real_shop_folders, tmp_path):
    folder = shutil.copytree(real_shop_folders["human"], tmp_path / "shop", ignore=shutil.ignore_patterns("nouns.*"))
    first, second = (subprocess.check_output([sys.executable, "-c", BUY, folder], text=True).split() for _ in range(2))
    assert first == ["False", second[1], "True"] and second[::2] == ["False", "False"]


def test_a_shop_that_cannot_keep_its_tags_warns_and_scores_the_same(real_shop_folders, shops, tmp_path, capsys):
    folder = shutil.copytree(real_shop_folders["human"], tmp_path / "shop", ignore=shutil.ignore_patterns("nouns.*"))
    (folder / "nouns.sqlite").mkdir()
    assert Shop(folder).tagger.nouns("Red Wool Hat") == shops["human"].tagger.nouns("Red Wool Hat") != []
    assert "cannot be kept" in capsys.readouterr().err
