"""RL on all of the policy's weights."""

import shutil
import signal

import pytest
import torch
from helpers import load, ppo_log
from killing import CHECKPOINTS, run_until
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from spa_rl.cli import main
from spa_rl.config.loading import load_recipe
from spa_rl.pipeline.execution import announce_algorithm

FULL = ["ppo.full_weights=true", "ppo.learning_rate=3e-4", "ppo.warmup_steps=1", "ppo.dev_every=3"]


def weights(folder):
    return load_file(folder / "model.safetensors")


@pytest.fixture(scope="module")
def trained(shopper):
    return shopper.train(*FULL)


def test_a_loras_rate_on_a_named_model_gets_a_warning(capsys):
    for rate, is_warned in (("2e-5", True), ("1e-6", False)):
        announce_algorithm(load_recipe("gsm8k-grpo", ["ppo.full_weights=true", f"ppo.learning_rate={rate}"]))
        assert ("suits a LoRA" in capsys.readouterr().err) == is_warned


def test_every_weight_moves_and_the_reference_does_not(trained):
    before, after = weights(trained / "sft_merged"), weights(trained / "ppo" / "last")
    assert before.keys() == after.keys() and not any(torch.equal(before[name], after[name]) for name in before)
    rounds = ppo_log(trained)[1:]
    assert rounds[-1]["kl"] > 2 * rounds[0]["kl"] and all(line["mismatch"] < 1e-4 for line in rounds)


@pytest.mark.slow
def test_a_run_that_is_killed_and_then_trained_on_ends_as_an_unbroken_one(shopper, trained, tmp_path):
    run = shutil.copytree(shopper.folder, tmp_path / "run", ignore=shutil.ignore_patterns("ppo"))
    command = ["ppo", shopper.recipe, *FULL]
    assert run_until([*command, *CHECKPOINTS, "ppo.live_rounds=2"], run, "ppo", 100)[0] == -signal.SIGKILL
    assert (run / "ppo.partial" / "resume" / "step-1").is_dir()
    main([*command, "ppo.live_rounds=2", "--out", str(run)])
    main([*command, "--out", str(run)])
    assert load(run / "ppo" / "stage.json")["continues"]
    torch.testing.assert_close(weights(run / "ppo" / "last"), weights(trained / "ppo" / "last"))


@pytest.mark.slow
def test_the_result_is_merged_and_evaluated_and_so_is_a_checkpoint(shopper, trained, tmp_path):
    run = shutil.copytree(trained, tmp_path / "run")
    main(["run", shopper.recipe, *FULL, "--out", str(run), "--overwrite"])
    torch.testing.assert_close(weights(run / "merged"), weights(run / "ppo"), atol=0, rtol=0)
    assert not torch.equal(*(weights(run / stage)["model.norm.weight"] for stage in ("merged", "sft_merged")))
    assert "rope_theta" in load(run / "ppo" / "config.json")
    main(["evaluate", str(run / "ppo"), str(run / "recipe.toml"), "--out", str(tmp_path / "scores")])
    assert load(tmp_path / "scores" / "metrics.json")["avg_reward"] == load(run / "eval" / "metrics.json")["avg_reward"]


def test_in_bf16_updates_too_small_for_it_are_kept_and_the_saved_model_is_bf16(shopper, tmp_path):
    run, start = tmp_path, shopper.folder / "sft_merged"
    given = [f"model.name={start}", f"shop.path={shopper.folder / 'shop'}", "sft.epochs=0", "model.precision=bf16"]
    small = ["algorithm=ppo", "ppo.full_weights=true", "ppo.live_rounds=1", "ppo.staleness=1", "ppo.dev_tasks=1"]
    main(["ppo", shopper.recipe, "--out", str(run), *given, *small, "ppo.learning_rate=1e-6"])
    assert {weight.dtype for weight in weights(run / "ppo").values()} == {torch.bfloat16}
    exact, _ = torch.load(run / "ppo" / "last" / "weights-0")
    before = AutoModelForCausalLM.from_pretrained(start).parameters()
    steps = torch.cat([(new - old).abs().flatten() for new, old in zip(exact, before, strict=True)])
    assert steps.median() > 1e-7 and steps.max() < 1e-5
