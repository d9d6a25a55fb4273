"""The metrics of `metrics.json`. `docs/method.md` defines each."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from spa_rl.data.episode import Episode, Grounding, by_task
from spa_rl.eval.statistics import pass_at
from spa_rl.runtime.files import write_json

METRICS_FILE = "metrics.json"
ENVIRONMENT_PREFIX = "env/"
# `rollout/timing.py` measures it. It moves with the machine's load, so a comparison gives it no change and no interval.
COMPLETION_TIME = "avg_task_duration_sec"


def _checks(episode: Episode) -> list[Grounding]:
    return [turn.grounding for turn in episode.turns if turn.grounding]


# A metric is the mean of what it gives for the episodes, less any None.
Metric = Callable[[Episode], Iterable[float | None]]

_GENERAL: dict[str, Metric] = {
    "avg_reward": lambda episode: [episode.outcome],
    "task_completion_rate": lambda episode: [episode.succeeded],
    "finish_rate": lambda episode: [episode.ending == "finished"],
    "avg_steps": lambda episode: [len(episode.turns)],
    "avg_generated_tokens": lambda episode: [episode.n_reply_tokens or None],
    "action_anchoring_accuracy": lambda episode: [check.valid for check in _checks(episode)],
    "invalid_action_rate": lambda episode: [not check.valid for check in _checks(episode)],
    "user_intervention_rate": lambda episode: [
        episode.ending != "finished" or not all(check.valid for check in _checks(episode))
    ],
    "max_steps_rate": lambda episode: [episode.ending == "max_turns"],
    "context_full_rate": lambda episode: [episode.ending == "context_full"],
    "cut_off_rate": lambda episode: [turn.cut_off for turn in episode.turns],
}
# Only where there are pages and purchases.
_OF_SHOPS: dict[str, Metric] = {
    "purchase_rate": _GENERAL["finish_rate"],
    "element_existence_accuracy": lambda episode: [check.element_exists for check in _checks(episode)],
    "click_element_accuracy": lambda episode: [
        check.element_exists for check in _checks(episode) if check.action_type == "click"
    ],
}


def metrics_for(episodes: Iterable[Episode], in_shop: bool = False) -> dict[str, Metric]:
    return _GENERAL | (_OF_SHOPS if in_shop else {}) | environment_metrics(episodes)


def environment_metrics(episodes: Iterable[Episode]) -> dict[str, Metric]:
    names = sorted({name for episode in episodes for name in episode.metrics})
    return {ENVIRONMENT_PREFIX + name: partial(_own_metric, name) for name in names}


def _own_metric(name: str, episode: Episode) -> list[float | None]:
    return [episode.metrics.get(name)]


def means_of(metrics: Mapping[str, Metric], episodes: Sequence[Episode]) -> dict[str, float | None]:
    return {key: mean_of_known(value for one in episodes for value in of(one)) for key, of in metrics.items()}


def compute_metrics(all_episodes: Sequence[Episode], in_shop: bool = False) -> dict[str, Any]:
    """Harness errors are counted apart. A mean over nothing is None, never 0."""
    episodes = [episode for episode in all_episodes if episode.outcome is not None]
    groups = by_task(episodes).values()
    counts = {
        "n_tasks": len(groups),
        "n_episodes": len(episodes),
        "n_harness_errors": len(all_episodes) - len(episodes),
    }
    means = means_of(metrics_for(episodes, in_shop), episodes)
    tries = [(len(group), sum(episode.succeeded for episode in group)) for group in groups]
    fewest = min((n_rollouts for n_rollouts, _ in tries), default=0)
    sizes = [k for k in range(1, fewest + 1) if k == fewest or k.bit_count() == 1]
    return counts | means | {"pass_at": {str(k): fmean(pass_at(k, *task) for task in tries) for k in sizes}}


def metrics_with_sources(episodes: Sequence[Episode], in_shop: bool = False) -> dict[str, Any]:
    sources = sorted({episode.source for episode in episodes if episode.source})
    by_source = {name: compute_metrics([one for one in episodes if one.source == name]) for name in sources}
    return compute_metrics(episodes, in_shop) | ({"by_source": by_source} if sources else {})


def scores_by_source(episodes: Sequence[Episode], prefix: str) -> dict[str, float | None]:
    """Return the mean outcome of each source's episodes, under the name `prefix/source`."""
    sources = sorted({episode.source for episode in episodes if episode.source})
    return {
        f"{prefix}/{name}": mean_of_known(one.outcome for one in episodes if one.source == name) for name in sources
    }


def write_metrics(out: Path, episodes: Sequence[Episode], notes: dict[str, Any]) -> dict[str, Any]:
    metrics = {"version": 1, COMPLETION_TIME: None} | metrics_with_sources(episodes, "shop" in notes) | notes
    write_json(out / METRICS_FILE, metrics)
    return metrics


def headline(metrics: Mapping[str, Any]) -> dict[str, Any]:
    """The figures for one line. A score that lacks some episodes always says so."""
    lost = ("n_harness_errors",) if metrics.get("n_harness_errors") else ()
    return {key: metrics[key] for key in ("n_tasks", *lost, "avg_reward", "task_completion_rate")}


def mean_of_known(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None
