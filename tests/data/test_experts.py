import json

import pytest
from helpers import load

from spa_rl.config.loading import load_recipe
from spa_rl.data.episode import read_episodes
from spa_rl.data.experts import read_experts
from spa_rl.envs.splits import Splits, read_ids
from spa_rl.envs.webshop.shop import Shop
from spa_rl.envs.webshop.tasks import WebShopTasks
from spa_rl.models.estimator import new_estimator, turn_progress
from spa_rl.pipeline.run import Run
from spa_rl.pipeline.stages.experts import select_experts
from spa_rl.runtime.errors import UserError

RULES = [{"from": "human", "value": "You are web shopping."}, {"from": "gpt", "value": "OK"}]


@pytest.fixture
def records(shop_folder):
    return load(shop_folder / "webshop_sft.json")


def written(tmp_path, records):
    path = tmp_path / "experts.json"
    path.write_text(json.dumps(records))
    return path


def select(shop_folder, expert_file, out, recipe="smoke"):
    run = Run(load_recipe(recipe, [f"shop.path={shop_folder}", f"sft.data={expert_file}"]), out)
    return select_experts(run, out), read_episodes(out)


@pytest.mark.parametrize("n_examples", [0, 1, 2])
def test_there_is_one_value_for_each_real_action(records, experts, tasks, renderer, model, tmp_path, n_examples):
    examples = [message for record in records[1 : 1 + n_examples] for message in record["conversations"]]
    record = {"id": 0, "reward": records[0]["reward"], "conversations": RULES + examples + records[0]["conversations"]}
    [episode] = read_experts(written(tmp_path, [record]), tasks.read_dialogue)
    assert episode == experts[0]
    model.save_pretrained(tmp_path / "model")
    [values] = turn_progress(new_estimator(tmp_path / "model", model.dtype), [renderer.tokenize(episode)])
    assert len(values) == len(records[0]["conversations"]) // 2


def test_a_return_to_the_start_page_is_not_taken_for_the_end_of_an_example(tasks, tmp_path):
    env = tasks.open(0)
    page, conversation = env.reset(), []
    for action in ["click[Buy Now]", "search[tent]", "click[Back to Search]", "search[rug]"]:
        conversation += [{"from": "human", "value": page}, {"from": "gpt", "value": f"Action: {action}"}]
        page = env.step(f"Action: {action}").observation
    [episode] = read_experts(written(tmp_path, [{"conversations": conversation}]), tasks.read_dialogue)
    assert len(episode.turns) == 4


def test_other_spellings_are_brought_to_the_live_form(records, experts, tasks, tmp_path):
    for message in records[0]["conversations"]:
        text = message["value"].removeprefix("Observation:\n")
        message["value"] = text.replace("Thought: ", "Thought:\n").replace("\nAction: ", "\n\nAction: \n") + " "
    path = tmp_path / "experts.jsonl"
    path.write_text(json.dumps(records[0]) + "\r\n\r\n", encoding="utf-8-sig")
    assert list(read_experts(path, tasks.read_dialogue)) == experts[:1]


@pytest.mark.parametrize(
    ("conversation", "message"),
    [(RULES, "no start page"), (RULES[::-1], "must alternate"), ([{"from": "gpt"}], "value: Field required")],
)
def test_a_bad_record_is_named_by_file_and_position(records, tasks, tmp_path, conversation, message):
    with pytest.raises(UserError, match=rf"experts\.json, record 2: .*{message}"):
        list(read_experts(written(tmp_path, [records[0], {"conversations": conversation}]), tasks.read_dialogue))


def test_splits_share_no_id_and_no_wording(real_shop_folders):
    shop = Shop(real_shop_folders["synthetic"])
    splits = Splits.cut(WebShopTasks(shop), test=range(500), n_dev=200)
    assert splits.test == list(range(500))
    assert set(splits.dev) <= set(range(500, 700)) and min(splits.train) >= 700
    wordings = [shop.goal(task).instruction.partition(", and price lower")[0] for task in range(6910)]
    test, dev, train = ({wordings[task] for task in split} for split in (splits.test, splits.dev, splits.train))
    assert not (test & dev or test & train or dev & train)
    twins = set(range(len(wordings))) - {*splits.test, *splits.dev, *splits.train}
    assert twins and all(wordings[task] in test | dev for task in twins)


def test_splits_that_leave_nothing_to_train_on_are_refused(tasks):
    with pytest.raises(UserError, match="too few to hold out"):
        Splits.cut(tasks, test=range(len(tasks) - 50), n_dev=50)


@pytest.mark.parametrize(("ids", "left_out"), [({}, [2, 1, 0]), ({"id": None}, [0, 0, 3]), ({"id": 800}, [0, 0, 3])])
def test_records_on_dev_or_test_tasks_are_left_out_and_counted(records, shop_folder, tmp_path, ids, left_out):
    chosen = [records[task] | ids for task in (0, 499, 500, 700, 701)]
    counts, kept = select(shop_folder, written(tmp_path, chosen), tmp_path)
    assert [counts[f"left_out_{reason}"] for reason in ("test", "dev", "same_wording")] == left_out
    assert [episode.turns[0].observation for episode in kept] == [r["conversations"][0]["value"] for r in chosen[3:]]


def test_the_real_expert_file_loses_its_48_test_tasks(data, real_shop_folders, tmp_path):
    counts, kept = select(real_shop_folders["synthetic"], data / "webshop-1k/webshop_sft.json", tmp_path, "webshop-1k")
    assert (counts["records"], counts["left_out_test"], counts["not_in_shop"]) == (600, 48, 0)
    assert len(kept) == 600 - 48 - counts["left_out_dev"] - counts["left_out_same_wording"]
    assert min(episode.task for episode in kept) >= 700


def test_listed_tasks_give_splits_that_do_not_overlap(tasks):
    splits = Splits.cut(tasks, test=[9, 2, 40], n_dev=4, train=[40, 1, 77, 5])
    assert splits == Splits(test=[9, 2, 40], dev=[0, 3, 4, 6], train=[1, 77, 5], n_left_out=1)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"a": 1}', "a JSON list"),
        ('[1, "two"]', "a JSON list"),
        ("[3, 1, 3]", "task 3 more than once"),
        ("[10]", "has 10"),
    ],
)
def test_a_bad_list_of_ids_is_refused(tmp_path, text, message):
    (tmp_path / "ids.json").write_text(text)
    with pytest.raises(UserError, match=message):
        read_ids(tmp_path / "ids.json", n_tasks=10)
