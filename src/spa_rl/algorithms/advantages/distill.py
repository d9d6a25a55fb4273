"""Distillation on the student's own tokens. A token's advantage is the teacher's log-probability minus the student's.

Over the student's own tokens, the mean of that is minus the reverse KL, and its policy gradient descends that KL.
"""

from collections.abc import Sequence
from statistics import fmean

from spa_rl.data.episode import Episode, Turn


class Distill:
    needs_groups = False
    needs_teacher = True

    def __call__(self, episodes: Sequence[Episode]) -> list[list[list[float]]]:
        return [[_of_tokens(turn) for turn in episode.turns] for episode in episodes]


def teacher_kl(episodes: Sequence[Episode]) -> float:
    """Estimate the reverse KL for each token, from the student to the teacher."""
    return -fmean(value for episode in episodes for turn in episode.turns if turn.trained for value in _of_tokens(turn))


def _of_tokens(turn: Turn) -> list[float]:
    if not turn.trained:
        return [0.0] * len(turn.reply_ids)
    return [teacher - student for teacher, student in zip(turn.teacher_logprobs, turn.student_logprobs, strict=True)]
