"""One round of updates, under any advantage and loss, on stored or live episodes."""

from __future__ import annotations

import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from spa_rl.ppo import advantages, objectives
from spa_rl.ppo.policy import Policy
from spa_rl.training.batches import chunks, micro_batches, shuffled_batches
from spa_rl.training.optimiser import Optimiser
from spa_rl.training.ranks import DEVICE

if TYPE_CHECKING:
    from spa_rl.config import PpoSettings
    from spa_rl.episode import Episode

_USUAL_CLIPS = {"token": objectives.Clip(0.2, 0.2), "gspo": objectives.Clip(3e-4, 4e-4)}


@dataclass
class Experience:
    """An episode, and the figures that stay fixed while a round trains on it."""

    episode: Episode
    # Under the policy that sampled it, the one that the clip holds the update near, and the reference.
    sampler_logprobs: Tensor  # [reply tokens]
    old_logprobs: Tensor  # [reply tokens]
    reference_logprobs: Tensor  # [reply tokens]
    advantages: Tensor  # [turns]
    returns: Tensor  # [turns]


class PpoTrainer:
    def __init__(self, policy: Policy, settings: PpoSettings, total_steps: int, rng: random.Random) -> None:
        self._policy, self._settings, self._rng = policy, settings, rng
        self._has_critic, self._by_turn = settings.advantage == "gae", settings.loss == "gspo"
        usual = _USUAL_CLIPS[settings.loss]
        self._clip = objectives.Clip(settings.clip or usual.low, settings.clip_high or settings.clip or usual.high)
        self._kl_weight = settings.kl_weight
        heads = [(policy.value_head, settings.value_learning_rate)] if self._has_critic else []
        self.optimiser = Optimiser(policy.language_model, settings, total_steps, heads)

    def train_round(self, episodes: Sequence[Episode], live: bool = False) -> dict[str, float]:
        """Update on episodes that have step rewards. Returns the round's figures."""
        settings, experiences = self._settings, self.assess(episodes, live)
        batches = list(shuffled_batches(experiences, settings.batch_size, settings.passes, self._rng))
        totals: Counter[str] = Counter()
        for batch in batches:
            parts = chunks(sorted(batch, key=lambda experience: experience.episode.n_tokens), settings.micro_batch_size)
            totals.update(self.optimiser.step(parts, partial(self._figures, batch)))
        figures = {name: total / len(batches) for name, total in totals.items()} | {"kl_weight": self._kl_weight}
        if settings.kl_target:
            self._kl_weight = objectives.adapted_kl_weight(self._kl_weight, figures["kl"], settings.kl_target)
        if live:
            gaps = torch.cat([experience.old_logprobs - experience.sampler_logprobs for experience in experiences])
            figures["mismatch"] = gaps.abs().mean().item()
        useful = {experience.episode.task_key for experience in experiences if experience.advantages.any()}
        return figures | {"groups_with_gradient": len(useful)}

    def assess(self, episodes: Sequence[Episode], live: bool = False) -> list[Experience]:
        parts = micro_batches(episodes, self._settings.micro_batch_size)
        ordered = [episode for part in parts for episode in part]
        token_counts = [episode.n_reply_tokens for episode in ordered]

        outputs = self.optimiser.read(lambda part: [output.cpu() for output in self._policy(part)], parts)
        current, all_values = (torch.cat(column).to(DEVICE) for column in zip(*outputs, strict=True))
        if not live and all(episode.policy_version == 0 and episode.logprobs for episode in ordered):
            # The reference itself sampled these, so its figures are on record.
            references = current.new_tensor([logprob for episode in ordered for logprob in episode.logprobs])
        else:
            references = torch.cat(self.optimiser.read(lambda part: self._policy.reference_logprobs(part).cpu(), parts))
        values = [turns.tolist() for turns in all_values.split([len(episode.turns) for episode in ordered])]

        experiences = []
        logprobs = current.split(token_counts), references.to(DEVICE).split(token_counts)
        for episode, now, reference, *targets in zip(ordered, *logprobs, *self._targets(ordered, values), strict=True):
            # With none on record: the reference sampled a stored episode, and the policy as it stands a live one.
            sampler = now.new_tensor(episode.logprobs) if episode.logprobs else now if live else reference
            # GSPO's clip is narrower than the rounding between a sampler and a trainer.
            old = now if live or self._by_turn else sampler
            experiences.append(Experience(episode, sampler, old, reference, *map(now.new_tensor, targets)))
        return experiences

    def _targets(
        self, episodes: Sequence[Episode], values: list[list[float]]
    ) -> tuple[list[list[float]], list[list[float]]]:
        """Each turn's advantage, and the return that a critic is fitted to."""
        settings, rewards = self._settings, [episode.step_rewards for episode in episodes]
        if self._has_critic:
            raw = [
                advantages.gae(*pair, settings.gamma, settings.gae_lambda) for pair in zip(rewards, values, strict=True)
            ]
            returns = [list(map(float.__add__, *pair)) for pair in zip(raw, values, strict=True)]
            return advantages.standardised(raw), returns
        tasks = [episode.task_key for episode in episodes]
        if settings.advantage == "grpo":
            return advantages.grpo(tasks, rewards, settings.divide_by_std), values
        states = [[turn.state or turn.observation for turn in episode.turns] for episode in episodes]
        step = settings.gigpo_gamma, settings.gigpo_weight
        return advantages.gigpo(tasks, rewards, states, *step, settings.divide_by_std), values

    def _figures(self, batch: Sequence[Experience], part: Sequence[Experience]) -> dict[str, Tensor]:
        """A micro-batch's share of the batch's means."""
        n_turns = sum(len(experience.returns) for experience in batch)
        n_units = n_turns if self._by_turn else sum(len(experience.old_logprobs) for experience in batch)
        reply_lengths = [len(turn.reply_ids) for experience in part for turn in experience.episode.turns]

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
        figures = {
            "policy_loss": (weights * losses).sum() / n_units,
            "kl": in_units(objectives.kl_to_reference(logprobs, joined("reference_logprobs"))).sum() / n_units,
            "ratio_error": (ratios.detach() - 1).abs().sum() / n_units,
            "clipped_share": (self._clip(ratios) != ratios).sum() / n_units,
        }
        loss = figures["policy_loss"] + self._kl_weight * figures["kl"]
        if self._has_critic:
            figures["value_loss"] = objectives.value_loss(values, joined("returns")).sum() / n_turns
        return figures | {"loss": loss + figures.get("value_loss", 0)}
