import gc
import itertools
import json
import pickle
import random
import re
import shutil
import signal
import subprocess
import sys
import time
import tracemalloc
from statistics import fmean

import gymnasium
import pytest
from gymnasium.utils.env_checker import check_env
from helpers import load

import spa_rl.envs  # noqa: F401
from spa_rl.cli import main
from spa_rl.envs.webshop import indexing
from spa_rl.envs.webshop.actions import LONGEST_ACTION, split_action
from spa_rl.envs.webshop.analysis import analyse
from spa_rl.envs.webshop.importing import import_shop
from spa_rl.envs.webshop.shop import Shop
from spa_rl.runtime.errors import UserError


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
        session = shop.visit(task)
        goal = session.goal
        session.act(f"search[{shop.product(goal.asin).title}]")
        for label in [goal.asin, *goal.options.values()]:
            session.act(f"click[{label}]")
            assert session.reward == 0
        session.act("click[Buy Now]")
        assert session.reward == 1


def test_text_is_analysed_as_lucene_does():
    text = "The Women's 3.5mm running-shoes ★ U.S.A 10,000 a_b 男士"
    assert analyse(text) == ["women", "3.5mm", "run", "shoe", "★", "u.s.a", "10,000", "a_b", "男", "士"]


def test_actions_are_split_as_the_originals_pattern_splits_them():
    for letters in itertools.chain.from_iterable(itertools.product("a[]\n", repeat=length) for length in range(8)):
        match = re.match(r"(.+)\[(.+)\]", action := "".join(letters))
        assert split_action(action) == (match.groups() if match else ("", ""))


def test_an_action_past_the_limit_changes_nothing_and_says_why(shop_folder, tasks):
    action = f"search[{'jacket ' * LONGEST_ACTION}]"
    env = gymnasium.make("spa_rl/WebShop-v0", shop=shop_folder)
    start, _ = env.reset(options={"task": 0})
    page, *_, info = env.step(action)
    assert page == start and f"the limit is {LONGEST_ACTION}" in info["error"]
    step = tasks.open(0).step(f"Action: {action}")
    assert step.observation.endswith(start) and not step.grounding.valid


@pytest.mark.parametrize("options", [{}, {"observation": "text_rich", "list_actions": True}])
def test_the_gymnasium_environment_passes_the_checker_and_refuses_an_unknown_task(shop_folder, options):
    env = gymnasium.make("spa_rl/WebShop-v0", shop=shop_folder, **options)
    check_env(env.unwrapped)
    with pytest.raises(UserError, match="no task -1"):
        env.reset(options={"task": -1})


def test_environments_in_other_processes_give_whole_pages(shop_folder):
    seen = {}
    for mode in ("sync", "async"):
        envs = gymnasium.make_vec("spa_rl/WebShop-v0", 2, vectorization_mode=mode, shop=shop_folder)
        seen[mode] = [envs.reset(seed=1)[0], envs.step(("search[jacket]", "search[café 帐篷]"))[0]]
        envs.close()
    assert seen["async"] == seen["sync"] and len(seen["sync"][1][0]) > 100


def test_the_shop_and_the_command_line_import_no_torch():
    code = "import sys, spa_rl.cli, spa_rl.envs.webshop.gym_env, spa_rl.envs.webshop.generator; print(*sys.modules)"
    assert "torch" not in subprocess.check_output([sys.executable, "-c", code], text=True).split()


def test_many_environments_share_one_catalogue(shop_folder):
    envs = [gymnasium.make("spa_rl/WebShop-v0", shop=shop_folder) for _ in range(128)]
    assert len({id(env.unwrapped._shop) for env in envs}) == 1


def test_a_copy_of_an_environment_goes_on_from_the_same_page(shop_folder):
    env = gymnasium.make("spa_rl/WebShop-v0", shop=shop_folder).unwrapped
    env.reset(options={"task": 3})
    env.step("search[jacket]")
    assert pickle.loads(pickle.dumps(env)).step("click[next >]") == env.step("click[next >]")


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
    (copied / "postings.bin").unlink()
    with pytest.raises(UserError, match=r"copy/postings\.bin is missing.*spa-rl shop import"):
        Shop(copied)


@pytest.mark.parametrize("part", ["catalogue.sqlite", "postings.bin"])
def test_parts_of_two_shops_are_refused_even_at_equal_sizes(copied, tmp_path, part):
    main(["shop", "generate", "--out", str(tmp_path / "other"), "--products", "5"])
    shutil.copy(tmp_path / "other" / part, copied / part)
    manifest = load(copied / "shop.json")
    manifest["sizes"][part] = (copied / part).stat().st_size
    (copied / "shop.json").write_text(json.dumps(manifest))
    with pytest.raises(UserError, match="do not belong together"):
        Shop(copied)


@pytest.mark.parametrize("part", ["catalogue.sqlite", "postings.bin"])
def test_a_part_that_was_cut_off_is_refused(copied, part):
    (copied / part).write_bytes((copied / part).read_bytes()[:-100])
    with pytest.raises(UserError, match=f"{part} was cut off"):
        Shop(copied)


def test_another_format_version_is_refused_by_name(copied):
    (copied / "shop.json").write_text(json.dumps(load(copied / "shop.json") | {"version": 3}))
    with pytest.raises(UserError, match="shop format 3"):
        Shop(copied)


def test_an_index_built_in_many_runs_equals_one_built_at_once(shop_folder, copied, monkeypatch):
    monkeypatch.setattr(indexing, "_POSTINGS_IN_MEMORY", 37)
    reimport(copied, lambda products: None)
    assert (copied / "postings.bin").read_bytes() == (shop_folder / "postings.bin").read_bytes()


def test_search_over_many_products_ranks_by_score_and_then_by_asin(copied):
    """More products than search has groups, and most of them tied."""

    def multiply(products):
        plain = {"full_description": "", "small_description": [], "customization_options": None}
        for number in random.Random(0).sample(range(5000), 5000):
            words = "zebra zebra" if number % 200 == 7 else "zebra okapi"
            products.append(products[0] | plain | {"asin": f"C{number:09d}", "name": words})

    reimport(copied, multiply)
    shop = Shop(copied)
    found = [int(shop.listing(document).asin[1:]) for document in shop.search("zebra")]
    assert found == [*range(7, 5000, 200), *range(7), *range(8, 26)]
    assert shop.search("unheard") == []


@pytest.mark.slow
def test_a_killed_import_leaves_no_shop_and_can_be_run_again(tmp_path):
    arguments = ["shop", "generate", "--out", str(tmp_path / "out"), "--products", "300"]
    with subprocess.Popen([sys.executable, "-m", "spa_rl", *arguments]) as importer:
        while not (tmp_path / "out.partial" / "catalogue.sqlite").exists() and importer.poll() is None:
            time.sleep(0.01)
        importer.kill()
    assert importer.returncode == -signal.SIGKILL and not (tmp_path / "out").exists()
    with pytest.raises(UserError, match="not a whole shop"):
        Shop(tmp_path / "out.partial")
    main(arguments)
    assert Shop(tmp_path / "out").about.n_products == 300 and not (tmp_path / "out.partial").exists()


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


@pytest.mark.parametrize(
    ("name", "last_byte", "message"),
    [
        ("items_shuffle.json", b"}", r"items_shuffle\.json is cut off"),
        ("items_shuffle.json", b"]", r"items_shuffle\.json, record \d+: not valid"),
        ("items_ins_v2.json", b"}", r"items_ins_v2\.json is not valid"),
    ],
)
def test_a_cut_off_file_is_refused_and_leaves_nothing(copied, tmp_path, name, last_byte, message):
    content = (copied / name).read_bytes()
    (copied / name).write_bytes(content[: content.index(last_byte, 5000) + 1])
    (tmp_path / "out").mkdir()
    with pytest.raises(UserError, match=message):
        import_shop(copied, tmp_path / "out", "synthetic", ["jacket"], seed=0)
    assert not list((tmp_path / "out").iterdir())
