"""Whole runs on an agent program, and the commands around them."""

import base64
import gzip
import json
import re
import signal
import subprocess
import sys
from contextlib import contextmanager

import agent_helpers
import httpx
import openai
import pytest
from agent_helpers import ADD, ask, write_rows
from helpers import load, ppo_log, summary
from killing import CHECKPOINTS, run_until

import spa_rl
from spa_rl.cli import main
from spa_rl.data.chat import ChatMessage, ChatRequest
from spa_rl.data.episode import Episode, Turn
from spa_rl.pipeline.run import Run
from spa_rl.rollout.conversations import Conversations
from spa_rl.rollout.serving import _as_in_training


def said(text, role="user"):
    return {"role": role, "content": [{"type": "text", "text": text}]}


@contextmanager
def serving(*arguments):
    command = [sys.executable, "-m", "spa_rl", "serve", *map(str, arguments), "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            yield next(found[1] for line in server.stderr if (found := re.search(r"OPENAI_BASE_URL=(\S+)", line)))
        finally:
            server.kill()


@pytest.fixture(scope="module")
def served(adder_run):
    with serving(adder_run) as url:
        yield url


def test_a_run_trains_the_estimator_and_the_policy_on_an_agents_calls_and_reports_them(adder_run):
    episodes = spa_rl.read_episodes(adder_run / "eval")
    assert all([len(row.turns) for row in one.rows] == [2, 1] for one in episodes)
    assert summary(adder_run, "experts")["left_out_same_wording"] == 3 * (6 + 4)
    assert (adder_run / "prm").is_dir() and ppo_log(adder_run)[-1]["mismatch"] < 1e-3
    packed = max(
        re.findall(r"[A-Za-z0-9+/=]{200,}", (adder_run / "report.html").read_text()),
        key=lambda text: text.startswith("H4sI"),
    )
    texts = json.loads(gzip.decompress(base64.b64decode(packed)))["texts"]
    assert "[user]\nGoodbye." in texts and any("A new row began, because the tools changed" in text for text in texts)
    assert json.dumps(ADD) in (adder_run / "merged" / "README.md").read_text()
    assert "agent_helpers" not in (adder_run / "merged" / "recipe.toml").read_text()


@pytest.mark.parametrize(
    "settings",
    [
        ["algorithm=gigpo", "ppo.staleness=1"],
        pytest.param(["algorithm=graphgpo"], marks=pytest.mark.slow),
        pytest.param(["algorithm=gspo"], marks=pytest.mark.slow),
        pytest.param(["algorithm=grpo", "rewards.credit=graph_value", "ppo.credit_weight=1"], marks=pytest.mark.slow),
    ],
)
def test_group_methods_train_on_an_agent(adder_run, tmp_path, settings):
    out = tmp_path / "run"
    main(
        [
            "ppo",
            str(adder_run / "recipe.toml"),
            "--from",
            str(adder_run),
            "--out",
            str(out),
            *settings,
            "ppo.temperature=1",
        ]
    )
    assert any(line.get("gradient_share") for line in ppo_log(out))


def test_check_agent_explains_the_rows(adder_run, capsys):
    main(["check-agent", str(adder_run / "recipe.toml"), "--model", str(adder_run), "--episodes", "2"])
    printed = capsys.readouterr().out
    assert "Row 2 began because the tools changed." in printed and "2 episodes made 6 calls, in 4 rows" in printed


def test_what_needs_a_replay_is_refused_before_any_work(adder_run, refused, tmp_path):
    assert "cannot be replayed" in refused("audit", adder_run)
    (tmp_path / "mine.py").write_text("def credit(episodes, context):\n    return context.continue_from([], 0)")
    command = ["run", adder_run / "recipe.toml", "--out", tmp_path / "run", f"rewards.credit={tmp_path}/mine.py:credit"]
    assert "cannot be replayed" in refused(*command) and not (tmp_path / "run" / "base").exists()


def test_the_agent_gets_the_replies_of_its_evaluation_from_the_server(adder_run, served):
    rows = [json.loads(line) for line in (adder_run.parent / "test.jsonl").read_text().splitlines()]
    answers = [agent_helpers.adder(row, served, "any")["answer"] for row in rows]
    assert answers == [episode.turns[1].reply for episode in spa_rl.read_episodes(adder_run / "eval")]


def test_a_stream_equals_the_plain_reply(served):
    client = openai.OpenAI(base_url=served, api_key="any")
    strict = {"type": "function", "function": ADD["function"] | {"strict": True}}
    for question in ("What is 2 plus 3?", "Goodbye."):
        tools = [strict] if "plus" in question else openai.omit
        plain = ask(client, question, tools=tools)
        with client.chat.completions.stream(
            model="any", messages=[{"role": "user", "content": question}], tools=tools
        ) as stream:
            stream.until_done()
            streamed = stream.current_completion_snapshot.choices[0].message
        calls = [
            [(call.function.name, call.function.arguments) for call in one.tool_calls or ()]
            for one in (plain, streamed)
        ]
        assert streamed.content == plain.content and calls[0] == calls[1] and bool(calls[0]) == ("plus" in question)

        tools = [{"type": "function", **ADD["function"]}] if "plus" in question else openai.omit
        whole = client.responses.create(model="any", input=question, tools=tools)
        with client.responses.stream(model="any", input=question, tools=tools) as stream:
            deltas = "".join(event.delta for event in stream if event.type.endswith(".delta"))
        assert deltas == (whole.output_text or whole.output[0].arguments) == (plain.content or calls[0][0][1])


def test_the_server_refuses_other_hosts_and_needs_a_key_beyond_loopback(served, adder_run, refused):
    body = {"messages": [{"role": "user", "content": "Hi."}]}
    assert httpx.post(f"{served}/chat/completions", json=body, headers={"Host": "example.org"}).status_code == 403
    assert httpx.post(f"{served}/chat/completions", content=json.dumps(body)).status_code == 400
    assert httpx.post(f"{served}/chat/completions", json={"messages": 5}).status_code == 400
    assert httpx.post(f"{served}/chat/completions", json=body | {"temperature": 1e-40}).status_code == 200
    assert "SPA_RL_SERVE_KEY" in refused("serve", adder_run, "--host", "0.0.0.0")


@pytest.mark.slow
def test_an_endpoint_plays_the_agent_as_a_teacher_whose_episodes_sft_reads(adder_run, served, tmp_path):
    recipe = str(adder_run / "recipe.toml")
    main(
        [
            "evaluate",
            served,
            recipe,
            "--model",
            "any",
            "--out",
            str(tmp_path / "taught"),
            "eval.split=train",
            "eval.tasks=20",
        ]
    )
    assert load(tmp_path / "taught" / "metrics.json")["n_episodes"] == 20
    settings = [f"sft.data={tmp_path / 'taught'}", "sft.min_reward=0", f"model.name={adder_run / 'merged'}"]
    main(["sft", recipe, "--out", str(tmp_path / "run"), *settings])
    assert [len(one.rows) for one in spa_rl.read_episodes(tmp_path / "run" / "experts")] == [2] * 20


def test_an_endpoint_plays_an_environment_with_tools(adder_run, served, tmp_path):
    (tmp_path / "desk.py").write_text(
        f"""class Desk:
    n_tasks, tools = 8, [{ADD}]
    def __init__(self, task): self.task = task
    def reset(self): return f"What is 3 plus {{self.task + 1}}?"
    def call(self, name, numbers): return sum(numbers.values())
    def step(self, reply): return "", 1.0, True
"""
    )
    settings = [f"tasks.environment={tmp_path}/desk.py:Desk", "tasks.test_tasks=3", "eval.tasks=3"]
    main(["evaluate", served, "smoke", "--model", "any", "--out", str(tmp_path / "scores"), *settings])
    for episode in spa_rl.read_episodes(tmp_path / "scores"):
        assert episode.turns[1].tool_results and episode.turns[1].reply.isdigit()


@pytest.mark.parametrize("n_kept", [None, 0, 2])
def test_the_server_shows_an_environments_model_the_prompts_of_its_training(renderer, n_kept):
    recipe = spa_rl.load_recipe("smoke", {"rollout.history_turns": n_kept})
    turns = [Turn(observation=f"Page {number}", reply=f"Reply {number}") for number in range(5)]
    trained = renderer.tokenize(Episode(task=0, turns=turns), n_kept).rows[-1]
    said = [ChatMessage(**dict(message)) for message in renderer.prompt.preamble]
    for turn in turns:
        said += [ChatMessage(role="user", content=turn.observation), ChatMessage(role="assistant", content=turn.reply)]
    for messages in (said[:-1], said[3:-1]):
        prompted = Conversations(renderer).prompt_for(_as_in_training(ChatRequest(messages=messages), renderer, recipe))
        assert prompted.prompt_ids == trained.token_ids[: trained.reply_spans[-1].start]


@pytest.mark.parametrize(
    ("row", "n_left_out"),
    [
        (lambda number, split: {"id": f"{split}-{number}", "city": f"Town {number}"}, 5),
        (lambda number, split: {"question": f"How far is town {number} from here?", "hint": split}, 5),
        (lambda number, split: {"question": "Repair this repository.", "commit": f"{split}{number}"}, 0),
        (lambda number, split: {"id": number}, 5),
        (lambda number, split: {"question": "" if number == 9 else f"Where is town {number}?", "from": split}, 5),
        (lambda number, split: {"Goal": f"Visit town {number % 20} today.", "seed": f"{split}{number}"}, 10),
        (lambda number, split: {"brief": f"Go and see town {number} today.", "instance_id": f"{split}{number}"}, 5),
        (lambda number, split: {"messages": [said(f"Where is town {number}?"), said(split, "assistant")]}, 5),
    ],
)
def test_rows_of_any_columns_keep_test_tasks_out_of_training(tmp_path, row, n_left_out):
    files = {
        f"tasks.{split}": write_rows(tmp_path / f"{split}.jsonl", [row(number, split) for number in range(count)])
        for split, count in (("train", 40), ("test", 5))
    }
    splits = Run(
        spa_rl.load_recipe("smoke", files | {"agent.command": "true", "tasks.dev_tasks": 4}), tmp_path
    ).source.splits
    assert len({*splits.dev, *splits.train} & {*range(5, 10), *range(25, 30)}) == 10 - n_left_out


def test_an_edit_to_the_agents_script_outdates_its_results(tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [{"task": 1}])
    recipe = spa_rl.load_recipe(
        "smoke", {"tasks.train": rows, "tasks.test": rows, "agent.command": f"cd {tmp_path} && sh a.sh"}
    )
    (tmp_path / "a.sh").write_text('python "$(dirname "$0")/a.py"')
    seen = []
    for script, helper in (("import b", "x = 1"), ("import b", "x = 2"), ("import b; print()", "x = 2")):
        (tmp_path / "a.py").write_text(script)
        (tmp_path / "b.py").write_text(helper)
        seen.append(str(Run(recipe, tmp_path).source.measured_on))
    assert len(set(seen)) == 3


@pytest.mark.slow
def test_a_killed_run_resumes_and_trains_each_group_once(adder_run, tmp_path):
    command = ["ppo", str(adder_run / "recipe.toml"), "--from", str(adder_run), "algorithm=grpo", *CHECKPOINTS]
    command += ["ppo.live_rounds=4", "ppo.dev_every=1"]
    assert run_until(command, tmp_path / "run", "ppo", 120)[0] == -signal.SIGKILL
    assert list(tmp_path.glob("run/ppo.partial/resume/step-*"))
    main([*command, "--out", str(tmp_path / "run")])
    assert [line["round"] for line in ppo_log(tmp_path / "run")] == [0, 1, 2, 3, 4]
    assert len(spa_rl.read_episodes(tmp_path / "run" / "ppo")) == 4 * 8


def test_an_agent_that_always_crashes_stops_the_run_unless_that_has_a_stated_score(adder_run, refused, tmp_path):
    source = (
        "import agent_helpers\ndef run(task, *where):\n    return agent_helpers.adder(task, *where) and task['answer']"
    )
    (tmp_path / "mine.py").write_text(source)
    command = ["evaluate", adder_run, adder_run / "recipe.toml", f"agent.function={tmp_path}/mine.py:run"]
    command += ["--out", tmp_path / "scores"]
    message = refused(*command)
    assert "crashed in every episode" in message and "KeyError: 'answer'" in message
    main([*map(str, command), "agent.crash_reward=0"])
    assert load(tmp_path / "scores" / "metrics.json")["agent_crashes"] == 6
