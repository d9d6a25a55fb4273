"""A 0 is always the agent's own, a 1 is always earned, and a result has only the name that it deserves."""

import json
from pathlib import Path

import pytest
from helpers import make_worker, play

from spa_rl.cli import main
from spa_rl.config.recipe import Recipe
from spa_rl.data.tokenizing import tokenize_fitting
from spa_rl.envs.alfworld.rules import read_rules
from spa_rl.eval.metrics import compute_metrics
from spa_rl.pipeline.run import Run
from spa_rl.runtime.errors import UserError

PASSAGE = "First we note that the two triangles are similar, and so the sides are in the same ratio as before."


def write(path, rows):
    path.write_text("\n".join(map(json.dumps, rows)))
    return str(path)


def test_restating_the_question_earns_nothing_and_working_it_out_earns_one(tmp_path, capsys):
    cases = [
        (
            "Compute 17*23",
            "391",
            [r"17 \times 23", r"23 \cdot 17", "17(23)", "17*23+0", "x = 17*23"],
            ["391", "17*23=391"],
        ),
        ("What is 1,200 divided by 8?", "150", [r"\frac{1200}{8}"], ["150"]),
        (r"Find $\sqrt{144}$.", "12", [r"\sqrt{144}"], ["12"]),
        ("What is the number?", "5", ["x+1=5", "2x=5"], ["x=5", "f(2)=5", "a_{n+1}=5"]),
        ("If x = 2 and y = 3, find x + y.", "5", ["2+3"], ["x+y=5"]),
        (r"Simplify $\frac{6}{8}$.", r"\frac{3}{4}", [r"\frac68", "6/8"], ["3/4", "0.75"]),
        ("Expand (x+1)^2.", "x^2+2x+1", ["(x+1)^2"], ["1+2x+x^2"]),
        ("Write 3/4 as a decimal.", "0.75", ["3/4"], ["0.75"]),
        ("A coin shows heads with chance 1/2. What is the chance of tails?", "0.5", [], [r"\frac12"]),
        ("How many subsets has a set of 10?", "1024", [], ["2^{10}"]),
    ]
    rows = [(q, truth, one, one in right) for q, truth, wrong, right in cases for one in wrong + right]
    tasks = write(tmp_path / "tasks.jsonl", [{"question": row[0], "answer": row[1]} for row in rows])
    main(["grade", tasks, write(tmp_path / "replies.jsonl", [{"reply": rf"\boxed{{{row[2]}}}"} for row in rows])])
    rewards = map(float, capsys.readouterr().out.split())
    assert [row for row, reward in zip(rows, rewards, strict=True) if reward != row[3]] == []


def test_grade_never_pays_a_reply_whose_thinking_was_cut_off(tmp_path, capsys, refused):
    tasks = write(tmp_path / "tasks.jsonl", [{"question": "Six?", "answer": "6"}] * 2)
    replies = write(tmp_path / "replies.jsonl", [{"reply": r"Hm.</think>\boxed{6}"}, {"reply": r"Maybe \boxed{6}, or"}])
    assert "prompt.thinking=true" in refused("grade", tasks, replies)
    main(["grade", tasks, replies, "prompt.thinking=true"])
    assert capsys.readouterr().out.split() == ["1.0", "0.0"]


def test_a_prompt_longer_than_the_context_is_counted_apart(model, renderer, tasks):
    episodes = play(make_worker(model, renderer, tasks, max_context=8))
    assert all("model.max_context" in episode.error for episode in episodes)
    assert [compute_metrics(episodes)[key] for key in ("avg_reward", "n_harness_errors")] == [None, 4]


def test_a_truth_that_is_a_paragraph_is_counted_apart_and_many_are_refused(model, renderer, tmp_path):
    def source(n_passages):
        rows = [{"question": f"What is number {n}?", "answer": PASSAGE if n < n_passages else "1"} for n in range(40)]
        files = {
            "tasks.test": write(tmp_path / "a.jsonl", rows[:4]),
            "tasks.train": write(tmp_path / "b.jsonl", rows[4:]),
        }
        return Run(Recipe().changed(files), tmp_path).source

    episodes = play(make_worker(model, renderer, source(1).tasks))
    assert [episode.outcome for episode in episodes] == [None, 0, 0, 0] and "is a passage" in episodes[0].error
    with pytest.raises(UserError, match="20 of 40 tasks cannot be graded"):
        _ = source(20).tasks


def test_training_refuses_to_lose_many_of_its_episodes_to_their_length(renderer, experts):
    lengths = sorted(renderer.tokenize(episode).n_tokens for episode in experts[:50])
    with pytest.raises(UserError, match="skip_bad_records=true"):
        tokenize_fitting(experts[:50], renderer, lengths[10])
    assert 10 < len(tokenize_fitting(experts[:50], renderer, lengths[10], skip_bad=True)) < 45


def test_a_result_names_a_protocol_only_if_the_shop_and_the_turns_are_that_protocols(shop_folder, real_shop_folders):
    def label(folder, **more):
        recipe = Recipe().changed({"shop.path": str(folder), "shop.protocol": "1k"} | more)
        return Run(recipe, Path()).source.result_labels["protocol"]

    assert label(real_shop_folders["synthetic"]) == "1k"
    assert label(real_shop_folders["synthetic"], **{"rollout.max_turns": 10}) == label(shop_folder) == "custom"
    assert label(real_shop_folders["human"], **{"shop.protocol": "original"}) == "custom"


def test_alfworld_games_with_unknown_rules_are_refused():
    with pytest.raises(ValueError, match="no release of ALFWorld"):
        read_rules("(define (domain other))", 'action PutObject { template :: "move {o} to {r}"')
