"""Archive a very small run, with its shop, stopped in the middle of PPO.

PYTHONPATH=tests python tests/stored/make.py NAME [key=value ...]
"""

import signal
import sys
import tarfile
import tempfile
from pathlib import Path

from killing import run_until

SETTINGS = """pretrain.steps=5 pretrain.hidden_size=8 pretrain.layers=1 pretrain.vocabulary=400 sft.lora.rank=1
ppo.lora.rank=1 explore.tasks=4 explore.rollouts=2 rollout.max_turns=2 rollout.max_reply_tokens=4
model.max_context=2048 ppo.stored_epochs=1 ppo.episodes_per_round=8 ppo.dev_every=1""".split()

if __name__ == "__main__":
    here = Path(__file__).parent
    with tempfile.TemporaryDirectory() as scratch, tarfile.open(here / f"{sys.argv[1]}.tar.xz", "x:xz") as archive:
        run_until(
            ["run", str(here.parent / "shopper.toml"), *SETTINGS, *sys.argv[2:]],
            Path(scratch),
            "ppo",
            40,
            signal.SIGTERM,
        )
        assert list(Path(scratch).glob("ppo.partial/resume/step-*"))
        archive.add(scratch, ".")
