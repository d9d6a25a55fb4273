"""How much a rank's memory grows while it loads a policy, on two CPU ranks, with and without ZeRO-3.

The figure is the rank's own memory. The model's file is mapped too, and its pages are the system's cache, which a
machine's ranks share and the system can drop. `resident` counts those pages as well.
"""

import json
import sys
import tempfile
import threading
from pathlib import Path

import psutil
import torch
from transformers import Qwen3Config, Qwen3ForCausalLM

from spa_rl.config.recipe import Recipe
from spa_rl.models.policy import load_policy
from spa_rl.optim import sharding
from spa_rl.runtime import ranks, world
from spa_rl.runtime.launcher import run_ranks


def memory():
    info = psutil.Process().memory_info()
    return torch.tensor([info.rss - info.shared, info.rss])


def growth_while(work):
    peak = before = memory()
    done = threading.Event()

    def watch():
        nonlocal peak
        while not done.wait(0.002):
            peak = peak.maximum(memory())

    watcher = threading.Thread(target=watch)
    watcher.start()
    kept = work()
    peak = peak.maximum(memory())
    done.set()
    watcher.join()
    return (peak - before).tolist(), kept


def be_a_rank(folder):
    ranks.join()
    sharding.start_deepspeed()
    # The file is in bf16 and the model is loaded in fp32, so that no weight can simply stay in the mapped file.
    size = 2 * (folder / "model.safetensors").stat().st_size
    shares = {}
    policies = []
    for zero_stage in (3, 0):
        recipe = Recipe().changed({"ppo.zero_stage": zero_stage, "model.precision": "fp32"})

        def load(recipe=recipe):
            with sharding.loading_in_shards(recipe.ppo, recipe.model):
                return load_policy(folder, recipe)

        (own, resident), policy = growth_while(load)
        policies.append(policy)  # Or the next load would reuse its memory.
        shares[f"zero_stage={zero_stage}"] = ranks.gather({"own": own / size, "resident": resident / size})
    if world.IS_MAIN:
        (folder / "shares.json").write_text(json.dumps(shares))
    ranks.leave()


def measure():
    """Return each rank's growth as a share of the whole model's size, which is 500 MB."""
    sizes = {"hidden_size": 512, "intermediate_size": 2048, "num_attention_heads": 8, "num_key_value_heads": 2}
    config = Qwen3Config(vocab_size=4096, num_hidden_layers=32, head_dim=64, **sizes)
    with tempfile.TemporaryDirectory() as scratch:
        Qwen3ForCausalLM(config).bfloat16().save_pretrained(scratch)
        assert run_ranks([sys.executable, __file__, scratch], 2) == [0, 0]
        return json.loads(Path(scratch, "shares.json").read_text())


if __name__ == "__main__":
    if world.LAUNCHED:
        be_a_rank(Path(sys.argv[1]))
    else:
        for setting, of_ranks in measure().items():
            for rank, shares in enumerate(of_ranks):
                print(f"{setting}, rank {rank}: own {shares['own']:.0%}, resident {shares['resident']:.0%}")
