"""A recorded dialogue, in the many spellings that projects have for one."""

import json
import re
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from spa_rl.data.episode import Episode, Message
from spa_rl.data.tool_calls import Schema, as_schema, with_calls
from spa_rl.runtime.files import checked

# In characters, of a page or a reply.
LONGEST_MESSAGE = 1_000_000
_ROLES = {"system": "system", "developer": "system"}
_ROLES |= dict.fromkeys(("user", "human", "observation", "environment", "tool"), "user")
_ROLES |= dict.fromkeys(("assistant", "gpt", "agent", "model"), "assistant")
_LISTS = ("agent_conversations", "conversations", "messages")


def _role(name: Any) -> Any:
    return _ROLES.get(name.strip().lower(), name) if isinstance(name, str) else name


def _text(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
        raise ValueError("it has a part that is not text. Put <image> in the text, and the image in a column, images")
    return "".join(part["text"] for part in content)


def _number_or_null(value: Any) -> Any:
    return None if isinstance(value, str) and value.strip().lower() in ("", "null", "none") else value


def without_nulls(fields: Any) -> Any:
    """Parquet fills in every column that a row lacks."""
    return {key: value for key, value in fields.items() if value is not None} if isinstance(fields, dict) else fields


class Utterance(BaseModel):
    role: Annotated[Literal["system", "user", "assistant"], BeforeValidator(_role)] = Field(
        validation_alias=AliasChoices("from", "role")
    )
    text: Annotated[str, Field(max_length=LONGEST_MESSAGE), BeforeValidator(_text)] = Field(
        validation_alias=AliasChoices("value", "content")
    )
    trained: bool = Field(True, validation_alias=AliasChoices("loss", "weight"))
    tool_results: list[str] = []

    _present = model_validator(mode="before")(without_nulls)

    @property
    def message(self) -> Message:
        return Message(role=self.role, content=self.text)


def _has_calls(messages: Any) -> bool:
    return isinstance(messages, list) and any(isinstance(one, dict) and one.get("tool_calls") for one in messages)


def _with_calls_as_text(messages: Any) -> Any:
    """A reply's calls join its text, and their results become one message. With no call, `tool` is only the user."""
    if not _has_calls(messages):
        return messages
    said: list[Any] = []
    for message in map(without_nulls, messages):
        if not isinstance(message, dict):
            return messages
        if message.get("tool_calls"):
            message = message | {"content": with_calls(_text(message.get("content", "")), message["tool_calls"])}
        elif message.get("role") == "tool":
            earlier = said.pop()["tool_results"] if said and "tool_results" in said[-1] else []
            content = message.get("content", "")
            results = [*earlier, _text(content) if isinstance(content, str | list) else json.dumps(content)]
            message = {"role": "tool", "content": "\n".join(results), "tool_results": results}
        said.append(message)
    return said


def _schemas(given: Any) -> Any:
    tools = json.loads(given or "[]") if isinstance(given, str) else given
    return [as_schema(tool) for tool in tools] if isinstance(tools, list) else tools


class Recorded(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    id: int | str | None = Field(None, validation_alias=AliasChoices("id", "item_id", "task"))
    said: Annotated[list[Utterance], BeforeValidator(_with_calls_as_text)] = Field(
        validation_alias=AliasChoices(*_LISTS)
    )
    tools: Annotated[list[Schema], BeforeValidator(_schemas)] = []
    agent_final_reward: Annotated[float | None, BeforeValidator(_number_or_null)] = Field(
        None, validation_alias=AliasChoices("agent_final_reward", "reward", "outcome")
    )

    @model_validator(mode="before")
    @classmethod
    def _in_one_layout(cls, given: Any) -> Any:
        fields = {key: value for key, value in without_nulls(given).items() if value != [] or key not in _LISTS}
        if any(key in fields for key in _LISTS):
            # Beside calls in another form, or none, a column of that name may mean anything.
            return fields if any(_has_calls(fields.get(key)) for key in _LISTS) else fields | {"tools": []}
        if "turns" in fields:
            episode = checked(Episode, given)
            said: list[dict[str, Any]] = [message.model_dump() for message in episode.preamble]
            for turn in episode.turns:
                said.append({"role": "user", "content": turn.observation, "tool_results": turn.tool_results})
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
