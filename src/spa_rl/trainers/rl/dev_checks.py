"""Evaluating on the dev tasks during training, and keeping the policy that does best on them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from spa_rl.eval.metrics import compute_metrics
from spa_rl.rollout.sampler import Sampler
from spa_rl.runtime.console import say, warn
from spa_rl.runtime.log import Metrics
from spa_rl.trainers.rl.rounds import require_trainable


@dataclass
class DevChecks:
    """Where there is no sampler, they do nothing."""

    sampler: Sampler | None
    tasks: Sequence[int]
    seed: int
    keep_policy: Callable[[], None]
    # The evaluation's when training began. Changing that later must not undo the training.
    temperature: float
    scores: dict[int, float] = field(default_factory=dict)

    def check(self, number: int, gradient_share: float | None = None) -> Metrics:
        if self.sampler is None:
            return {}
        episodes = self.sampler.rollout(self.tasks, self.temperature, self.seed, number)
        require_trainable(episodes)
        metrics = compute_metrics(episodes)
        self.scores[number] = score = metrics["avg_reward"]
        groups = "" if gradient_share is None else f", and {gradient_share:.0%} of groups gave a gradient"
        say(f"  round {number}: dev score {score:.3f}{groups}")
        if score == max(self.scores.values()):
            self.keep_policy()
        return {"dev_score": score, "dev_success": metrics["task_completion_rate"]}

    def conclude(self) -> Metrics:
        if not self.scores:
            return {}
        best = max(reversed(self.scores), key=self.scores.__getitem__)
        if best == 0:
            warn("Every PPO checkpoint did worse on dev than the baseline, so the final model is the baseline.")
        scores = {"dev_score_before": self.scores[0], "dev_score": self.scores[best]}
        return {"best_round": best, **scores, "dev_temperature": self.temperature}
