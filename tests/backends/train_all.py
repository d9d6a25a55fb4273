"""A rank's program: the three trainers in turn, on one run's data. One launch saves two start-ups."""

import sys
from pathlib import Path

from spa_rl.config import load_recipe
from spa_rl.files import write_json
from spa_rl.run import Run
from spa_rl.stages import stage_named
from spa_rl.training import ranks


def train_all(source, out, overrides):
    run = Run(load_recipe(str(source / "recipe.toml"), overrides), source)
    ranks.join()
    for name in ("sft", "prm", "ppo"):
        (out / name).mkdir(parents=True, exist_ok=True)
        summary = stage_named(run.recipe, name).work(run, out / name)
        ranks.on_main(lambda: write_json(out / name / "summary.json", summary))  # noqa: B023


if __name__ == "__main__":
    source, out, *overrides = (word for word in sys.argv[1:] if not word.startswith("--local_rank"))
    train_all(Path(source), Path(out), overrides)
