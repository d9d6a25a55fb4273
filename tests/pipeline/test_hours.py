"""The arithmetic behind the doctor's hours and the logged share of the peak, and `doctor --measure`."""

import json
import os
import random
import shutil
from dataclasses import replace

import psutil
import pytest
import torch
from helpers import related_episodes
from peft import LoraConfig, get_peft_model
from torch.utils.flop_counter import FlopCounterMode
from transformers import Qwen3Config, Qwen3ForCausalLM

from spa_rl.cli import main
from spa_rl.config.loading import load_recipe
from spa_rl.data.episode import read_episodes
from spa_rl.models import utilization
from spa_rl.models.shape import Shape
from spa_rl.pipeline.doctor import trial
from spa_rl.pipeline.doctor.hours import Timetable
from spa_rl.pipeline.doctor.measuring import probe_devices
from spa_rl.pipeline.doctor.memory import GIB, QWEN3_8B
from spa_rl.pipeline.doctor.rates import Update, assumed_rates
from spa_rl.pipeline.doctor.workload import Workload, expect_workload
from spa_rl.pipeline.run import Run
from spa_rl.runtime.errors import UserError
from spa_rl.runtime.gpu_specs import peak_of
from spa_rl.runtime.log import read_log

SMALL = {"num_hidden_layers": 2, "hidden_size": 32, "intermediate_size": 64, "vocab_size": 500, "head_dim": 16}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2}


def on_a100s(*overrides, name="qwen3-8b"):
    work = Workload(train=1800, dev=200, test=200, experts=1800, tokens=2500, replies=350)
    rates = assumed_rates(peak_of("NVIDIA A100-PCIE-40GB"))
    return Timetable(load_recipe(name, overrides), Shape.of(Qwen3Config(**QWEN3_8B), 2), work, rates, 40 * GIB)


@pytest.mark.parametrize("backward", ["none", "frozen", "trained"])
def test_the_operations_of_a_pass_are_those_that_torch_counts(backward):
    """Eager attention multiplies every pair of tokens, so each sees them all."""
    model = Qwen3ForCausalLM(Qwen3Config(**SMALL, attn_implementation="eager")).requires_grad_(backward == "trained")
    states = torch.randn(1, 50, 32, requires_grad=backward != "none")
    with FlopCounterMode(display=False) as counter:
        logits = model(inputs_embeds=states, logits_to_keep=10).logits
        if backward != "none":
            logits.sum().backward()
    assert Shape.of(model.config, 4).operations(50, 10, 50, backward) == pytest.approx(counter.get_total_flops(), 1e-3)


def test_utilization_counts_a_shared_start_once_and_no_gradient_of_a_frozen_weight(model, monkeypatch):
    episodes = related_episodes(random.Random(0), 1)
    assert utilization.utilization(model, episodes, 1) == {}
    monkeypatch.setattr(utilization, "device_peak", lambda: 1e3)
    [episode], shape = episodes, Shape.of(model.config, 4)
    sizes = episode.n_tokens, episode.n_reply_tokens, episode.n_tokens / 2

    def operations(of_episodes):
        return 2e3 * utilization.utilization(model, of_episodes, 2)["gpu_utilization"]

    assert operations(episodes) == pytest.approx(shape.operations(*sizes, "trained"))
    assert operations(episodes * 2) == pytest.approx(operations(episodes) + shape.operations(0, sizes[1], 0, "trained"))
    get_peft_model(model, LoraConfig(target_modules="all-linear"))
    assert operations(episodes) == pytest.approx(shape.operations(*sizes, "frozen"))


@pytest.mark.parametrize("stage", ["sft", "ppo"])
def test_a_trainer_logs_its_share_of_the_peak(copied_run, monkeypatch, stage):
    assert all("gpu_utilization" not in line for line in read_log(copied_run / stage))
    monkeypatch.setattr(utilization, "device_peak", lambda: 1e9)
    shutil.rmtree(copied_run / stage)
    less = {"sft": ["sft.max_episodes=2", "sft.epochs=1"], "ppo": ["ppo.live_rounds=0", "ppo.dev_tasks=1"]}[stage]
    main([stage, str(copied_run / "recipe.toml"), "--out", str(copied_run), *less])
    line = read_log(copied_run / stage)[-1]
    weights = Shape.of(Qwen3Config.from_pretrained(copied_run / "base"), 4).in_layers
    assert line["gpu_utilization"] * 1e9 / line["tokens_per_second"] > weights


@pytest.mark.parametrize(
    ("name", "tflops"), [("NVIDIA A100 80GB PCIe", 312), ("NVIDIA H20", 148), ("NVIDIA H200", 989), ("RTX A1000", None)]
)
def test_a_card_is_known_by_its_whole_name(name, tflops):
    peak = peak_of(name)
    assert (peak and peak.operations / 1e12) == tflops


def test_an_update_of_sft_takes_what_the_docs_formula_gives():
    forward = 2 * 2500 * 6.946e9
    head = 2 * 350 * 151_936 * 4096
    attention = 2 * 2500**2 * 36 * 4096
    compute = 4 * (3 * forward + 2 * head + 4 * attention) / (0.5 * 312e12)
    assert on_a100s().update("sft") == pytest.approx(compute + 1.5 * 43.6e6 * 4 / 10e9, rel=1e-3)
    gathers = 2 * 0.75 * 2 * 16.38e9 / 10e9
    assert on_a100s("sft.zero_stage=3").update("sft") == pytest.approx(compute + gathers, rel=1e-2)


def test_sampling_beside_training_costs_the_longer_of_the_two():
    apart = ["vllm.share_devices=false"]
    in_turn, overlapped = (on_a100s(*apart, f"ppo.staleness={n}", name="qwen3-8b-fast").seconds("ppo") for n in (0, 1))
    assert in_turn / 2 < overlapped < in_turn


def test_a_measured_update_replaces_the_formula():
    table = on_a100s("sft.checkpoint_minutes=0")
    measured = replace(table, rates=table.rates.model_copy(update={"updates": {"sft": Update(seconds=5, tokens=1250)}}))
    assert measured.seconds("sft") - table.seconds("sft") == pytest.approx(338 * (10 - table.update("sft")))


def test_the_workload_is_the_runs_own_once_it_has_played(copied_run):
    run = Run(load_recipe(copied_run / "recipe.toml"), copied_run)
    work, lengths = expect_workload(run), [one.n_tokens for one in read_episodes(copied_run / "eval_baseline")]
    assert (work.train, work.test) == (len(run.source.splits.train), len(lengths))
    assert work.tokens == round(sum(lengths) / len(lengths))


@pytest.mark.parametrize(("stage", "overrides"), [("sft", []), ("prm", []), ("prm", ["prm.lora.rank=2"])])
def test_a_trial_updates_the_weights_that_its_trainer_does(stage, overrides, monkeypatch):
    models, build = [], trial._random_model
    monkeypatch.setattr(trial, "_random_model", lambda job: models.append(build(job)) or models[0])
    recipe = load_recipe("smoke", ["model.max_context=64", f"{stage}.micro_batch_tokens=64", *overrides])
    job = trial.Job(recipe=recipe, stage=stage, config=Qwen3Config(**SMALL).to_dict(), tokens=40, replies=8)
    assert 20 <= trial.try_trainer(job).tokens <= 60
    before = build(job).state_dict()
    moved = [name for name, weight in models[0].state_dict().items() if not torch.equal(weight, before[name])]
    assert any("lora_B" in name for name in moved) == (stage == "sft" or bool(overrides))
    assert any("embed_tokens" in name for name in moved) == (stage == "prm" and not overrides)


@pytest.mark.slow
def test_measuring_gives_hours_that_last_until_the_recipe_changes(tmp_path, capsys):
    Qwen3Config(**SMALL).save_pretrained(tmp_path / "model")
    settings = f"algorithm=grpo model.name={tmp_path / 'model'} sft.epochs=0 model.max_context=128 hardware.devices=2"
    # Both devices meet in the all-reduce. One is left for a server, which the doctor never starts.
    settings += ' ppo.micro_batch_tokens=128 rollout.engine=vllm vllm.ppo_servers=1 vllm.command=["sh"]'

    def doctor(*more):
        main(["doctor", "smoke", "--json", "--out", str(tmp_path / "run"), *settings.split(), *more])
        return json.loads(capsys.readouterr().out)

    measured = doctor("--measure")
    assert measured["measured"] and measured["hours"] > 0
    assert "GB/s between devices" in measured["checks"]["All-reduce"]["found"]
    assert "an update takes" in measured["checks"]["Steps of ppo"]["found"]
    assert doctor()["hours"] == measured["hours"]
    assert doctor("ppo.micro_batch_tokens=256")["hours"] is None


def test_a_rank_that_hangs_is_stopped_and_the_cure_is_named(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("import os, time; time.sleep(600 * int(os.environ['RANK']))")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    before = set(psutil.Process().children())
    with pytest.raises(UserError, match=r"did not finish in 2 seconds.*NCCL_P2P_DISABLE=1"):
        probe_devices(2, seconds=2)
    assert set(psutil.Process().children()) <= before
