import json
import os

import pytest
import torch
from transformers import Qwen3Config, Qwen3ForCausalLM

from spa_rl.cli import main
from spa_rl.config.loading import load_recipe
from spa_rl.models.shape import Shape
from spa_rl.pipeline.doctor import checks
from spa_rl.pipeline.doctor.memory import GIB, QWEN3_8B
from spa_rl.pipeline.doctor.needs import STAGES, Planner
from spa_rl.pipeline.run import Run
from spa_rl.runtime.errors import UserError

A100S = Planner(Qwen3Config(**QWEN3_8B), card=40 * GIB, ram=128 * GIB)


@pytest.fixture
def doctor(capsys):
    def run(*arguments):
        try:
            main(["doctor", *map(str, arguments), "--json"])
            status = 0
        except SystemExit as stop:
            status = stop.code
        report = json.loads(capsys.readouterr().out)
        assert status == (0 if report["ok"] else 2)
        return report

    return run


@pytest.fixture
def gpus(tmp_path, monkeypatch):
    """An nvidia-smi for a machine that has none: one line for each GPU's MiB in use."""

    def install(*used):
        lines = [
            f"{index}, GPU-{index}, NVIDIA A100-SXM4-40GB, 40960, {mib}, 535.104.05" for index, mib in enumerate(used)
        ]
        (tmp_path / "nvidia-smi").write_text("#!/bin/sh\n" + "".join(f"echo '{line}'\n" for line in lines))
        (tmp_path / "nvidia-smi").chmod(0o755)
        monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    return install


def test_the_shape_of_qwen3_8b_has_its_published_size():
    with torch.device("meta"):
        parameters = Qwen3ForCausalLM(A100S.config).num_parameters()
    assert parameters == 8_190_735_360 == pytest.approx(Shape.of(A100S.config, 2).parameters(), rel=1e-4)


def test_every_stage_of_qwen3_8b_is_planned_to_fit_the_manuals_machine(doctor, gpus, tmp_path):
    gpus()
    Qwen3Config(**QWEN3_8B).save_pretrained(tmp_path)
    report = doctor("qwen3-8b", f"model.name={tmp_path}")
    assert [row["stage"] for row in report["stages"]] == list(STAGES)
    assert all(row["fits"] and row["gpu_gib"] < 38 and row["ram_gib"] < 128 for row in report["stages"])
    assert "The recipe is for 4 GPUs" in report["checks"]["GPUs"]["found"]
    assert "has no items_shuffle.json" in report["checks"]["Data"]["found"]


@pytest.mark.parametrize(
    ("stage", "overrides", "remedy"),
    [
        ("prm", ["prm.offload=all"], {"prm.offload": "partial"}),
        ("prm", ["prm.offload=none"], {"prm.offload": "partial"}),
        ("sft", ["model.gradient_checkpointing=false"], {"model.gradient_checkpointing": True}),
        ("ppo", ["ppo.micro_batch_tokens=65536"], {"ppo.micro_batch_tokens": 8192}),
        ("explore", ["rollout.engine=local", "rollout.batch_size=64"], {"rollout.batch_size": 8}),
    ],
)
def test_a_stage_that_will_not_fit_gets_the_setting_that_would(stage, overrides, remedy):
    recipe = load_recipe("qwen3-8b", overrides)
    assert not A100S.fits(A100S.need(recipe, stage))
    assert A100S.remedy(recipe, stage) == remedy


def test_a_recipe_that_suits_this_machine_passes(doctor, gpus, tmp_path):
    gpus()
    assert doctor("demo", "--out", tmp_path / "new")["ok"]


def test_gpus_that_are_too_few_or_busy_are_found(gpus, monkeypatch, tmp_path):
    run = Run(load_recipe("qwen3-8b"), tmp_path)
    gpus(0, 9000, 0, 0, 0)
    with pytest.raises(UserError, match=r"GPU 1 has 8\.8 GiB in use"):
        checks.check_gpus(run, STAGES)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,2,GPU-3,4")
    assert checks.check_gpus(run, STAGES).count("A100") == 4
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,2")
    with pytest.raises(UserError, match="shows 2"):
        checks.check_gpus(run, STAGES)


def test_a_driver_too_old_for_torch_is_not_a_silent_run_on_the_cpu(gpus, monkeypatch, refused, tmp_path):
    gpus(0, 0, 0, 0)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    assert "CUDA 13.0 needs driver 580" in refused("run", "qwen3-8b", "--out", tmp_path / "run")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["rollout.engine=vllm", 'vllm.command=["no-such-vllm"]'], "There is no program no-such-vllm"),
        (["rollout.engine=vllm", 'vllm.command=["sh"]'], "leave none of the 1 devices to train"),
        (["prm.offload=all"], "offload needs DeepSpeed"),
    ],
)
def test_a_run_that_would_fail_later_is_refused_before_it_starts(refused, gpus, tmp_path, overrides, message):
    gpus()
    assert message in refused("run", "smoke", "--out", tmp_path / "run", *overrides)
    assert not (tmp_path / "run").exists()
