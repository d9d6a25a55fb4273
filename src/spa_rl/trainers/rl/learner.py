"""A round of updates, under any advantage and loss, on offline or online episodes."""

import math
import random
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby, islice
from statistics import fmean
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from spa_rl.algorithms import objectives
from spa_rl.algorithms.advantage import (
    for_each_turn,
    is_left_out,
    with_advantages,
    with_credit_advantages,
    with_distillation,
)
from spa_rl.algorithms.advantages.distill import teacher_kl
from spa_rl.algorithms.loss import UNITS, LossInputs
from spa_rl.config.rl import PpoConfig
from spa_rl.data.episode import EXPERT_ROLLOUT, Episode
from spa_rl.data.group import Group, episodes_in, with_episodes
from spa_rl.models.batches import chunks, plan_passes
from spa_rl.models.policy import Policy
from spa_rl.optim.optimizer import Optimizer
from spa_rl.runtime.errors import UserError
from spa_rl.runtime.log import apart_from_ours
from spa_rl.runtime.ranks import DEVICE
from spa_rl.trainers.rl.experience import Experience, Reading, count_units, recorded_logprobs, trained_lengths

if TYPE_CHECKING:  # That module brings in the servers, which the GPU benchmark does without.
    from spa_rl.trainers.rl.teacher import Teacher

# In each pass, where entropy is only logged. That keeps its cost to a fraction of the head's.
_TOKENS_FOR_ENTROPY = 128


@dataclass(frozen=True)
class Update:
    """The results of one round of training."""

    # The groups that it was given, less any experts. Their turns have advantages, and values where there is a critic.
    groups: list[Group]
    # The episodes that were in the loss.
    trained: list[Episode]
    n_groups_with_gradient: int
    metrics: dict[str, float]


class Learner:
    def __init__(self, policy: Policy, settings: PpoConfig, total_steps: int, rng: random.Random) -> None:
        self._policy = policy
        self._settings = settings
        self._rng = rng
        self._advantage_part = settings.part("advantage")
        self._advantage = self._advantage_part.build()
        self._has_critic = self._advantage_part.can("value_targets")
        self._loss_part = settings.part("loss")
        self._loss = self._loss_part.build()
        self._unit = self._loss_part.says("averages", "tokens")
        if self._unit not in UNITS:
            raise self._loss_part.mistake(f"averages {self._unit!r}. Choose one of: {', '.join(UNITS)}")
        self._needs_groups = self._unit == "groups" or self._loss_part.says("needs_groups")
        self._is_supervised = self._loss_part.says("supervised")
        self.teacher: Teacher | None = None
        self.kl_weight = settings.kl_weight
        heads = [(policy.value_head, settings.value_learning_rate)] if self._has_critic else []
        self.optimizer = Optimizer(policy.language_model, settings, total_steps, heads)

    def train_round(self, groups: Sequence[Group], online: bool = False, stale: bool = False) -> Update:
        """Update the policy on groups whose episodes have step rewards."""
        if not groups:
            return Update([], [], 0, {})
        settings = self._settings
        groups, experiences = self._prepare(groups, online, stale)
        by_group = [list(own) for _, own in groupby(experiences, lambda experience: experience.group)]
        steps = [self._step(batch) for batch in self._batches(by_group)]

        names = dict.fromkeys(name for step in steps for name in step if name != "mismatch")
        metrics = {name: fmean(step[name] for step in steps if name in step) for name in names}
        if online and steps:
            # Only the first step sees the policy as the round found it.
            metrics["mismatch"] = steps[0]["mismatch"]
        metrics["kl_weight"] = self.kl_weight
        if settings.kl_target and steps:
            self.kl_weight = objectives.adapted_kl_weight(self.kl_weight, metrics["kl"], settings.kl_target)
        if self.teacher:
            metrics["teacher_kl"] = teacher_kl(episodes_in(groups))
        if settings.add_experts:
            metrics["groups_with_expert"] = sum(group.episodes[0].rollout == EXPERT_ROLLOUT for group in groups)
            groups = [replace(group, episodes=_without_experts(group.episodes)) for group in groups]
        n_useful = sum(any(experience.advantages.any() for experience in group) for group in by_group)
        return Update(groups, [experience.episode for experience in experiences], n_useful, metrics)

    def make_experience(self, groups: Sequence[Group], online: bool = False, stale: bool = False) -> list[Experience]:
        """Return an experience for each episode that the advantage does not leave out, in order."""
        return self._prepare(groups, online, stale)[1]

    def _prepare(self, groups: Sequence[Group], online: bool, stale: bool) -> tuple[list[Group], list[Experience]]:
        """Return the groups with their advantages, and the experiences. A pass is made only for what is not known."""
        episodes = episodes_in(groups)
        if not all(map(trained_lengths, episodes)):
            raise UserError("Every turn of an episode for RL has trained=false. Remove that episode.")
        if self._is_supervised:
            episodes = [
                one.changed(temperature=1.0).with_turn_values(logprobs=[[]] * len(one.turns)) for one in episodes
            ]
        on_record = all(recorded_logprobs(episode) is not None for episode in episodes)

        # Stale tokens are clipped against their sampler. Against the current policy, each round could push them
        # further before any episode showed the harm.
        clip_to_current = self._loss_part.says("recomputes_old_logprobs") or (online and not on_record)
        clip_to_current = clip_to_current and not self._is_supervised
        current: Sequence[Tensor | None] = [None] * len(episodes)
        values: Sequence[Sequence[float | None]] = [[None] * len(episode.turns) for episode in episodes]
        if self._has_critic or clip_to_current or self.teacher:
            current, critics_values = self._reading(episodes).logprobs_and_values()
            values = critics_values if self._has_critic else values
        episodes = [episode.with_turn_values(value=own) for episode, own in zip(episodes, values, strict=True)]

        groups = self._with_advantages(with_episodes(groups, episodes), current)
        episodes = episodes_in(groups)
        numbers = [number for number, group in enumerate(groups) for _ in group.episodes]
        columns = zip(episodes, current, self._value_targets(episodes), numbers, strict=True)
        kept = [row for row in columns if not is_left_out(row[0])]
        references = self._reference_logprobs([row[0] for row in kept], online, on_record)

        experiences = []
        for (episode, now, targets, number), reference in zip(kept, references, strict=True):
            sampler = recorded_logprobs(episode)
            if self._is_supervised:
                sampler = torch.zeros(sum(trained_lengths(episode)), device=DEVICE)  # No loss reads these.
            elif sampler is None:
                # The reference sampled an offline episode, and the policy as it stands an online one.
                sampler = now if online else reference
            old = now if clip_to_current else sampler
            assert sampler is not None and old is not None
            trained = sampler.new_tensor([turn.advantage for turn in episode.turns if turn.trained])
            off_policy = (stale or not online) and not self._is_supervised
            experiences.append(
                Experience(episode, sampler, old, reference, trained, sampler.new_tensor(targets), off_policy, number)
            )
        return groups, experiences

    def _reading(self, episodes: Sequence[Episode]) -> Reading:
        return Reading(self._policy, self.optimizer, episodes, self._settings.micro_batch_tokens)

    def _reference_logprobs(
        self, episodes: Sequence[Episode], online: bool, on_record: bool
    ) -> Sequence[Tensor | None]:
        if on_record and not online and all(episode.policy_version == 0 for episode in episodes):
            return list(map(recorded_logprobs, episodes))  # The reference itself sampled these.
        lacks_sampler = not (online or on_record or self._is_supervised)
        if episodes and (self.kl_weight or self._loss_part.says("needs_reference") or lacks_sampler):
            return self._reading(episodes).reference_logprobs()
        return [None] * len(episodes)

    def _with_advantages(self, groups: Sequence[Group], current: Sequence[Tensor | None]) -> list[Group]:
        settings = self._settings
        if self.teacher:
            episodes = episodes_in(groups)
            columns = zip(episodes, current, self.teacher(episodes), strict=True)
            groups = with_episodes(groups, [_with_logprobs(*row) for row in columns])
        groups = with_advantages(self._advantage_part, self._advantage, groups)
        if settings.credit_weight:
            groups = [with_credit_advantages(group, settings.credit_weight) for group in groups]
        if settings.distill_weight:
            groups = [with_distillation(group, settings.distill_weight) for group in groups]
        return groups

    def _value_targets(self, episodes: Sequence[Episode]) -> list[list[float]]:
        if not self._has_critic:
            return [[0.0] * len(episode.turns) for episode in episodes]
        return for_each_turn(self._advantage_part, self._advantage.value_targets(episodes), episodes)

    def _batches(self, by_group: list[list[Experience]]) -> Iterator[Sequence[Experience]]:
        """A group's episodes stay together, so that their common start is computed once."""
        groups = [sorted(group, key=lambda experience: experience.episode.rollout) for group in by_group]
        groups.sort(key=lambda group: str(group[0].episode.task_key))
        for _ in range(self._settings.passes):
            shuffled = self._rng.sample(groups, len(groups))
            if self._needs_groups:
                yield from _whole_groups(shuffled, self._settings.batch_size)
            else:
                yield from chunks([experience for group in shuffled for experience in group], self._settings.batch_size)

    def _step(self, batch: Sequence[Experience]) -> dict[str, float]:
        # A user's loss may read whole episodes, and a loss for each episode must.
        if self._unit in ("tokens", "turns") and not self._loss_part.is_users:
            batch = [piece for experience in batch for piece in experience.split_into_rows()]
        if self._needs_groups:
            micro_batches = [list(own) for _, own in groupby(batch, lambda experience: experience.group)]
        else:
            episodes = [experience.episode for experience in batch]
            passes = plan_passes(self._policy.language_model, episodes, self._settings.micro_batch_tokens)
            micro_batches = [[batch[number] for number in numbers] for numbers in passes]
        return self.optimizer.step(micro_batches, partial(self.compute_loss, batch))

    def compute_loss(self, batch: Sequence[Experience], micro_batch: Sequence[Experience]) -> dict[str, Tensor]:
        """The micro-batch's share of the batch's means."""

        def joined(name: str) -> Tensor:
            return torch.cat([getattr(experience, name) for experience in micro_batch])

        def of_each_token(of_turns: list[Any]) -> Tensor:
            return torch.tensor([value for own in of_turns for value in own], device=DEVICE)

        episodes = [experience.episode for experience in micro_batch]
        turns = [turn for episode in episodes for turn in episode.turns if turn.trained]
        logprobs, values, entropies = self._policy.with_entropies(episodes)
        sampler_logprobs = logprobs.detach() if self._is_supervised else joined("sampler_logprobs")
        token_advantages = None
        if any(turn.token_advantages for turn in turns):
            token_advantages = of_each_token(
                [turn.token_advantages or [turn.advantage] * len(turn.reply_ids) for turn in turns]
            )
        inputs = LossInputs(
            logprobs=logprobs,
            old_logprobs=sampler_logprobs if self._is_supervised else joined("old_logprobs"),
            reference_logprobs=None if micro_batch[0].reference_logprobs is None else joined("reference_logprobs"),
            turn_advantages=joined("advantages"),
            turn_lengths=[length for experience in micro_batch for length in trained_lengths(experience.episode)],
            episode_lengths=[len(experience.old_logprobs) for experience in micro_batch],
            token_advantages=token_advantages,
            token_ids=of_each_token([turn.reply_ids for turn in turns]),
            teacher_logprobs=of_each_token([turn.teacher_logprobs for turn in turns]) if self.teacher else None,
            episodes=episodes,
            group_sizes=list(Counter(one.group for one in micro_batch).values()) if self._needs_groups else None,
        )

        def in_units(of_tokens: Tensor) -> Tensor:
            if self._unit == "tokens":
                return of_tokens
            if self._unit == "groups":
                return torch.stack([own.mean() for own in inputs.episode_means(of_tokens).split(inputs.group_sizes)])
            return inputs.turn_means(of_tokens) if self._unit == "turns" else inputs.episode_means(of_tokens)

        n_units = count_units(batch, self._unit)
        cap = self._settings.importance_cap
        drift = logprobs.detach() - sampler_logprobs

        losses, own_metrics = self._policy_loss(inputs, count_units(micro_batch, self._unit))
        metrics = {name: value.detach().float().mean() * len(losses) / n_units for name, value in own_metrics.items()}
        weights = objectives.importance_weights(in_units(inputs.old_logprobs - sampler_logprobs), cap)
        metrics["policy_loss"] = (weights * losses).sum() / n_units
        metrics["mismatch"] = drift.abs().sum() / count_units(batch, "tokens")
        if inputs.reference_logprobs is not None:
            kl = objectives.kl_to_reference(logprobs, inputs.reference_logprobs)
            if micro_batch[0].off_policy:
                # The estimator is a mean over the policy's own tokens. With constant weights, so is its gradient.
                kl = kl * objectives.importance_weights(drift, cap)
            metrics["kl"] = in_units(kl).sum() / n_units
        loss = metrics["policy_loss"] + self.kl_weight * metrics.get("kl", 0)
        if weight := self._settings.entropy_weight:
            mean_entropy = entropies(1).mean()
        else:
            with torch.no_grad():
                mean_entropy = entropies(math.ceil(len(logprobs) / _TOKENS_FOR_ENTROPY)).mean()
        metrics["entropy"] = mean_entropy * len(logprobs) / count_units(batch, "tokens")
        if weight:
            loss = loss - weight * metrics["entropy"]
        if self._has_critic:
            n_turns = sum(len(experience.returns) for experience in batch)
            metrics["value_loss"] = objectives.value_loss(values, joined("returns")).sum() / n_turns
        return metrics | {"loss": loss + metrics.get("value_loss", 0)}

    def _policy_loss(self, inputs: LossInputs, n_units: int) -> tuple[Tensor, dict[str, Tensor]]:
        result = self._loss(inputs)
        losses, metrics = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
        if not isinstance(losses, Tensor) or losses.shape != (n_units,):
            found = f"a tensor of shape {list(losses.shape)}" if isinstance(losses, Tensor) else f"{losses!r:.80}"
            raise self._loss_part.mistake(
                f"returned {found}. Return a value for each of the {n_units} {self._unit}, and take no mean"
            )
        if not losses.requires_grad:
            raise self._loss_part.mistake("returned a loss with no gradient. Compute it from inputs.logprobs")
        if not isinstance(metrics, dict) or not all(isinstance(one, Tensor | float | int) for one in metrics.values()):
            raise self._loss_part.mistake(f"gave {metrics!r:.80} as its metrics. Give a dict of tensors or numbers")
        return losses, {name: torch.as_tensor(value) for name, value in apart_from_ours(metrics, "loss").items()}


def _whole_groups(groups: Sequence[list[Experience]], size: int) -> Iterator[list[Experience]]:
    """Yield batches of at most `size` episodes that split no group. A larger group is a batch of its own."""
    batch: list[Experience] = []
    for group in groups:
        if batch and len(batch) + len(group) > size:
            yield batch
            batch = []
        batch += group
    if batch:
        yield batch


def _with_logprobs(episode: Episode, student: Tensor | None, teacher: list[list[float]]) -> Episode:
    """`student` has the tokens of the trained turns alone."""
    assert student is not None
    remaining = iter(student.tolist())
    by_turn = [list(islice(remaining, len(turn.reply_ids) * turn.trained)) for turn in episode.turns]
    return episode.with_turn_values(student_logprobs=by_turn, teacher_logprobs=teacher)


def _without_experts(episodes: Sequence[Episode]) -> list[Episode]:
    return [episode for episode in episodes if episode.rollout != EXPERT_ROLLOUT]
