"""Steps 10 and 11."""

from argparse import Namespace
from pathlib import Path
from typing import Any

from spa_rl.credit.validation import regression_errors, split_by_task
from spa_rl.data.dialogues import turn_list
from spa_rl.data.episode import Episode
from spa_rl.data.tokenizing import tokenize_fitting
from spa_rl.manual import workspace
from spa_rl.manual.formats import Dialogue, extras, messages_of, read_dialogues
from spa_rl.manual.steps import command_on, require_replaceable, run_stage, training_episodes, with_summary_file
from spa_rl.models.hubs import require_model
from spa_rl.pipeline.launch import lead
from spa_rl.pipeline.plan import stage_named
from spa_rl.pipeline.rendering import load_renderer
from spa_rl.pipeline.run import Run
from spa_rl.pipeline.stages.credit import open_credit
from spa_rl.runtime import ranks
from spa_rl.runtime.console import say, warn
from spa_rl.runtime.errors import UserError
from spa_rl.runtime.files import write_json
from spa_rl.runtime.log import Metrics

_KEYS = {"epochs": "prm.epochs", "warmup_steps": "prm.warmup_steps", "learning_rate": "prm.learning_rate"}


def train_estimator() -> None:
    parser = workspace.new_parser("Train the progress estimator.")
    workspace.add_recipe_flags(parser, _KEYS)
    parser.add_argument("--model_path", type=Path, default=workspace.PLACES["sft_merged"])
    parser.add_argument("--train_path", type=Path, default=workspace.EXPLORATION)
    parser.add_argument("--val_path", type=Path, default=workspace.VALIDATION)
    parser.add_argument("--output_dir", type=Path, default=workspace.PLACES["prm"])
    parser.add_argument("--batch_size", type=int, help="episodes in one GPU's pass")
    parser.add_argument("--grad_accum", type=int)
    flags = parser.parse_args()

    run = workspace.enter()
    workspace.apply_flags(run, flags, _KEYS)
    workspace.change(run, workspace.batch_settings(run.recipe, "prm", flags.batch_size, flags.grad_accum))
    lead(lambda: _fit(run, flags))


def _fit(run: Run, flags: Namespace) -> None:
    model = run.places["sft_merged"] = require_model(flags.model_path)
    if model.resolve() == flags.output_dir.resolve():
        raise UserError(f"Writing {flags.output_dir} would destroy the model. Choose another --output_dir.")
    training, validation, counts = _read_split(run, flags.train_path, flags.val_path)
    run.places["prm"] = require_replaceable(
        flags.output_dir, "validation_tasks.json", "our_model_state.pt", "checkpoint-*"
    )
    fingerprint = command_on(run, model, flags.train_path, flags.val_path)
    inputs = {"explore": training, "held_out": validation}
    run_stage(_with_an_estimator(run), stage_named(run.recipe, "prm"), fingerprint, with_summary_file(counts), inputs)


def _with_an_estimator(run: Run) -> Run:
    """Give the run an estimator for these two steps, unless its recipe has another credit method that learns."""
    if not run.recipe.fits_credit:
        workspace.change(run, {"rewards.credit": None, "rewards.credit_options": None})
    return run


def _read_split(run: Run, train_path: Path, val_path: Path) -> tuple[list[Episode], list[Episode], Metrics]:
    """Read the training and the validation episodes.

    No task is on both sides, even when the validation file is a slice of the training file.
    """
    episodes, counts = training_episodes(run, _read_tokenized(run, train_path), train_path)
    validation = _read_tokenized(run, val_path)
    held_out = {episode.task_key for episode in validation}
    training = [episode for episode in episodes if episode.task_key not in held_out]
    if not training or not validation:
        say(f"{val_path} holds none or all of the training tasks, so prm.validation_share of them is held out instead.")
        training, validation = split_by_task(episodes, run.recipe.prm.validation_share, run.recipe.rng("prm"))
    if not validation:
        raise UserError(f"{train_path} needs episodes of two tasks: one to train on and one to validate on.")
    return training, validation, counts


def _read_tokenized(run: Run, path: Path) -> list[Episode]:

    renderer = load_renderer(run, run.path("sft_merged"))
    episodes = [dialogue.episode for dialogue in _with_reward(read_dialogues(path, run.recipe.skip_bad_records), path)]
    return tokenize_fitting(
        episodes, renderer, run.recipe.model.max_context, run.recipe.skip_bad_records, run.recipe.rollout.history_turns
    )


def _with_reward(dialogues: list[Dialogue], path: Path) -> list[Dialogue]:
    usable = [dialogue for dialogue in dialogues if dialogue.episode.trainable]
    if len(usable) < len(dialogues):
        warn(f"{len(dialogues) - len(usable)} records of {path} have no reward or no action, and are not used.")
    if count := sum(dialogue.paid_without_buying for dialogue in usable):
        warn(f"{count} records of {path} have a reward but bought nothing. Their reward is taken as 0.")
    return usable


def score_exploration() -> None:
    parser = workspace.new_parser("Give each turn the estimator's value.")
    parser.add_argument("--model_path", type=Path, default=workspace.PLACES["prm"])
    parser.add_argument("--data_path", type=Path, default=workspace.EXPLORATION)
    parser.add_argument("--output_path", type=Path, default=workspace.SCORED)
    parser.add_argument("--device", help="cuda:0, or the CPU when there is no GPU")
    flags = parser.parse_args()
    workspace.choose_device(flags.device)

    run = _with_an_estimator(workspace.enter())
    ranks.join()
    if (flags.model_path / "our_model_state.pt").exists():
        raise UserError(f"{flags.model_path} keeps its head in a pickle, which could run any code. Run step 10 again.")
    run.places["prm"] = flags.model_path
    is_model = run.recipe.rewards.part("credit").says("holds_a_model")
    renderer = load_renderer(run, require_model(flags.model_path if is_model else run.baseline_model))
    dialogues = read_dialogues(flags.data_path, run.recipe.skip_bad_records)
    usable = _with_reward(dialogues, flags.data_path)
    for dialogue in usable:
        dialogue.episode = renderer.tokenize(dialogue.episode, run.recipe.rollout.history_turns)
    fitting = [dialogue for dialogue in usable if dialogue.episode.longest_row <= run.recipe.model.max_context]
    if not fitting:
        raise UserError(f"No record of {flags.data_path} has a reward and fits model.max_context. Check the file.")
    if len(fitting) < len(usable):
        warn(f"{len(usable) - len(fitting)} records are longer than model.max_context, and get no values.")

    with open_credit(run, run.folder) as credit:
        credited = credit.with_credit([dialogue.episode for dialogue in fitting])
    for dialogue, episode in zip(fitting, credited, strict=True):
        dialogue.episode = episode
    results = [_result(position, dialogue) for position, dialogue in enumerate(dialogues)]
    ranks.run_on_rank_zero(lambda: write_json(flags.output_path, results, indent=None))
    scored = [result for result in results if result["turn_values"]]
    errors = regression_errors(
        [result["prediction"] for result in scored], [result["ground_truth"] for result in scored]
    )
    ranks.run_on_rank_zero(
        lambda: print(f"avg_loss: {errors['mse']:.6f}\nmse: {errors['mse']:.6f}\nmae: {errors['mae']:.6f}")
    )
    ranks.leave()
    say(f"Wrote {flags.output_path}. These errors include training episodes; step 10 printed the held-out ones.")


def _result(position: int, dialogue: Dialogue) -> dict[str, Any]:
    episode = dialogue.episode
    values = [turn.progress for turn in episode.turns if turn.progress is not None]
    return {
        "sample_id": position,
        # The preamble's OK is no action, and adds nothing.
        "turn_values": [0.0] * bool(dialogue.preamble) + values if values else [],
        "prediction": sum(values) if values else None,
        "ground_truth": episode.outcome,
        "loss": (sum(values) - (episode.outcome or 0.0)) ** 2 if values else None,
        "conversations": turn_list(messages_of(dialogue.preamble, episode)),
        **dialogue.record.model_dump(include={"id", "iteration", "agent_final_reward", "success", "path"}),
        **dialogue.record.model_dump(include={"available_actions", "sampled"}, exclude_none=True),
        **{key: value for key, value in extras(episode).items() if key == "grounding_checks"},
    }
