"""`spa-rl run smoke`, killed at 20 seeded points that cover every stage."""

import random
import shutil
import signal

import pytest
from killing import CHECKPOINTS, assert_same_run, run_until

from spa_rl.config.loading import load_recipe
from spa_rl.pipeline.plan import plan

pytestmark = pytest.mark.slow

COMMAND = ["run", "smoke", *CHECKPOINTS]
STAGES = [stage.name for stage in plan(load_recipe("smoke"))]
POINTS = [*STAGES, "base", "sft", "explore", "ppo", "ppo"]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    return folder, run_until(COMMAND, folder)[1]


@pytest.mark.parametrize(("seed", "stage"), list(enumerate(POINTS)))
def test_the_rerun_ends_as_the_unbroken_run_did(unbroken, tmp_path, seed, stage):
    """It starts from the unbroken run's earlier stages, which it would only repeat."""
    folder, changes = unbroken
    for earlier in STAGES[: STAGES.index(stage)]:
        shutil.copytree(folder / earlier, tmp_path / earlier)
    assert run_until(COMMAND, tmp_path, stage, random.Random(seed).randint(1, changes[stage]))[0] == -signal.SIGKILL
    assert run_until(COMMAND, tmp_path)[0] == 0
    # Episodes that share a batch with other ones than before are rounded differently.
    assert_same_run(tmp_path, folder, tolerance=1e-2 if stage == "explore" else 0)
