"""Evaluating on the dev tasks during training, and keeping the policy that does best on them."""

import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

from spa_rl.config.recipe import Recipe
from spa_rl.data.episode import Episode
from spa_rl.eval.metrics import compute_metrics, scores_by_source
from spa_rl.rollout.producer import ProducerLink
from spa_rl.rollout.worker import Job, ending_metrics, new_episodes
from spa_rl.runtime import world
from spa_rl.runtime.console import warn
from spa_rl.runtime.errors import UserError
from spa_rl.runtime.log import Metrics


class DevChecks:
    """The dev checks, of which at most one runs at a time.

    If the producer works in the background, training goes on meanwhile.
    """

    def __init__(
        self, recipe: Recipe, link: ProducerLink, tasks: Sequence[int], best: Path, save_policy: Callable[[Path], None]
    ) -> None:
        self._recipe = recipe
        self._link = link
        self._tasks = tasks
        self._best = best
        self._candidate = best.with_name("candidate")
        self._save_policy = save_policy
        self._under_way: tuple[int, Job] | None = None
        # This is the evaluation's temperature when training began. Changing that later must not undo the training.
        self.temperature = recipe.eval.temperature
        self.scores: dict[int, float] = {}

    def start(self, number: int) -> None:
        """Start to check the policy as it stands after this many rounds."""
        assert self._under_way is None
        job = Job(new_episodes(self._tasks, self.temperature), self._recipe.seed_for("dev"))
        self._link.publish(number)
        self._link.start(job)
        self._under_way = number, job
        if self._link.in_background:
            self._save_policy(self._candidate)  # The trainer will have moved on when the score is known.

    def must_wait(self) -> bool:
        """Whether `finish` would make the trainer wait for a check that the producer is playing in the background."""
        return self._under_way is not None and self._link.in_background and not self._link.is_done(self._under_way[1])

    def finish(self) -> Metrics:
        """Return the metrics of the check that is under way, if there is one."""
        if self._under_way is None:
            return {}
        number, job = self._under_way
        self._under_way = None
        episodes = self._link.episodes_of(job)
        require_trainable(episodes)
        metrics = compute_metrics(episodes)
        self.scores[number] = score = metrics["avg_reward"]
        if score == max(self.scores.values()):
            self._keep_as_best()
        of_environments = scores_by_source(episodes, "dev_score") if self._recipe.environments else {}
        return {"dev_score": score, "dev_success": metrics["task_completion_rate"], **of_environments}

    def conclude(self) -> Metrics:
        best = max(reversed(self.scores), key=self.scores.__getitem__)
        if best == 0:
            warn("Every RL checkpoint did worse on dev than the baseline, so the final model is the baseline.")
        scores = {"dev_score_before": self.scores[0], "dev_score": self.scores[best]}
        return {"best_round": best, **scores, "dev_temperature": self.temperature}

    def _keep_as_best(self) -> None:
        if not self._link.in_background:
            self._save_policy(self._best)
        elif world.IS_MAIN:
            shutil.copytree(self._candidate, self._best, dirs_exist_ok=True)


def require_trainable(episodes: Sequence[Episode]) -> None:
    if not any(episode.trainable for episode in episodes):
        raise UserError(f"No episode of an RL round could be sampled: {ending_metrics(episodes)['endings']}.")
