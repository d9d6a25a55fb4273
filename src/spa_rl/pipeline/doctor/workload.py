"""How much work a run is: what its files say so far, and for the rest what is usual."""

from contextlib import suppress
from dataclasses import dataclass
from statistics import fmean

from spa_rl.config.recipe import Recipe
from spa_rl.data.episode import read_episodes
from spa_rl.data.stage_records import read_record
from spa_rl.envs.splits import read_ids
from spa_rl.models.hubs import fetch_model
from spa_rl.models.vision import load_vision
from spa_rl.pipeline.run import Run
from spa_rl.runtime.errors import UserError

_USUAL_TRAINING_TASKS = 1800
_USUAL_LISTED_TEST_TASKS = 200
# Of a turn in the shop. Replies are 14% of the text of real expert episodes.
_USUAL_OBSERVATION = 215
_USUAL_ACTION = 35


@dataclass(frozen=True)
class Workload:
    # Tasks.
    train: int
    dev: int
    test: int
    # Episodes.
    experts: int
    # In an episode, on average, and those of them that the model writes.
    tokens: int
    replies: int
    # Those of them that stand for images.
    image_tokens: int = 0


def expect_workload(run: Run) -> Workload:
    recipe = run.recipe
    sizes = _split_sizes(run)
    record = read_record(run.path("experts"))
    experts = record.summary.get("kept", 0) + record.summary.get("teacher_episodes", 0) if record else sizes["train"]
    return Workload(
        sizes["train"],
        recipe.ppo.dev_tasks or sizes["dev"],
        recipe.eval.tasks or sizes[recipe.eval.split],
        min(experts, recipe.sft.max_episodes or experts),
        *_episode_size(run),
    )


def _split_sizes(run: Run) -> dict[str, int]:
    shop = run.recipe.shop
    settings = shop if run.recipe.uses_shop else run.recipe.tasks
    test = _USUAL_LISTED_TEST_TASKS if shop.test_ids else settings.test_tasks
    sizes = {"train": _USUAL_TRAINING_TASKS, "dev": settings.dev_tasks, "test": test}
    with suppress(UserError):  # The check of the data says what is missing.
        if run.source.is_built:
            return {name: len(getattr(run.source.splits, name)) for name in sizes}
        lists = {"train": shop.train_ids, "test": shop.test_ids}
        sizes |= {name: len(read_ids(path)) for name, path in lists.items() if path}
    return sizes


def image_token_counts(run: Run) -> list[int]:
    """Count the image tokens that some tasks open with.

    The list is empty if there are no images, or no model for them.
    """
    name = run.recipe.model.name
    if not (name and (samples := run.source.sample_images())):
        return []
    vision = load_vision(fetch_model(name, weights=False), run.recipe.model)
    return [sum(len(vision.token_ids(image)) for image in images) for images in samples] if vision else []


def _episode_size(run: Run) -> tuple[int, int, int]:
    recipe = run.recipe
    for_a_turn = 0
    with suppress(UserError):  # The check of the images says what is wrong.
        for_a_turn = round(fmean(image_token_counts(run) or [0]))
    played = read_episodes(run.path("eval_baseline")) if read_record(run.path("eval_baseline")) else []
    if episodes := [episode for episode in played if episode.n_reply_tokens]:
        tokens = round(fmean(one.n_tokens for one in episodes))
        replies = round(fmean(one.n_reply_tokens for one in episodes))
        return tokens, replies, round(for_a_turn * fmean(len(one.turns) for one in episodes))
    limit = recipe.rollout.max_reply_tokens
    reply = min(_USUAL_ACTION, limit) if recipe.uses_shop and not recipe.prompt.thinking else limit / 2
    turn = _USUAL_OBSERVATION + for_a_turn + reply
    turns = turns_read = min(recipe.rollout.max_turns, recipe.model.max_context / turn)
    history = recipe.rollout.history_turns
    if history is not None and history + 2 <= turns:
        # After the first row, each turn reads the task, the kept turns and itself.
        turns = recipe.rollout.max_turns
        turns_read = history + 1 + (turns - history - 1) * (history + 2)
    return round(turns_read * turn), max(round(turns * reply), 1), round(turns_read * for_a_turn)


def tokens_read_together(recipe: Recipe, stage: str) -> int:
    """Return the most tokens of one episode that a trainer passes through the model at once."""
    history = recipe.rollout.history_turns
    loss = recipe.ppo.part("loss")
    keeps_rows_together = stage == "prm" or (stage == "ppo" and (loss.is_users or loss.says("averages") == "episodes"))
    if history is None or not keeps_rows_together:
        return recipe.model.max_context
    row = min((history + 2) * (_USUAL_OBSERVATION + recipe.rollout.max_reply_tokens), recipe.model.max_context)
    return max((recipe.rollout.max_turns - history) * row, recipe.model.max_context)
