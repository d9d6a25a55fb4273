import gc
import json
import shutil
import subprocess
import sys
import tracemalloc
from statistics import fmean

import gymnasium
import pytest
from gymnasium.utils.env_checker import check_env
from helpers import load

import spa_rl.envs  # noqa: F401
from spa_rl.cli import main
from spa_rl.envs.webshop.analysis import analyse
from spa_rl.envs.webshop.pages import Session
from spa_rl.envs.webshop.shop import Shop, import_shop
from spa_rl.errors import UserError


@pytest.fixture
def copied(shop_folder, tmp_path):
    return shutil.copytree(shop_folder, tmp_path / "copy")


def reimport(folder, change):
    products = load(folder / "items_shuffle.json")
    change(products)
    (folder / "items_shuffle.json").write_text(json.dumps(products))
    return import_shop(folder, folder, "synthetic", ["jacket"], seed=0)


def test_a_generated_shop_depends_on_its_seed_alone(shop, shop_folder, tmp_path):
    for seed in "01":
        main(["shop", "generate", "--out", str(tmp_path / seed), "--products", "60", "--seed", seed])
    assert Shop(tmp_path / "0").manifest == shop.manifest != Shop(tmp_path / "1").manifest
    assert load(tmp_path / "0" / "webshop_sft.json") == load(shop_folder / "webshop_sft.json")


def test_demonstrations_are_imperfect_and_replay_on_the_live_shop(shop_folder, experts, tasks):
    rewards = [record["reward"] for record in load(shop_folder / "webshop_sft.json")]
    assert 0.6 <= fmean(rewards) <= 0.8
    for episode, reward in zip(experts, rewards, strict=True):
        env = tasks.open(episode.task)
        observation = env.reset()
        for turn in episode.turns:
            assert turn.observation == observation
            step = env.step(turn.reply)
            observation = step.observation
        assert (step.done, step.reward) == (True, reward)


def test_the_right_purchase_scores_one_and_nothing_is_paid_before_it(shop):
    for task in range(50):
        session = Session(shop, task)
        goal = session.goal
        session.act(f"search[{shop.products[goal.asin].title}]")
        for label in [goal.asin, *goal.options.values()]:
            session.act(f"click[{label}]")
            assert session.reward == 0
        session.act("click[Buy Now]")
        assert session.reward == 1


def test_text_is_analysed_as_lucene_does():
    text = "The Women's 3.5mm running-shoes ★ U.S.A 10,000 a_b 男士"
    assert analyse(text) == ["women", "3.5mm", "run", "shoe", "★", "u.s.a", "10,000", "a_b", "男", "士"]


def test_the_gymnasium_environment_passes_the_checker_and_refuses_an_unknown_task(shop_folder):
    env = gymnasium.make("spa_rl/WebShop-v0", shop=shop_folder)
    check_env(env.unwrapped)
    with pytest.raises(UserError, match="no task -1"):
        env.reset(options={"task": -1})


def test_the_shop_and_the_command_line_import_no_torch():
    code = "import sys, spa_rl.cli, spa_rl.envs.webshop.gym_env, spa_rl.envs.webshop.generator; print(*sys.modules)"
    assert "torch" not in subprocess.check_output([sys.executable, "-c", code], text=True).split()


def test_many_environments_share_one_catalogue(shop_folder):
    envs = [gymnasium.make("spa_rl/WebShop-v0", shop=shop_folder) for _ in range(128)]
    assert len({id(env.unwrapped._shop) for env in envs}) == 1


def test_finished_episodes_leave_nothing_behind(shop_folder):
    env = gymnasium.make("spa_rl/WebShop-v0", shop=shop_folder)

    def memory_after(n_episodes):
        for number in range(n_episodes):
            env.reset(options={"task": number % 500})
            env.step(f"click[{env.step('search[jacket]')[4]['clickables'][2]}]")
            assert env.step("click[buy now]")[2]
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        early, late = memory_after(500), memory_after(2000)
    finally:
        tracemalloc.stop()
    assert late - early < 20_000


def test_a_missing_index_is_named_with_its_remedy(copied):
    (copied / "index.npz").unlink()
    with pytest.raises(UserError, match=r"copy/index\.npz is missing.*spa-rl shop import"):
        Shop(copied)


@pytest.mark.parametrize("part", ["products.jsonl", "goals.jsonl", "index.npz"])
def test_parts_of_two_shops_are_refused(copied, tmp_path, part):
    main(["shop", "generate", "--out", str(tmp_path / "other"), "--products", "5"])
    shutil.copy(tmp_path / "other" / part, copied / part)
    with pytest.raises(UserError, match="do not belong together"):
        Shop(copied)


def test_an_import_without_its_spacy_model_says_how_to_get_it(shop_folder, tmp_path, refused):
    out = tmp_path / "out"
    message = refused("shop", "import", shop_folder, "--out", out, "--goals", "synthetic", "--tagger", "en_absent")
    assert "python -m spacy download en_absent" in message
    assert not list(tmp_path.iterdir())


def test_a_folder_that_holds_something_is_never_replaced(tmp_path, refused):
    (tmp_path / "notes.txt").write_text("mine")
    assert "already exists" in refused("shop", "generate", "--out", tmp_path)
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_products_that_the_original_skips_are_counted(copied):
    asins = ["nan", "B0123456789", "B000000000"]
    manifest = reimport(copied, lambda products: products.extend([products[0] | {"asin": asin} for asin in asins]))
    assert (manifest.n_products, manifest.n_skipped_products) == (60, 3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda products: products[2].pop("name"), "record 3: name: Field required"),
        (lambda products: products[4].update(pricing="$ask us"), "record 5: pricing: cannot read a price"),
    ],
)
def test_a_bad_product_is_named_by_position(copied, change, message):
    with pytest.raises(UserError, match=message):
        reimport(copied, change)


def test_a_cut_off_product_file_is_refused(copied):
    path = copied / "items_shuffle.json"
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(UserError, match=r"items_shuffle\.json, record \d+: not valid"):
        import_shop(copied, copied, "synthetic", ["jacket"], seed=0)
