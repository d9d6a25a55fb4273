"""One round of updates, under any advantage and loss, on offline or online episodes."""

import math
import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import fmean

import torch
from torch import Tensor

from spa_rl.algorithms import objectives
from spa_rl.algorithms.advantage import add_advantages, add_credit_advantages, for_each_turn
from spa_rl.algorithms.loss import UNITS, LossInputs
from spa_rl.config.rl import PpoConfig
from spa_rl.data.episode import Episode
from spa_rl.models.batches import chunks, micro_batches, plan_passes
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

    def train_round(self, episodes: Sequence[Episode], online: bool = False, stale: bool = False) -> dict[str, float]:
        """Update on episodes that have step rewards. Returns the round's metrics."""
        settings = self._settings
        experiences = self.make_experience(episodes, online, stale)
        model = self._policy.language_model
        updates = []
        for batch in self._batches(experiences):
            passes = plan_passes(model, [experience.episode for experience in batch], settings.micro_batch_tokens)
            split = [[batch[number] for number in numbers] for numbers in passes]
            updates.append(self.optimizer.step(split, partial(self.compute_loss, batch)))
        names = dict.fromkeys(name for update in updates for name in update if name != "mismatch")
        metrics = {name: fmean(update[name] for update in updates if name in update) for name in names}
        if online:
            # Only the first update sees the policy as the round found it.
            metrics["mismatch"] = updates[0]["mismatch"]
        metrics["kl_weight"] = self.kl_weight
        if settings.kl_target:
            self.kl_weight = objectives.adapted_kl_weight(self.kl_weight, metrics["kl"], settings.kl_target)
        useful = {experience.episode.task_key for experience in experiences if experience.advantages.any()}
        return metrics | {"groups_with_gradient": len(useful)}

    def make_experience(
        self, episodes: Sequence[Episode], online: bool = False, stale: bool = False
    ) -> list[Experience]:
        """It makes only the passes whose results are needed and not on record."""
        split = micro_batches(self._policy.language_model, episodes, self._settings.micro_batch_tokens)
        ordered = [episode for micro_batch in split for episode in micro_batch]
        if not all(map(_trained_lengths, ordered)):
            raise UserError("Every turn of one of PPO's episodes has trained=false. Remove that episode.")
        recorded = [_recorded_logprobs(episode) for episode in ordered]
        on_record = all(logprobs is not None for logprobs in recorded)

        def by_episode(outputs: Sequence[Tensor]) -> Sequence[Tensor]:
            return torch.cat(list(outputs)).to(DEVICE).split([sum(_trained_lengths(episode)) for episode in ordered])

        clip_to_current = self._loss_part.says("recomputes_old_logprobs") or (online and (stale or not on_record))
        current = recorded
        values = [[0.0] * len(episode.turns) for episode in ordered]
        if self._has_critic or clip_to_current:
            outputs = self.optimizer.read(
                lambda micro_batch: [output.cpu() for output in self._policy(micro_batch)], split
            )
            current = list(by_episode([logprobs for logprobs, _ in outputs]))
            every_value = torch.cat([turns for _, turns in outputs])
            values = [turns.tolist() for turns in every_value.split([len(episode.turns) for episode in ordered])]

        references: Sequence[Tensor | None] = [None] * len(ordered)
        if on_record and not online and all(episode.policy_version == 0 for episode in ordered):
            references = recorded  # The reference itself sampled these.
        elif self.kl_weight or self._loss_part.says("needs_reference") or not (online or on_record):
            references = by_episode(
                self.optimizer.read(lambda micro_batch: self._policy.reference_logprobs(micro_batch).cpu(), split)
            )

        experiences = []
        columns = ordered, recorded, current, references, self.compute_advantages(ordered, values)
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

    def _batches(self, experiences: Sequence[Experience]) -> Iterator[Sequence[Experience]]:
        """A task's episodes stay together, so that their common start is computed once."""
        groups = defaultdict(list)
        for experience in sorted(experiences, key=lambda each: (str(each.episode.task_key), each.episode.rollout)):
            groups[experience.episode.task_key].append(experience)
        for _ in range(self._settings.passes):
            shuffled = self._rng.sample(list(groups.values()), len(groups))
            yield from chunks([experience for group in shuffled for experience in group], self._settings.batch_size)

    def compute_advantages(self, episodes: Sequence[Episode], values: list[list[float]]) -> list[list[float]]:
        """Fills in each turn's `advantage`. Returns what the critic is fitted to."""
        for episode, own in zip(episodes, values, strict=True):
            for turn, value in zip(episode.turns, own, strict=True):
                turn.value = value if self._has_critic else None
        add_advantages(self._advantage_part, self._advantage, episodes)
        if self._settings.credit_weight:
            add_credit_advantages(episodes, self._settings.credit_weight)
        if not self._has_critic:
            return values
        return for_each_turn(self._advantage_part, self._advantage.value_targets(episodes), episodes)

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


def _count(experiences: Sequence[Experience], unit: str) -> int:
    """Of the trained tokens, turns or episodes."""
    if unit == "episodes":
        return len(experiences)
    return sum(len(one.old_logprobs if unit == "tokens" else one.advantages) for one in experiences)


def _trained_lengths(episode: Episode) -> list[int]:
    return [len(span) for span in episode.trained_spans]


def _recorded_logprobs(episode: Episode) -> Tensor | None:
    """The sampler's, if it gave one for every trained token."""
    turns = [turn for turn in episode.turns if turn.trained]
    if any(len(turn.logprobs) != len(turn.reply_ids) for turn in turns):
        return None
    return torch.tensor([logprob for turn in turns for logprob in turn.logprobs], device=DEVICE)
