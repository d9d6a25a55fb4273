"""The commands of `docs/after-a-run.md`, run in order as they stand, and what each must leave behind."""

import csv
import io
import re
import shlex
import shutil
from contextlib import chdir, redirect_stderr, redirect_stdout
from pathlib import Path
from types import SimpleNamespace

import pytest
from helpers import load, ppo_log, replies, summary

import spa_rl
from spa_rl.cli import main

PAGE = Path(__file__).parents[2] / "docs" / "after-a-run.md"


def code_blocks(path, language):
    return re.findall(rf"```{language}\n(.*?)```", path.read_text(encoding="utf-8"), re.DOTALL)


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def page(smoke_run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("page")
    shutil.copytree(smoke_run[0], folder / "runs" / "smoke")
    printed = {}
    with chdir(folder):
        for command in "".join(code_blocks(PAGE, "bash")).splitlines():
            with redirect_stdout(io.StringIO()) as said, redirect_stderr(said):
                main(shlex.split(command)[1:])
            if not printed:
                parent = contents(folder / "runs" / "smoke")
            printed[command] = said.getvalue()

    def said_by(ending):
        (text,) = (text for command, text in printed.items() if command.endswith(ending))
        return text

    return SimpleNamespace(folder=folder, runs=folder / "runs", said_by=said_by, parent=parent)


def test_no_command_changes_a_file_of_the_finished_run(page):
    assert contents(page.runs / "smoke") == page.parent


def test_an_evaluation_has_pass_at_k_and_says_how_it_was_made(page):
    metrics = load(page.folder / "scores" / "final" / "metrics.json")
    assert "4" in metrics["pass_at"] and (metrics["model"], metrics["split"]) == ("runs/smoke", "test")
    asked = {"rollouts": 4, "temperature": 0.6, "top_p": 0.95, "top_k": 20, "seed": 1}
    assert metrics["sampling"].items() >= asked.items()
    assert {path.name for path in (page.folder / "scores").iterdir()} == {"final", "sft", "last-on-dev"}
    assert [one.task for one in spa_rl.read_episodes(page.folder / "scores" / "last-on-dev")] == list(range(500, 508))


def test_a_branch_runs_only_ppo_and_what_follows(page):
    own = {path.parent.name for path in (page.runs / "slower").glob("*/stage.json")}
    assert own == {"ppo", "merged", "eval", "credit"}
    assert load(page.runs / "slower" / "comparison.json")["n_tasks"] == 8


def test_the_dry_run_foretold_that(page):
    plan = page.said_by("--dry-run")
    assert re.findall(r"^  (\w+) +runs", plan, re.MULTILINE) == ["ppo", "merged", "eval", "credit"]
    assert "kept, from runs/smoke/prm" in plan and "16 offline and 16 online episodes, 8 updates" in plan
    assert "ppo.learning_rate=0.0003" in plan


def test_rl_starts_from_a_model_with_no_sft(page):
    own = {path.parent.name for path in (page.runs / "again").glob("*/stage.json")}
    assert own == {"eval_baseline", "ppo", "merged", "eval", "reference"}
    start = spa_rl.read_episodes(page.runs / "again" / "eval_baseline")
    assert replies(start) == replies(spa_rl.read_episodes(page.runs / "smoke" / "eval"))


def test_training_on_keeps_the_earlier_rounds_and_scores(page):
    run = page.runs / "slower"
    assert "Continuing from step 4" in page.said_by("ppo.live_rounds=4")
    assert [line["round"] for line in ppo_log(run)] == list(range(7))
    assert summary(run, "ppo")["live_rounds"] == 4 and list(run.glob("earlier/*/eval/metrics.json"))


@pytest.mark.slow
def test_two_rounds_and_two_more_are_four(copied_run, tmp_path):
    constant = ["ppo.schedule=constant_with_warmup", "ppo.warmup_steps=1"]
    for name, totals in {"twice": (2, 4), "once": (4,)}.items():
        for total in totals:
            places = ["--from", str(copied_run), "--out", str(tmp_path / name)]
            main(["ppo", "smoke", *places, *constant, f"ppo.live_rounds={total}"])
    twice, once, shorter = (
        (run / "ppo" / "last" / "adapter_model.safetensors").read_bytes()
        for run in (tmp_path / "twice", tmp_path / "once", copied_run)
    )
    assert twice == once != shorter


def test_each_round_logs_what_debugging_needs(page):
    last = ppo_log(page.runs / "smoke")[-1]
    assert all(last[key] > 0 for key in ("entropy", "grad_norm", "learning_rate", "reply_tokens", "seconds"))
    assert 0 <= last["clipped_share"] <= 1
    parts = sum(seconds for key, seconds in last.items() if key.startswith("seconds_"))
    assert parts == pytest.approx(last["seconds"], abs=0.01)


def test_test_episodes_carry_rewards_and_credit(page):
    for episode in spa_rl.read_episodes(page.runs / "smoke" / "eval"):
        assert sum(episode.step_rewards) == episode.outcome
    turns = [
        turn for episode in spa_rl.read_episodes(page.runs / "smoke" / "credit" / "eval") for turn in episode.turns
    ]
    assert all(turn.reward is not None for turn in turns) and len({turn.credit for turn in turns}) > 2


def test_the_tables_agree_with_the_runs_own_comparison(page):
    delta = load(page.runs / "smoke" / "comparison.json")["delta"]
    with (page.folder / "table.csv").open() as lines:
        scores = {row["name"]: row for row in csv.DictReader(lines) if row["metric"] == "avg_reward"}
    assert list(scores) == ["SFT", "SPA", "SPA, slower"] and float(scores["SPA"]["change"]) == delta
    assert re.search(rf"\| SPA \| [\d.]+ \| \{100 * delta:+.1f} \|", (page.folder / "table.md").read_text())
    assert "SPA, slower & " in (page.folder / "table.tex").read_text()
    assert (page.folder / "gains.pdf").read_bytes().startswith(b"%PDF")
    assert r"pass@4" in page.said_by("--latex")


def test_compare_names_what_differs_beside_the_model(page, capsys):
    main(["compare", str(page.runs / "smoke" / "eval"), str(page.folder / "scores" / "final")])
    said = " ".join("".join(capsys.readouterr()).split())
    assert "one has temperature 0, and the other 0.6" in said and "one has rollouts 1, and the other 4" in said


def test_an_evaluation_is_never_replaced(page, refused):
    with chdir(page.folder):
        arguments = ["evaluate", "runs/smoke/ppo/last", "smoke", "--out", "scores/last-on-dev"]
        before = contents(Path("scores"))
        main([*arguments, "eval.split=dev"])
        assert "differs in eval.split" in refused(*arguments)
        assert "differs in the model" in refused("evaluate", "runs/smoke/sft", *arguments[2:], "eval.split=dev")
        assert "already exists" in refused("evaluate", "runs/smoke", "smoke", "--out", "scores")
        assert contents(Path("scores")) == before


def test_runs_that_move_together_still_open(page, tmp_path, refused):
    moved = shutil.copytree(page.runs, tmp_path / "moved")
    assert spa_rl.train(moved / "slower" / "recipe.toml", moved / "slower")["n_tasks"] == 8
    base = load(moved / "slower" / "ppo" / "adapter_config.json")["base_model_name_or_path"]
    assert (moved / "slower" / "ppo" / base).resolve() == moved / "smoke" / "sft_merged"
    (moved / "smoke").rename(moved / "renamed")
    assert "give its new folder with --from" in refused(
        "run", moved / "slower" / "recipe.toml", "--out", moved / "slower"
    )
    assert spa_rl.train(moved / "slower" / "recipe.toml", moved / "slower", parent=moved / "renamed")["n_tasks"] == 8


def test_the_model_cards_programs_play_as_the_evaluation_did(page, tmp_path, monkeypatch, capsys):
    shutil.copytree(page.runs / "smoke" / "merged", tmp_path / "MODEL")
    monkeypatch.chdir(tmp_path)
    with_spa_rl, alone = code_blocks(Path("MODEL/README.md"), "python")
    exec(with_spa_rl)
    assert "[SEP]" in capsys.readouterr().out
    first = spa_rl.read_episodes(page.runs / "smoke" / "eval")[0].turns[0]
    exec(alone, {"input": lambda prompt: first.observation})
    assert capsys.readouterr().out.strip() == first.reply.strip()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["ppo.learning_rate=0.5"], "pass --overwrite to redo ppo, merged, eval, credit"),
        (["ppo.live_rounds=1"], "this has changed since: ppo.live_rounds"),
        (["eval.tasks=501"], "its split has 500 tasks"),
        (["--redo", "nothing"], "no stage nothing to redo"),
        (["--from", "absent"], "is not a run's folder"),
    ],
)
def test_a_dry_run_refuses_what_the_run_would(copied_run, refused, arguments, message):
    before = contents(copied_run)
    assert message in refused("run", "smoke", "--out", copied_run, "--dry-run", *arguments)
    assert contents(copied_run) == before


def test_a_branch_from_a_stage_is_refused_and_not_trained_from_nothing(smoke_run, tmp_path, refused):
    assert "Name the run" in refused("run", "smoke", "--from", smoke_run[0] / "merged", "--out", tmp_path)


def test_a_dry_run_warns_of_rewards_that_pay_for_idling(tmp_path, capsys):
    main(["run", "smoke", "--out", str(tmp_path / "new"), "--dry-run", "rewards.grounding_baseline=0"])
    assert "learn to idle" in capsys.readouterr().err and not (tmp_path / "new").exists()
