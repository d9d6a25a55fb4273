"""What servers ordinarily do neither stops an evaluation nor changes its score."""

import json
import socket
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from helpers import load

from spa_rl.cli import main
from spa_rl.data.episode import read_episodes

ECHO = """
class Echo:
    n_tasks = 9

    def __init__(self, task):
        self.task, self.turns = task, 0

    def reset(self):
        return f"Task {self.task}"

    def step(self, reply):
        self.turns += 1
        return "Again", 0.5 * (reply == "yes"), self.turns == 2
"""


def reply(content, finish_reason="stop"):
    return 200, {"choices": [{"message": {"content": content}, "finish_reason": finish_reason}]}, {}


def refusal(message, status=400):
    return status, {"error": {"message": message}}, {}


@pytest.fixture
def evaluated(tmp_path):
    """Takes the server's first answers. After those it says yes."""
    (tmp_path / "echo.py").write_text(ECHO)
    answers, asked = [], []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            sent = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            asked.append((self.path, time.monotonic(), sent))
            status, body, headers = answers.pop(0) if answers else reply("yes")
            self.send_response(status)
            for name, value in (headers | {"Content-Type": "application/json"}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def log_message(self, *_):
            pass

    def evaluate(*first, query=""):
        answers.extend(first)
        settings = [f"tasks.environment={tmp_path / 'echo.py'}:Echo", "tasks.test_tasks=2", "eval.tasks=2"]
        url = f"http://127.0.0.1:{server.server_port}/v1{query}"
        main(
            ["evaluate", url, "smoke", *settings, "rollout.batch_size=1", "--model", "m", "--out", str(tmp_path / "o")]
        )
        return load(tmp_path / "o" / "metrics.json"), asked

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield evaluate
        server.shutdown()


@pytest.mark.parametrize(
    "first",
    [
        reply("y", "abort"),
        reply(None, "content_filter"),
        refusal("Provider returned error", 200),
        refusal("content_filter"),
        reply(None, "error"),
        (408, {}, {}),
        reply([{"type": "text", "text": "y"}, {"type": "text", "text": "es"}]),
    ],
)
def test_the_score_is_the_models_own(evaluated, first):
    metrics, _ = evaluated(first)
    assert (metrics["avg_reward"], metrics["n_tasks"], metrics["avg_generated_tokens"]) == (1, 2, None)
    assert metrics["avg_task_duration_sec"] > 0


def test_retry_after_is_obeyed_and_the_query_is_kept(evaluated):
    _, asked = evaluated((429, {}, {"Retry-After": "1"}), query="?api-version=7")
    assert asked[1][1] - asked[0][1] >= 1 and {path for path, *_ in asked} == {"/v1/chat/completions?api-version=7"}


def test_a_parameter_that_the_server_refuses_is_not_sent_again(evaluated):
    metrics, asked = evaluated(refusal("Use 'max_completion_tokens' instead."), refusal('Unknown name "seed": no.'))
    assert metrics["avg_reward"] == 1
    assert asked[-1][2].keys() == {"model", "messages", "temperature", "max_completion_tokens"}


def test_half_an_emoji_does_not_stop_the_evaluation(evaluated):
    assert evaluated(reply("a\ud83d", "length"))[0]["avg_reward"] == 0.75


@pytest.mark.parametrize(
    "too_long",
    [
        refusal("This model's maximum context length is 8 tokens."),
        refusal("This model's maximum context length is 8 tokens.", 200),
        refusal("`inputs` tokens + `max_new_tokens` must be <= 8.", 422),
        refusal("The input token count (9) exceeds the maximum number of tokens allowed (8)."),
    ],
)
def test_an_episode_that_fills_the_context_ends_with_what_it_has_earned(evaluated, tmp_path, too_long):
    evaluated(reply("yes"), too_long)
    assert [(one.ending, one.outcome) for one in read_episodes(tmp_path / "o")] == [
        ("context_full", 0.5),
        ("finished", 1),
    ]


@pytest.mark.slow
def test_a_stopped_evaluation_does_not_wait_for_a_reply(tmp_path):
    (tmp_path / "echo.py").write_text(ECHO)
    settings = [f"tasks.environment={tmp_path / 'echo.py'}:Echo", "tasks.test_tasks=2", "eval.tasks=2"]
    with socket.create_server(("127.0.0.1", 0)) as silent:
        silent.settimeout(300)
        command = ["evaluate", f"http://127.0.0.1:{silent.getsockname()[1]}/v1", "smoke", *settings, "--model", "m"]
        process = subprocess.Popen([sys.executable, "-m", "spa_rl", *command, "--out", tmp_path / "o"])
        try:
            with silent.accept()[0]:
                process.terminate()
                assert process.wait(120) == 130
        finally:
            process.kill()


def test_another_address_does_not_get_the_score_of_the_first(evaluated, capsys):
    evaluated()
    with pytest.raises(SystemExit):
        evaluated(query="/other")
    assert "differs in the endpoint's address" in capsys.readouterr().err
