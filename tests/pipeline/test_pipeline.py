"""Whole runs, through the command line."""

import pytest
from helpers import load, ppo_log, summary
from safetensors.torch import load_file

from spa_rl.cli import main
from spa_rl.config.loading import load_recipe
from spa_rl.data.episode import read_episodes, write_episodes
from spa_rl.rollout.producer import Producer
from spa_rl.rollout.worker import RolloutWorker

STAGES = (
    "shop experts base sft sft_merged eval_baseline explore prm audit rewards ppo merged eval credit reference".split()
)


def stage_ids(folder):
    return {stage: load(folder / stage / "stage.json")["id"] for stage in STAGES}


def test_smoke_runs_every_stage_and_closes_with_the_comparison(smoke_run):
    folder, printed = smoke_run
    assert {path.name for path in folder.iterdir()} == {*STAGES, "recipe.toml", "comparison.json", "report.html"}
    assert load_recipe(str(folder / "recipe.toml")) == load_recipe("smoke")
    before, after = (load(folder / stage / "metrics.json") for stage in ("eval_baseline", "eval"))
    assert load(folder / "comparison.json")["delta"] == pytest.approx(after["avg_reward"] - before["avg_reward"])
    assert before["n_tasks"] == 8 and before["avg_task_duration_sec"] > 0
    assert "by SPA-RL" in (folder / "merged" / "README.md").read_text()
    assert "┃ Baseline ┃" in printed and "paired 95% interval" in printed
    assert [line["source"] for line in ppo_log(folder) if "source" in line] == ["stored", "stored", "live", "live"]


def test_nothing_is_trained_on_a_dev_or_test_task(smoke_run):
    folder, _ = smoke_run
    for stage in ("experts", "explore", "rewards"):
        assert min(episode.task for episode in read_episodes(folder / stage)) >= 700
    assert [episode.task for episode in read_episodes(folder / "eval")] == list(range(8))


@pytest.mark.parametrize(("best_round", "staleness"), [(0, 0), (2, 0), (2, 2)])
@pytest.mark.slow
def test_the_kept_checkpoint_is_the_best_on_dev(copied_run, monkeypatch, capsys, best_round, staleness):
    """The smoke model's own dev scores are noise, so one round's dev episodes are marked as won."""
    start, episodes_of, played, weights = RolloutWorker.start, Producer.episodes_of, [], {}

    def note(worker, job, first=False):
        played.extend(episode.task for episode in job.starts)
        weights[worker.version] = worker.engine._model.model.layers[0].mlp.up_proj.lora_B["default"].weight.clone()
        start(worker, job, first)

    def mark(producer, job):
        return [one.changed(outcome=float(one.policy_version == best_round)) for one in episodes_of(producer, job)]

    monkeypatch.setattr(RolloutWorker, "start", note)
    monkeypatch.setattr(Producer, "episodes_of", mark)
    main(
        [
            "ppo",
            "smoke",
            "--out",
            str(copied_run),
            "--overwrite",
            "ppo.learning_rate=0.002",
            f"ppo.staleness={staleness}",
        ]
    )
    adapter = load_file(copied_run / "ppo" / "adapter_model.safetensors")
    kept = adapter["base_model.model.model.layers.0.mlp.up_proj.lora_B.weight"]
    assert kept.equal(weights[best_round]) and not kept.equal(weights[4])
    assert ("the final model is the baseline" in capsys.readouterr().err) == (best_round == 0)
    assert min(played) == 500  # The first dev task: PPO never saw a test task.


@pytest.mark.slow
def test_stage_commands_in_order_equal_one_run(smoke_run, tmp_path):
    for command in ("sft", "merge", "eval", "explore", "prm", "rewards", "ppo", "merge", "eval"):
        main([command, "smoke", "--out", str(tmp_path)])
    weights = "merged/model.safetensors"
    assert (tmp_path / weights).read_bytes() == (smoke_run[0] / weights).read_bytes()
    assert load(tmp_path / "comparison.json")["delta"] == load(smoke_run[0] / "comparison.json")["delta"]


def test_a_finished_run_is_not_redone(copied_run):
    before = stage_ids(copied_run)
    main(["run", "smoke", "--out", str(copied_run)])
    assert stage_ids(copied_run) == before


@pytest.mark.slow
def test_a_changed_setting_is_refused_or_redoes_only_what_depends_on_it(copied_run, refused):
    before, arguments = stage_ids(copied_run), ["run", "smoke", "--out", str(copied_run), "prm.lora.rank=2"]
    message = refused(*arguments)
    assert "prm.lora.rank" in message and "redo prm, audit, rewards, ppo, merged, eval, credit." in message
    assert stage_ids(copied_run) == before
    main([*arguments, "--overwrite"])
    assert [stage for stage, new in stage_ids(copied_run).items() if new != before[stage]] == STAGES[7:-1]


@pytest.mark.parametrize("weights", ["prm.lora=", "prm.lora.rank=4"], ids=["all", "lora"])
@pytest.mark.slow
def test_the_saved_estimator_has_learned_what_turns_earn(copied_run, weights):
    """Here each turn is worth 0.1, and episodes are cut to different lengths."""
    episodes = read_episodes(copied_run / "explore")
    cut = [episode.changed(turns=episode.turns[: 1 + number % 5]) for number, episode in enumerate(episodes)]
    write_episodes(copied_run / "explore", [episode.changed(outcome=0.1 * len(episode.turns)) for episode in cut])
    for command in ("prm", "rewards"):
        main([command, "smoke", "--out", str(copied_run), "--overwrite", "prm.epochs=15", weights])
    assert summary(copied_run, "prm")["r2"] > 0.5
    for episode in read_episodes(copied_run / "rewards"):
        assert sum(turn.progress for turn in episode.turns) == pytest.approx(episode.outcome, abs=0.15)


def test_a_stage_says_which_command_must_come_first(refused, tmp_path):
    assert "Run `spa-rl sft` first" in refused("ppo", "smoke", "--out", tmp_path)


def test_a_stage_never_builds_on_results_of_other_settings(refused, copied_run):
    message = refused("ppo", "smoke", "--out", copied_run, "--overwrite", "explore.rollouts=3")
    assert "explore was made before a change to explore.rollouts. Run `spa-rl explore` first" in message


def test_an_out_that_cannot_be_a_folder_is_refused(refused, tmp_path):
    (tmp_path / "file").touch()
    assert "Choose another --out" in refused("run", "smoke", "--out", tmp_path / "file")


def test_a_folder_that_no_run_made_is_left_alone(refused, tmp_path):
    (tmp_path / "experts").mkdir()
    assert "no run made it" in refused("run", "smoke", "--out", tmp_path, "--overwrite")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("sft.data=absent.json", "no file of expert episodes at absent.json"),
        ("shop.path=absent", "absent/shop.json is missing"),
        ("model.name=/absent/model", "Cannot load the model /absent/model"),
        ('ppo.lora.modules=["qproj"]', "ppo.lora.modules is ['qproj']. Choose from"),
        ("eval.tasks=501", "its split has 500 tasks"),
        ("explore.tasks=9999", "Lower explore.tasks"),
    ],
)
def test_a_bad_input_stops_the_run_before_any_training(refused, smoke_run, tmp_path, override, message):
    inputs = [f"shop.path={smoke_run[0] / 'shop'}", f"model.name={smoke_run[0] / 'base'}"]
    assert message in refused("run", "smoke", "--out", tmp_path, *inputs, override)
    assert {path.name for path in tmp_path.iterdir()} <= {"experts", "recipe.toml"}


@pytest.mark.slow
def test_a_named_model_with_qwen3s_template_goes_through_every_stage(model, renderer, shop_folder, tmp_path, refused):
    model.save_pretrained(tmp_path / "model")
    renderer.tokenizer.save_pretrained(tmp_path / "model")
    run = tmp_path / "run"
    arguments = ["run", "smoke", "--out", str(run), f"shop.path={shop_folder}", f"model.name={tmp_path / 'model'}"]
    assert "is 2,048 tokens" in refused(*arguments)
    short = ["model.max_context=2048", "rollout.max_reply_tokens=4", "rollout.max_turns=2"]
    main([*arguments, *short, "model.gradient_checkpointing=true"])
    assert not (run / "base").exists()
    for turn in read_episodes(run / "eval")[0].turns:
        assert renderer.tokenizer.decode(turn.context_ids).endswith("assistant\n<think>\n\n</think>\n\n")


@pytest.mark.slow
def test_smoke_runs_on_real_products_and_real_expert_episodes(data, real_shop_folders, tmp_path):
    inputs = [f"shop.path={real_shop_folders['synthetic']}", f"sft.data={data / 'webshop-1k' / 'webshop_sft.json'}"]
    main(["run", "smoke", "--out", str(tmp_path), *inputs])
    assert summary(tmp_path, "experts")["left_out_test"] == 48
    assert summary(tmp_path, "sft")["left_out_too_long"] == 0
    assert load(tmp_path / "eval" / "metrics.json")["tagger"].startswith("en_core_web_sm-")
    assert load(tmp_path / "comparison.json")["n_tasks"] == 8
