"""Runs for the report to describe, each an edited copy of a real one."""

import base64
import gzip
import json
import re
import shutil

from spa_rl.cli import main
from spa_rl.data.episode import Episode, Turn, write_episodes
from spa_rl.eval.metrics import write_metrics


def copy_of(run, to, stages=("eval_baseline", "eval")):
    """Charts take most of a report's time, so a test names only the stages that it needs."""
    for stage in stages:
        shutil.copytree(run / stage, to / stage)
    shutil.copy(run / "recipe.toml", to)
    return to


def played(task, outcome, instruction="Name a colour.", replies=("first", "second"), **fields):
    observations = [f"Rules for all.\n{instruction}\nAnswer now.", *["Go on."] * len(replies)]
    turns = [Turn(observation=seen, reply=reply) for seen, reply in zip(observations, replies, strict=False)]
    return Episode(task=task, outcome=outcome, turns=turns, **fields)


def set_evaluations(run, baseline, final, **identity):
    for stage, episodes in (("eval_baseline", baseline), ("eval", final)):
        write_episodes(run / stage, episodes)
        write_metrics(run / stage, episodes, identity)


def set_log(folder, lines):
    folder.mkdir(exist_ok=True)
    (folder / "log.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))


def report_of(run):
    main(["report", str(run)])
    return (run / "report.html").read_text(encoding="utf-8")


def viewer_data(page):
    return json.loads(gzip.decompress(base64.b64decode(re.search(r'data-episodes="(.*?)"', page)[1])))
