"""One round of updates, under any advantage and loss, on offline or online episodes."""

import math
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import fmean

import torch
from torch import Tensor

from spa_rl.algorithms import objectives
from spa_rl.algorithms.advantage import for_each_turn, with_advantages, with_credit_advantages
from spa_rl.algorithms.loss import UNITS, LossInputs
from spa_rl.config.rl import PpoConfig
from spa_rl.data.episode import Episode, rows_of
from spa_rl.data.group import Group, episodes_in, with_episodes
from spa_rl.models.batches import chunks, plan_passes
from spa_rl.models.policy import Policy
from spa_rl.optim.optimizer import Optimizer
from spa_rl.runtime.errors import UserError
from spa_rl.runtime.log import apart_from_ours
from spa_rl.runtime.ranks import DEVICE

# In each pass, where entropy is only logged. That keeps its cost to a fraction of the head's.
_TOKENS_FOR_ENTROPY = 128


@dataclass
class Experience:
    """An episode, and the numbers that stay fixed while a round trains on it.

    A turn that is not `trained` is a time step like any other, with a value and a reward. Its tokens are in no loss.
    """

    episode: Episode
    # Under the policy that sampled it, and the one that the clip holds the update near.
    sampler_logprobs: Tensor  # [trained tokens]
    old_logprobs: Tensor  # [trained tokens]
    # None without a KL term.
    reference_logprobs: Tensor | None
    advantages: Tensor  # [trained turns]
    returns: Tensor  # [turns]
    # Whether another policy than the one that began the round may have sampled it.
    off_policy: bool

    def split_into_rows(self) -> list["Experience"]:
        """Return a piece for each row, so that a long episode can be spread over several micro-batches."""
        rows = self.episode.rows
        lengths = [_trained_lengths(row) for row in rows]
        if len(rows) == 1 or not all(lengths):
            return [self]
        n_tokens = [sum(own) for own in lengths]
        references = [None] * len(rows) if self.reference_logprobs is None else self.reference_logprobs.split(n_tokens)
        pieces = zip(
            rows,
            self.sampler_logprobs.split(n_tokens),
            self.old_logprobs.split(n_tokens),
            references,
            self.advantages.split([len(own) for own in lengths]),
            self.returns.split([len(row.turns) for row in rows]),
            [self.off_policy] * len(rows),
            strict=True,
        )
        return [Experience(*piece) for piece in pieces]


@dataclass(frozen=True)
class Update:
    """What one round of training did."""

    # The groups that it trained on. Their turns have advantages, and values where there is a critic.
    groups: list[Group]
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
        self.kl_weight = settings.kl_weight
        heads = [(policy.value_head, settings.value_learning_rate)] if self._has_critic else []
        self.optimizer = Optimizer(policy.language_model, settings, total_steps, heads)

    def train_round(self, groups: Sequence[Group], online: bool = False, stale: bool = False) -> Update:
        """Update the policy on groups whose episodes have step rewards."""
        if not groups:
            return Update([], 0, {})
        settings = self._settings
        experiences = self.make_experience(groups, online, stale)
        groups = with_episodes(groups, [experience.episode for experience in experiences])
        remaining = iter(experiences)
        by_group = [[next(remaining) for _ in group.episodes] for group in groups]
        steps = [self._step(batch) for batch in self._batches(by_group)]

        names = dict.fromkeys(name for step in steps for name in step if name != "mismatch")
        metrics = {name: fmean(step[name] for step in steps if name in step) for name in names}
        if online:
            # Only the first step sees the policy as the round found it.
            metrics["mismatch"] = steps[0]["mismatch"]
        metrics["kl_weight"] = self.kl_weight
        if settings.kl_target:
            self.kl_weight = objectives.adapted_kl_weight(self.kl_weight, metrics["kl"], settings.kl_target)
        n_useful = sum(any(experience.advantages.any() for experience in group) for group in by_group)
        return Update(groups, n_useful, metrics)

    def make_experience(self, groups: Sequence[Group], online: bool = False, stale: bool = False) -> list[Experience]:
        """Return an experience for each episode, in order. A pass is made only for numbers that are not on record."""
        episodes = episodes_in(groups)
        if not all(map(_trained_lengths, episodes)):
            raise UserError("Every turn of one of PPO's episodes has trained=false. Remove that episode.")
        recorded = [_recorded_logprobs(episode) for episode in episodes]
        on_record = all(logprobs is not None for logprobs in recorded)
        reading = _Reading(self._policy, self.optimizer, episodes, self._settings.micro_batch_tokens)

        # Stale tokens are clipped against their sampler. Against the current policy, each round could push them
        # further before any episode showed the harm.
        clip_to_current = self._loss_part.says("recomputes_old_logprobs") or (online and not on_record)
        current: Sequence[Tensor | None] = recorded
        values: Sequence[Sequence[float | None]] = [[None] * len(episode.turns) for episode in episodes]
        if self._has_critic or clip_to_current:
            current, critics_values = reading.logprobs_and_values()
            values = critics_values if self._has_critic else values

        references: Sequence[Tensor | None] = [None] * len(episodes)
        if on_record and not online and all(episode.policy_version == 0 for episode in episodes):
            references = recorded  # The reference itself sampled these.
        elif self.kl_weight or self._loss_part.says("needs_reference") or not (online or on_record):
            references = reading.reference_logprobs()

        with_values = [episode.with_turn_values(value=own) for episode, own in zip(episodes, values, strict=True)]
        episodes = episodes_in(self._with_advantages(with_episodes(groups, with_values)))
        experiences = []
        columns = episodes, recorded, current, references, self._value_targets(episodes)
        for episode, sampler, now, reference, targets in zip(*columns, strict=True):
            if sampler is None:
                # The reference sampled an offline episode, and the policy as it stands an online one.
                sampler = now if online else reference
            old = now if clip_to_current else sampler
            assert sampler is not None and old is not None
            trained = sampler.new_tensor([turn.advantage for turn in episode.turns if turn.trained])
            experiences.append(
                Experience(episode, sampler, old, reference, trained, sampler.new_tensor(targets), stale or not online)
            )
        return experiences

    def _with_advantages(self, groups: Sequence[Group]) -> list[Group]:
        groups = with_advantages(self._advantage_part, self._advantage, groups)
        weight = self._settings.credit_weight
        return [with_credit_advantages(group, weight) for group in groups] if weight else groups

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
            yield from chunks([experience for group in shuffled for experience in group], self._settings.batch_size)

    def _step(self, batch: Sequence[Experience]) -> dict[str, float]:
        # A user's loss may read whole episodes, and a loss for each episode must.
        if self._unit != "episodes" and not self._loss_part.is_users:
            batch = [piece for experience in batch for piece in experience.split_into_rows()]
        episodes = [experience.episode for experience in batch]
        passes = plan_passes(self._policy.language_model, episodes, self._settings.micro_batch_tokens)
        micro_batches = [[batch[number] for number in numbers] for numbers in passes]
        return self.optimizer.step(micro_batches, partial(self.compute_loss, batch))

    def compute_loss(self, batch: Sequence[Experience], micro_batch: Sequence[Experience]) -> dict[str, Tensor]:
        """The micro-batch's share of the batch's means."""

        def joined(name: str) -> Tensor:
            return torch.cat([getattr(experience, name) for experience in micro_batch])

        logprobs, values, entropies = self._policy.with_entropies([experience.episode for experience in micro_batch])
        inputs = LossInputs(
            logprobs=logprobs,
            old_logprobs=joined("old_logprobs"),
            reference_logprobs=None if micro_batch[0].reference_logprobs is None else joined("reference_logprobs"),
            turn_advantages=joined("advantages"),
            turn_lengths=[length for experience in micro_batch for length in _trained_lengths(experience.episode)],
            episode_lengths=[len(experience.old_logprobs) for experience in micro_batch],
        )

        def in_units(of_tokens: Tensor) -> Tensor:
            if self._unit == "tokens":
                return of_tokens
            return inputs.turn_means(of_tokens) if self._unit == "turns" else inputs.episode_means(of_tokens)

        n_units = _count(batch, self._unit)
        cap = self._settings.importance_cap
        drift = logprobs.detach() - joined("sampler_logprobs")

        losses, own_metrics = self._policy_loss(inputs, _count(micro_batch, self._unit))
        metrics = {name: value.detach().float().mean() * len(losses) / n_units for name, value in own_metrics.items()}
        weights = objectives.importance_weights(in_units(inputs.old_logprobs - joined("sampler_logprobs")), cap)
        metrics["policy_loss"] = (weights * losses).sum() / n_units
        metrics["mismatch"] = drift.abs().sum() / _count(batch, "tokens")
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
        metrics["entropy"] = mean_entropy * len(logprobs) / _count(batch, "tokens")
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


class _Reading:
    """Forward passes with no gradient over some episodes. The results come for each episode, in order."""

    def __init__(self, policy: Policy, optimizer: Optimizer, episodes: Sequence[Episode], budget: int) -> None:
        self._policy = policy
        self._optimizer = optimizer
        self._episodes = episodes
        self._rows = rows_of(episodes)
        self._passes = plan_passes(policy.language_model, self._rows, budget)
        self._micro_batches = [[self._rows[number] for number in numbers] for numbers in self._passes]

    def logprobs_and_values(self) -> tuple[Sequence[Tensor], list[list[float]]]:
        outputs = self._optimizer.read(lambda rows: [own.cpu() for own in self._policy(rows)], self._micro_batches)
        logprobs = self._by_episode([logprobs for logprobs, _ in outputs], _n_trained_tokens)
        values = self._by_episode([values for _, values in outputs], lambda episode: len(episode.turns))
        return logprobs, [own.tolist() for own in values]

    def reference_logprobs(self) -> Sequence[Tensor]:
        outputs = self._optimizer.read(lambda rows: self._policy.reference_logprobs(rows).cpu(), self._micro_batches)
        return self._by_episode(outputs, _n_trained_tokens)

    def _by_episode(self, outputs: list[Tensor], size: Callable[[Episode], int]) -> Sequence[Tensor]:
        order = [number for numbers in self._passes for number in numbers]
        by_row = dict(zip(order, torch.cat(outputs).split([size(self._rows[number]) for number in order]), strict=True))
        joined = torch.cat([by_row[number] for number in range(len(self._rows))])
        return joined.to(DEVICE).split([size(episode) for episode in self._episodes])


def _count(experiences: Sequence[Experience], unit: str) -> int:
    """Of the trained tokens, turns or episodes."""
    if unit == "episodes":
        return len(experiences)
    return sum(len(one.old_logprobs if unit == "tokens" else one.advantages) for one in experiences)


def _trained_lengths(episode: Episode) -> list[int]:
    return [len(span) for span in episode.trained_spans]


def _n_trained_tokens(episode: Episode) -> int:
    return sum(_trained_lengths(episode))


def _recorded_logprobs(episode: Episode) -> Tensor | None:
    """The sampler's, if it gave one for every trained token."""
    turns = [turn for turn in episode.turns if turn.trained]
    if any(len(turn.logprobs) != len(turn.reply_ids) for turn in turns):
        return None
    return torch.tensor([logprob for turn in turns for logprob in turn.logprobs], device=DEVICE)
