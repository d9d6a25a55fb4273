"""The shop on a large generated catalogue: import, opening, memory, and search beside pyserini's.

    python benchmarks/shop_scale.py REAL_DATA WORK --products 1181436

It needs Linux, the `pyserini` extra and Java 21. The full size takes 16 GB of disk in WORK, where the generated
catalogue and Lucene's index are kept for the next run.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterable
from pathlib import Path
from statistics import fmean, median, quantiles

N_QUERIES, N_EPISODES = 500, 1000
MEGABYTE = 10**6


def build_lucene_index(shop_folder: Path, index: Path) -> None:
    """With pyserini's defaults, on the text that the original indexes."""
    from spa_rl.envs.webshop.lucene import java_class
    from spa_rl.envs.webshop.shop import Shop

    shop, documents = Shop(shop_folder), index.with_name("documents")
    documents.mkdir(exist_ok=True)
    n_files = os.cpu_count() or 1
    for part in range(n_files):
        with (documents / f"{part}.jsonl").open("w") as stream:
            for document in range(part, shop.about.n_products, n_files):
                product = shop.product(shop.listing(document).asin)
                stream.write(json.dumps({"id": product.asin, "contents": product.indexed_text}) + "\n")
    options = f"-collection JsonCollection -generator DefaultLuceneDocumentGenerator -threads {n_files} -quiet"
    paths = ["-input", str(documents), "-index", str(index)]
    java_class("io.anserini.index.IndexCollection").main(options.split() + paths)
    shutil.rmtree(documents)


def compare_searches(shop_folder: Path, index: Path, queries: Iterable[str]) -> dict[str, float]:
    """The two take turns at going first. Each query is new to both."""
    from spa_rl.envs.webshop.shop import Shop

    searches = {"built_in": Shop(shop_folder).search, "pyserini": Shop(shop_folder, index).search}
    times: dict[str, list[float]] = {name: [] for name in searches}
    same = []
    for number, query in enumerate(dict.fromkeys(queries)):
        pages = []
        for name in sorted(searches, reverse=bool(number % 2)):
            started = time.perf_counter()
            pages.append(searches[name](query)[:10])
            times[name].append(1000 * (time.perf_counter() - started))
        same.append(pages[0] == pages[1])
    metrics = {"queries": len(same), "same_first_page": fmean(same)}
    for name, all_times in times.items():
        warm = all_times[len(all_times) // 5 :]  # Java compiles as it runs.
        metrics |= {f"{name}_median_ms": median(warm), f"{name}_p95_ms": quantiles(warm, n=20)[-1]}
    return metrics


def _time_import(data: Path, shop: Path) -> dict[str, float]:
    shutil.rmtree(shop, ignore_errors=True)
    started = time.perf_counter()
    command = [sys.executable, "-m", "spa_rl", "shop", "import", str(data), "--out", str(shop), "--goals", "human"]
    _, status, usage = os.wait4(subprocess.Popen(command).pid, 0)
    if status:
        sys.exit("The import failed.")
    return {
        "import_seconds": time.perf_counter() - started,
        "import_peak_mb": usage.ru_maxrss * 1024 / MEGABYTE,
        "product_file_mb": (data / "items_shuffle.json").stat().st_size / MEGABYTE,
        "shop_mb": sum(path.stat().st_size for path in shop.iterdir()) / MEGABYTE,
    }


def _private_mb() -> float:
    """Memory that no file backs. The rest is mapped, and shared with every other process."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("RssAnon")) * 1024 / MEGABYTE


def _be_a_worker(shop: Path) -> None:
    """In a new process, whose imports count towards the opening."""
    started = time.perf_counter()
    import gymnasium

    import spa_rl.envs  # noqa: F401
    from spa_rl.envs.webshop.actions import search_for
    from spa_rl.envs.webshop.dialogue import instruction_on

    env = gymnasium.make("spa_rl/WebShop-v0", shop=shop)
    env.reset(seed=0)
    metrics = {"open_seconds": time.perf_counter() - started, "open_mb": _private_mb()}
    for _ in range(N_EPISODES):
        labels = env.step(search_for(instruction_on(env.reset()[0]) or ""))[4]["clickables"]
        env.step(f"click[{labels[2]}]")
        assert env.step("click[buy now]")[2]
    print(json.dumps(metrics | {"played_mb": _private_mb()}))


def _measure_worker(shop: Path, label: str) -> dict[str, float]:
    printed = subprocess.check_output([sys.executable, __file__, "--worker", str(shop)])
    return {f"{label}_{name}": value for name, value in json.loads(printed).items()}


def main() -> None:
    from large_catalogue import FULL_SIZE, write_catalogue

    from spa_rl.envs.webshop.shop import Shop

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("real_data", type=Path, help="the folder of the 1,000 real products")
    parser.add_argument("work", type=Path)
    parser.add_argument("--products", type=int, default=FULL_SIZE)
    flags = parser.parse_args()
    data, shop, index = (flags.work / str(flags.products) / name for name in ("data", "shop", "lucene"))

    if not data.exists():
        write_catalogue(flags.real_data, data, flags.products)
    metrics = {"products": flags.products} | _time_import(data, shop)
    # The first worker tags titles with spaCy. The second finds them tagged.
    metrics |= _measure_worker(shop, "first") | _measure_worker(shop, "second")
    if not index.exists():
        build_lucene_index(shop, index)
    opened = Shop(shop)
    queries = (opened.goal(task).instruction for task in range(min(N_QUERIES, opened.about.n_tasks)))
    metrics |= compare_searches(shop, index, queries)
    print(json.dumps({name: round(value, 4) for name, value in metrics.items()}, indent=2))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--worker"]:
        _be_a_worker(Path(sys.argv[2]))
    else:
        main()
