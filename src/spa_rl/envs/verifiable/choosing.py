"""Choosing a task's reward by its `data_source`, and checking that its ground truth suits that reward."""

import json
from collections.abc import Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Any

from pydantic import ValidationError

from spa_rl.envs.verifiable.code.cases import Tests
from spa_rl.envs.verifiable.maths.finding import find_answer
from spa_rl.runtime.errors import describe_invalid

_USUAL = [f"{pattern}=maths" for pattern in ("*gsm8k*", "*math*", "aime*", "amc*", "numina*")]
_USUAL += [f"{pattern}=code" for pattern in ("*code*", "*humaneval*", "*mbpp*", "apps", "taco", "*/apps", "*/taco")]
# Where the judge gives the whole reward, task files get this rule. They then need no answers.
JUDGE = "judge"
ONLY_THE_JUDGE = [f"*={JUDGE}"]
_BY_ABILITY = {"math": "maths", "maths": "maths", "code": "code", "coding": "code"}


def reward_of(source: str, ability: str | None, rules: Sequence[str]) -> str | None:
    """`maths`, `code` or `file.py:name`."""
    for rule in (*rules, *_USUAL):
        pattern, _, name = rule.partition("=")
        if fnmatchcase(source.lower(), pattern.lower()):
            return name
    return _BY_ABILITY.get((ability or "").lower())


def no_reward_for(source: str) -> str:
    return (
        f"No reward is known for the data_source {source}. "
        f"Set tasks.rewards={source}=maths, or =code, or =file.py:name."
    )


def require_fit(truth: Any, reward: str | None) -> None:
    try:
        if reward == "code":
            Tests.of(truth)
        elif reward == "maths":
            maths_truth(truth)
    except (ValueError, RecursionError) as error:
        reason = describe_invalid(error) if isinstance(error, ValidationError) else error
        raise ValueError(
            f"its ground_truth is unfit for the {reward} reward (tasks.rewards names another): {reason}"
        ) from error


def maths_truth(truth: Any) -> str:
    """Read a ground truth, which may be a worked solution, a list of one answer, or that list as JSON."""
    if isinstance(truth, str) and truth.startswith('["'):
        with suppress(ValueError):
            truth = listed if len(listed := json.loads(truth)) == 1 else truth
    if isinstance(truth, list) and len(truth) == 1:
        (truth,) = truth
    # NaN is how pandas writes an empty cell.
    if not isinstance(truth, str | int | float) or str(truth).strip() in ("", "nan"):
        raise ValueError("a maths answer must be text or a number")
    return find_answer(str(truth)) or str(truth)
