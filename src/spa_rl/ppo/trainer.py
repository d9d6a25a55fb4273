"""One round of PPO. It does not care whether its episodes are stored or live."""

import random
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from spa_rl.config import PpoSettings
from spa_rl.episode import Episode
from spa_rl.ppo import objectives
from spa_rl.ppo.policy import Policy
from spa_rl.training.batches import chunks, micro_batches, shuffled_batches
from spa_rl.training.optimiser import Optimiser, trainable


@dataclass
class Experience:
    """An episode, and the figures that stay fixed while a round trains on it."""

    episode: Episode
    old_logprobs: Tensor  # [reply tokens]
    reference_logprobs: Tensor  # [reply tokens]
    advantages: Tensor  # [turns]
    returns: Tensor  # [turns]


class PpoTrainer:
    def __init__(self, policy: Policy, settings: PpoSettings, total_steps: int, rng: random.Random) -> None:
        self._policy, self._settings, self._rng = policy, settings, rng
        groups: list[dict[str, Any]] = [
            {"params": trainable(policy.adapted)},
            {"params": trainable(policy.value_head), "lr": settings.value_learning_rate},
        ]
        self.optimiser = Optimiser(groups, settings, total_steps)

    def train_round(self, episodes: Sequence[Episode]) -> dict[str, float]:
        """Update on episodes that have step rewards. Returns the round's mean figures."""
        experiences = self.assess(episodes)
        batches = list(shuffled_batches(experiences, self._settings.batch_size, self._settings.passes, self._rng))
        totals: Counter[str] = Counter()
        for batch in batches:
            self.optimiser.step(self._losses(batch, totals))
        return {name: total / len(batches) for name, total in totals.items()}

    @torch.no_grad()
    def assess(self, episodes: Sequence[Episode]) -> list[Experience]:
        settings = self._settings
        experiences = []
        for part in micro_batches(episodes, settings.micro_batch_size):
            all_values = self._policy(part)[1].split([len(episode.turns) for episode in part])
            references = self._reference_logprobs(part)
            for episode, values, reference in zip(part, all_values, references, strict=True):
                advantages = values.new_tensor(
                    objectives.turn_advantages(
                        episode.step_rewards, values.tolist(), settings.gamma, settings.gae_lambda
                    )
                )
                old = values.new_tensor(episode.logprobs)
                experiences.append(Experience(episode, old, reference, advantages, returns=advantages + values))
        standardised = objectives.standardise(torch.cat([experience.advantages for experience in experiences]))
        turn_counts = [len(experience.advantages) for experience in experiences]
        for experience, advantages in zip(experiences, standardised.split(turn_counts), strict=True):
            experience.advantages = advantages
        return experiences

    def _reference_logprobs(self, episodes: Sequence[Episode]) -> Sequence[Tensor]:
        if all(episode.policy_version == 0 for episode in episodes):
            # The reference itself sampled these, so its figures are on record.
            return [self._policy.value_head.weight.new_tensor(episode.logprobs) for episode in episodes]
        return self._policy.reference_logprobs(episodes).split([episode.n_reply_tokens for episode in episodes])

    def _losses(self, batch: Sequence[Experience], totals: Counter[str]) -> Iterator[Tensor]:
        """Each micro-batch's share of the batch's mean loss. Its figures are added to `totals`."""
        settings = self._settings
        n_tokens = sum(len(experience.old_logprobs) for experience in batch)
        n_turns = sum(len(experience.returns) for experience in batch)
        by_length = sorted(batch, key=lambda experience: experience.episode.n_tokens)
        for part in chunks(by_length, settings.micro_batch_size):
            logprobs, values = self._policy([experience.episode for experience in part])
            old = torch.cat([experience.old_logprobs for experience in part])
            reference = torch.cat([experience.reference_logprobs for experience in part])
            returns = torch.cat([experience.returns for experience in part])
            reply_lengths = [len(turn.reply_ids) for experience in part for turn in experience.episode.turns]
            advantages = torch.cat([experience.advantages for experience in part])
            advantages = advantages.repeat_interleave(torch.tensor(reply_lengths, device=advantages.device))

            ratios = objectives.ratio(logprobs, old)
            figures = {
                "policy_loss": objectives.clipped_policy_loss(ratios, advantages, settings.clip).sum() / n_tokens,
                "kl": objectives.kl_to_reference(logprobs, reference).sum() / n_tokens,
                "value_loss": objectives.value_loss(values, returns).sum() / n_turns,
                "ratio_error": (ratios - 1).abs().sum() / n_tokens,
                "clipped_share": ((ratios - 1).abs() > settings.clip).sum() / n_tokens,
            }
            totals.update({name: figure.item() for name, figure in figures.items()})
            yield figures["policy_loss"] + settings.kl_weight * figures["kl"] + figures["value_loss"]
