"""A comparison in words and as a table, for the terminal, for Markdown and for the report."""

from typing import Any

from spa_rl.eval.metrics import COMPLETION_TIME, ENVIRONMENT_PREFIX
from spa_rl.eval.statistics import FEWEST_TASKS, SMALLEST_GAIN

_INTERVAL = "95% interval"
_TIME_LABEL = "Mean completion time (s)"
# The four figures of the SPA-RL manual come first.
_ROWS = {
    "task_completion_rate": ("Task completion %", 100),
    "action_anchoring_accuracy": ("Action grounding %", 100),
    COMPLETION_TIME: (_TIME_LABEL, 1),
    "user_intervention_rate": ("User intervention %", 100),
    "avg_generated_tokens": ("Generated tokens", 1),
    "avg_reward": ("Score", 100),
    "finish_rate": ("Finished %", 100),
    "cut_off_rate": ("Replies cut off %", 100),
    "avg_steps": ("Turns", 1),
}
_ONE_TURN_ROWS = {
    "avg_reward": ("Score", 100),
    "task_completion_rate": ("pass@1 %", 100),
    "action_anchoring_accuracy": ("Readable answers %", 100),
    "cut_off_rate": ("Replies cut off %", 100),
    COMPLETION_TIME: (_TIME_LABEL, 1),
    "avg_generated_tokens": ("Generated tokens", 1),
}


def comparison_rows(
    comparison: dict[str, Any], name_a: str, name_b: str, beside: dict[str, dict[str, Any]] | None = None
) -> list[list[str]]:
    """Return the rows of the comparison's table.

    The headings come first. `beside` has the metrics of other agents, by name.
    """
    sides = (comparison["a"], comparison["b"])
    others = beside or {}
    labels = _ONE_TURN_ROWS if "test_set" in sides[0] else _ROWS
    rows = [["", name_a, name_b, "Change", _INTERVAL, *others]]

    def add(label: str, path: tuple[str, ...], scale: int = 100, digits: int = 1, change: Any = None) -> None:
        a, b, *rest = (_find(metrics, path) for metrics in (*sides, *others.values()))
        change = change or comparison["changes"].get(path[0])
        delta = change["delta"] if change else None if a is None or b is None else b - a
        if path == (COMPLETION_TIME,):
            delta, digits = None, 3
        interval = (
            f"{scale * change['ci_low']:+.{digits}f} to {scale * change['ci_high']:+.{digits}f}" if change else ""
        )
        cells = ["-" if value is None else f"{scale * value:.{digits}f}" for value in (a, b, *rest)]
        rows.append([label, *cells[:2], "-" if delta is None else f"{scale * delta:+.{digits}f}", interval, *cells[2:]])

    for key, (label, scale) in labels.items():
        if labels is _ONE_TURN_ROWS and all(side.get(key) is None for side in sides):
            continue  # For example, an agent program reads its own answers, so none is counted as readable.
        add("Purchases %" if key == "finish_rate" and "environment" not in sides[0] else label, (key,), scale)
    if any(side.get("n_harness_errors") for side in sides):
        add("Episodes left out, for harness errors", ("n_harness_errors",), scale=1, digits=0)
    for key in dict.fromkeys(key for side in sides for key in side if key.startswith(ENVIRONMENT_PREFIX)):
        add(key.removeprefix(ENVIRONMENT_PREFIX), (key,), scale=1, digits=3)
    for k in dict.fromkeys(k for side in sides for k in side.get("pass_at", {}) if k != "1"):
        add(f"pass@{k} %", ("pass_at", k))
    for name, change in comparison.get("by_environment", {}).items():
        add(f"{name}: score", ("by_source", name, "avg_reward"), change=change)
    for source in sources if len(sources := sides[0].get("by_source", {})) > 1 else ():
        add(f"{source}: pass@1 %", ("by_source", source, "task_completion_rate"))
    return rows


def split_references(rows: list[list[str]]) -> tuple[list[list[str]], list[list[str]]]:
    """The comparison alone, and the other agents' scores and task completion, if there are any."""
    width = rows[0].index(_INTERVAL) + 1
    scores = [row for row in rows[1:] if row[0].startswith(("Score", "Task completion"))]
    references = [[row[0], *row[width:]] for row in (rows[0], *scores) if row[width:]]
    return [row[:width] for row in rows], references


def with_losses(name: str, n_harness_errors: int | None) -> str:
    """The name of a score's row."""
    return f"{name} (less {n_harness_errors} episodes with a harness error)" if n_harness_errors else name


def table_note(comparison: dict[str, Any]) -> str:
    """Return a note on the figures that a reader could misread in the table of two evaluations."""
    note = "The time depends on the machine's load, so the table does not compare it. Compare the generated tokens."
    if "test_set" in comparison["a"]:
        return note
    return f"{note} User intervention is a proxy: no person took part."


def verdict(comparison: dict[str, Any]) -> str:
    delta, low, high = (100 * comparison[key] for key in ("delta", "ci_low", "ci_high"))
    text = f"Score {delta:+.1f} points, paired 95% interval {low:+.1f} to {high:+.1f}. "
    if comparison["n_unpaired"]:
        text += f"{comparison['n_unpaired']} tasks with a harness error are left out. "
    if unlike := comparison.get("unlike_sampling"):
        return text + f"No gain can be claimed: {unlike}."
    if comparison["uplift"]:
        return text + "This is a gain."
    if comparison.get("worse"):
        return text + "This is worse than the baseline."
    if comparison["n_tasks"] < FEWEST_TASKS:
        return text + f"No gain can be claimed, and no loss: a verdict needs {FEWEST_TASKS} tasks."
    if comparison["delta"] >= SMALLEST_GAIN and low > 0:
        return text + "No gain can be claimed: with so few tasks or products, Student's wider interval includes 0."
    return text + f"No gain can be claimed: that needs {100 * SMALLEST_GAIN:.0f} points and an interval above 0."


def small_print(comparison: dict[str, Any]) -> str:
    test = comparison["success_test"]
    smallest = comparison["detectable_gain"]
    p = "p < 0.001" if test["p"] < 0.001 else f"p = {test['p']:.3f}"
    text = f"Task completion rose on {test['better']} of {comparison['n_tasks']} tasks"
    text += f" and fell on {test['worse']} (exact {p})."
    if "by_environment" in comparison:
        text += " The overall score is the mean over all test tasks, whatever their environments' weights."
    elif n_products := comparison.get("n_clusters"):
        low, high = (100 * end for end in comparison["over_tasks"])
        text += f" The intervals resample the {n_products} products, each with all its tasks."
        text += f" Resampling single tasks would give the score {low:+.1f} to {high:+.1f}."
    if others := comparison.get("other_differences"):
        text += f" They differ in more than the model: {'; '.join(others)}."
    return text + (
        f" These tasks would probably detect a true gain of {100 * smallest:.1f} points or more." if smallest else ""
    )


def _find(metrics: Any, path: tuple[str, ...]) -> float | None:
    for key in path:
        metrics = (metrics or {}).get(key)
    return metrics


def audit_rows(audit: dict[str, Any]) -> list[list[str]]:
    """Return the rows of the audit's table.

    The best method comes first. One whose credit never varies has no correlation.
    """
    rows = [["", "All turns", "95% interval", "After the first"]]
    for name, own in sorted(audit["methods"].items(), key=lambda entry: -(entry[1]["correlation"] or -1)):
        interval = "" if own["correlation"] is None else f"{own['ci_low']:.2f} to {own['ci_high']:.2f}"
        cells = ["-" if own[key] is None else f"{own[key]:.2f}" for key in ("correlation", "correlation_after_first")]
        rows.append([name, cells[0], interval, cells[1]])
    return rows


def audit_note(audit: dict[str, Any]) -> str:
    sizes = f"{audit['episodes']} episodes, {audit['turns']:,} turns, {audit['branches']} branches from each."
    if audit["ceiling"] is None:
        return f"{sizes} The outcome hardly varied, so there is no credit to find."
    interval = f"{audit['ceiling_ci_low']:.2f} to {audit['ceiling_ci_high']:.2f}"
    return f"{sizes} Their noise sets a ceiling of {audit['ceiling']:.2f} ({interval})."
