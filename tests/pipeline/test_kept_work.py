"""Running a command again on a finished run: what it must keep, what it must notice, and damaged files."""

import json
import os
import shutil

import pytest
from helpers import load
from killing import CHECKPOINTS, run_until

from spa_rl.cli import main
from spa_rl.data.episode import read_episodes

PASS_AT_K = ["--overwrite", "eval.rollouts=2", "eval.temperature=1"]


def ids(run):
    return {path.parent.name: load(path)["id"] for path in run.glob("*/stage.json")}


def redone(run, before):
    return {stage for stage, new in ids(run).items() if new != before[stage]}


def cut(path):
    content = path.read_bytes()
    half = len(content) // 2
    path.write_bytes(content[: content.index(b"\n", half) + 1 if path.suffix == ".jsonl" else half])


def forget_lengths(record):
    """As the first release wrote it."""
    record.write_text(json.dumps({key: value for key, value in load(record).items() if key != "lengths"}))


@pytest.mark.slow
def test_pass_at_k_evaluates_both_models_keeps_the_training_and_loses_no_score(copied_run, capsys):
    before, greedy = ids(copied_run), load(copied_run / "comparison.json")
    main(["eval", str(copied_run / "recipe.toml"), "--out", str(copied_run), *PASS_AT_K])
    assert redone(copied_run, before) == {"eval_baseline", "eval", "credit"}
    assert all("2" in load(copied_run / "comparison.json")[side]["pass_at"] for side in "ab")
    [earlier] = (copied_run / "earlier").iterdir()
    assert load(earlier / "comparison.json") == greedy and (earlier / "report.html").is_file()
    assert len(read_episodes(earlier / "eval")) == 8 and (copied_run / "report.html").is_file()

    capsys.readouterr()
    main(["compare", str(earlier / "eval_baseline"), str(copied_run / "eval")])
    assert "No gain can be claimed: one has temperature 0, and the other 1" in capsys.readouterr().out


def test_a_command_that_could_do_only_half_of_its_job_does_none_of_it(copied_run, refused):
    before = ids(copied_run)
    message = refused("eval", "smoke", "--out", copied_run, "--overwrite", "rollout.max_turns=2")
    assert "explore was made before a change to rollout.max_turns" in message
    assert ids(copied_run) == before and (copied_run / "report.html").is_file()


@pytest.mark.slow
def test_a_stage_can_be_forced_and_a_merge_outdates_nothing(copied_run, refused):
    before, command = ids(copied_run), ["run", "smoke", "--out", str(copied_run)]
    weights = copied_run / "sft_merged" / "model.safetensors"
    whole = weights.read_bytes()
    cut(weights)
    main([*command, "--redo", "sft_merged"])
    assert weights.read_bytes() == whole and ids(copied_run) == before
    cut(copied_run / "eval" / "stage.json")
    main([*command, "--redo", "eval", "seed=0"])
    assert redone(copied_run, before) == {"eval", "credit"}
    assert "no stage evil" in refused(*command, "--redo", "evil")


def test_a_changed_model_folder_outdates_what_was_trained_on_it(smoke_run, tmp_path, refused):
    model = shutil.copytree(smoke_run[0] / "base", tmp_path / "model")
    command = [
        "sft",
        "smoke",
        "--out",
        str(tmp_path / "run"),
        f"shop.path={smoke_run[0] / 'shop'}",
        f"model.name={model}",
    ]
    main(command)
    (model / "README.md").write_text("A note changes nothing.")
    main(command)
    shutil.copy(smoke_run[0] / "merged" / "model.safetensors", model)
    assert "changed since: the model's files" in refused(*command)
    cut(model / "model.safetensors")
    assert "model.safetensors is cut short" in refused(*command, "--overwrite")


STRUCTURED = """base/model.safetensors base/tokenizer.json sft/adapter_model.safetensors sft_merged/model.safetensors
explore/episodes.jsonl prm/model.safetensors rewards/episodes.jsonl ppo/adapter_model.safetensors
merged/model.safetensors merged/config.json""".split()


def test_a_finished_stages_file_that_was_cut_short_is_named(copied_run, refused):
    def check(name):
        whole = (copied_run / name).read_bytes()
        cut(copied_run / name)
        message = refused("run", "smoke", "--out", copied_run)
        assert f"{name} is cut short" in message and f"--redo {name.partition('/')[0]}" in message
        (copied_run / name).write_bytes(whole)

    for name in (*STRUCTURED, "merged/chat_template.jinja", "eval/episodes.jsonl", "experts/episodes.jsonl"):
        check(name)
    (copied_run / "merged" / "tokenizer.json").unlink()
    assert "merged/tokenizer.json is missing" in refused("run", "smoke", "--out", copied_run)
    for record in copied_run.glob("*/stage.json"):
        forget_lengths(record)
    for name in STRUCTURED:
        check(name)


def test_the_report_and_a_comparison_name_a_file_that_was_cut_short(copied_run, refused):
    recipe = copied_run / "recipe.toml"
    recipe.write_text(recipe.read_text().partition("ppo]")[0])
    assert "recipe.toml is not valid TOML" in refused("report", copied_run)
    for stage in ("eval", "eval_baseline"):
        cut(copied_run / stage / "episodes.jsonl")
    assert "episodes.jsonl is cut short" in refused("compare", copied_run / "eval_baseline", copied_run / "eval")


@pytest.mark.slow
def test_each_file_of_a_checkpoint_that_was_cut_short_is_named_and_the_checkpoint_is_kept(copied_run, refused):
    shutil.rmtree(copied_run / "sft")
    command, partial = ["sft", "smoke", *CHECKPOINTS, "sft.batch_size=2", "--overwrite"], copied_run / "sft.partial"
    run_until(command, copied_run, "sft", 30)
    checkpoint = max(partial.glob("resume/step-*"), key=os.path.getmtime)
    files = [path for path in checkpoint.rglob("*") if path.is_file() and path.suffix != ".md"]
    files.append(partial / "resume" / "made_from.json")
    assert len(files) >= 4
    for path in files:
        whole = path.read_bytes()
        cut(path)
        assert f"{path} is cut short" in refused(*command, "--out", copied_run)
        path.write_bytes(whole)
    main([*command, "--out", str(copied_run)])
