"""One round of updates, under any advantage and loss, on stored or live episodes."""

from __future__ import annotations

import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import fmean
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from spa_rl.algorithms import objectives, returns
from spa_rl.models.batches import chunks, micro_batches, plan_passes
from spa_rl.models.policy import Policy
from spa_rl.optim.optimizer import Optimizer
from spa_rl.runtime.errors import UserError
from spa_rl.runtime.ranks import DEVICE

if TYPE_CHECKING:
    from spa_rl.config.recipe import PpoConfig
    from spa_rl.data.episode import Episode

_USUAL_CLIPS = {"token": objectives.Clip(0.2, 0.2), "gspo": objectives.Clip(3e-4, 4e-4)}


@dataclass
class Experience:
    """An episode, and the figures that stay fixed while a round trains on it.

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


class PpoTrainer:
    def __init__(self, policy: Policy, settings: PpoConfig, total_steps: int, rng: random.Random) -> None:
        self._policy = policy
        self._settings = settings
        self._rng = rng
        self._has_critic = settings.advantage == "gae"
        self._by_turn = settings.loss == "gspo"
        usual = _USUAL_CLIPS[settings.loss]
        self._clip = objectives.Clip(settings.clip or usual.low, settings.clip_high or settings.clip or usual.high)
        self.kl_weight = settings.kl_weight
        heads = [(policy.value_head, settings.value_learning_rate)] if self._has_critic else []
        self.optimizer = Optimizer(policy.language_model, settings, total_steps, heads)

    def train_round(self, episodes: Sequence[Episode], live: bool = False, stale: bool = False) -> dict[str, float]:
        """Update on episodes that have step rewards. Returns the round's figures."""
        settings = self._settings
        experiences = self.make_experience(episodes, live, stale)
        model = self._policy.language_model
        updates = []
        for batch in self._batches(experiences):
            passes = plan_passes(model, [experience.episode for experience in batch], settings.micro_batch_tokens)
            parts = [[batch[number] for number in numbers] for numbers in passes]
            updates.append(self.optimizer.step(parts, partial(self.compute_loss, batch)))
        metrics = {name: fmean(update[name] for update in updates) for name in updates[0] if name != "mismatch"}
        if live:
            # Only the first update sees the policy as the round found it.
            metrics["mismatch"] = updates[0]["mismatch"]
        metrics["kl_weight"] = self.kl_weight
        if settings.kl_target:
            self.kl_weight = objectives.adapted_kl_weight(self.kl_weight, metrics["kl"], settings.kl_target)
        useful = {experience.episode.task_key for experience in experiences if experience.advantages.any()}
        return metrics | {"groups_with_gradient": len(useful)}

    def make_experience(self, episodes: Sequence[Episode], live: bool = False, stale: bool = False) -> list[Experience]:
        """It makes only the passes whose figures are needed and not on record."""
        parts = micro_batches(self._policy.language_model, episodes, self._settings.micro_batch_tokens)
        ordered = [episode for part in parts for episode in part]
        if not all(map(_trained_lengths, ordered)):
            raise UserError("Every turn of one of PPO's episodes has trained=false. Remove that episode.")
        recorded = [_recorded_logprobs(episode) for episode in ordered]
        on_record = all(logprobs is not None for logprobs in recorded)

        def by_episode(outputs: Sequence[Tensor]) -> Sequence[Tensor]:
            return torch.cat(list(outputs)).to(DEVICE).split([sum(_trained_lengths(episode)) for episode in ordered])

        # GSPO's clip is narrower than the rounding between a sampler and a trainer.
        clip_to_current = self._by_turn or (live and (stale or not on_record))
        current = recorded
        values = [[0.0] * len(episode.turns) for episode in ordered]
        if self._has_critic or clip_to_current:
            outputs = self.optimizer.read(lambda part: [output.cpu() for output in self._policy(part)], parts)
            current = list(by_episode([logprobs for logprobs, _ in outputs]))
            every_value = torch.cat([turns for _, turns in outputs])
            values = [turns.tolist() for turns in every_value.split([len(episode.turns) for episode in ordered])]

        references: Sequence[Tensor | None] = [None] * len(ordered)
        if on_record and not live and all(episode.policy_version == 0 for episode in ordered):
            references = recorded  # The reference itself sampled these.
        elif self.kl_weight or not (live or on_record):
            references = by_episode(
                self.optimizer.read(lambda part: self._policy.reference_logprobs(part).cpu(), parts)
            )

        experiences = []
        columns = ordered, recorded, current, references, *self.compute_advantages(ordered, values)
        for episode, sampler, now, reference, gains, targets in zip(*columns, strict=True):
            if sampler is None:
                # The reference sampled a stored episode, and the policy as it stands a live one.
                sampler = now if live else reference
            for turn, advantage in zip(episode.turns, gains, strict=True):
                turn.advantage = advantage
            old = now if clip_to_current else sampler
            trained = sampler.new_tensor([turn.advantage for turn in episode.turns if turn.trained])
            experiences.append(
                Experience(episode, sampler, old, reference, trained, sampler.new_tensor(targets), stale or not live)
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

    def compute_advantages(
        self, episodes: Sequence[Episode], values: list[list[float]]
    ) -> tuple[list[list[float]], list[list[float]]]:
        """Each turn's advantage, and the return that a critic is fitted to."""
        settings = self._settings
        rewards = [episode.step_rewards for episode in episodes]
        if self._has_critic:
            raw = [
                returns.gae(*pair, settings.gamma, settings.gae_lambda) for pair in zip(rewards, values, strict=True)
            ]
            targets = [list(map(float.__add__, *pair)) for pair in zip(raw, values, strict=True)]
            return returns.whiten(raw), targets
        tasks = [episode.task_key for episode in episodes]
        if settings.advantage == "grpo":
            return returns.grpo(tasks, rewards, settings.divide_by_std), values
        states = [[turn.state or turn.observation for turn in episode.turns] for episode in episodes]
        step = settings.gigpo_gamma, settings.gigpo_weight
        return returns.gigpo(tasks, rewards, states, *step, settings.divide_by_std), values

    def compute_loss(self, batch: Sequence[Experience], part: Sequence[Experience]) -> dict[str, Tensor]:
        """A micro-batch's share of the batch's means."""
        n_turns = sum(len(experience.returns) for experience in batch)
        n_tokens = sum(len(experience.old_logprobs) for experience in batch)
        n_units = sum(len(experience.advantages) for experience in batch) if self._by_turn else n_tokens
        reply_lengths = [length for experience in part for length in _trained_lengths(experience.episode)]

        def joined(name: str) -> Tensor:
            return torch.cat([getattr(experience, name) for experience in part])

        def in_units(of_tokens: Tensor) -> Tensor:
            return objectives.turn_means(of_tokens, reply_lengths) if self._by_turn else of_tokens

        logprobs, values = self._policy([experience.episode for experience in part])
        old = joined("old_logprobs")
        losses, ratios = objectives.policy_loss(
            logprobs - old, joined("advantages"), reply_lengths, self._clip, self._by_turn
        )
        weights = objectives.importance_weights(
            in_units(old - joined("sampler_logprobs")), self._settings.importance_cap
        )
        metrics = {
            "policy_loss": (weights * losses).sum() / n_units,
            "mismatch": (logprobs.detach() - joined("sampler_logprobs")).abs().sum() / n_tokens,
            "ratio_error": (ratios.detach() - 1).abs().sum() / n_units,
            "clipped_share": (self._clip(ratios) != ratios).sum() / n_units,
        }
        if part[0].reference_logprobs is not None:
            kl = objectives.kl_to_reference(logprobs, joined("reference_logprobs"))
            if part[0].off_policy:
                # The estimator is a mean over the policy's own tokens. With constant weights, so is its gradient.
                drift = logprobs.detach() - joined("sampler_logprobs")
                kl = kl * objectives.importance_weights(drift, self._settings.importance_cap)
            metrics["kl"] = in_units(kl).sum() / n_units
        loss = metrics["policy_loss"] + self.kl_weight * metrics.get("kl", 0)
        if self._has_critic:
            metrics["value_loss"] = objectives.value_loss(values, joined("returns")).sum() / n_turns
        return metrics | {"loss": loss + metrics.get("value_loss", 0)}


def _trained_lengths(episode: Episode) -> list[int]:
    return [len(span) for span in episode.trained_spans]


def _recorded_logprobs(episode: Episode) -> Tensor | None:
    """The sampler's, if it gave one for every trained token."""
    turns = [turn for turn in episode.turns if turn.trained]
    if any(len(turn.logprobs) != len(turn.reply_ids) for turn in turns):
        return None
    return torch.tensor([logprob for turn in turns for logprob in turn.logprobs], device=DEVICE)
