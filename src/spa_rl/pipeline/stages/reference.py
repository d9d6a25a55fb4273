"""Evaluating an agent that has no model. Its folder can be compared with a model's."""

import time
from collections.abc import Sequence
from pathlib import Path

from spa_rl.data.episode import Episode, write_episodes
from spa_rl.data.experts import DEMONSTRATIONS_FILE
from spa_rl.envs.webshop.agents import play_agent
from spa_rl.envs.webshop.shop import Shop
from spa_rl.eval.metrics import compute_metrics, write_metrics
from spa_rl.eval.yardsticks import NEW_PRODUCTS_FILE, REFERENCES
from spa_rl.pipeline.run import Metrics, Run
from spa_rl.runtime.console import track
from spa_rl.runtime.files import write_json


def evaluate_reference(run: Run, name: str, tasks: Sequence[int], out: Path | None) -> Metrics:
    """`out` also gets the episodes that ended in a purchase, as expert data."""
    shop = run.shop
    max_turns = run.recipe.rollout.max_turns
    assert isinstance(shop, Shop), "the oracle reads goals, which a server does not give out"
    rng = run.rng(name)
    episodes = []
    records = []
    for task in track(tasks, name):
        started = time.monotonic()
        session = shop.visit(task)
        transcript = play_agent(name, session, max_turns, rng)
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


def evaluate_references(run: Run, out: Path) -> Metrics:
    scores = {name: evaluate_reference(run, name, run.test_tasks, out / name)["avg_reward"] for name in REFERENCES}
    return scores | _find_new_products(run, out)


def _find_new_products(run: Run, out: Path) -> Metrics:
    """Goals are split, not products. Only a product that no training goal asks for tests more than memory."""
    shop = run.shop
    assert isinstance(shop, Shop)
    trained = {shop.goal(task).asin for task in run.splits.train}
    wanted = {task: shop.goal(task).asin for task in run.test_tasks}
    new = {task: asin for task, asin in wanted.items() if asin not in trained}
    write_json(out / NEW_PRODUCTS_FILE, {"version": 1, "tasks": list(new)})
    return {"test_products": len(set(wanted.values())), "new_products": len(set(new.values()))}
