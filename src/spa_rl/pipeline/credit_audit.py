"""`spa-rl audit`: credit methods against the true credit, on the baseline's episodes of dev tasks.

It writes only to its own folder in the run. The branches are kept there, so another method costs only its own passes.
"""

import re
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from transformers import set_seed

from spa_rl.algorithms.advantage import with_advantages
from spa_rl.algorithms.shaping import with_step_rewards
from spa_rl.config.fingerprints import changed_keys
from spa_rl.config.loading import with_checked_parts
from spa_rl.config.rl import RewardConfig
from spa_rl.credit.truth import ByTurn, Truth
from spa_rl.data.episode import Episode, by_task, read_episodes, write_episodes
from spa_rl.data.group import episodes_in, groups_by_task
from spa_rl.data.stage_records import CREDIT_AUDIT
from spa_rl.models.batches import chunks
from spa_rl.models.hubs import model_digest
from spa_rl.pipeline.any_model import open_run
from spa_rl.pipeline.branching import borrow_stages
from spa_rl.pipeline.plan import stage_named
from spa_rl.pipeline.rendering import rollouts_of
from spa_rl.pipeline.resuming import resumable_folder
from spa_rl.pipeline.run import Run
from spa_rl.pipeline.runner import run_stages
from spa_rl.pipeline.stage_inputs import stage_fingerprint
from spa_rl.pipeline.stages.credit import open_credit
from spa_rl.pipeline.stages.explore import explored_episodes
from spa_rl.report.page import REPORT_FILE, write_report
from spa_rl.rollout.worker import branches_of
from spa_rl.runtime.console import say, track
from spa_rl.runtime.errors import UserError
from spa_rl.runtime.files import read_json, write_json
from spa_rl.runtime.folders import RESUME, locked
from spa_rl.runtime.seeds import derive_seed

_GROUP = 8
# The branches of one episode leave a batch almost empty while the longest of them ends.
_BRANCHED_TOGETHER = 8
_BRANCHES_FILE = "branches.json"
_OUTCOMES_FILE = f"{RESUME}/outcomes.json"
# They need no training, so every audit has them.
_CREDITS = ("outcome", "uniform", "graph_value")
_ADVANTAGES = ("grpo", "gigpo", "graphgpo")


def audit_run(
    folder: Path, n_episodes: int, n_branches: int, credits: Sequence[str] = (), advantages: Sequence[str] = ()
) -> dict[str, Any]:
    run = open_run(folder)
    if not run.source.can_replay:
        raise UserError("An audit replays episodes up to each turn, and an agent program cannot be replayed.")
    if not run.baseline_model.is_dir():
        raise UserError(f"{folder} has no baseline yet. Run `spa-rl sft` and `spa-rl merge` first.")
    home = folder / CREDIT_AUDIT
    own = run.recipe
    credits = (own.rewards.credit, *credits, *_CREDITS)
    advantages = (*[own.ppo.advantage] * own.ppo.needs_groups, *advantages, *_ADVANTAGES)
    by_credit = {name: _with_part(run, "rewards.credit", name) for name in credits}
    by_advantage = {name: _with_part(run, "ppo.advantage", name) for name in advantages}
    for name, twin in by_advantage.items():
        if twin.recipe.ppo.part("advantage").can("value_targets"):
            raise UserError(f"{name} needs a critic, which only training fits. Audit --credit value instead.")

    with locked(home):
        episodes, truth, audited = _measure(run, home / f"truth-{n_episodes}x{n_branches}", n_episodes, n_branches)
        given = {name: _credit_of(twin, episodes, audited, home) for name, twin in by_credit.items()}
        given |= {name: _advantages_of(twin, episodes, audited) for name, twin in by_advantage.items()}
        findings = {
            "version": 1,
            "episodes": len(audited),
            "turns": sum(map(len, truth.credit)),
            "branches": n_branches,
            **truth.ceiling(),
            "methods": {name: truth.judge(rows) for name, rows in given.items()},
        }
        write_json(home / "audit.json", findings)
        write_json(home / "credits.json", {"version": 1, "truth": truth.credit, "methods": given}, indent=None)
        write_episodes(home, [episodes[number] for number in audited])
    write_report([folder], folder / REPORT_FILE)
    return findings


def _with_part(run: Run, key: str, name: str) -> Run:
    """Return the run with another part. A part that is not the run's own has its default options."""
    changes = {} if run.recipe.flat()[key] == name else {key: name, f"{key}_options": None}
    return replace(run, recipe=with_checked_parts(run.recipe.changed(changes)))


def _measure(run: Run, out: Path, n_episodes: int, n_branches: int) -> tuple[list[Episode], Truth, list[int]]:
    """A group of episodes for each task, the truth about the first of each, and where those stand among them all."""
    stage = stage_named(run.recipe, "explore")
    settings = ("rollout", "environments", "explore.temperature", "seed", "model.max_context", *run.source.settings)
    fingerprint = stage_fingerprint(replace(stage, needs=(), settings=settings), run, {})
    fingerprint |= run.source.measured_on | {"the model": model_digest(run.baseline_model)}
    if not out.exists() or changed_keys(read_json(out / _BRANCHES_FILE)["made_from"], fingerprint):
        with resumable_folder(out, fingerprint, overwrite=True) as scratch:
            write_json(
                scratch / _BRANCHES_FILE,
                {"version": 1, "made_from": fingerprint, **_branch(run, scratch, n_episodes, n_branches)},
                indent=None,
            )
    episodes = [episode for episode in read_episodes(out) if episode.trainable]
    measured = read_json(out / _BRANCHES_FILE)
    truth = Truth([episodes[number].outcome or 0.0 for number in measured["audited"]], measured["outcomes"])
    return episodes, truth, measured["audited"]


def _branch(run: Run, out: Path, n_episodes: int, n_branches: int) -> dict[str, Any]:
    recipe = run.recipe
    dev = run.source.splits.dev
    if n_episodes > len(dev):
        raise UserError(f"--episodes is {n_episodes}, and there are {len(dev)} dev tasks. Lower it.")
    tasks = [task for task in recipe.rng("audited tasks").sample(dev, n_episodes) for _ in range(_GROUP)]
    temperature = recipe.explore.temperature
    seed = recipe.seed_for("audit")
    with rollouts_of(run, run.baseline_model).workers(out) as workers:
        sampled = workers.play_with_journal(out, tasks, temperature, seed, "sampling")
        write_episodes(out, sampled)
        episodes = [episode for episode in sampled if episode.trainable]
        audited = [episodes.index(group[0]) for group in by_task(episodes).values()]
        if len(audited) < 2:
            raise UserError(
                "Fewer than two tasks have an episode that can be audited. Look for harness errors in an evaluation."
            )
        chosen = [episodes[number] for number in audited]
        path = out / _OUTCOMES_FILE
        outcomes = read_json(path) if path.exists() else {}
        missing = [episode for episode in chosen if _name_of(episode) not in outcomes]
        say(f"  {n_branches * sum(len(episode.turns) for episode in missing):,} branches to sample.")
        for together in track(chunks(missing, _BRANCHED_TOGETHER), "branching"):
            turns = [(episode, turn) for episode in together for turn in range(len(episode.turns))]
            starts = branches_of([turn for turn in turns for _ in range(n_branches)], temperature)
            branches = workers.play(starts, derive_seed(seed, "branches", together[0].task))
            if failed := [branch.error for branch in branches if branch.outcome is None]:
                raise UserError(f"A branch met a harness error, so its state has no value: {failed[0]}")
            each = (branch.outcome for branch in sorted(branches, key=lambda branch: branch.rollout))
            for episode in together:
                outcomes[_name_of(episode)] = [list(islice(each, n_branches)) for _ in episode.turns]
            write_json(path, outcomes, indent=None)
    return {"audited": audited, "outcomes": [outcomes[_name_of(episode)] for episode in chosen]}


def _name_of(episode: Episode) -> str:
    return f"task {episode.task}, rollout {episode.rollout}"


def _credit_of(run: Run, episodes: Sequence[Episode], audited: Sequence[int], home: Path) -> ByTurn:
    """A method that learns does so on the explored episodes: by `fit`, or else as if they were online rounds."""
    part = run.recipe.rewards.part("credit")
    learns_online = part.can("update") and not part.can("fit")
    if part.can("fit") or learns_online:
        run = _fitted(run, home)
    set_seed(run.recipe.seed_for("audit"))
    with tempfile.TemporaryDirectory() as scratch, open_credit(run, Path(scratch)) as credit:
        credit.context.online = learns_online
        for batch in chunks(explored_episodes(run), run.recipe.ppo.episodes_per_round) if learns_online else ():
            credit.with_rewards(batch)
        shown = range(len(episodes)) if part.says("needs_groups", True) else audited
        credited = dict(zip(shown, credit.with_credit([episodes[number] for number in shown]), strict=True))
    return [[turn.credit or 0.0 for turn in credited[number].turns] for number in audited]


def _fitted(run: Run, home: Path) -> Run:
    """A branch of the run, which makes whatever the method needs and the run lacks."""
    twin = Run(run.recipe.changed({"ppo.stored_epochs": 1}), home / "fitted")
    borrow_stages(twin, run.folder, redo=())
    if twin.path("prm").resolve() != run.path("prm").resolve():
        twin.places["prm"] = twin.folder / ("prm-" + re.sub(r"\W+", "-", run.recipe.rewards.credit))
    if not run_stages(twin, ("explore", "prm"), overwrite=True) >= {"explore"}:
        raise UserError(f"{run.folder} is not up to date with its recipe. Run it first.")
    return twin


def _advantages_of(run: Run, episodes: Sequence[Episode], audited: Sequence[int]) -> ByTurn:
    """Compute advantages from the outcome alone, with no grounding reward."""
    paid = [episode.with_turn_values(progress=[turn.env_reward for turn in episode.turns]) for episode in episodes]
    groups = groups_by_task(with_step_rewards(episode, RewardConfig(grounding_weight=0)) for episode in paid)
    part = run.recipe.ppo.part("advantage")
    # The episodes are in the order of their tasks, which the groups keep.
    judged = episodes_in(with_advantages(part, part.build(), groups))
    return [[turn.advantage or 0.0 for turn in judged[number].turns] for number in audited]
