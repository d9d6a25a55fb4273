"""The report's content, and evaluation on an endpoint. `backends/test_report_in_browser.py` opens it."""

import base64
import json
import random
import re
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from edited_runs import copy_of, played, report_of, set_log, viewer_data
from helpers import load

from spa_rl.cli import main
from spa_rl.data.episode import read_episodes
from spa_rl.data.stage_records import stage_folders, write_places
from spa_rl.envs.webshop.dialogue import instruction_on
from spa_rl.eval.compare import compare
from spa_rl.eval.tables import verdict
from spa_rl.report.findings import find_common
from spa_rl.report.guards import describe_guards


def test_the_report_has_the_verdict_the_curves_the_causes_and_every_episode(shopper):
    page = (shopper.folder / "report.html").read_text(encoding="utf-8")
    assert verdict(load(shopper.folder / "comparison.json")) in page
    for expected in (
        "Oracle",
        "Rule script",
        'alt="Score during SPA-RL"',
        "calibration",
        load(shopper.folder / "eval/metrics.json")["shop"],
    ):
        assert expected in page
    baseline = read_episodes(shopper.folder / "eval_baseline")
    n_missing = sum("missing option" in episode.shortfalls for episode in baseline)
    assert n_missing and re.search(rf"missing option</td>\s*<td[^>]*><a [^>]*>{n_missing} of 8", page)
    assert all(bool(one.shortfalls) == (one.outcome < 1) for one in baseline if one.ending == "finished")
    data = viewer_data(page)
    for entry, episode in zip(data["test"], baseline, strict=True):
        assert [data["texts"][turn[1]] for turn in entry["sides"][0]["turns"]] == [turn.reply for turn in episode.turns]
        assert all(turn[3] is not None for side in entry["sides"] for turn in side["turns"])
    assert {entry["round"] for entry in data["training"]} == {3}
    assert all(None not in turn[-2:] for entry in data["training"] for turn in entry["sides"][0]["turns"])


def test_a_run_in_progress_has_a_report_and_several_runs_share_one(shopper, tmp_path, refused):
    run = shutil.copytree(shopper.folder, tmp_path / "run", ignore=shutil.ignore_patterns("eval", "merged", "credit"))
    (run / "ppo").rename(run / "ppo.partial")
    (run / "ppo.partial" / "stage.json").unlink()
    with (run / "ppo.partial" / "log.jsonl").open("a") as log:
        log.write('{"round": 9, "outc')
    main(["report", str(run), str(shopper.folder), "--out", str(tmp_path / "both.html")])
    page = (tmp_path / "both.html").read_text(encoding="utf-8")
    assert "No verdict yet" in page and "interrupted: ppo" in page and page.count('alt="Score during SPA-RL"') == 2
    assert "is not a run's folder" in refused("report", tmp_path)


def test_stages_that_lie_outside_the_run_give_the_same_report_after_a_move(shopper, tmp_path):
    run = shutil.copytree(shopper.folder, tmp_path / "before" / "run")
    set_log(run / "ppo", [{"round": 1, "kl": 0.5}])
    expected = report_of(run)
    places = {name: run.parent / "other" / name for name in ("sft", "ppo", "audit", "credit", "reference")}
    places |= {"eval_baseline": run.parent / "first", "eval": run.parent / "second"}
    for name, place in places.items():
        shutil.move(run / name, place)
    write_places(run, places)
    run = run.parent.rename(tmp_path / "after") / "run"
    assert report_of(run) == expected
    (run / "next.partial").mkdir()
    assert stage_folders(run)["next"] == run / "next"


def charts_in(page):
    found = re.findall(r'alt="(.*?)" src="data:image/svg.xml;base64,(.*?)"', page)
    return {title: base64.b64decode(picture).decode() for title, picture in found}


def test_each_figure_of_the_log_is_drawn_if_it_is_there_and_stored_rounds_stand_apart(shopper, tmp_path):
    run = copy_of(shopper.folder, tmp_path, ["eval_baseline"])
    old = [{"round": n, "source": "stored" if n < 3 else "live", "kl": n % 3, "outcome": n / 5} for n in range(1, 6)]
    set_log(run / "ppo", old)
    drawn = charts_in(report_of(run))
    assert (
        list(drawn) == ["Score during SPA-RL", "KL per token"]
        and ">100<" in drawn["Score during SPA-RL"]
        and ">stored<" in drawn["KL per token"]
    )
    curves = re.findall(r'<path d="([^"]*)" clip-path[^>]*fill: none; stroke: #1f77b4', drawn["KL per token"])
    assert [curve.count("L") + 1 for curve in curves] == [2, 3]

    times = ("sampling", "environment", "training", "waiting")
    keys = (
        "entropy grad_norm learning_rate reply_tokens seconds tokens_per_second gpu_utilization clipped_share".split()
    )
    set_log(run / "ppo", [{"round": 1} | dict.fromkeys([*keys, *(f"seconds_{part}" for part in times)], 0.5)])
    drawn = charts_in(report_of(run))
    assert len(drawn) == len(keys) + 1 and all(f">{part}<" in drawn["Where the time goes"] for part in times)


def test_every_guard_is_told_with_its_round_and_figures():
    first = {"round": 1, "source": "live", "sampled": 10, "replies": 50, "endings": {"finished": 9, "max_turns": 1}}
    expected = {
        "kl": "0.75 a token, over the limit of 0.5",
        "mismatch": "0.2, over the limit of 0.1",
        "no_gradient": "3 rounds",
        "reward_gamed": "reward was 150.0, and the score 25.0",
        "turn_limit": "60% of episodes ran out of turns, against 10%",
        "shortest": "3.0 turns on average, against 5.0",
    }
    figures = {"kl": 0.75, "mismatch": 0.2, "training_return": 1.5, "outcome": 0.25, "endings": {"max_turns": 6}}
    told = dict(
        describe_guards([first, first | figures | {"round": 7, "replies": 30, "guards": expected}], {"kl": 0.5})
    )
    assert all(told[name].startswith("Round 7: ") and text in told[name] for name, text in expected.items())


def test_words_that_go_with_failure_are_found_and_those_that_merely_come_with_them_are_not():
    def episode(task):
        if task < 60:
            return played(task, 0, "a long division" + " remainder" * (task < 45))
        return played(task, 0, "a root") if task < 85 else played(task, int(task >= 90), "a sum")

    first, second = find_common([episode(task) for task in range(200)])
    assert (first.words, len(first.failing_tasks), first.n_failing) == (["division", "long"], 60, 90)
    assert (second.words, len(second.failing_tasks), second.n_failing, second.n_solved) == (["root"], 25, 30, 110)


def test_a_sure_but_small_difference_makes_no_finding():
    solved = [played(task, 1, "long" if task % 10 < 4 else "") for task in range(1000)]
    assert not find_common(solved + [played(-task, 0, "long" if task % 10 < 6 else "") for task in range(1, 1001)])


def test_chance_and_the_rollouts_of_a_few_tasks_make_no_finding():
    rng = random.Random(0)
    words = [f"word{number}" for number in range(60)]
    for _ in range(30):
        assert not find_common([played(task, rng.randrange(2), " ".join(rng.sample(words, 20))) for task in range(40)])
    assert not find_common([played(task, task % 2, ["hard", "easy"][task % 2]) for task in range(4) for _ in range(50)])


KEY = "a-secret-for-this-test"


@pytest.fixture
def chat_server(monkeypatch):
    """It plays the rule baseline, and fails as it is told to."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            server.asked.append(body)
            status = server.failures.pop(0) if server.failures else 200
            if self.headers["Authorization"] != f"Bearer {KEY}" or self.path != "/v1/chat/completions":
                status = 401
            page = body["messages"][-1]["content"]
            listed = re.search(r"Next > \[SEP\] (\w+)", page)
            action = (
                f"search[{words}]"
                if (words := instruction_on(page))
                else f"click[{listed[1] if listed else 'Buy Now'}]"
            )
            answer = {"choices": [{"message": {"content": f"**Action:** {action}"}, "finish_reason": "stop"}]}
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Retry-After-Ms", "10")
            self.end_headers()
            self.wfile.write(json.dumps(answer if status == 200 else {"error": self.headers["Authorization"]}).encode())

        def log_message(self, *_):
            pass

    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked, server.failures = [], []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_an_endpoints_model_is_evaluated_like_ours_and_the_key_is_never_written(
    shopper, chat_server, tmp_path, refused
):
    run = shutil.copytree(shopper.folder, tmp_path / "run")
    command = ["evaluate", f"http://127.0.0.1:{chat_server.server_port}/v1", shopper.recipe, "--model", "a/b"]
    command += ["--out", str(run / "prompted"), "prompt.rules=", "rollout.batch_size=1", "eval.timed_episodes=0"]
    chat_server.failures = [429, 503, *[200] * 6, 400]
    message = refused(*command)
    assert "status 400" in message and KEY not in message
    main(command)
    assert len(chat_server.asked) == 8 * 3 + 3  # The two episodes that had ended were kept.
    assert [said["role"] for said in chat_server.asked[-1]["messages"]] == ["user", "assistant"] * 3 + ["user"]
    result = compare(run / "reference" / "rule", run / "prompted")
    assert result["delta"] == 0 and result["b"]["avg_reward"] > 0 and result["b"]["model"] == "a/b"
    assert not any(KEY.encode() in path.read_bytes() for path in run.rglob("*") if path.is_file())


def test_a_test_episodes_reward_is_the_one_that_training_would_give(shopper):
    shown = viewer_data((shopper.folder / "report.html").read_text(encoding="utf-8"))["test"]
    rewards = [turn[7] for entry in shown for turn in entry["sides"][1]["turns"]]
    turns = [turn for episode in read_episodes(shopper.folder / "credit" / "eval") for turn in episode.turns]
    assert rewards == [round(100 * turn.reward, 1) for turn in turns] != [100 * turn.env_reward for turn in turns]
