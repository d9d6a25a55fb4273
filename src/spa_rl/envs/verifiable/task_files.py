"""Task files in verl's schema, EasyR1's or GSM8K's own. All are brought to the first."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, Field, field_validator

from spa_rl.episode import Message
from spa_rl.errors import UserError
from spa_rl.formats.dialogues import Utterance, without_nulls
from spa_rl.records import read_records, skipping

_HASHES = "\nWork step by step, and end with #### and the answer."
_BOXED = "\nWork step by step, and end with the answer in \\boxed{}."
_PICTURES = ("images", "image", "videos")
_DIALOGUES = ("conversations", "agent_conversations", "messages", "turns")


def _messages(prompt: Any) -> Any:
    if isinstance(prompt, str):
        prompt = [{"role": "user", "content": prompt}]
    return (
        prompt
        if not isinstance(prompt, list)
        else [said if isinstance(said, Message) else Utterance.model_validate(said).message for said in prompt]
    )


class RewardModel(BaseModel):
    style: str | None = "rule"
    ground_truth: Any


class Task(BaseModel):
    data_source: str
    prompt: Annotated[list[Message], BeforeValidator(_messages), Field(min_length=1)]
    ability: str | None = None
    reward_model: RewardModel
    extra_info: Any = None

    @field_validator("prompt")
    @classmethod
    def _asks(cls, prompt: list[Message]) -> list[Message]:
        if prompt[-1].role != "user" or not prompt[-1].content.strip():
            raise ValueError("it must end with a user's message that is not blank")
        return prompt


def is_task(value: dict[str, Any]) -> bool:
    fields = without_nulls(value)
    return not any(key in fields for key in _DIALOGUES) and any(
        key in fields for key in ("prompt", "problem", "question", "answer")
    )


def read_task(value: dict[str, Any]) -> Task:
    fields = without_nulls(value)
    if any(fields.get(key) for key in _PICTURES):
        raise ValueError("it has images, and images are not supported")
    question, answer = fields.get("problem", fields.get("question")), fields.get("answer")
    if "prompt" in fields and (question is None or "reward_model" in fields):
        return Task.model_validate(fields)
    if not isinstance(question, str) or not question.strip() or not isinstance(answer, str | int | float):
        raise ValueError("it needs prompt and reward_model (verl), problem and answer (EasyR1), or question and answer")
    gsm8k = "####" in str(answer)
    return Task(
        data_source=fields.get("data_source", "openai/gsm8k" if gsm8k else "math"),
        prompt=[Message(role="user", content=question + (_HASHES if gsm8k else _BOXED))],
        ability="math",
        reward_model=RewardModel(ground_truth=str(answer).rpartition("####")[2].strip()),
        extra_info={"question": question, "answer": str(answer)},
    )


def read_tasks(paths: list[Path], skip_bad: bool = False) -> list[Task]:
    tasks: list[Task] = []
    with skipping(skip_bad) as skipped:
        for path in paths:
            if not (found := list(read_records(path, read_task, skipped))):
                raise UserError(f"{path} holds no tasks. Check the path.")
            tasks += found
    return tasks
