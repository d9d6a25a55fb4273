"""Evaluating an agent that has no model. Its folder can be compared with a model's."""

import time
from collections.abc import Sequence
from itertools import islice
from pathlib import Path

from spa_rl.console import track
from spa_rl.envs.webshop.agents import AGENTS
from spa_rl.envs.webshop.shop import Shop
from spa_rl.envs.webshop.transcript import Transcript
from spa_rl.episode import Episode, write_episodes
from spa_rl.eval.metrics import compute_metrics, write_metrics
from spa_rl.files import write_json
from spa_rl.formats.experts import DEMONSTRATIONS_FILE
from spa_rl.run import Run, Summary


def evaluate_reference(run: Run, name: str, tasks: Sequence[int], out: Path | None) -> Summary:
    """`out` also gets the episodes that ended in a purchase, as expert data."""
    shop, max_turns = run.shop, run.recipe.rollout.max_turns
    assert isinstance(shop, Shop), "the oracle reads goals, which a server does not give out"
    episodes, records = [], []
    for task in track(tasks, name):
        started, transcript = time.monotonic(), Transcript(shop.visit(task))
        session = transcript.session
        for thought, action in islice(AGENTS[name](session, max_turns), max_turns):
            transcript.play(action, thought)
        episodes.append(
            Episode(
                task=task,
                turns=transcript.turns,
                ending="finished" if session.page.done else "max_turns",
                outcome=session.reward,
                shortfalls=session.score.shortfalls if session.score else [],
                seconds=time.monotonic() - started,
            )
        )
        if session.page.done:
            records.append(transcript.as_record(name))
    if out:
        write_metrics(out, episodes, run.identity)
        write_episodes(out, episodes)
        write_json(out / DEMONSTRATIONS_FILE, records)
    return compute_metrics(episodes)


def evaluate_references(run: Run, out: Path) -> Summary:
    return {name: evaluate_reference(run, name, run.test_tasks, out / name)["avg_reward"] for name in AGENTS}
