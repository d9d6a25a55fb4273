"""Steps 9 and 12, which rearrange records and need no model."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any, get_args

from spa_rl.algorithms.shaping import sample_for_ppo, with_step_rewards
from spa_rl.credit.validation import split_by_task
from spa_rl.data.dialogues import turn_list
from spa_rl.data.episode import Episode, Grounding
from spa_rl.envs.webshop.recorded import ground_recorded
from spa_rl.eval.metrics import mean_of_known
from spa_rl.manual import workspace
from spa_rl.manual.formats import Dialogue, Template, extras, messages_of, read_dialogues, training_file
from spa_rl.pipeline.run import Run
from spa_rl.pipeline.stages.credit import open_credit
from spa_rl.runtime.console import format_metrics, say, warn
from spa_rl.runtime.errors import UserError
from spa_rl.runtime.files import write_json

_KEYS = {
    "progress_weight": "rewards.progress_weight",
    "grounding_weight": "rewards.grounding_weight",
    "invalid_action_penalty": "rewards.invalid_action_penalty",
    "max_samples": "rewards.max_episodes",
}


def join_exploration() -> None:
    workspace.new_parser("Join step 8's files, and set some tasks aside to validate the estimator.").parse_args()
    run = workspace.enter()
    paths = sorted(workspace.TRAJECTORIES.glob("*.json"), key=lambda path: (len(path.name), path.name))
    dialogues = [dialogue for path in paths for dialogue in read_dialogues(path, run.recipe.skip_bad_records)]
    if not dialogues:
        raise UserError(f"{workspace.TRAJECTORIES} holds no episodes. Run step 8 first.")
    usable = [dialogue.episode for dialogue in dialogues if dialogue.episode.trainable]
    validation = {
        id(episode) for episode in split_by_task(usable, run.recipe.prm.validation_share, run.recipe.rng("prm"))[1]
    }
    write_json(workspace.EXPLORATION, [_joined(dialogue) for dialogue in dialogues], indent=None)
    write_json(workspace.VALIDATION, [_joined(one) for one in dialogues if id(one.episode) in validation], indent=None)
    say(f"Wrote {len(dialogues)} episodes to {workspace.EXPLORATION}, and {len(validation)} to {workspace.VALIDATION}")


def _joined(dialogue: Dialogue) -> dict[str, Any]:
    record = dialogue.record
    return {
        "conversations": turn_list(messages_of(dialogue.preamble, dialogue.episode)),
        **record.model_dump(include={"id", "iteration", "agent_final_reward", "success"}),
        **extras(dialogue.episode),
    }


def make_training_file() -> None:
    parser = workspace.new_parser("Give each turn its step reward, for PPO.")
    workspace.add_recipe_flags(parser, _KEYS)
    parser.add_argument("--inference_results", type=Path, default=workspace.SCORED)
    parser.add_argument("--output", type=Path, default=workspace.TRAINING_FILE)
    parser.add_argument("--template", choices=get_args(Template), default="qwen3")
    parser.add_argument("--max_turns", type=int, default=35, help="episodes with fewer turns stay")
    flags = parser.parse_args()
    run = workspace.enter()
    workspace.apply_flags(run, flags, _KEYS)

    dialogues = read_dialogues(flags.inference_results, run.recipe.skip_bad_records)
    kept = []
    left_out = Counter[str]()
    for dialogue in dialogues:
        episode = dialogue.episode
        values = dialogue.record.turn_values
        if not dialogue.record.grounding_checks:
            recorded = ground_recorded(episode.turns, dialogue.record.available_actions)
            episode = dialogue.episode = episode.with_turn_values(grounding=list(recorded))
        if not episode.trainable:
            left_out["no_reward_or_no_action"] += 1
        elif len(values) != dialogue.n_earlier + len(episode.turns):
            left_out["not_one_value_a_turn"] += 1
        elif len(values) >= flags.max_turns:
            left_out["max_turns"] += 1
        else:
            dialogue.episode = episode.with_turn_values(progress=values[dialogue.n_earlier :])
            kept.append(dialogue)
    if not kept:
        raise UserError(
            f"None of the {len(dialogues)} records of {flags.inference_results} can be used: {dict(left_out)}."
        )
    if left_out:
        warn(f"{left_out.total()} of {len(dialogues)} records are left out: {format_metrics(left_out)}.")

    dialogue_of = {id(dialogue.episode): dialogue for dialogue in kept}
    chosen = [dialogue_of[id(episode)] for episode in sample_for_ppo([one.episode for one in kept], run.recipe)]
    for dialogue, rewarded in zip(chosen, _with_rewards(run, [one.episode for one in chosen]), strict=True):
        dialogue.episode = rewarded
    write_json(flags.output, training_file(chosen, flags.template), indent=None)
    checks = [turn.grounding for dialogue in dialogues for turn in dialogue.episode.turns if turn.grounding]
    for name, figure in _grounding_metrics(checks).items():
        print(f"{name}: {figure}")
    say(f"Wrote {len(chosen)} episodes to {flags.output}. --max_samples left out {len(kept) - len(chosen)}.")


def _with_rewards(run: Run, episodes: list[Episode]) -> list[Episode]:
    """A method that learns has given its credit in step 11."""
    if run.recipe.fits_credit:
        return [with_step_rewards(episode, run.recipe.rewards) for episode in episodes]
    with open_credit(run, run.folder) as credit:
        return credit.with_rewards(episodes)[0]


def _grounding_metrics(checks: list[Grounding]) -> dict[str, float | None]:
    def share(values: Iterable[bool | None]) -> float | None:
        mean = mean_of_known(values)
        return None if mean is None else round(mean, 4)

    return {
        "n_actions": len(checks),
        "action_anchoring_accuracy": share(check.valid for check in checks),
        "invalid_action_rate": share(not check.valid for check in checks),
        "parseable_rate": share(check.parseable for check in checks),
        "element_existence_accuracy": share(check.element_exists for check in checks),
        "state_change_rate": share(check.state_changed for check in checks),
    }
