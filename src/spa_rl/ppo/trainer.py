"""One round of PPO. It does not care whether its episodes are stored or live."""

from __future__ import annotations

import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from spa_rl.ppo import objectives
from spa_rl.ppo.policy import Policy
from spa_rl.training.batches import chunks, micro_batches, shuffled_batches
from spa_rl.training.optimiser import Optimiser
from spa_rl.training.ranks import DEVICE

if TYPE_CHECKING:
    from spa_rl.config import PpoSettings
    from spa_rl.episode import Episode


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
        value_head = (policy.value_head, settings.value_learning_rate)
        self.optimiser = Optimiser(policy.language_model, settings, total_steps, heads=[value_head])

    def train_round(self, episodes: Sequence[Episode]) -> dict[str, float]:
        """Update on episodes that have step rewards. Returns the round's mean figures."""
        settings = self._settings
        batches = list(shuffled_batches(self.assess(episodes), settings.batch_size, settings.passes, self._rng))
        totals: Counter[str] = Counter()
        for batch in batches:
            parts = chunks(sorted(batch, key=lambda experience: experience.episode.n_tokens), settings.micro_batch_size)
            totals.update(self.optimiser.step(parts, partial(self._figures, batch)))
        return {name: total / len(batches) for name, total in totals.items()}

    def assess(self, episodes: Sequence[Episode]) -> list[Experience]:
        settings = self._settings
        parts = micro_batches(episodes, settings.micro_batch_size)
        ordered = [episode for part in parts for episode in part]
        token_counts = [episode.n_reply_tokens for episode in ordered]
        turn_counts = [len(episode.turns) for episode in ordered]

        outputs = self.optimiser.read(lambda part: [output.cpu() for output in self._policy(part)], parts)
        current, all_values = (torch.cat(column).to(DEVICE) for column in zip(*outputs, strict=True))
        if all(episode.policy_version == 0 and episode.logprobs for episode in ordered):
            # The reference itself sampled these, so its figures are on record.
            references = current.new_tensor([logprob for episode in ordered for logprob in episode.logprobs])
        else:
            references = torch.cat(self.optimiser.read(lambda part: self._policy.reference_logprobs(part).cpu(), parts))

        experiences = []
        columns = current.split(token_counts), references.to(DEVICE).split(token_counts), all_values.split(turn_counts)
        for episode, now, reference, values in zip(ordered, *columns, strict=True):
            # With none on record: the reference sampled a stored episode, and the policy as it stands a live one.
            old = now.new_tensor(episode.logprobs) if episode.logprobs else now if episode.policy_version else reference
            advantages = values.new_tensor(
                objectives.turn_advantages(episode.step_rewards, values.tolist(), settings.gamma, settings.gae_lambda)
            )
            experiences.append(Experience(episode, old, reference, advantages, returns=advantages + values))
        standardised = objectives.standardise(torch.cat([experience.advantages for experience in experiences]))
        for experience, advantages in zip(experiences, standardised.split(turn_counts), strict=True):
            experience.advantages = advantages
        return experiences

    def _figures(self, batch: Sequence[Experience], part: Sequence[Experience]) -> dict[str, Tensor]:
        """A micro-batch's share of the batch's means."""
        settings = self._settings
        n_tokens = sum(len(experience.old_logprobs) for experience in batch)
        n_turns = sum(len(experience.returns) for experience in batch)
        logprobs, values = self._policy([experience.episode for experience in part])
        old = torch.cat([experience.old_logprobs for experience in part])
        reference = torch.cat([experience.reference_logprobs for experience in part])
        returns = torch.cat([experience.returns for experience in part])
        reply_lengths = [len(turn.reply_ids) for experience in part for turn in experience.episode.turns]
        advantages = torch.cat([experience.advantages for experience in part])
        advantages = advantages.repeat_interleave(torch.tensor(reply_lengths, device=DEVICE))

        ratios = objectives.ratio(logprobs, old)
        figures = {
            "policy_loss": objectives.clipped_policy_loss(ratios, advantages, settings.clip).sum() / n_tokens,
            "kl": objectives.kl_to_reference(logprobs, reference).sum() / n_tokens,
            "value_loss": objectives.value_loss(values, returns).sum() / n_turns,
            "ratio_error": (ratios.detach() - 1).abs().sum() / n_tokens,
            "clipped_share": ((ratios - 1).abs() > settings.clip).sum() / n_tokens,
        }
        return figures | {"loss": figures["policy_loss"] + settings.kl_weight * figures["kl"] + figures["value_loss"]}
