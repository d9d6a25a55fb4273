"""Two evaluations on the same tasks: the paired differences, and whether a gain may be claimed."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict

from spa_rl.data.episode import Episode, by_task, read_episodes
from spa_rl.data.records import EPISODES_FILE
from spa_rl.data.stage_records import redone_before, stage_folders
from spa_rl.eval.metrics import METRICS_FILE, Metric, metrics_for
from spa_rl.eval.statistics import paired_difference, paired_intervals, sign_test
from spa_rl.runtime.console import warn
from spa_rl.runtime.errors import UserError
from spa_rl.runtime.files import read_json, validate
from spa_rl.runtime.migrations import upgrade_metrics

_MUST_AGREE = ("shop", "tagger", "search", "splits", "test_set", "reward", "environment", "judge")

# No gain is claimed across a difference in the first. One in the second may be the very thing that is being tested.
_SHAPING_SCORES = ("temperature", "top_p", "top_k", "max_turns", "max_reply_tokens", "max_context")
_NOTED = ("seed", "rollouts", "engine", "prompt", "observation", "history_turns")


class _Metrics(BaseModel):
    model_config = ConfigDict(extra="allow")

    version: Literal[1] = 1


@dataclass(frozen=True)
class Evaluation:
    folder: Path
    metrics: dict[str, Any]
    episodes: list[Episode]
    # The manual's own code does not record what it measured on.
    identified: bool = True

    @property
    def tasks(self) -> set[int | None]:
        return {episode.task for episode in self.episodes}

    @property
    def settings(self) -> dict[str, Any]:
        """How it was sampled. An older one records only its temperature, and the scripted agents' not even that."""
        settings = {"temperature": self.episodes[0].temperature, "observation": self.metrics.get("observation")}
        settings |= self.metrics.get("sampling", {})
        unused = () if settings["temperature"] else ("top_p", "top_k", "seed")
        return {key: value for key, value in settings.items() if key not in unused}

    @classmethod
    def read(cls, folder: Path) -> "Evaluation":
        metrics = validate(_Metrics, read_json(folder / METRICS_FILE), str(folder / METRICS_FILE)).model_dump()
        episodes = read_episodes(folder)
        if len(episodes) < metrics.get("n_episodes", 0) + metrics.get("n_harness_errors", 0):
            raise UserError(f"{folder / EPISODES_FILE} is cut short. Restore it from a copy, or evaluate again.")
        return cls(folder, upgrade_metrics(metrics), episodes)


def compare(folder_a: Path, folder_b: Path) -> dict[str, Any]:
    return compare_evaluations(Evaluation.read(folder_a), Evaluation.read(folder_b))


def differing_key(a: Evaluation, b: Evaluation) -> str | None:
    """The first thing that must agree for their scores to be comparable, and does not."""
    # An older result does not record the modules that the user's code imports.
    keys = (*_MUST_AGREE, *{"modules"} & a.metrics.keys() & b.metrics.keys())
    return next((key for key in keys if a.metrics.get(key) != b.metrics.get(key)), None)


def compare_evaluations(a: Evaluation, b: Evaluation) -> dict[str, Any]:
    refusal = f"{a.folder} and {b.folder} cannot be compared"
    key = differing_key(a, b)
    if key and a.identified and b.identified:
        raise UserError(
            f"{refusal}: {key} is {a.metrics.get(key)} and {b.metrics.get(key)}. "
            "Evaluate both models with the same settings."
        )
    if outdated := _outdated(a, b):
        raise UserError(f"{refusal}: {outdated}. Finish the run with `spa-rl run` and --overwrite.")
    if odd := a.tasks ^ b.tasks:
        raise UserError(
            f"{refusal}: {len(odd)} tasks are in only one of the evaluations, such as {min(odd, key=str)}. "
            "Evaluate the same tasks."
        )
    groups_a, groups_b = (by_task(one for one in side.episodes if one.outcome is not None) for side in (a, b))
    if not (tasks := sorted(groups_a.keys() & groups_b.keys(), key=str)):
        raise UserError(f"{refusal}: every task met a harness error. Evaluate again.")

    metrics = metrics_for(a.episodes + b.episodes, in_shop="shop" in a.metrics or not a.identified)
    before, after = (np.array([_totals(groups[task], metrics) for task in tasks]) for groups in (groups_a, groups_b))
    clusters = clusters_of(tasks, a.episodes + b.episodes)
    intervals = paired_intervals(before, after, clusters).tolist()
    changes = {}
    for number, (key, (low, high)) in enumerate(zip(metrics, intervals, strict=True)):
        (sum_a, count_a), (sum_b, count_b) = (side[:, number].sum(axis=0).tolist() for side in (before, after))
        if count_a and count_b:
            changes[key] = {"delta": sum_b / count_b - sum_a / count_a, "ci_low": low, "ci_high": high}

    def means(key: str) -> list[list[float]]:
        column = list(metrics).index(key)
        return [(side[:, column, 0] / side[:, column, 1]).tolist() for side in (before, after)]

    scores_a, scores_b = means("avg_reward")
    scores = paired_difference(scores_a, scores_b, clusters)
    changes["avg_reward"] = {key: scores[key] for key in ("delta", "ci_low", "ci_high")}
    unlike = _unlike_sampling(a, b)
    return {
        "version": 1,
        **scores,
        "uplift": scores["uplift"] and not unlike,
        "worse": scores["worse"] and not unlike,
        "unlike_sampling": unlike,
        "other_differences": _differences(a, b, _NOTED),
        "n_unpaired": len(a.tasks) - len(tasks),
        "success_test": sign_test(*means("task_completion_rate")),
        "changes": changes,
        **(
            {"by_environment": _by_environment(tasks, groups_a, scores_a, scores_b)}
            if "environments" in a.metrics
            else {}
        ),
        "a": a.metrics,
        "b": b.metrics,
    }


def _by_environment(
    tasks: Sequence[Hashable], episodes: Mapping[Hashable, list[Episode]], scores_a: list[float], scores_b: list[float]
) -> dict[str, dict[str, Any]]:
    """Return the paired difference in score for each environment of a mixture."""
    differences = {}
    firsts = [episodes[task][0] for task in tasks]
    for name in sorted({str(episode.source) for episode in firsts}):
        own = [number for number, episode in enumerate(firsts) if episode.source == name]
        before, after = ([scores[number] for number in own] for scores in (scores_a, scores_b))
        difference = paired_difference(before, after, [str(firsts[number].cluster) for number in own])
        differences[name] = {key: difference[key] for key in ("n_tasks", "delta", "ci_low", "ci_high")}
    return differences


def _outdated(a: Evaluation, b: Evaluation) -> str | None:
    """Say why two evaluations of one run do not belong together, if they do not.

    A run's baseline and its final model must descend from the same stages.
    """
    folders = stage_folders(b.folder.parent) if b.folder.name == "eval" else {}
    if "eval_baseline" in folders and folders["eval_baseline"].resolve() == a.folder.resolve():
        for stage in ("eval_baseline", "eval"):
            if redone := redone_before(stage, folders):
                return f"{stage} was made before the {redone} stage was redone"
    return None


def clusters_of(tasks: Sequence[Hashable], episodes: Iterable[Episode]) -> list[str] | None:
    """Return each task's cluster, or None unless the episodes name a cluster for every task."""
    known = {episode.task_key: episode.cluster for episode in episodes if episode.cluster}
    return [known[task] for task in tasks] if known.keys() >= set(tasks) else None


def _unlike_sampling(a: Evaluation, b: Evaluation) -> str | None:
    """Such a comparison can be wanted, but its difference is not the models' alone."""
    for side in (a, b):
        if not side.identified:
            return f"{side.folder} does not record its shop or its sampling. Evaluate that model with `spa-rl evaluate`"
    differences = "; ".join(_differences(a, b, _SHAPING_SCORES))
    if differences:
        warn(f"{a.folder} and {b.folder} were sampled differently: {differences}.")
    return differences or None


def _differences(a: Evaluation, b: Evaluation, keys: Sequence[str]) -> list[str]:
    """List the differences between the settings that both evaluations record."""
    first = a.settings
    second = b.settings
    differing = [key for key in keys if key in first and key in second and first[key] != second[key]]
    return [f"one has {key} {_shown(first[key])}, and the other {_shown(second[key])}" for key in differing]


def _shown(value: object) -> str:
    return f"{value:g}" if isinstance(value, float) else str(value)


def _totals(episodes: Sequence[Episode], metrics: Mapping[str, Metric]) -> list[tuple[float, int]]:
    known = ([value for one in episodes for value in of(one) if value is not None] for of in metrics.values())
    return [(sum(values), len(values)) for values in known]
