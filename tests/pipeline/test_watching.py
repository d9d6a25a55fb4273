"""Watching a run: its console lines, `spa-rl status`, and what it keeps on disk on the way."""

import json
import shutil
import signal
import subprocess
import sys
import time

import pytest
from edited_runs import viewer_data
from helpers import load

from spa_rl.cli import main
from spa_rl.data.episode import read_episodes
from spa_rl.pipeline import execution
from spa_rl.report.status import describe_status, read_status
from spa_rl.runtime import progress
from spa_rl.runtime.log import read_log
from spa_rl.trainers.rl.guards import Guards


def test_the_time_left_is_known_after_one_slow_step_and_follows_the_recent_pace(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(progress.time, "monotonic", lambda: clock[0])
    work = progress.Progress("rounds", total=20, done=10)
    assert work.seconds_left is None
    clock[0] = 600
    work.reach(11)
    assert work.time_left == "1 h 30 min left"
    for done in (12, 13, 14):
        clock[0] += 60
        work.reach(done)
    clock[0] += 20
    assert work.seconds_left == 6 * 60 - 20


def test_each_round_has_a_line_and_a_guards_round_and_the_latest_are_on_disk(shopper, tmp_path, monkeypatch, capsys):
    run = shutil.copytree(shopper.folder, tmp_path / "run")
    finished_report = (run / "report.html").read_text(encoding="utf-8")
    seen = []

    def check(guards, *_):
        latest = run / "ppo.partial" / "latest_round"
        seen.append(latest.exists() and (load(latest / "round.json")["round"], len(read_episodes(latest))))
        while len(seen) == 3 and "Round 2" not in live_training_labels(run):
            time.sleep(0.1)
        return {"kl": "A guard."} if len(seen) == 1 else {}

    monkeypatch.setattr(Guards, "check", check)
    monkeypatch.setattr(execution, "_SECONDS_BETWEEN_REPORTS", 0.5)
    monkeypatch.setattr(execution, "_MOST_SHARE_FOR_REPORTS", 0.5)
    settings = ["algorithm=grpo", "ppo.live_rounds=3", "ppo.dev_every=10", "ppo.episodes_per_round=16"]
    main(["ppo", shopper.recipe, "--out", str(run), "--overwrite", *settings])

    log = read_log(run / "ppo")[1:]
    lines = [line for line in capsys.readouterr().err.splitlines() if "entropy" in line]
    for line, logged in zip(lines, log, strict=True):
        figures = f"reward {logged['outcome']:.3f}, KL {logged['kl']:.3f}, entropy {logged['entropy']:.3f}"
        assert line.startswith(f"  round {logged['round']}: {figures}") and line.endswith(" s left")
    assert seen == [False, (1, 16), (2, 16)] and not (run / "ppo" / "latest_round").exists()
    assert [episode.policy_version for episode in read_episodes(run / "ppo")] == [0] * 16 + [2] * 16
    assert [path.read_text(encoding="utf-8") for path in run.glob("earlier/*/report.html")] == [finished_report]
    assert "Algorithm: <b>GRPO<" in (run / "report.html").read_text(encoding="utf-8")


def live_training_labels(run):
    page = (run / "report.html").read_text(encoding="utf-8") if (run / "report.html").exists() else ""
    return str([entry["label"] for entry in viewer_data(page)["training"]]) if 'class="live"' in page else ""


def test_status_tells_a_live_run_from_a_killed_and_a_finished_one(shopper, tmp_path, capsys, refused):
    run = shutil.copytree(shopper.folder, tmp_path / "run")
    main(["status", str(run), "--json"])
    status = json.loads(capsys.readouterr().out)
    assert (status["state"], status["alive"]) == ("finished", False)
    assert status["result"]["delta"] == load(run / "comparison.json")["delta"]
    before, after = (100 * load(run / stage / "metrics.json")["avg_reward"] for stage in ("eval_baseline", "eval"))
    assert f"went from {before:.1f} to {after:.1f}" in describe_status(status)

    command = [sys.executable, "-m", "spa_rl", "ppo", shopper.recipe, f"--out={run}", "ppo.live_rounds=5000"]
    with subprocess.Popen(command) as process:
        try:
            while read_status(run)["seconds_left"] is None or not read_status(run)["trend"]["span"]:
                assert process.poll() is None
                time.sleep(0.2)
            status = read_status(run)
        finally:
            process.send_signal(signal.SIGKILL)
    assert (status["state"], status["stage"], status["heartbeat"]["pid"]) == ("running", "ppo", process.pid)
    assert all(words in describe_status(status) for words in ("is alive", "should end in", "mean reward", "Dev score"))
    assert "was killed in the stage ppo" in describe_status(read_status(run))
    (run / "ppo.partial" / ".heartbeat.json").unlink()
    assert read_status(run)["state"] == "stopped"
    assert "No run was found in" in refused("status", tmp_path / "other")


@pytest.mark.parametrize(("age", "state"), [(5, "running"), (500, "killed")])
def test_a_run_on_another_machine_is_alive_while_its_heartbeat_is_fresh(tmp_path, age, state):
    heartbeat = {"host": "another", "pid": 2**22 + 1, "time": time.time() - age, "later_stages": ["ppo"]}
    (tmp_path / "sft.partial").mkdir()
    (tmp_path / "sft.partial" / ".heartbeat.json").write_text(json.dumps(heartbeat | {"seconds_left": 60}))
    status = read_status(tmp_path)
    assert (status["state"], status["seconds_left"]) == (state, None) and "the stage sft" in describe_status(status)
