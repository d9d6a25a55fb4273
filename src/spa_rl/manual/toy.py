"""Step 4's toy files: three episodes, played in a generated shop, in three of the manual's formats."""

import tempfile
from pathlib import Path

from spa_rl.data.experts import DEMONSTRATIONS_FILE
from spa_rl.envs.webshop.generator import generate_shop
from spa_rl.manual import workspace
from spa_rl.runtime.console import say
from spa_rl.runtime.files import read_json, write_json

_FOLDER = Path("data/demo")


def make_demo_data() -> None:
    workspace.new_parser("Write three toy episodes in each of the manual's formats.").parse_args()
    workspace.enter()
    with tempfile.TemporaryDirectory() as shop:
        generate_shop(Path(shop), n_products=3, seed=0)
        demonstrations = read_json(Path(shop) / DEMONSTRATIONS_FILE)[:3]
    experts = []
    explored = []
    scored = []
    for number, demonstration in enumerate(demonstrations):
        conversations = demonstration["conversations"]
        reward = demonstration["reward"]
        record = {"id": f"demo_{number}", "iteration": 0, "conversations": conversations, "agent_final_reward": reward}
        n_turns = len(conversations) // 2
        # No estimator made these values. They are even shares, to show the format.
        values = {
            "turn_values": [reward / n_turns] * n_turns,
            "prediction": reward,
            "ground_truth": reward,
            "loss": 0.0,
        }
        experts.append({"conversations": conversations})
        explored.append(record | {"success": True})
        scored.append({"sample_id": number, **values, **record})
    for name, records in (("webshop_sft", experts), ("exploration", explored), ("inference_results", scored)):
        write_json(_FOLDER / f"{name}_demo.json", records, indent=None)
    say(f"Wrote three files of three episodes to {_FOLDER}")
