"""Commands for a user's own episodes, tasks, rewards and environments."""

import json as json_module
from pathlib import Path
from typing import Annotated

from cyclopts import App, Parameter, validators

from spa_rl.cli.arguments import Flag
from spa_rl.config.loading import override_layer, with_overrides
from spa_rl.config.recipe import Recipe
from spa_rl.config.tasks import TaskConfig
from spa_rl.data.records import read_records, skipping
from spa_rl.runtime.console import format_metrics, say, track
from spa_rl.runtime.errors import UserError

app = App(name="data", help="Check, convert or export episodes and tasks.")


@app.command
def check(file: Path, /, *overrides: str, shop: str | None = None, skip_bad: Flag = False, json: Flag = False) -> None:
    """Read episodes or tasks as a run would, and count what is there.

    Parameters
    ----------
    file
        JSON, JSON Lines, Parquet, Arrow, gzip of any, or a folder of them.
    overrides
        Recipe settings as key=value, such as tasks.answer_column=target.
    shop
        Also replay each episode on this shop, and name those whose pages differ.
    skip_bad
        Count bad records and go on. Otherwise the first one is an error.
    json
        Print JSON.
    """
    from spa_rl.cli.checking import check_file
    from spa_rl.envs.webshop.storefront import open_storefront

    settings = with_overrides(Recipe(), overrides).tasks
    metrics = check_file(file, skip_bad, open_storefront(shop) if shop else None, settings)
    if json:
        print(json_module.dumps(metrics, indent=2))
        return
    named = metrics.pop("bad_records") + metrics.pop("mismatches", [])
    print(format_metrics({name: value for name, value in metrics.items() if value != {}}), *named, sep="\n")


@app.command
def convert(
    *files: Path, out: Path, prompt_column: str | None = None, answer_column: str | None = None, skip_bad: Flag = False
) -> None:
    """Bring task files to verl's schema, as one file.

    Parameters
    ----------
    files
        In verl's schema, or with a column of prompts and one of answers.
    out
        A new .parquet, .jsonl or .json file.
    prompt_column
        The column of prompts, if its name is not a usual one.
    answer_column
        The column of answers, if its name is not a usual one.
    skip_bad
        Count bad records and go on.
    """
    from spa_rl.envs.verifiable.converting import convert_tasks

    settings = TaskConfig(prompt_column=prompt_column, answer_column=answer_column)
    with skipping(skip_bad) as skipped:
        say(f"Wrote {convert_tasks(files, out, settings, skipped)} tasks to {out}")


@app.command
def export(episodes: Path, /, *, out: Path, skip_bad: Flag = False) -> None:
    """Write episodes in ShareGPT's layout.

    Parameters
    ----------
    episodes
        A stage's folder, or any file of episodes.
    out
        A new .json, .jsonl or .parquet file.
    skip_bad
        Count bad records and go on.
    """
    from spa_rl.data.export import export_episodes

    with skipping(skip_bad) as skipped:
        say(f"Wrote {export_episodes(episodes, out, skipped)} episodes to {out}")


def grade(tasks: Path, replies: Path, /, *overrides: str) -> None:
    """Print the reward of each reply, one on each line. The reason for a reward below 1 goes to standard error.

    Parameters
    ----------
    tasks
        A task file.
    replies
        JSON Lines of {"reply": ...}, one for each task, in order.
    overrides
        Recipe settings as key=value, such as tasks.rewards=*=mine.py:score. With prompt.thinking=true, a reply
        starts inside its think block. model.name gives the tokenizer for a reward that counts tokens.
    """
    from spa_rl.envs.verifiable.grading import Grader
    from spa_rl.envs.verifiable.task_files import read_tasks

    recipe = with_overrides(Recipe(), overrides)
    if recipe.judge.url or any(rule.endswith("=judge") for rule in recipe.tasks.rewards):
        raise UserError("`spa-rl grade` does not call the judge. Try it with `spa-rl evaluate` and eval.tasks=5.")
    questions = read_tasks([tasks], settings=recipe.tasks)
    answers = list(read_records(replies, _reply))
    if len(questions) != len(answers):
        raise UserError(
            f"{tasks} has {len(questions)} tasks, and {replies} has {len(answers)} replies. "
            "Give one reply for each task."
        )
    if "prompt.thinking" not in dict(override_layer(overrides)):
        _require_plain_thinking(answers, replies)
    grader = Grader(questions, recipe.tasks)
    for number, reply in enumerate(track(_as_in_a_run(answers, recipe), "grading")):
        try:
            reward, answer, shortfall, detail, _ = grader.grade(number, reply)
            print(reward)
        except OSError as error:
            if isinstance(error, BrokenPipeError):
                return
            raise UserError(f"Reply {number + 1} could not be graded, because the grader failed: {error}") from error
        if reward < 1:
            why = ": ".join(filter(None, ["format error" if answer is None else shortfall, detail]))
            say(f"Reply {number + 1} earned {reward:g}: {why}")


def check_env(
    environment: str, /, *, max_turns: Annotated[int, Parameter(validator=validators.Number(gte=1, lte=1000))] = 10
) -> None:
    """Play a few episodes of your own environment, and report anything that a run could not use.

    Parameters
    ----------
    environment
        Its class, as file.py:Name.
    max_turns
        Replies in each trial episode.
    """
    from spa_rl.envs.custom import CustomTasks

    tasks = CustomTasks(TaskConfig(environment=environment))
    try:
        print(f"{environment} has {len(tasks)} tasks, and kept to the protocol in {tasks.check(max_turns)} steps.")
    except OSError as error:
        raise UserError(
            f"{environment} raised {error!r}, so a run would give this episode no reward (a harness error)."
        ) from error


def check_tasks(path: Path, /, *overrides: str, json: Flag = False) -> None:
    """Show that each repair task fails untouched and passes with its reference patch, twice.

    Parameters
    ----------
    path
        A file of SWE-bench's instances, a Harbor task's folder, or a folder of those.
    overrides
        Recipe settings as key=value, such as repair.repositories=clones.
    json
        Print JSON, which repair.checked takes.
    """
    from spa_rl.envs.repair.checking import VERDICTS, check_tasks
    from spa_rl.envs.repair.tasks import read_repairs

    recipe = with_overrides(Recipe(), overrides)
    report = check_tasks(read_repairs([path], recipe.repair, recipe.skip_bad_records))
    if json:
        print(json_module.dumps(report, indent=2))
        return
    for verdict in VERDICTS:
        print(f"{verdict}: {len(report[verdict])}")
        for name in report[verdict]:
            print(f"  {name}: {report['reasons'][name]}")


def _reply(record: dict[str, object]) -> str:
    if not isinstance(reply := record.get("reply"), str):
        raise ValueError('it needs a "reply" that is text')
    return reply


def _require_plain_thinking(replies: list[str], path: Path) -> None:
    """If the chat template opens the think block, a reply with neither tag was cut off while it was thinking."""
    closed = ["</think>" in reply for reply in replies if "<think>" not in reply]
    if any(closed) and not all(closed):
        raise UserError(
            f"Some replies in {path} close a think block that they did not open, and others have no think tag at all. "
            "If the chat template opens the block, add prompt.thinking=true: those others were cut off, and earn 0. "
            "If they are whole answers, add prompt.thinking=false."
        )


def _as_in_a_run(replies: list[str], recipe: Recipe) -> list[str]:
    """Give the replies the think block that the chat template opened, and their tokens if a model is named."""
    from spa_rl.envs.replies import Reply

    opened = ["<think>" in reply for reply in replies]
    texts = replies
    if recipe.prompt.thinking:
        texts = [reply if own else f"<think>\n{reply}" for reply, own in zip(replies, opened, strict=True)]
    if not recipe.model.name:
        return texts
    from transformers import AutoTokenizer

    from spa_rl.models.hubs import fetch_model

    tokenizer = AutoTokenizer.from_pretrained(fetch_model(recipe.model.name, weights=False), trust_remote_code=False)
    return [
        Reply(text, tokenizer.encode(reply, add_special_tokens=False))
        for text, reply in zip(texts, replies, strict=True)
    ]
