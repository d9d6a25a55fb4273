"""Recorded episodes made ready for training: held-out tasks removed, tokenised, and counted."""

from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import closing
from itertools import product
from pathlib import Path
from statistics import fmean

from spa_rl.data.episode import Episode, Message, Turn, write_episodes
from spa_rl.data.experts import read_experts
from spa_rl.data.records import skipping
from spa_rl.data.renderer import Prompt, Renderer
from spa_rl.pipeline.run import Metrics, Run
from spa_rl.runtime.console import say, track, warn
from spa_rl.runtime.errors import UserError


def select_experts(run: Run, out: Path) -> Metrics:
    kept: list[Episode] = []
    counts: Metrics = {}
    if run.recipe.reads_expert_file:
        with skipping(run.recipe.skip_bad_records) as skipped:
            experts = read_experts(run.expert_file, run.tasks.read_dialogue, skipped, bool(run.recipe.tasks.train))
            kept, counts = leave_out_held_out(run, experts, run.expert_file)
        counts["skipped_bad_records"] = len(skipped or ())
    if run.recipe.teacher_agent:
        taught, metrics = _ask_teacher(run, run.recipe.teacher_agent)
        kept += taught
        counts |= metrics
    write_episodes(out, kept)
    splits = run.splits
    sizes = {"test": len(splits.test), "dev": len(splits.dev), "train": len(splits.train)}
    return {**counts, "tasks": sizes | {"overlap_left_out": splits.n_left_out}}


def _ask_teacher(run: Run, agent: str) -> tuple[list[Episode], Metrics]:
    """The agent's episodes on the training tasks. One with no purchase is nothing to imitate, and is counted."""
    from spa_rl.envs.webshop.agents import play_agent
    from spa_rl.envs.webshop.tasks import WebShopTasks

    tasks = run.tasks
    assert isinstance(tasks, WebShopTasks)
    rng = run.rng("teacher")
    plays = list(product(run.splits.train, range(run.recipe.teacher.rollouts)))
    episodes = []
    rewards = []
    for task, rollout in track(plays, f"{agent} demonstrates"):
        with closing(run.shop.visit(task)) as visit:
            transcript = play_agent(agent, visit, run.recipe.rollout.max_turns, rng)
        rewards.append(visit.reward)
        if visit.page.done:
            turns = [Turn(observation=turn.observation, reply=turn.reply) for turn in transcript.turns]
            episodes.append(Episode(task=task, rollout=rollout, turns=tasks.restyled(turns)))
    if not episodes:
        raise UserError(f"The teacher, {agent}, bought nothing on any training task. Raise rollout.max_turns.")
    counts = {"teacher_episodes": len(episodes), "teacher_never_bought": len(plays) - len(episodes)}
    return episodes, {**counts, "teacher_score": fmean(rewards)}


def leave_out_held_out(run: Run, episodes: Iterable[Episode], source: Path) -> tuple[list[Episode], Metrics]:
    """The recorded episodes that are not about a dev or test task, and the counts."""
    splits = run.splits
    kept = []
    held_out = {*splits.test, *splits.dev}
    counts = Counter(records=0, left_out_test=0, left_out_dev=0, left_out_same_wording=0, not_in_shop=0)
    for episode in episodes:
        counts["records"] += 1
        by_wording = _tasks_worded_like(run, episode)
        if episode.task in held_out:
            counts["left_out_test" if episode.task in splits.test else "left_out_dev"] += 1
        elif held_out.intersection(by_wording or ()):
            # A twin of a held-out task, or a record whose id is absent or from another list of goals.
            counts["left_out_same_wording"] += 1
        else:
            counts["not_in_shop"] += by_wording is not None and not by_wording
            kept.append(episode)
    if not kept:
        raise UserError(f"None of the {counts['records']} records in {source} is on a training task.")
    if counts["not_in_shop"]:
        warn(f"{counts['not_in_shop']} records of {source} match none of the tasks. They are kept.")
    return kept, {**counts, "kept": len(kept)}


def _tasks_worded_like(run: Run, episode: Episode) -> Sequence[int] | None:
    if not run.recipe.tasks.train:
        return run.tasks.tasks_matching(episode.turns[0].observation)
    # A task's question may follow worked examples.
    return [task for turn in episode.turns for task in run.tasks.tasks_matching(turn.observation) or ()]


def build_prompt(run: Run) -> Prompt:
    settings = run.recipe.prompt
    preamble = [Message(role="system", content=settings.system)] if settings.system else []
    if run.rules:
        preamble += [Message(role="user", content=run.rules), Message(role="assistant", content="OK")]
    return Prompt(preamble=preamble, thinking=settings.thinking)


def load_renderer(run: Run, model: Path, *other_homes: Path) -> Renderer:
    """The model's tokenizer, with the prompt saved in the first of these folders that has one."""
    prompt = next(filter(None, map(Prompt.saved_in, (*other_homes, model))), None)
    if prompt is None and run.recipe.uses_sft:
        say(f"  {model} has no saved prompt, so the recipe's is used.")
    return Renderer.load(model, prompt or build_prompt(run))


def tokenize_fitting(episodes: list[Episode], renderer: Renderer, max_context: int) -> list[Episode]:
    """The episodes that fit the context, whole. The others are left out with a warning, never cut."""
    if empty := [episode.task for episode in episodes if not episode.turns]:
        raise UserError(f"The record for task {empty[0]} has no token to train on. Remove it.")
    tokenized = [renderer.tokenize(episode) for episode in track(episodes, "tokenising")]
    fitting = [episode for episode in tokenized if episode.n_tokens <= max_context]
    if len(fitting) < len(tokenized):
        problem = (
            f"{len(tokenized) - len(fitting)} of {len(tokenized)} episodes are longer than "
            f"model.max_context ({max_context} tokens)"
        )
        remedy = f"Raise it to {max(episode.n_tokens for episode in tokenized)} to keep all."
        if not fitting:
            raise UserError(f"{problem}. {remedy}")
        warn(f"{problem} and are left out. {remedy}")
    return fitting
