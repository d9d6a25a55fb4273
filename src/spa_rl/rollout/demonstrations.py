"""An expert's episode for a task, replayed in the environment so that it can join the policy's own episodes."""

from collections.abc import Sequence

from spa_rl.config.recipe import Recipe
from spa_rl.data.episode import EXPERT_ROLLOUT, Episode
from spa_rl.data.renderer import Renderer
from spa_rl.envs.source import TaskSource
from spa_rl.rollout.attempt import Attempt, RolloutSetup
from spa_rl.rollout.engine import Completion
from spa_rl.rollout.scoring import Scorer
from spa_rl.runtime.errors import UserError


class Demonstrations:
    """The replay gives an expert's episode its outcome, and the same pages and tokens as the policy would see."""

    def __init__(self, recipe: Recipe, source: TaskSource, renderer: Renderer, recorded: Sequence[Episode]) -> None:
        self._renderer = renderer
        self._setup = RolloutSetup(renderer, source.tasks, recipe.rollout, recipe.model.max_context)
        self._scorer = Scorer(recipe, source.tasks, renderer.reply_opening)
        self._recorded: dict[int, list[Episode]] = {}
        self._replayed: dict[int, Episode | None] = {}
        training = set(source.splits.train)
        for episode in recorded:
            worded_alike = source.tasks_worded_like(episode)
            # A record's id may come from another list of tasks, so the wording decides where it is known.
            tasks = [episode.task] if worded_alike is None or episode.task in worded_alike else worded_alike
            for task in training.intersection(tasks):
                self._recorded.setdefault(task, []).append(episode)
        if not self._recorded:
            raise UserError(
                "ppo.add_experts needs expert episodes on training tasks, and none of them matches one. "
                "Give each record its task's `id`, or use algorithm=dpo."
            )

    @property
    def tasks(self) -> list[int]:
        return sorted(self._recorded)

    def best_for(self, task: int | None) -> Episode | None:
        """Return None if the task has no record that can be played to its end."""
        if task is None or task not in self._recorded:
            return None
        if task not in self._replayed:
            played = [episode for record in self._recorded[task] if (episode := self._replay(task, record))]
            self._replayed[task] = max(played, key=lambda episode: episode.outcome or 0.0, default=None)
        return self._replayed[task]

    def _replay(self, task: int, record: Episode) -> Episode | None:
        attempt = Attempt(self._setup, Episode(task=task, rollout=EXPERT_ROLLOUT), seed=0, version=0)
        attempt.begin()
        for turn in self._renderer.tokenize(record).turns:
            if not attempt.is_over:
                attempt.step(Completion(turn.reply_ids, []), 0)
        attempt.abandon()
        [episode] = self._scorer.score([attempt.episode])
        if not episode.trainable:
            return None
        paid = [turn.env_reward for turn in episode.turns]
        return episode.with_turn_values(progress=paid, reward=paid)
