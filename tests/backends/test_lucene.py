"""The built-in search against real pyserini, on indexes that pyserini builds."""

import gzip
import json

import gymnasium
import pytest
from large_catalogue import write_catalogue
from shop_scale import build_lucene_index, compare_searches

import spa_rl.envs  # noqa: F401
from spa_rl.cli import main
from spa_rl.envs.webshop.shop import Shop
from spa_rl.runtime.errors import UserError


@pytest.fixture(scope="module")
def index(real_shop_folders, tmp_path_factory):
    folder = tmp_path_factory.mktemp("lucene") / "index"
    build_lucene_index(real_shop_folders["synthetic"], folder)
    return folder


@pytest.fixture(scope="module")
def real_queries(data):
    with gzip.open(data / "webshop-1k" / "conformance" / "searches.jsonl.gz") as lines:
        return [json.loads(line)["query"] for line in lines]


def require_agreement(folder, index, real_queries):
    shop = Shop(folder)
    instructions = [shop.goal(task).instruction for task in range(1000)]
    metrics = compare_searches(folder, index, real_queries + instructions)
    print(f"{metrics['same_first_page']:.2%} of {metrics['queries']} queries on {shop.about.n_products} products")
    assert metrics["same_first_page"] >= 0.995 and metrics["queries"] > 1500


def test_first_pages_agree_on_the_real_products(real_shop_folders, index, real_queries):
    require_agreement(real_shop_folders["synthetic"], index, real_queries)


@pytest.mark.slow
def test_first_pages_agree_on_100_000_generated_products(data, spacy_model, real_queries, tmp_path):
    write_catalogue(data / "webshop-1k", tmp_path / "data", 100_000)
    shop = ["--out", str(tmp_path / "shop"), "--goals", "human", "--tagger", spacy_model("en_core_web_sm")]
    main(["shop", "import", str(tmp_path / "data"), *shop])
    build_lucene_index(tmp_path / "shop", tmp_path / "index")
    require_agreement(tmp_path / "shop", tmp_path / "index", real_queries)


def test_an_environment_searches_the_index_and_results_say_so(real_shop_folders, index, tmp_path):
    folder = real_shop_folders["synthetic"]
    envs = [gymnasium.make("spa_rl/WebShop-v0", shop=folder, lucene_index=choice) for choice in (None, index)]
    for query in ("red shoes", "the", "★ 男士 🙂"):
        pages = [env.reset(options={"task": 0}) and env.step(f"search[{query}]") for env in envs]
        assert pages[0] == pages[1]
    main(
        ["shop", "reference", "rule", str(folder), f"shop.lucene_index={index}", "eval.tasks=2", "--out", str(tmp_path)]
    )
    assert json.loads((tmp_path / "metrics.json").read_text())["search"] == "lucene"


def test_a_missing_broken_or_foreign_index_is_named(shop_folder, index, tmp_path):
    with pytest.raises(UserError, match="is not a Lucene index"):
        Shop(shop_folder, tmp_path)
    (tmp_path / "segments_1").write_bytes(b"broken")
    with pytest.raises(UserError, match="Lucene cannot open"):
        Shop(shop_folder, tmp_path)
    with pytest.raises(UserError, match="holds 1000 products, and the shop 60"):
        Shop(shop_folder, index)
