"""The figures of `metrics.json`. `docs/method.md` defines each."""

from collections.abc import Iterable, Sequence
from statistics import fmean

from spa_rl.episode import Episode

METRICS_FILE = "metrics.json"


def compute_metrics(all_episodes: Sequence[Episode]) -> dict[str, float | None]:
    """Harness errors are counted apart. A mean over nothing is None, never 0."""
    episodes = [episode for episode in all_episodes if episode.outcome is not None]
    checks = [turn.grounding for episode in episodes for turn in episode.turns if turn.grounding]
    return {
        "n_tasks": len(episodes),
        "n_harness_errors": len(all_episodes) - len(episodes),
        "avg_reward": mean_of_known(episode.outcome for episode in episodes),
        "task_completion_rate": mean_of_known(episode.outcome == 1 for episode in episodes),
        "purchase_rate": mean_of_known(episode.ending == "finished" for episode in episodes),
        "avg_steps": mean_of_known(len(episode.turns) for episode in episodes),
        "avg_task_duration_sec": mean_of_known(episode.seconds for episode in episodes),
        "action_anchoring_accuracy": mean_of_known(check.valid for check in checks),
        "invalid_action_rate": mean_of_known(not check.valid for check in checks),
        "user_intervention_rate": mean_of_known(_needs_intervention(episode) for episode in episodes),
        "max_steps_rate": mean_of_known(episode.ending == "max_turns" for episode in episodes),
        "context_full_rate": mean_of_known(episode.ending == "context_full" for episode in episodes),
        "element_existence_accuracy": mean_of_known(check.element_exists for check in checks),
        "click_element_accuracy": mean_of_known(
            check.element_exists for check in checks if check.action_type == "click"
        ),
    }


def _needs_intervention(episode: Episode) -> bool:
    return episode.ending != "finished" or any(not turn.grounding.valid for turn in episode.turns if turn.grounding)


def mean_of_known(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None
