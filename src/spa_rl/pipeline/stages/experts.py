"""Recorded episodes made ready for training: held-out tasks removed, and counted."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from spa_rl.data.episode import Episode, write_episodes
from spa_rl.data.records import skipping
from spa_rl.envs.mixture import Mixture
from spa_rl.pipeline.run import Run
from spa_rl.runtime.console import warn
from spa_rl.runtime.errors import UserError
from spa_rl.runtime.log import Metrics


def select_experts(run: Run, out: Path) -> Metrics:
    episodes, counts = gather_experts(run)
    write_episodes(out, episodes)
    splits = run.source.splits
    sizes = {"test": len(splits.test), "dev": len(splits.dev), "train": len(splits.train)}
    return {**counts, "tasks": sizes | {"overlap_left_out": splits.n_left_out}}


def gather_experts(run: Run) -> tuple[list[Episode], Metrics]:
    """Return the expert episodes of the recipe's file and of its teacher."""
    if isinstance(run.source, Mixture):
        return _gather_from_each(run, run.source)
    kept: list[Episode] = []
    counts: Metrics = {}
    if run.recipe.reads_expert_file:
        with skipping(run.recipe.skip_bad_records) as skipped:
            experts = run.source.read_experts(run.source.expert_file, skipped)
            kept, counts = leave_out_held_out(run, experts, run.source.expert_file)
        kept, n_poor = _good_enough(kept, run.recipe.sft.min_reward, run.source.expert_file)
        counts |= {"left_out_by_min_reward": n_poor, "kept": len(kept)} if n_poor else {}
        counts["skipped_bad_records"] = len(skipped or ())
    if run.recipe.teacher_agent:
        taught, metrics = run.source.demonstrate()
        kept += taught
        counts |= metrics
    tools = list(run.source.tools)
    return [episode.changed(tools=episode.tools or tools) for episode in kept], counts


def _gather_from_each(run: Run, mixture: Mixture) -> tuple[list[Episode], Metrics]:
    kept = []
    counts: Metrics = {}
    for name, source in mixture.sources.items():
        if source.recipe.has_experts:
            episodes, counts[name] = gather_experts(replace(run, recipe=source.recipe))
            own = [episode for episode in episodes if not mixture.is_held_out_elsewhere(name, episode)]
            counts[name]["left_out_for_another_environment"] = len(episodes) - len(own)
            kept += [mixture.tasks.adopt(name, episode) for episode in own]
    if not kept:
        raise UserError("No environment has episodes to learn from. Set model.name, or environments.NAME.sft_data.")
    return kept, counts | {"kept": len(kept)}


def _good_enough(episodes: list[Episode], least: float | None, source: Path) -> tuple[list[Episode], int]:
    """Return the episodes to imitate, and the number of the others."""
    if least is None and (n_failed := sum(episode.success is False for episode in episodes)):
        raise UserError(
            f"{n_failed} of the {len(episodes)} episodes in {source} were sampled by a run and did not succeed. "
            "SFT would imitate them too. Choose which episodes to keep, for example with sft.min_reward=1."
        )
    good = [one for one in episodes if least is None or (one.outcome is not None and round(one.outcome, 9) >= least)]
    if not good:
        raise UserError(f"No episode in {source} has a reward of sft.min_reward ({least}) or more. Lower it.")
    return [one.changed(outcome=None, success=None) for one in good], len(episodes) - len(good)


def leave_out_held_out(run: Run, episodes: Iterable[Episode], source: Path) -> tuple[list[Episode], Metrics]:
    """The recorded episodes that are not about a dev or test task, and the counts."""
    splits = run.source.splits
    kept = []
    held_out = {*splits.test, *splits.dev}
    counts = Counter(records=0, left_out_test=0, left_out_dev=0, left_out_same_wording=0, not_in_shop=0)
    for episode in episodes:
        counts["records"] += 1
        by_wording = run.source.tasks_worded_like(episode)
        if episode.task in held_out:
            counts["left_out_test" if episode.task in splits.test else "left_out_dev"] += 1
        elif held_out.intersection(by_wording or ()):
            # A twin of a held-out task, or a record whose id is absent or from another list of goals.
            counts["left_out_same_wording"] += 1
        elif splits.withheld and (not by_wording or splits.withheld.intersection(by_wording)):
            # A record that matches no task might be about a held-out product too.
            counts["left_out_by_product"] += 1
        else:
            counts["not_in_shop"] += by_wording is not None and not by_wording
            kept.append(episode)
    if not kept:
        raise UserError(f"None of the {counts['records']} records in {source} is on a training task.")
    if counts["not_in_shop"]:
        warn(f"{counts['not_in_shop']} records of {source} match none of the tasks. They are kept.")
    return kept, {**counts, "kept": len(kept)}
