"""Task files in verl's schema, or as a column of prompts and one of answers. All are brought to the first."""

import ast
import json
import re
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, Field, InstanceOf, field_validator

from spa_rl.config.tasks import TaskConfig
from spa_rl.data.dialogues import Utterance
from spa_rl.data.episode import Message
from spa_rl.data.image_columns import ImageColumn, read_with_images
from spa_rl.data.images import Image
from spa_rl.data.message_layouts import without_nulls
from spa_rl.data.records import skipping
from spa_rl.envs.verifiable.choosing import ONLY_THE_JUDGE, require_fit, reward_of
from spa_rl.runtime.errors import UserError

_HASHES = "\nWork step by step, and end with #### and the answer."
_BOXED = "\nWork step by step, and end with the answer in \\boxed{}."
# Bare questions, to which we add how to answer. The others are whole prompts.
_QUESTIONS = ("problem", "question")
PROMPT_COLUMNS = (*_QUESTIONS, "prompt", "messages")
ANSWER_COLUMNS = ("answer", "label", "ground_truth", "solution")
_MESSAGES_AS_TEXT = re.compile(r"""\s*(?:\[\s*)?\{\s*["'](?:role|content|from|value)["']\s*:""")
_LONGEST_LITERAL = 1_000_000
_DEFAULTS = TaskConfig()


def _parsed(text: str) -> Any:
    """A table's cell holds a structure as JSON or, if pandas wrote it, as Python."""
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    # Python's parser needs several hundred bytes of memory for each character.
    if len(text) > _LONGEST_LITERAL:
        raise ValueError(f"{text[:40]!r}... is not JSON, and the limit for Python is {_LONGEST_LITERAL:,} characters")
    with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return ast.literal_eval(text.strip())
    raise ValueError(f"{text[:40]!r}... is neither valid JSON nor a Python literal")


def _is_plain(prompt: Any) -> bool:
    return isinstance(prompt, str) and not _MESSAGES_AS_TEXT.match(prompt)


def _messages(prompt: Any) -> Any:
    if isinstance(prompt, str):
        prompt = {"role": "user", "content": prompt} if _is_plain(prompt) else _parsed(prompt)
    if isinstance(prompt, dict):
        prompt = [prompt]
    return [Utterance.model_validate(said).message for said in prompt] if isinstance(prompt, list) else prompt


class RewardModel(BaseModel):
    style: str | None = "rule"
    ground_truth: Any


class Task(BaseModel):
    data_source: str
    prompt: Annotated[list[Message], BeforeValidator(_messages), Field(min_length=1)]
    ability: str | None = None
    reward_model: Annotated[
        RewardModel, BeforeValidator(lambda given: _parsed(given) if isinstance(given, str) else given)
    ]
    extra_info: Any = None
    # For rewards written for TRL, which get the row's columns as they are, and text where the prompt was text.
    columns: dict[str, Any] = Field({}, exclude=True)
    plain_prompt: bool = Field(False, exclude=True)
    shown_images: dict[str, InstanceOf[Image]] = Field({}, exclude=True)

    @field_validator("prompt")
    @classmethod
    def _asks(cls, prompt: list[Message]) -> list[Message]:
        if prompt[-1].role != "user" or not prompt[-1].content.strip():
            raise ValueError("it must end with a user's message that is not blank")
        return prompt


def has_task_columns(value: dict[str, Any], settings: TaskConfig) -> bool:
    return bool(without_nulls(value).keys() & {*_QUESTIONS, "prompt", "answer", "reward_model", settings.prompt_column})


def read_task_with_images(value: dict[str, Any], column: ImageColumn, settings: TaskConfig) -> Task:
    task = read_task(value, settings)
    texts, task.shown_images = column.fill_marks(value, [said.content for said in task.prompt])
    task.prompt = [Message(role=said.role, content=text) for said, text in zip(task.prompt, texts, strict=True)]
    return task


def read_task(value: dict[str, Any], settings: TaskConfig = _DEFAULTS) -> Task:
    fields = without_nulls(value)
    if "prompt" in fields and "reward_model" in fields:
        asked = settings.prompt_column or "prompt"
        answered = settings.answer_column or "reward_model"
    else:
        asked = settings.prompt_column or next((key for key in PROMPT_COLUMNS if key in fields), "")
        answered = settings.answer_column or next(
            (key for key in (*ANSWER_COLUMNS, "reward_model") if key in fields), ""
        )
    is_judged = settings.rewards == ONLY_THE_JUDGE
    if is_judged and not settings.answer_column and answered not in fields:
        answered = "answer"
        fields[answered] = ""
    if asked not in fields or answered not in fields:
        raise ValueError(_missing_column(fields, settings))
    prompt = fields[asked]
    truth = fields[answered]
    task = {"prompt": prompt, "plain_prompt": _is_plain(prompt) and asked not in _QUESTIONS}
    task["columns"] = {key: cell for key, cell in value.items() if key not in Task.model_fields}
    if answered == "reward_model":
        return Task.model_validate(fields | task)
    if isinstance(truth, str | int | float):
        truth = str(truth)
    # In MATH's solutions, which have a box, hashes are a heading.
    gsm8k = isinstance(truth, str) and "####" in truth and (answered == "answer" or "\\boxed" not in truth)
    if asked in _QUESTIONS and not settings.prompt_column and _is_plain(prompt) and prompt.strip() and not is_judged:
        task["prompt"] += _HASHES if gsm8k else _BOXED
    extra_info = fields.get("extra_info")
    task["extra_info"] = (extra_info if isinstance(extra_info, dict) else {}) | {answered: truth}
    if asked in _QUESTIONS:
        task["extra_info"]["question"] = prompt
    if isinstance(truth, str):
        truth = (truth.rpartition("####")[2] if gsm8k else truth).strip()
    task |= {"data_source": fields.get("data_source", "openai/gsm8k" if gsm8k else "math")}
    return Task.model_validate(task | {"ability": "math", "reward_model": {"ground_truth": truth}})


def read_gradable_task(value: dict[str, Any], column: ImageColumn, settings: TaskConfig) -> Task:
    task = read_task_with_images(value, column, settings)
    require_fit(task.reward_model.ground_truth, reward_of(task.data_source, task.ability, settings.rewards))
    return task


def bare_question(prompt: str) -> str:
    """Remove the request that we add to a question, since an expert's record of the same question lacks it."""
    return prompt.removesuffix(_HASHES).removesuffix(_BOXED)


def read_tasks(paths: list[Path], skip_bad: bool = False, settings: TaskConfig = _DEFAULTS) -> list[Task]:
    tasks: list[Task] = []
    read = partial(read_gradable_task, settings=settings)
    with skipping(skip_bad) as skipped:
        for path in paths:
            found = list(read_with_images(path, read, skipped, settings.image_folder, settings.largest_image))
            if not found:
                raise UserError(f"{path} holds no tasks. Check the path.")
            tasks += found
    return tasks


def _missing_column(fields: dict[str, Any], settings: TaskConfig) -> str:
    has = f"It has {', '.join(fields) or 'no values':.200}"
    for key in ("prompt_column", "answer_column"):
        if (column := getattr(settings, key)) and column not in fields:
            return f"it has no {column}, which tasks.{key} names. {has}"
    return (
        f"it needs prompt and reward_model, or one of {', '.join(PROMPT_COLUMNS)} "
        f"with one of {', '.join(ANSWER_COLUMNS)}. "
        f"{has}. tasks.prompt_column and tasks.answer_column can name others"
    )
