"""Signs that training has gone wrong, each told in plain words."""

import math
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean, pvariance

from pydantic import BaseModel

from spa_rl.config.rl import GuardConfig
from spa_rl.data.episode import Episode

_SMALLEST_FALL = 0.05
_STANDARD_ERRORS = 3
_DRIFT = 0.25
_ROUNDS_WITHOUT_GRADIENT = 3
# One sampled token that the policy has learned to avoid can put a single round's estimate of KL far over the limit.
_ROUNDS_WITH_HIGH_KL = 3


class _Window(BaseModel):
    """Consecutive online episodes."""

    outcomes: list[float] = []
    returns: list[float] = []
    n_at_turn_limit: int = 0
    # The turns of each episode that finished.
    lengths: list[int] = []

    def add(self, episodes: Sequence[Episode]) -> None:
        self.outcomes += [episode.outcome or 0.0 for episode in episodes]
        self.returns += [sum(episode.step_rewards) for episode in episodes]
        self.n_at_turn_limit += sum(episode.ending == "max_turns" for episode in episodes)
        self.lengths += [len(episode.turns) for episode in episodes if episode.ending == "finished"]

    def join(self, other: "_Window") -> None:
        self.outcomes += other.outcomes
        self.returns += other.returns
        self.n_at_turn_limit += other.n_at_turn_limit
        self.lengths += other.lengths

    @property
    def at_turn_limit(self) -> float:
        return self.n_at_turn_limit / len(self.outcomes)

    def share_as_short_as(self, turns: int) -> float:
        return self.lengths.count(turns) / len(self.outcomes)


class _History(BaseModel):
    # The last is still filling.
    windows: list[_Window] = [_Window()]
    # By the version of the policy that began them: episodes that wait for slower ones of that version.
    early: dict[int, _Window] = {}
    idle_rounds: int = 0
    high_kl_rounds: int = 0
    tripped: list[str] = []


class Guards:
    def __init__(self, settings: GuardConfig) -> None:
        self._settings = settings
        self.history = _History()

    @property
    def tripped(self) -> list[str]:
        return self.history.tripped

    def check(
        self, metrics: Mapping[str, float], online_episodes: Sequence[Episode], complete_version: float = math.inf
    ) -> dict[str, str]:
        """Return the guards that go off for the first time after this round.

        All episodes begun by `complete_version` or an earlier one have been trained on. Later ones are held back,
        since the quick episodes arrive first and would look like a change in behaviour.
        """
        found = dict(self._check_metrics(metrics))
        (*earlier, latest) = self.history.windows
        early = self.history.early
        for episode in online_episodes:
            early.setdefault(episode.policy_version, _Window()).add([episode])
        for version in [version for version in early if version <= complete_version]:
            latest.join(early.pop(version))
        if len(latest.outcomes) >= self._settings.window:
            found |= _check_behaviour(earlier, latest) if earlier else ()
            self.history.windows.append(_Window())
        new = {name: message for name, message in found.items() if name not in self.tripped}
        self.history.tripped += new
        return new

    def _check_metrics(self, metrics: Mapping[str, float]) -> Iterator[tuple[str, str]]:
        kl = metrics.get("kl", 0)
        self.history.high_kl_rounds = self.history.high_kl_rounds + 1 if kl > self._settings.kl else 0
        if self.history.high_kl_rounds >= _ROUNDS_WITH_HIGH_KL:
            finding = f"KL has been over guards.kl for {_ROUNDS_WITH_HIGH_KL} rounds, and is now {kl:.3g} a token."
            remedy = "Raise ppo.kl_weight, set ppo.kl_target, or lower ppo.learning_rate."
            yield "kl", f"The policy is far from where it began. {finding} {remedy}"
        if (gap := metrics.get("mismatch", 0)) > self._settings.mismatch:
            finding = f"The sampler's log-probabilities differ from the trainer's by {gap:.3g}, over guards.mismatch."
            yield "mismatch", f"{finding} Lower ppo.staleness, or check the server's model and precision."
        self.history.idle_rounds = 0 if metrics["gradient_share"] else self.history.idle_rounds + 1
        if self.history.idle_rounds >= _ROUNDS_WITHOUT_GRADIENT:
            finding = f"For {_ROUNDS_WITHOUT_GRADIENT} rounds no group gave a gradient: a task's episodes scored alike."
            yield "no_gradient", f"{finding} Raise ppo.temperature or ppo.group_size, or set ppo.task_pool=pass_rate."


def _check_behaviour(earlier: Sequence[_Window], latest: _Window) -> Iterator[tuple[str, str]]:
    first = earlier[0]
    best = max(earlier, key=lambda window: fmean(window.outcomes))
    was = fmean(best.outcomes)
    now = fmean(latest.outcomes)
    error = math.sqrt(sum(pvariance(window.outcomes) / len(window.outcomes) for window in (best, latest)))
    if was - now > max(_SMALLEST_FALL, _STANDARD_ERRORS * error) and fmean(latest.returns) > fmean(best.returns):
        rise = f"Training reward rose from {fmean(best.returns):.2f} to {fmean(latest.returns):.2f}"
        finding = f"{rise} while the true outcome fell from {was:.2f} to {now:.2f}, so the policy is gaming the reward."
        yield "reward_gamed", f"{finding} Set rewards.match_outcome=true and rewards.grounding_baseline=1."
    # A change of habit is no fault where the outcome gains by it.
    if now > fmean(first.outcomes):
        return
    if latest.at_turn_limit - first.at_turn_limit > _DRIFT:
        finding = f"{latest.at_turn_limit:.0%} of episodes now run out of turns, up from {first.at_turn_limit:.0%}."
        yield "turn_limit", f"{finding} If idling is paid, set rewards.grounding_baseline=1."
    shortest = min((length for window in (*earlier, latest) for length in window.lengths), default=0)
    before = first.share_as_short_as(shortest)
    after = latest.share_as_short_as(shortest)
    if after - before > _DRIFT:
        finding = f"{after:.0%} of episodes now end in {shortest} turns, the fewest seen, up from {before:.0%}."
        yield "shortest", f"{finding} If mistakes cost too much, bring rewards.invalid_action_penalty nearer to 0."
