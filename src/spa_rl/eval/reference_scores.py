"""The scores that a run's `reference` stage adds to a comparison: scripted agents, and tasks with new products."""

from pathlib import Path
from typing import Any

from spa_rl.eval.compare import Evaluation, differing_key
from spa_rl.eval.metrics import METRICS_FILE, compute_metrics
from spa_rl.eval.tables import comparison_rows
from spa_rl.runtime.files import read_json

# Each stands beside every model's score, under this heading.
REFERENCES = {"rule": "Rule script", "copy": "Copy script", "oracle": "Oracle"}
NEW_PRODUCTS_FILE = "new_products.json"


def read_references(folder: Path, like: Evaluation) -> dict[str, Evaluation]:
    """Read the scripted agents that played the same tasks in the same shop, by their heading in the table."""
    found = {
        heading: Evaluation.read(folder / name)
        for name, heading in REFERENCES.items()
        if (folder / name / METRICS_FILE).is_file()
    }
    return {
        heading: reference
        for heading, reference in found.items()
        if reference.tasks == like.tasks and not differing_key(reference, like)
    }


def table_rows(comparison: dict[str, Any], a: Evaluation, b: Evaluation, name_a: str, name_b: str) -> list[list[str]]:
    """The comparison's table, with the scripted agents of the run that either evaluation lies in."""
    for folder in (b.folder.parent / "reference", a.folder.parent / "reference"):
        if references := read_references(folder, b):
            break
    rows = comparison_rows(comparison, name_a, name_b, {heading: one.metrics for heading, one in references.items()})
    if references and (folder / NEW_PRODUCTS_FILE).is_file():
        rows += _new_product_rows(set(read_json(folder / NEW_PRODUCTS_FILE)["tasks"]), [a, b, *references.values()])
    return rows


def _new_product_rows(tasks: set[int], sides: list[Evaluation]) -> list[list[str]]:
    metrics = [compute_metrics([episode for episode in side.episodes if episode.task in tasks]) for side in sides]
    if not all(own["n_tasks"] for own in metrics):
        return []
    rows = []
    for key, label in (("avg_reward", "Score"), ("task_completion_rate", "Task completion %")):
        values = [100 * own[key] for own in metrics]
        cells = [f"{value:.1f}" for value in values]
        change = f"{values[1] - values[0]:+.1f}"
        rows.append([f"{label}, new products ({len(tasks)} tasks)", *cells[:2], change, "", *cells[2:]])
    return rows
