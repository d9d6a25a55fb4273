#!/usr/bin/env bash
# Trains shopper.py on a generated shop, on a CPU. The same command again resumes.
set -euo pipefail
here=$(dirname "$0")
out=${1:-runs/shopper}
port=${SHOP_PORT:-3000}

# A tiny model learns to imitate a script, which buys whatever ranks first. It stands for your pretrained model.
for stage in sft merge; do
    spa-rl $stage demo rollout.history_turns=4 --out "$out/imitation"
done

# The agent gets the tasks that imitation trained on, and is tested on the shop's 500 test tasks.
python - "$out" <<'END'
import json, sys
from pathlib import Path
import spa_rl

out = Path(sys.argv[1])
trained = sorted({episode.task for episode in spa_rl.read_episodes(out / "imitation/experts")})
for split, tasks in (("train", trained), ("test", range(500))):
    (out / f"{split}.jsonl").write_text("".join(json.dumps({"task": task}) + "\n" for task in tasks))
END

spa-rl shop serve "$out/imitation/shop" --port "$port" &
trap 'kill $!' EXIT
SHOP_URL=http://127.0.0.1:$port spa-rl run "$here/shopper.toml" --out "$out/agent" \
    "model.name=$out/imitation/sft_merged" "agent.function=$here/shopper.py:run" \
    "tasks.train=$out/train.jsonl" "tasks.test=$out/test.jsonl" "${@:2}"
