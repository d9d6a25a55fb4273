"""Every stage of `qwen3-8b` on one card, with random weights of that model's shape. PPO is stopped and resumed.

The shop is a generated one and the episodes are few, so the run shows what loading, merging and saving cost.
"""

import json
import tempfile
from pathlib import Path

import torch
import trl
from gpu import DTYPE, ON_GPU, SHAPES
from stopped_runs import stop_and_resume
from transformers import AutoModelForCausalLM, Qwen3Config

from spa_rl.data.experts import DEMONSTRATIONS_FILE, read_experts
from spa_rl.data.stage_records import read_record, stage_folders
from spa_rl.envs.webshop.generator import generate_shop
from spa_rl.envs.webshop.shop import Shop
from spa_rl.envs.webshop.tasks import WebShopTasks
from spa_rl.models.tokenizer import train_tokenizer
from spa_rl.runtime.ranks import DEVICE

SHAPE = SHAPES["qwen3-8b"] if ON_GPU else SHAPES["small"] | {"num_hidden_layers": 1, "vocab_size": 2048}
# One card has no room for the optimizer of a whole estimator, so the estimator is a LoRA.
OVERRIDES = """hardware.devices=1 rollout.engine=local shop.data= shop.test_ids= shop.train_ids= sft.data=
rollout.max_turns=3 rollout.max_reply_tokens=24 eval.tasks=8 sft.max_episodes=64 sft.epochs=1 sft.learning_rate=1e-3
explore.tasks=8 explore.rollouts=4 prm.lora.rank=16 prm.zero_stage=0 prm.offload=none prm.validation_share=0.25
ppo.episodes_per_round=8 ppo.batch_size=8 ppo.passes=2 ppo.dev_tasks=4""".split()
ON_A_CPU = ["hardware.gpu_gib=", "model.precision=fp32", "sft.max_episodes=8"]


def write_random_model(shop: Path, out: Path) -> None:
    """Its tokenizer is learned from the shop's pages, and has Qwen3's own chat template."""
    tasks = WebShopTasks(Shop(shop))
    experts = list(read_experts(shop / DEMONSTRATIONS_FILE, tasks.read_dialogue))
    texts = [text for episode in experts[:200] for turn in episode.turns for text in (turn.observation, turn.reply)]
    tokenizer = train_tokenizer(texts, tasks.stock_phrases, 2000)
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.chat_template = (Path(trl.__file__).parent / "chat_templates" / "qwen3.jinja").read_text()
    tokenizer.save_pretrained(out)
    torch.manual_seed(0)
    with DEVICE:
        model = AutoModelForCausalLM.from_config(Qwen3Config(**SHAPE, eos_token_id=tokenizer.eos_token_id), dtype=DTYPE)
    model.save_pretrained(out, max_shard_size="4GB")


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        shop, model, out = (Path(scratch, name) for name in ("shop", "model", "run"))
        shop.mkdir()
        generate_shop(shop, 60, 0, 0)
        write_random_model(shop, model)
        torch.cuda.empty_cache()
        overrides = [*OVERRIDES, f"shop.path={shop}", f"model.name={model}", *([] if ON_GPU else ON_A_CPU)]
        line = stop_and_resume("qwen3-8b", overrides, out)
        records = {name: read_record(folder) for name, folder in stage_folders(out).items()}
        print(json.dumps(line | {"stage_seconds": {name: one.seconds for name, one in records.items() if one}}))


if __name__ == "__main__":
    main()
