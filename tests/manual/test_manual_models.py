"""The manual's steps that load a model, in one process. `backends/test_scripts.py` runs them under their launchers."""

import json
import shutil
from itertools import islice
from pathlib import Path

import pytest
import torch
from helpers import load, make_worker, play, untrained_model
from safetensors.torch import load_file

from spa_rl.data.episode import read_episodes
from spa_rl.manual.formats import explored_record, read_dialogues, read_training_file
from spa_rl.manual.workspace import EXPLORATION, PLACES, SCORED, TRAINING_FILE, TRAJECTORIES, VALIDATION
from spa_rl.rollout.journal import Journal

MANUAL = "src/spa_rl/manual/__main__.py"
ONE_PROCESS = (
    "hardware.devices=1 model.precision=fp32 sft.zero_stage=0 prm.zero_stage=0 prm.offload=none ppo.zero_stage=0 "
    "shop.data= shop.test_ids=test.json shop.train_ids=train.json shop.products=4 shop.dev_tasks=1 shop.seed=1"
)
# What the manual's own script passes to step 5, less DeepSpeed.
SFT_FLAGS = """--num_train_epochs 3 --per_device_train_batch_size 1 --gradient_accumulation_steps 4
--per_device_eval_batch_size 1 --model_max_length 2048 --learning_rate 2e-5 --weight_decay 0 --warmup_ratio 0.03
--lr_scheduler_type cosine --lora_r 4 --lora_alpha 32 --lora_dropout 0.05 --lora_target_modules q_proj v_proj
--tf32 True --gradient_checkpointing True --flash_attn False --lazy_preprocess False --evaluation_strategy no
--bf16 True --save_strategy epoch --save_total_limit 2 --logging_steps 1 --local_rank=0""".split()


@pytest.fixture
def sft_model(step, renderer, monkeypatch):
    """As the manual's own code leaves it: with no saved prompt."""
    monkeypatch.setenv("SPA_SET", ONE_PROCESS)
    put([40, 41], Path("test.json"))
    put(list(range(30)), Path("train.json"))
    untrained_model(renderer, max_position_embeddings=8192).save_pretrained(PLACES["sft_merged"])
    renderer.tokenizer.save_pretrained(PLACES["sft_merged"])
    return PLACES["sft_merged"]


def put(records, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(records))


@pytest.mark.slow
def test_step_5_takes_the_manuals_flags_and_step_6_merges_its_adapter(step, sft_model):
    step("scripts/make_demo_data.py")
    inputs = ["--model_name_or_path", sft_model, "--data_path", "data/demo/webshop_sft_demo.json"]
    printed = step("sft/train_sft_lora_qwen3.py", *inputs, *SFT_FLAGS)
    assert "No effect here: --flash_attn, --lazy_preprocess, --evaluation_strategy, --tf32" in printed
    assert load(PLACES["sft"] / "summary.json")["kept"] == 3
    config = load(PLACES["sft"] / "adapter_config.json")
    assert (config["r"], sorted(config["target_modules"])) == (4, ["q_proj", "v_proj"])
    assert sorted(path.name for path in PLACES["sft"].glob("checkpoint-*")) == ["checkpoint-2", "checkpoint-3"]

    again = ["sft/train_sft_lora_qwen3.py", *inputs, *SFT_FLAGS]
    trained = load(PLACES["sft"] / "stage.json")["id"]
    assert "is already finished" in step(*again)
    assert "set SPA_OVERWRITE=1" in step(*again, "--seed", 7, status=2)
    assert load(PLACES["sft"] / "stage.json")["id"] == trained
    put([42], Path("test.json"))
    assert "the contents of test.json" in step(*again, status=2)
    step(*again, SPA_OVERWRITE=1)
    assert load(PLACES["sft"] / "stage.json")["id"] != trained

    merge = [
        "ppo/merge.py",
        "--base_model_path",
        sft_model,
        "--adapter_path",
        PLACES["sft"] / "checkpoint-3",
        "--output_dir",
    ]
    Path("larger disk").mkdir()
    Path("merged").symlink_to("larger disk")
    step(*merge, "merged", SPA_SET="")
    assert Path("merged").is_symlink()
    assert {tensor.dtype for tensor in load_file("merged/model.safetensors").values()} == {torch.bfloat16}
    assert "would destroy an input" in step(*merge, "ckt", status=2)
    assert "holds something other than this step's results" in step(*merge, "data", status=2)
    assert "unrecognized arguments: --lora_rr" in step("sft/train_sft_lora_qwen3.py", "--lora_rr", 1, status=2)


@pytest.mark.slow
def test_the_files_of_an_earlier_run_are_read_by_each_next_step(step, sft_model, data):
    earlier = data / "spa-rl-files"
    TRAJECTORIES.mkdir(parents=True)
    shutil.copy(earlier / "webshop_traj_0.json", TRAJECTORIES)
    step("prm/data_org.py")
    assert load(EXPLORATION) == load(earlier / "exploration.json")

    # As in that run, the validation file is a slice of the training file.
    put(load(earlier / "exploration.json")[:9], EXPLORATION)
    put(load(earlier / "exploration.json")[:3], VALIDATION)
    step("prm/train_our_progress_model.py", "--batch_size", 1, "--grad_accum", 2, "--local_rank=0")
    metrics = load(PLACES["prm"] / "summary.json")
    assert (metrics["training_episodes"], metrics["validation_episodes"]) == (6, 3)
    assert "mae: " in step("prm/inference_prm.py")
    assert [len(record["turn_values"]) for record in load(SCORED)] == [11] * 9

    printed = step("prm/rl_data_org.py", "--inference_results", earlier / "exploration_inference_results_webshop.json")
    assert "37 of 78 records are left out: not_one_value_a_turn 37" in printed and "n_actions: 780" in printed

    columns = load(earlier / "sampled_data_rl_training_webshop.json")
    put({name: column[:4] for name, column in columns.items()}, TRAINING_FILE)
    ppo = {"batch_size": 2, "mini_batch_size": 1, "gradient_accumulation_steps": 2, "ppo_epochs": 1, "horizon": 10000}
    put({"peft_kwargs": {"r": 2}, "ppo_kwargs": ppo}, Path("config.json"))
    printed = step(
        "ppo/step_ppo.py", "--data_file", TRAINING_FILE, "--config_path", "config.json", "--epochs", 2, "--no_wandb"
    )
    assert "No effect here: ppo_kwargs.horizon" in printed
    [folder] = Path("ckpts").glob("steptool_qwen3-8b_*")
    assert load(folder / "epoch-0" / "adapter_config.json")["r"] == 2 and (folder / "epoch-1").is_dir()
    metrics = load(folder / "summary.json")
    assert (metrics["stored_rounds"], metrics["without_logprobs"]) == (4, 4)


def test_an_earlier_runs_training_file_reads_as_the_episodes_that_it_was_made_from(data):
    def texts(episode):
        return [(turn.observation, turn.reply) for turn in episode.turns]

    explored = [texts(dialogue.episode) for dialogue in read_dialogues(data / "spa-rl-files" / "exploration.json")]
    episodes = read_training_file(data / "spa-rl-files" / "sampled_data_rl_training_webshop.json")
    assert [texts(episode) in explored for episode in episodes] == [True] * 41


def test_a_validation_file_that_holds_every_task_is_not_used(step, sft_model):
    step("scripts/make_demo_data.py")
    toy = "data/demo/exploration_demo.json"
    flags = ["--train_path", toy, "--val_path", toy, "--grad_accum", 1]
    # With no launcher there is one rank, whatever the recipe's devices.
    printed = step("prm/train_our_progress_model.py", *flags, SPA_SET=f"{ONE_PROCESS} hardware.devices=4")
    assert "is held out instead" in printed
    assert load(PLACES["prm"] / "summary.json")["training_episodes"] == 2


def test_step_11_refuses_a_pickle_and_a_model_with_no_head(step, sft_model):
    step("scripts/make_demo_data.py")
    flags = ["--model_path", sft_model, "--data_path", "data/demo/exploration_demo.json"]
    assert "has no trained head" in step("prm/inference_prm.py", *flags, status=2)
    (sft_model / "our_model_state.pt").touch()
    assert "Run step 10 again" in step("prm/inference_prm.py", *flags, status=2)


def test_sampled_tokens_survive_the_manuals_files_unless_the_text_was_edited(model, renderer, tasks, tmp_path):
    episodes = play(make_worker(model, renderer, tasks))
    records = [explored_record(renderer.prompt.preamble, episode) for episode in episodes]
    records[0]["agent_conversations"][3]["content"] = "Action: search[hat]"
    put(records, tmp_path / "in.json")
    edited, *others = (renderer.tokenize(dialogue.episode) for dialogue in read_dialogues(tmp_path / "in.json"))
    assert [(one.token_ids, one.logprobs) for one in others] == [(one.token_ids, one.logprobs) for one in episodes[1:]]
    assert (renderer.reply_text(edited.turns[0].reply_ids), edited.logprobs) == ("Action: search[hat]", [])


@pytest.mark.slow
def test_the_manuals_steps_give_a_report_states_and_a_task_pool_and_exploration_resumes(step, shopper, monkeypatch):
    settings = f"shop.path={shopper.folder / 'shop'} algorithm=gigpo ppo.stored_epochs=1 ppo.live_rounds=1"
    monkeypatch.setenv("SPA_RECIPE", shopper.recipe)
    monkeypatch.setenv("SPA_SET", f"{settings} ppo.group_size=4 ppo.task_pool=pass_rate")
    shutil.copytree(shopper.folder / "sft_merged", PLACES["sft_merged"])
    keep = Journal.keep

    def stop_after_ten(journal, episodes):
        yield from islice(keep(journal, episodes), 10)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Journal, "keep", stop_after_ten)
        step(MANUAL, "explore", status=130)
    assert "10 episodes are finished already" in step(MANUAL, "explore")
    for script in ("data_org", "train_our_progress_model", "inference_prm", "rl_data_org"):
        step(f"prm/{script}.py")
    states = [[turn.state for turn in one.turns] for one in read_training_file(TRAINING_FILE)]
    assert states == [[turn.state for turn in one.turns] for one in read_episodes(PLACES["explore"])] and states[0][0]

    assert "Algorithm: gigpo" in step("ppo/step_ppo.py", "--data_file", TRAINING_FILE)
    [adapter] = Path("ckpts").glob("steptool_*")
    assert load(adapter / "summary.json")["live_rounds"] == 1
    step("ppo/merge.py", "--base_model_path", PLACES["sft_merged"], "--adapter_path", adapter, "--output_dir", "final")
    step(MANUAL, "evaluate", MODEL_PATH=PLACES["sft_merged"], SAVE_PATH="before")
    assert "Wrote runs/manual/report.html" in step(MANUAL, "evaluate", MODEL_PATH="final", SAVE_PATH="after")
    assert load(Path("runs/manual/comparison.json"))["b"] == load(Path("after/metrics.json"))
    assert {"explore", "prm", "ppo", "merged", "eval_baseline", "eval"} == load(Path("runs/manual/places.json"))[
        "places"
    ].keys()

    # The SFT model is made again. Neither the adapter nor the baseline's score belongs to it.
    step("ppo/merge.py", "--base_model_path", "final", "--adapter_path", adapter, "--output_dir", PLACES["merged"])
    record = PLACES["sft_merged"] / "stage.json"
    put(load(record) | {"id": "another"}, record)
    merge = ["--base_model_path", PLACES["sft_merged"], "--adapter_path", adapter, "--output_dir", "final"]
    assert "scripts/run_all.sh 7" in step("ppo/merge.py", *merge, status=2)
    assert "scripts/run_all.sh 7" in step(MANUAL, "evaluate", MODEL_PATH=PLACES["merged"], SAVE_PATH="after", status=2)
