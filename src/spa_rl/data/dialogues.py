"""A recorded dialogue, in the many spellings that projects have for one."""

import json
import re
from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from spa_rl.data.episode import Episode, Message
from spa_rl.data.message_layouts import as_texts, has_calls, shows_tools_otherwise, text_of, without_nulls
from spa_rl.data.tool_calls import Schema, as_schema
from spa_rl.runtime.files import checked

# In characters, of a page or a reply.
LONGEST_MESSAGE = 1_000_000
_ROLES = {"system": "system", "developer": "system"}
_ROLES |= dict.fromkeys(("user", "human", "observation", "environment", "tool", "tool_response"), "user")
_ROLES |= dict.fromkeys(("assistant", "gpt", "agent", "model"), "assistant")
_LISTS = ("agent_conversations", "conversations", "messages")


def _role(name: Any) -> Any:
    return _ROLES.get(name.strip().lower(), name) if isinstance(name, str) else name


def _number_or_null(value: Any) -> Any:
    return None if isinstance(value, str) and value.strip().lower() in ("", "null", "none") else value


class Utterance(BaseModel):
    role: Annotated[Literal["system", "user", "assistant"], BeforeValidator(_role)] = Field(
        validation_alias=AliasChoices("from", "role")
    )
    text: Annotated[str, Field(max_length=LONGEST_MESSAGE), BeforeValidator(text_of)] = Field(
        validation_alias=AliasChoices("value", "content")
    )
    trained: bool = Field(True, validation_alias=AliasChoices("loss", "weight"))
    tool_results: list[str] = []
    after_results: str = ""

    _present = model_validator(mode="before")(without_nulls)

    @property
    def message(self) -> Message:
        return Message(role=self.role, content=self.text)


def _schemas(given: Any) -> Any:
    tools = json.loads(given or "[]") if isinstance(given, str) else given
    return [as_schema(_from_json(tool)) for tool in tools] if isinstance(tools, list) else tools


def _from_json(value: Any) -> Any:
    """A table often holds a nested value as JSON text."""
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def _offers_tools(messages: Any, column: Any) -> bool:
    """A reply that needs no call teaches that only if the tools are shown. But the column may also mean anything."""
    if has_calls(messages):
        return True
    try:
        tools = _schemas(column)
    except (ValueError, RecursionError):
        return False
    return isinstance(tools, list) and not shows_tools_otherwise(messages, [one["function"]["name"] for one in tools])


def _with_system(messages: Any, system: Any) -> Any:
    """ShareGPT keeps the system message in a column. One among the messages takes its place, as in LLaMA-Factory."""
    system = text_of(system)
    if not (isinstance(messages, list) and isinstance(system, str) and system.strip()):
        return messages
    has_own = any(isinstance(one, dict) and _role(one.get("from") or one.get("role")) == "system" for one in messages)
    return messages if has_own else [{"role": "system", "content": system}, *messages]


class Recorded(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    id: int | str | None = Field(None, validation_alias=AliasChoices("id", "item_id", "task"))
    said: Annotated[list[Utterance], BeforeValidator(as_texts)] = Field(validation_alias=AliasChoices(*_LISTS))
    tools: Annotated[list[Schema], BeforeValidator(_schemas)] = Field(
        [], validation_alias=AliasChoices("tools", "functions")
    )
    agent_final_reward: Annotated[float | None, BeforeValidator(_number_or_null)] = Field(
        None, validation_alias=AliasChoices("agent_final_reward", "reward", "outcome")
    )

    @model_validator(mode="before")
    @classmethod
    def _in_one_layout(cls, given: Any) -> Any:
        fields = {key: value for key, value in without_nulls(given).items() if value != [] or key not in _LISTS}
        if key := next((key for key in _LISTS if key in fields), None):
            fields[key] = _with_system(_from_json(fields[key]), fields.get("system"))
            column = fields.get("tools", fields.get("functions"))
            return fields if _offers_tools(fields[key], column) else fields | {"tools": []}
        if "turns" in fields:
            episode = checked(Episode, given)
            said: list[dict[str, Any]] = [message.model_dump() for message in episode.preamble]
            for turn in episode.turns:
                results = turn.model_dump(include={"tool_results", "after_results"})
                said.append({"role": "user", "content": turn.observation, **results})
                said.append({"role": "assistant", "content": turn.reply, "loss": turn.trained})
            return fields | {"messages": said}
        if "start" in fields and "steps" in fields:
            return fields | {"messages": _Stepped.model_validate(fields).said}
        raise ValueError("it has neither conversations nor messages")

    @property
    def messages(self) -> list[Message]:
        return [said.message for said in self.said]

    @property
    def task(self) -> int | None:
        return task_number(self.id)


def task_number(name: object) -> int | None:
    """17, 17.0, "17", "webshop_17" and "webshop_[17]" are the same task."""
    if not isinstance(name, str | int | float):
        return None
    number = re.fullmatch(r"(?:\D+[_\-/ :#])?[\[(]?([0-9]{1,18})(?:\.0+)?[\])]?", str(name).strip())
    return int(number[1]) if number else None


class _Step(BaseModel):
    action: str
    observation: str | None = None


class _Stepped(BaseModel):
    """A log of an environment: its first observation, and then each bare action with what it led to."""

    start: str
    steps: list[_Step]

    @property
    def said(self) -> list[dict[str, Any]]:
        pages = [self.start, *(step.observation for step in self.steps)]
        said: list[dict[str, Any]] = []
        for page, step in zip(pages, self.steps, strict=False):
            said += [{"role": "user", "content": page}, {"role": "assistant", "content": f"Action: {step.action}"}]
        return said


def spoken_texts(messages: list[Message]) -> tuple[list[str], list[str]]:
    """The user's texts and the assistant's, trimmed."""
    spoken = [message for message in messages if message.role != "system"]
    if any(message.role != ("user", "assistant")[position % 2] for position, message in enumerate(spoken)):
        raise ValueError("its messages must alternate, the user's first")
    texts = [message.content.strip() for message in spoken]
    return texts[::2], texts[1::2]


def is_acknowledgement(reply: str) -> bool:
    return reply.strip().lower() in ("ok", "ok.")


def turn_list(messages: list[Message]) -> list[dict[str, str]]:
    """ShareGPT's layout."""
    speakers = {"system": "system", "user": "human", "assistant": "gpt"}
    return [{"from": speakers[message.role], "value": message.content} for message in messages]
