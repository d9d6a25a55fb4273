"""A small input must not take all the memory or disk. Each is read under a cap on both memory and CPU time."""

import gzip
import json
import resource
import subprocess
import sys

import pyarrow as pa
import pytest
from pyarrow import parquet

from spa_rl.config.loading import load_recipe
from spa_rl.config.recipe import Recipe
from spa_rl.runtime.errors import UserError


def refusal(*arguments):
    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))
        resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
        resource.setrlimit(resource.RLIMIT_FSIZE, (100 << 20, 100 << 20))

    command = [sys.executable, "-m", "spa_rl", *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, preexec_fn=cap)
    assert result.returncode == 2, result.stderr
    return result.stderr


@pytest.mark.parametrize("megabytes", [70, 30])
@pytest.mark.slow
def test_parquet_that_stores_a_huge_cell_once_for_many_rows(megabytes, tmp_path):
    cells = pa.DictionaryArray.from_arrays([0] * 64, ["a" * megabytes * 10**6])
    table = pa.table({"note": cells, "question": ["1+1?"] * 64, "answer": ["2"] * 64})
    parquet.write_table(table, tmp_path / "a.parquet", compression="zstd", store_schema=False, write_statistics=False)
    assert "limit" in refusal("data", "check", tmp_path / "a.parquet")


def test_a_prompt_that_is_a_huge_python_literal(tmp_path):
    prompt = "[{'role': 'user', 'content': [" + "[]," * 2_000_000 + "]}]"
    (tmp_path / "a.jsonl").write_text(json.dumps({"prompt": prompt, "answer": "1"}))
    assert "limit for Python" in refusal("data", "check", tmp_path / "a.jsonl")


@pytest.mark.parametrize("start", [b"", b"[", b'{"question": "1+1?", "answer": "2"}\n'])
@pytest.mark.slow
def test_a_gzip_of_four_gigabytes_of_blank_lines(start, tmp_path):
    (tmp_path / "a.gz").write_bytes(gzip.compress(start) + gzip.compress(b"\n" * 10**7) * 400)
    assert "limit" in refusal("data", "check", tmp_path / "a.gz")


def test_a_recipe_key_with_thirty_thousand_dots(tmp_path):
    key = "tasks.environment_options" + ".a" * 30_000
    (tmp_path / "a.toml").write_text(f"{key} = 1")
    assert "nested too deeply" in refusal("run", tmp_path / "a.toml")
    assert "limit" in refusal("run", "smoke", f"{key}=1")


@pytest.mark.slow
def test_a_product_whose_options_combine_into_ten_billion_goals(shop_folder, spacy_model, tmp_path):
    products = json.loads((shop_folder / "items_shuffle.json").read_text())
    products[0]["customization_options"] = {f"o{n}": [{"value": f"v{m}"} for m in range(10)] for n in range(10)}
    (tmp_path / "items_shuffle.json").write_text(json.dumps(products))
    (tmp_path / "items_ins_v2.json").write_text((shop_folder / "items_ins_v2.json").read_text())
    flags = "--out", tmp_path / "shop", "--goals", "synthetic", "--tagger", spacy_model("en_core_web_sm")
    assert "10,000,000,000 synthetic goals" in refusal("shop", "import", tmp_path, *flags)


def test_no_count_in_a_recipe_may_be_a_billion():
    counts = [key for key, value in Recipe().flat().items() if type(value) is int and not key.endswith("seed")]
    for key in [*counts, "eval.tasks", "explore.tasks", "ppo.group_size", "sft.max_episodes", "prm.lora.rank"]:
        with pytest.raises(UserError, match="less than or equal to"):
            load_recipe("smoke", ["eval.temperature=1", f"{key}=1000000000"])
