"""Evaluating the agents that have no model. Their folders can be compared with a model's."""

from collections.abc import Sequence
from pathlib import Path

from spa_rl.data.episode import write_episodes
from spa_rl.eval.metrics import compute_metrics, write_metrics
from spa_rl.eval.reference_scores import NEW_PRODUCTS_FILE
from spa_rl.pipeline.run import Run
from spa_rl.runtime.files import write_json
from spa_rl.runtime.log import Metrics


def evaluate_reference(run: Run, name: str, tasks: Sequence[int], out: Path | None) -> Metrics:
    episodes = run.source.play_reference(name, tasks, out)
    if out:
        write_metrics(out, episodes, run.source.result_labels)
        write_episodes(out, episodes)
    return compute_metrics(episodes)


def evaluate_references(run: Run, out: Path) -> Metrics:
    tasks = run.eval_tasks
    scores = {name: evaluate_reference(run, name, tasks, out / name)["avg_reward"] for name in run.source.references}
    unseen, counts = run.source.unseen_tasks(tasks)
    write_json(out / NEW_PRODUCTS_FILE, {"version": 1, "tasks": unseen})
    return scores | counts
