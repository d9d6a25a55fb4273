import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from transformers import Qwen3Config, Qwen3ForCausalLM

from spa_rl.cli import main
from spa_rl.config.loading import load_recipe
from spa_rl.models.loading import load_model
from spa_rl.models.shape import Shape
from spa_rl.pipeline.doctor import checks
from spa_rl.pipeline.doctor.disks import Use, check_disks, other_uses
from spa_rl.pipeline.doctor.forms import propose_form
from spa_rl.pipeline.doctor.memory import GIB, QWEN3_4B, QWEN3_8B, asleep
from spa_rl.pipeline.doctor.needs import STAGES, Planner, planned_stages, planner_for
from spa_rl.pipeline.run import Run
from spa_rl.runtime import ranks
from spa_rl.runtime.cores import total_ram
from spa_rl.runtime.errors import UserError
from spa_rl.runtime.gpu_specs import find_gpus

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

    def install(*used, name="NVIDIA A100-SXM4-40GB", memory=40960):
        lines = [f"{index}, GPU-{index}, {name}, {memory}, {mib}, 535.104.05" for index, mib in enumerate(used)]
        (tmp_path / "nvidia-smi").write_text("#!/bin/sh\n" + "".join(f"echo '{line}'\n" for line in lines))
        (tmp_path / "nvidia-smi").chmod(0o755)
        monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    return install


@pytest.mark.parametrize(("sizes", "published"), [(QWEN3_8B, 8_190_735_360), (QWEN3_4B, 4_022_468_096)])
def test_the_shapes_of_qwen3_have_their_published_sizes(sizes, published):
    with torch.device("meta"):
        model = Qwen3ForCausalLM(Qwen3Config(**sizes))
    assert model.num_parameters() == published == pytest.approx(Shape.of(model.config, 2).parameters(), rel=1e-4)


@pytest.mark.parametrize("form", ["8b-fast", "8b-fast-1gpu", "8b-fast-2gpu", "8b-fast-8gpu", "4b-fast"])
def test_each_fast_form_is_planned_to_fit_its_machine(gpus, form):
    gpus()
    recipe = load_recipe(f"qwen3-{form}")
    planner = planner_for(recipe)
    assert all(planner.fits(planner.need(recipe, stage)) for stage in planned_stages(recipe))


@pytest.mark.parametrize(
    ("n_gpus", "mib", "ram_gib", "proposal"),
    [
        (4, 40960, 128, "qwen3-8b-fast"),
        (1, 81559, 100, "qwen3-8b-fast-1gpu"),
        (8, 81559, 512, "qwen3-8b-fast-8gpu"),
        (4, 24564, 128, "qwen3-4b-fast hardware.devices=4"),
        (4, 40960, 90, "qwen3-4b-fast hardware.devices=4"),
        (1, 16384, 64, None),
    ],
)
def test_the_form_that_suits_the_machine_is_proposed(gpus, monkeypatch, n_gpus, mib, ram_gib, proposal):
    gpus(*[0] * n_gpus, memory=mib)
    monkeypatch.setattr("spa_rl.pipeline.doctor.needs.total_ram", lambda: ram_gib * GIB)
    assert propose_form(find_gpus()) == proposal


def test_shared_gpus_need_ram_for_sleeping_servers_and_room_for_what_trains():
    fast = load_recipe("qwen3-8b-fast")
    assert A100S.need(fast, "ppo").ram > 4 * asleep(A100S.shape(fast)) > 4 * 20 * GIB
    assert Planner(A100S.config, 40 * GIB, 100 * GIB).remedy(fast, "ppo") == {"vllm.share_devices": False}
    whole, large = load_recipe("qwen3-8b-fast-8gpu", "ppo.full_weights=true"), Planner(A100S.config, 80 * GIB, 1 << 40)
    assert large.need(whole, "ppo").gpu > 16 * 8.19e9
    assert large.remedy(whole, "ppo") == {"ppo.zero_stage": 2, "vllm.gpu_share": 0.5}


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


def test_the_plan_has_room_for_deepspeeds_norm_of_the_embeddings_gradient():
    short = ["model.max_context=512", "prm.micro_batch_tokens=512", "prm.offload=all"]
    shape = Shape.of(A100S.config, 2)
    assert A100S.need(load_recipe("qwen3-8b", short), "prm").gpu > shape.weights(False) + 2 * GIB + 10 * shape.embedding


@pytest.mark.slow
def test_hours_stand_beside_memory_and_follow_the_card(doctor, gpus, tmp_path, capsys):
    Qwen3Config(**QWEN3_8B).save_pretrained(tmp_path)
    arguments = ["qwen3-8b", f"model.name={tmp_path}"]
    gpus(0, 0, 0, 0)
    with pytest.raises(SystemExit):
        main(["doctor", *arguments])
    assert "a calculation for NVIDIA A100-SXM4-40GB, not a measurement" in " ".join(capsys.readouterr().out.split())
    on_a100s = doctor(*arguments)["hours"]
    gpus(0, 0, 0, 0, name="NVIDIA H100 80GB HBM3")
    assert doctor(*arguments)["hours"] < 0.8 * on_a100s
    gpus(0, 0, 0, 0, name="NVIDIA X1")
    report = doctor(*arguments, "--measure")
    assert report["hours"] is None and "Driver" in report["checks"]["Measuring"]["found"]


def test_uses_of_one_disk_add_up_and_a_cache_on_another_is_checked_there(tmp_path, monkeypatch):
    most = int(0.6 * shutil.disk_usage(tmp_path).free)
    uses = [Use("run", tmp_path / "not/yet", most), Use("model's cache", tmp_path, most)]
    assert [finding["ok"] for some in (uses[:1], uses) for finding in check_disks(some).values()] == [True, False]
    (tmp_path / "link").symlink_to("/dev/shm")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "link/hub"))
    findings = check_disks(list(other_uses(load_recipe("qwen3-8b"), weights=1 << 50)))
    [(name, full)] = [(name, finding) for name, finding in findings.items() if not finding["ok"]]
    assert name == f"Disk {Path('/dev/shm').resolve()}" and "link/hub" in full["found"]


@pytest.mark.parametrize(
    ("listing", "files"),
    [
        ("0::/pod/box", {"pod/memory.max": "4096", "pod/box/memory.max": "max"}),
        ("4:memory:/hidden\n1:cpu:/", {"memory/memory.limit_in_bytes": "4096"}),
    ],
)
def test_a_containers_limit_counts_as_its_ram(tmp_path, listing, files):
    for name, text in {"proc/self/cgroup": listing, **{f"sys/fs/cgroup/{name}": files[name] for name in files}}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert total_ram(tmp_path) == 4096


@pytest.mark.parametrize("said", ["driver 535.104.05", "nvidia-smi fails (Failed to initialize NVML)", None])
def test_whatever_loads_a_model_says_that_cuda_failed(gpus, model, tmp_path, monkeypatch, capsys, said):
    gpus(0)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    if not said:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    elif "NVML" in said:
        (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho Failed to initialize NVML; exit 255")
    model.save_pretrained(tmp_path / "model")
    ranks.warn_if_cuda_failed.cache_clear()
    load_model(tmp_path / "model", torch.float32)
    printed = capsys.readouterr().err
    assert said in printed if said else "CPU" not in printed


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
