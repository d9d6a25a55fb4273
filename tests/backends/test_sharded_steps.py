"""Single steps of the optimizers that DeepSpeed drives."""

import re
import sys

import pytest
import torch
from launching import ROOT, run

from spa_rl.optim.streamed_adam import CHUNK, StreamedAdamW

NOT_FINITE = """
import sys, torch
from spa_rl.config.training import PrmConfig
from spa_rl.models.loading import load_model
from spa_rl.optim.optimizer import Optimizer

for sharding in ({"zero_stage": 2, "offload": "partial"}, {"zero_stage": 2}, {"zero_stage": 3}):
    model, ids = load_model(sys.argv[1], torch.bfloat16), torch.tensor([[5, 6, 7, 8]])
    optimizer = Optimizer(model, PrmConfig(learning_rate=1e-3, **sharding), 100)
    losses = []
    for scale in (1, float("nan"), 1, 1):
        figures = lambda factor: {"plain": (loss := model(ids, labels=ids).loss), "loss": loss * factor}
        losses.append(optimizer.step([scale, 1], figures)["plain"])
    assert losses[0] > losses[1] == losses[2] > losses[3] and optimizer.skipped_steps == 1, (sharding, losses)
"""
# A checkpoint of 12 bytes a weight, of which the moments' 8 must come into this CPU's RAM.
RESUMED = """
import re, tempfile
from pathlib import Path

def in_ram():
    return 1024 * int(re.search(r"RssAnon:\\s+(\\d+)", Path("/proc/self/status").read_text())[1])

def started():
    model = torch.nn.Linear(4000, 4000)
    model.dtype = torch.float32
    return model, Optimizer(model, PrmConfig(zero_stage=2, offload="partial"), 100)

with tempfile.TemporaryDirectory() as folder:
    model, optimizer = started()
    optimizer.step([torch.ones(4000)], lambda row: {"loss": model(row).sum()})
    optimizer.save(Path(folder))
    resumed, sizes = started()[1], []
    resumed._main.adam.register_load_state_dict_post_hook(lambda _: sizes.append(in_ram()))
    before = in_ram()
    resumed.load(Path(folder))
    print("bytes a weight:", (max(*sizes, in_ram()) - before) / 4000**2)
    assert folder not in Path("/proc/self/maps").read_text()
"""


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-6), (torch.bfloat16, 0.01)])
def test_streamed_adam_follows_torchs(dtype, tolerance):
    torch.manual_seed(0)
    ours, theirs = (torch.nn.Parameter(torch.zeros(CHUNK + 5)) for _ in range(2))
    optimizers = StreamedAdamW([ours], 0.1, 0.01, dtype), torch.optim.AdamW([theirs], 0.1, weight_decay=0.01)
    for _ in range(10):
        ours.grad = theirs.grad = torch.randn_like(ours) + 0.3
        for optimizer in optimizers:
            optimizer.step()
    for part in (slice(CHUNK), slice(CHUNK, None)):
        assert (ours - theirs)[part].norm() < tolerance * theirs[part].norm()


@pytest.fixture(scope="module")
def printed(model_folder):
    return run([sys.executable, "-c", NOT_FINITE + RESUMED, model_folder], cwd=ROOT)


def test_in_bf16_a_step_learns_and_one_that_is_not_finite_leaves_the_weights_alone(printed):
    assert printed.count("was not finite") == 3


def test_resuming_holds_no_copy_of_the_checkpoint_in_ram(printed):
    assert float(re.search(r"bytes a weight: (.+)", printed)[1]) < 9
