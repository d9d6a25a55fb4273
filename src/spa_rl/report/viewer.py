"""The episodes, in the compact form that `report.js` reads."""

import base64
import gzip
import json
from collections.abc import Mapping, Sequence
from typing import Any

from spa_rl.data.episode import Episode
from spa_rl.eval.compare import Evaluation

# The stage that each side comes from.
SIDES = {"Baseline": "eval_baseline", "Final": "eval"}


def causes_of(episode: Episode, unfinished: str) -> list[str]:
    """Why it earned less than 1. There may be several."""
    if episode.outcome is None:
        return ["harness error"]
    if episode.succeeded:
        return []
    causes = [*episode.shortfalls, *[unfinished] * (episode.ending != "finished")]
    if any(turn.grounding and not turn.grounding.parseable for turn in episode.turns):
        causes.append("malformed reply")
    return causes or ["other"]


def viewer_data(
    sides: Mapping[str, Evaluation], progress: Mapping[str, Any] | None, training: Sequence[bytes], unfinished: str
) -> str:
    """Gzipped JSON in base 64, so no text in it can be taken for markup. Each distinct text is stored once."""
    texts: dict[str, int] = {}

    def text(value: str) -> int:
        return texts.setdefault(value, len(texts))

    def packed(name: str, episode: Episode, estimates: Sequence[float] = ()) -> dict[str, Any]:
        turns = []
        for number, turn in enumerate(episode.turns):
            check = turn.grounding
            metrics = (
                estimates[number] if estimates else turn.progress,
                check.score if check else None,
                turn.reward,
                turn.advantage,
            )
            fault = "cut off" if turn.cut_off else check.reason if check and not check.valid else ""
            rounded = (None if figure is None else round(figure, 3) for figure in metrics)
            turns.append([text(turn.observation), text(turn.reply), text(fault), *rounded])
        causes = causes_of(episode, unfinished) if episode.task is not None else []
        return {"name": name, "outcome": episode.outcome, "causes": causes, "turns": turns}

    test: dict[tuple[int | None, int], list[dict[str, Any]]] = {}
    for name, side in sides.items():
        estimates = (progress or {}).get(SIDES[name]) or [()] * len(side.episodes)
        for episode, own in zip(side.episodes, estimates, strict=False):
            test.setdefault((episode.task, episode.rollout), []).append(packed(name, episode, own))
    sampled = map(Episode.model_validate_json, training)
    data = {
        "test": [{"task": task, "sides": both} for (task, _), both in test.items()],
        "training": [
            {"task": one.task, "sides": [packed(f"Sampled after round {one.policy_version}", one)]} for one in sampled
        ],
        "texts": list(texts),
    }
    return base64.b64encode(gzip.compress(json.dumps(data).encode(), 6, mtime=0)).decode()
