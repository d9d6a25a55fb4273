"""How long 256 replies take when each reward takes a second. A tiny random model samples the replies."""

import json
import tempfile
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

REPLIES = 256


@contextmanager
def judge_server(answer):
    """Serve chat completions on loopback. `answer(request)` gives the reply's text, or an HTTP status."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            given = answer(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(given if isinstance(given, int) else 200)
            self.send_header("Content-Type", "application/json")
            self.send_header("Retry-After-Ms", "10")
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [{"message": {"content": given}}]}).encode())

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 1024

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1"
        finally:
            server.shutdown()


def slow_reward(reply):
    time.sleep(1)
    return 0.5


def slow_verdict(request):
    return json.dumps({"verdicts": [{"id": 1, "reason": "", "score": slow_reward("")}]})


def seconds_of(folder, settings):
    from spa_rl.config.loading import load_recipe
    from spa_rl.pipeline.rendering import rollouts_of
    from spa_rl.pipeline.run import Run
    from spa_rl.rollout.worker import new_episodes

    files = {"tasks.train": str(folder / "train.jsonl"), "tasks.test": str(folder / "test.jsonl")}
    model = {"model.name": str(folder / "model"), "model.max_context": 256, "rollout.max_reply_tokens": 4}
    run = Run(load_recipe("smoke", files | model | settings), folder)
    with rollouts_of(run, folder / "model").workers(folder) as workers:
        started = time.monotonic()
        episodes = workers.play(new_episodes(range(REPLIES), 1.0), seed=0)
        seconds = time.monotonic() - started
    assert [episode.outcome for episode in episodes] == [0.5] * REPLIES
    return seconds


def main():
    from uneven_steps import save_tiny_model

    with tempfile.TemporaryDirectory() as scratch, judge_server(slow_verdict) as url:
        folder = Path(scratch)
        save_tiny_model(folder / "model")
        for name in ("train", "test"):
            rows = [json.dumps({"prompt": f"{name} {number}", "answer": "1"}) for number in range(REPLIES)]
            (folder / f"{name}.jsonl").write_text("\n".join(rows))
        judge = {"judge.url": url, "judge.model": "any", "judge.rubric": "Any."}
        own = {"tasks.rewards": f"*={__file__}:slow_reward", "tasks.reward_concurrency": 32}
        print(f"The built-in judge, at its default of 32 calls at once: {seconds_of(folder, judge):.1f} s")
        print(f"A function of your own, with tasks.reward_concurrency=32: {seconds_of(folder, own):.1f} s")


if __name__ == "__main__":
    main()
