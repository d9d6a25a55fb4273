"""Step rewards from credit and grounding."""

import random
from collections.abc import Sequence

from spa_rl.config.recipe import Recipe
from spa_rl.config.rl import RewardConfig
from spa_rl.data.episode import Episode, Grounding, by_task
from spa_rl.runtime.errors import UserError

_SAMPLE_SEED = 42


def step_rewards(
    credits: Sequence[float], checks: Sequence[Grounding | None], outcome: float, settings: RewardConfig
) -> list[float]:
    """A turn for which the environment gave no grounding gets only its credit."""
    rewards = []
    for credit, check in zip(credits, checks, strict=True):
        reward = settings.progress_weight * credit
        if check:
            reward += settings.grounding_weight * (check.score - settings.grounding_baseline)
            reward += settings.invalid_action_penalty * (not check.valid)
        rewards.append(reward)
    if settings.match_outcome:
        # A method may move credit between turns, but cannot invent any, whatever its weight.
        rewards[-1] += outcome - settings.progress_weight * sum(credits)
    return rewards


def with_step_rewards(episode: Episode, settings: RewardConfig) -> Episode:
    """Give each turn its `reward`, from its credit and its `grounding`."""
    assert episode.outcome is not None
    credits = [turn.progress for turn in episode.turns if turn.progress is not None]
    checks = [turn.grounding for turn in episode.turns]
    return episode.with_turn_values(reward=step_rewards(credits, checks, episode.outcome, settings))


def samples_groups(recipe: Recipe) -> bool:
    """An episode that is compared with the others of its task gives no gradient without them."""
    return recipe.rewards.max_episodes is not None and recipe.ppo.compares_rollouts


def sample_for_ppo(episodes: list[Episode], recipe: Recipe) -> list[Episode]:
    most = recipe.rewards.max_episodes
    rng = random.Random(_SAMPLE_SEED)
    if most is None or len(episodes) <= most:
        return episodes
    if not samples_groups(recipe):
        return rng.sample(episodes, most)
    groups = list(by_task(episodes).values())
    chosen = list[Episode]()
    for group in rng.sample(groups, len(groups)):
        if len(chosen) + len(group) <= most:
            chosen += group
    if not chosen:
        raise UserError(f"rewards.max_episodes is {most}, which is less than one task's episodes. Raise it.")
    return chosen


def require_groups_for_credit(recipe: Recipe) -> None:
    """A method that compares a task's episodes with each other gives one that is alone no credit."""
    credit = recipe.rewards.part("credit")
    to_credit = credit.says("needs_groups")
    to_learn = credit.says("learns_from_groups")
    needs_online_groups = to_credit or (to_learn and recipe.ppo.estimator_learning_rate)
    needs_explored_groups = to_learn or (to_credit and recipe.ppo.stored_epochs)
    if needs_online_groups and recipe.ppo.live_rounds and recipe.ppo.rollouts_per_task < 2:
        raise UserError(f"{credit} compares the episodes of a task, and each task has one. Set ppo.group_size=8.")
    if needs_explored_groups and recipe.explore.rollouts < 2:
        raise UserError(f"{credit} compares the episodes of a task, and each task has one. Raise explore.rollouts.")


def require_useful_estimator(recipe: Recipe) -> None:
    """Refuse to explore and to fit an estimator whose credit can change no advantage."""
    if recipe.fits_credit and (reason := why_credit_is_idle(recipe)):
        raise UserError(
            f"The run would fit an estimator that has no effect on any advantage: {reason}. "
            "Set rewards.credit=outcome to train without it, or ppo.credit_weight=1 to use its credit."
        )


def why_credit_is_idle(recipe: Recipe) -> str | None:
    """The settings under which a credit method is run, and yet can change no advantage."""
    rewards = recipe.rewards
    ppo = recipe.ppo
    if rewards.credit == "outcome" or ppo.credit_weight:
        return None
    if not rewards.progress_weight:
        return "rewards.progress_weight is 0"
    if not rewards.match_outcome:
        return None
    environments = [recipe.for_environment(name) for name in recipe.environments] or [recipe]
    if all(own.source_key == "tasks.train" or own.rollout.max_turns == 1 for own in environments):
        return "an episode has one turn, and rewards.match_outcome gives that the outcome"
    if ppo.advantage in ("grpo", "graphgpo") or (ppo.advantage == "gigpo" and not ppo.gigpo_weight):
        return "the advantage sees only an episode's sum, and rewards.match_outcome fixes that"
    return None
