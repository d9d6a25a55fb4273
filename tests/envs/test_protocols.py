"""Named protocols, and the reference agents that are scored under them."""

import itertools
import json

import pytest
from helpers import load

from spa_rl.cli import main
from spa_rl.config.loading import load_recipe
from spa_rl.data.episode import read_episodes
from spa_rl.data.experts import read_experts
from spa_rl.envs.webshop.importing import import_shop
from spa_rl.envs.webshop.shop import Shop
from spa_rl.eval.compare import compare
from spa_rl.pipeline.run import Run
from spa_rl.runtime.errors import UserError


def run_on(shop_folder, *overrides):
    return Run(load_recipe("smoke", [f"shop.path={shop_folder}", *overrides]), shop_folder)


def reference(agent, shop_folder, out, *arguments):
    main(["shop", "reference", agent, str(shop_folder), "--out", str(out), *arguments])
    return load(out / "metrics.json")


def test_the_1k_protocol_tests_on_the_first_500_tasks(real_shop_folders, capsys):
    run = run_on(real_shop_folders["synthetic"], "shop.protocol=1k")
    assert run.source.splits.test == list(range(500)) and run.source.identity["protocol"] == "1k"
    assert (
        len(run.source.splits.train) + run.source.splits.n_left_out == 6910 - 700
        and "Warning" not in capsys.readouterr().err
    )


def test_the_original_protocol_has_its_dev_set_and_warns_of_another_catalogue(shop_folder, tmp_path, capsys):
    products = load(shop_folder / "items_shuffle.json")
    wish = {"instruction_attributes": ["nice"], "instruction_options": []}
    goals = {p["asin"]: [wish | {"instruction": f"{p['asin']} no. {n}"} for n in range(30)] for p in products}
    for name, content in {"shuffle": products, "ins_v2": {}, "human_ins": goals}.items():
        (tmp_path / f"items_{name}.json").write_text(json.dumps(content))
    import_shop(tmp_path, tmp_path, "human", ["jacket"], seed=0)
    splits = run_on(tmp_path, "shop.protocol=original").source.splits
    assert (splits.test, splits.dev, splits.train) == ([*range(500)], [*range(500, 1500)], [*range(1500, 1800)])
    assert "has 12087 tasks, and this shop has 1800" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["shop.protocol=original"], "--goals human"),
        (["shop.protocol=id-lists"], "needs test_ids and train_ids"),
        (["shop.protocol=1k", "shop.test_tasks=20"], "its own test tasks"),
    ],
)
def test_a_protocol_that_does_not_fit_is_refused(shop_folder, overrides, message):
    with pytest.raises(UserError, match=message):
        _ = run_on(shop_folder, *overrides).source.splits


@pytest.mark.slow
def test_the_overlap_of_the_real_id_lists_is_reported_and_not_trained_on(data, tmp_path, capsys):
    main(["shop", "generate", "--out", str(tmp_path), "--products", "780"])
    files = {name: data / "splits" / f"{name}_indices.json" for name in ("test", "train")}
    run = run_on(tmp_path, *(f"shop.{name}_ids={path}" for name, path in files.items()))
    assert run.source.splits.test == load(files["test"]) and not set(run.source.splits.train) & {
        *run.source.splits.test,
        *run.source.splits.dev,
    }
    assert "12 ids of" in capsys.readouterr().err and run.source.identity["protocol"] == "id-lists"


def test_the_oracle_is_perfect_on_a_generated_shop_and_its_demonstrations_replay(shop_folder, tasks, tmp_path):
    rule, oracle = (reference(agent, shop_folder, tmp_path / agent, "eval.tasks=100") for agent in ("rule", "oracle"))
    assert oracle["avg_reward"] == 1 > rule["avg_reward"] > 0 and rule["avg_steps"] == 3
    assert compare(tmp_path / "rule", tmp_path / "oracle")["uplift"]
    episodes = list(read_experts(tmp_path / "oracle" / "webshop_sft.json", tasks.read_dialogue))
    assert len(episodes) == 100
    for episode in episodes:
        env = tasks.open(episode.task)
        assert [env.step(turn.reply) for turn in episode.turns][-1].reward == 1


def test_the_oracle_keeps_to_the_turn_limit(shop_folder, tmp_path):
    metrics = reference("oracle", shop_folder, tmp_path, "eval.tasks=20", "rollout.max_turns=3")
    assert metrics["purchase_rate"] == 1 and metrics["avg_reward"] < 1


def test_no_choice_of_the_wanted_products_options_beats_the_oracle(real_shop_folders, tmp_path):
    shop = Shop(real_shop_folders["human"])
    reference("oracle", real_shop_folders["human"], tmp_path, "shop.test_tasks=11", "shop.dev_tasks=1")
    for episode in read_episodes(tmp_path):
        goal = shop.goal(episode.task)
        wanted = shop.product(goal.asin)
        choices = itertools.product(*wanted.options.values())
        assert episode.outcome >= max(shop.score(goal, wanted, choice).reward for choice in choices)


def test_results_under_two_protocols_are_not_compared(real_shop_folders, tmp_path):
    for name, overrides in {"custom": [], "1k": ["shop.protocol=1k"]}.items():
        reference("rule", real_shop_folders["synthetic"], tmp_path / name, "eval.tasks=3", *overrides)
    with pytest.raises(UserError, match="splits is custom and 1k"):
        compare(tmp_path / "custom", tmp_path / "1k")
