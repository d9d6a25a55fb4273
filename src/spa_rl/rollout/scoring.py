"""Rewards that come after an episode has ended: slow reward functions, and the judge.

They run in threads of their own, so an episode that waits for its reward holds no place in the engine.
"""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from spa_rl.config.recipe import Recipe
from spa_rl.data.episode import Episode
from spa_rl.envs.protocol import Step, TaskSet
from spa_rl.envs.replies import Reply
from spa_rl.runtime.secrets import hide


class Scorer:
    def __init__(self, recipe: Recipe, tasks: TaskSet, reply_opening: str) -> None:
        self._reply_opening = reply_opening
        self._settings = recipe.judge
        self._grades_later: Callable[[int | None], str | None] = getattr(tasks, "grades_later", lambda task: None)
        self._tasks = tasks
        self._judge = None
        if recipe.judge.url:
            from spa_rl.rollout.judge import Judge  # Its client takes a second to import.

            self._judge = Judge(recipe.judge, reply_opening)
        recipes = [recipe, *map(recipe.for_environment, recipe.environments)]
        n_threads = max(own.tasks.reward_concurrency for own in recipes)
        self._threads = ThreadPoolExecutor(max(n_threads, recipe.judge.concurrency if self._judge else 1))

    def applies_to(self, task: int | None) -> bool:
        return bool(self._judge or self._grades_later(task))

    def needs_whole_group(self, task: int | None) -> bool:
        return bool(self._judge and self._settings.groups) or self._grades_later(task) == "groups"

    def submit(self, episodes: Sequence[Episode]) -> Future[list[Episode]]:
        return self._threads.submit(self.score, episodes)

    def score(self, episodes: Sequence[Episode]) -> list[Episode]:
        """Give some episodes of one task their rewards. If that fails, they end as harness errors, and never as 0."""
        usable = sorted((episode for episode in episodes if episode.trainable), key=lambda episode: episode.rollout)
        others = [episode for episode in episodes if not episode.trainable]
        try:
            scored = self._graded(usable) if usable and self._grades_later(usable[0].task) else usable
            if self._judge and scored:
                batches = [scored] if self._settings.groups else [[episode] for episode in scored]
                scored = [episode for batch in batches for episode in self._judged(batch)]
        except OSError as error:
            failure = {"ending": "harness_error", "outcome": None, "error": hide(repr(error))}
            scored = [episode.changed(**failure) for episode in usable]
        return scored + others

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        if self._judge:
            self._judge.close()

    def _graded(self, episodes: list[Episode]) -> list[Episode]:
        turns = [episode.turns[-1] for episode in episodes]
        replies = [Reply(self._reply_opening + turn.reply, turn.reply_ids) for turn in turns]
        steps: list[Step] = self._tasks.grade_replies(episodes[0].task, replies)  # type: ignore[attr-defined]
        return [
            _paid(episode, [step.reward]).changed(metrics=episode.metrics | dict(step.metrics))
            for episode, step in zip(episodes, steps, strict=True)
        ]

    def _judged(self, episodes: list[Episode]) -> list[Episode]:
        assert self._judge
        share = self._settings.share
        judged = []
        for episode, verdict in zip(episodes, self._judge.judge(episodes), strict=True):
            rewards = [(1 - share) * turn.env_reward for turn in episode.turns]
            rewards[-1] += share * verdict.score
            metrics = episode.metrics | {"judge_score": verdict.score, "own_reward": episode.outcome or 0.0}
            # The environment's word on success stands only while its reward counts.
            success = None if share == 1 else episode.success
            judged.append(_paid(episode, rewards).changed(metrics=metrics, judgement=verdict.reason, success=success))
        return judged


def _paid(episode: Episode, rewards: list[float]) -> Episode:
    return episode.with_turn_values(env_reward=rewards).changed(outcome=math.fsum(rewards))
