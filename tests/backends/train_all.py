"""A rank's program: the three trainers in turn, on one run's data. One launch saves two start-ups."""

import sys
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from spa_rl.config.loading import load_recipe
from spa_rl.optim.checkpoints import Checkpoints
from spa_rl.pipeline.plan import stage_named
from spa_rl.pipeline.run import Run
from spa_rl.runtime import ranks
from spa_rl.runtime.files import write_json


class Stop(BaseException):
    pass


def train_all(source, out, overrides):
    """With checkpoints at every step, each trainer is stopped after its third, and a new one takes over."""
    run = Run(load_recipe(str(source / "recipe.toml"), overrides), source)
    ranks.join()
    after = Checkpoints.after

    def stop_once(checkpoints, step, write, **options):
        after(checkpoints, step, write, **options)
        if step == 3 and checkpoints.latest and not checkpoints.step:
            raise Stop

    for name in ("sft", "prm", "ppo"):
        (out / name).mkdir(parents=True, exist_ok=True)
        for attempt in (1, 2):
            with suppress(Stop), patch.object(Checkpoints, "after", stop_once):
                summary = stage_named(run.recipe, name).work(run, out / name) | {"attempts": attempt}
                break
            unset_hf_deepspeed_config()
        ranks.run_on_rank_zero(lambda: write_json(out / name / "summary.json", summary))  # noqa: B023


if __name__ == "__main__":
    source, out, *overrides = (word for word in sys.argv[1:] if not word.startswith("--local_rank"))
    train_all(Path(source), Path(out), overrides)
