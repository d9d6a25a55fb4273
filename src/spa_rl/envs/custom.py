"""A user's own environment, as a task set. `docs/environments.md` has what its class must do."""

import hashlib
import inspect
import json
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import cached_property, partial
from types import SimpleNamespace
from typing import Any

from pydantic import PydanticUserError

from spa_rl.config.presets import as_overrides
from spa_rl.config.tasks import TaskConfig
from spa_rl.data.dialogues import LONGEST_MESSAGE
from spa_rl.data.episode import Episode
from spa_rl.data.experts import plain_dialogue
from spa_rl.data.images import Content, Image, content_of, images_in, without_false_marks
from spa_rl.data.tool_calls import Schema, as_schema
from spa_rl.envs import grounding
from spa_rl.envs.overlap import Overlap
from spa_rl.envs.protocol import Step
from spa_rl.envs.source import TaskSource
from spa_rl.envs.splits import Splits
from spa_rl.envs.time_limit import TimeLimit
from spa_rl.envs.tool_schemas import example_arguments, fault_in, schema_of, typed_arguments, validator_of
from spa_rl.envs.tools import answer_calls, as_plain_data, as_step_values, is_about_arguments, is_outage
from spa_rl.runtime import user_code
from spa_rl.runtime.console import warn
from spa_rl.runtime.errors import UserError
from spa_rl.runtime.secrets import hide

_ODD_REPLIES = ("", "I do not know.", "0", "[]{}<>\\\"'\n\u4f60\u597d", "word " * 2000)
_CHECKED_TASKS = 5
_MOST_TASKS = 10_000_000
_DESCRIPTION = ("n_tasks", "rules", "waits")
_THREAD_REMEDY = (
    "With `waits = True` or ppo.staleness, each episode runs in a thread of its own. "
    "Open connections in the constructor and use no signals, or turn both off."
)


class CustomSource(TaskSource):
    settings = (*TaskSource.settings, "tasks.check_overlap")

    @property
    def title(self) -> str:
        return str(self.recipe.tasks.environment)

    @cached_property
    def tasks(self) -> "CustomTasks":
        return CustomTasks(self.recipe.tasks)

    @property
    def test_tasks(self) -> list[int]:
        return list(range(min(self.recipe.tasks.test_tasks, len(self.tasks))))

    @cached_property
    def splits(self) -> Splits:
        n_dev = self.recipe.tasks.dev_tasks
        if self.recipe.tasks.check_overlap:
            return self._overlap.cut(self.test_tasks, n_dev)
        return Splits.cut(self.tasks, self.test_tasks, n_dev, apart=lambda held_out, candidates: list(candidates))

    @cached_property
    def _overlap(self) -> Overlap:
        return Overlap(self.tasks, self.title)

    def tasks_worded_like(self, episode: Episode) -> Sequence[int] | None:
        return self._overlap.tasks_like(episode) if self.recipe.tasks.check_overlap and self.splits else None

    def user_code(self) -> list[str]:
        return [self.title] if self.recipe.tasks.part("environment").is_users else []

    @property
    def tools(self) -> Sequence[Schema]:
        with closing(self.tasks.open(0)) as env:
            return env.tools

    def sample_images(self) -> list[list[Image]]:
        with suppress(OSError), closing(self.tasks.open(0)) as env:
            opening = env.reset()
            if images := getattr(opening, "images", None):
                return [images_in([opening], images)]
        return []


class CustomTasks:
    stock_phrases = passage_patterns = ()
    read_dialogue = staticmethod(plain_dialogue)

    def __init__(self, settings: TaskConfig) -> None:
        self._settings = settings
        part = replace(settings.part("environment"), section={})
        self._name = part.name
        self._make = partial(part.definition, **part.options())
        described = part.definition
        if inspect.isclass(described) and (part.given_options or type(part.says("n_tasks")) is not int):
            # Its constructor may set them, from its options.
            with part.blamed(), closing(self.open(0)) as first:
                described = SimpleNamespace(
                    **{name: getattr(first.own, name) for name in _DESCRIPTION if hasattr(first.own, name)}
                )
        self._count: Any = getattr(described, "n_tasks", None)
        if type(self._count) is not int or not 1 <= self._count <= _MOST_TASKS:
            raise UserError(f"{self._name} needs n_tasks, a whole number from 1 to {_MOST_TASKS:,}, as an attribute.")
        self.rules = getattr(described, "rules", "")
        self.waits = bool(getattr(described, "waits", False))
        if not isinstance(self.rules, str):
            raise UserError(f"The rules of {self._name} must be text.")
        options = as_overrides(dict(sorted(part.check().items())))
        code = user_code.fingerprint(self._name) if part.is_users else self._name
        self.identity = {"environment": f"{code} {options}".strip()}

    def __len__(self) -> int:
        return self._count

    def open(self, task: int) -> "_CustomEnv":
        return _CustomEnv(self._make, self._name, task, self._settings.step_seconds)

    def tasks_matching(self, first_observation: str) -> None:
        """Tasks that open alike may differ in what they hide. `Overlap` tells them apart."""

    def check(self, max_turns: int) -> int:
        """Play odd replies twice on a few tasks. Returns the steps taken, or raises what is wrong."""
        n_steps = 0
        for task in sorted({*range(min(_CHECKED_TASKS, len(self))), len(self) - 1}):
            for first in range(len(_ODD_REPLIES)):
                once, again = (self._trace(task, first, max_turns) for _ in range(2))
                if once != again:
                    raise UserError(
                        f"{self._name} gave different results for the same replies on task {task}. "
                        "Seed its randomness with the task, and keep no state in the class."
                    )
                n_steps += 2 * (len(once) - 1)
        with closing(self.open(0)) as env:
            tools = env.tools
        return n_steps + sum(map(self._try_tool, tools))

    def _try_tool(self, tool: Schema) -> int:
        """Call it on a few tasks, with made-up arguments. Returns how many calls were made."""
        name, arguments = tool["function"]["name"], example_arguments(tool)
        if fault_in(arguments, tool):
            warn(f"The tool {name} was not tried, since no simple arguments fit its schema.")
            return 0
        errors: list[Exception] = []
        for task in range(n_tried := min(_CHECKED_TASKS, len(self))):
            with closing(self.open(task)) as env:
                env.reset()
                env.use_tool(name, arguments)
                errors += [env.tool_error] if env.tool_error else []
        if len(errors) == n_tried:
            problem = f"The tool {name} of {self._name} raised {errors[0]!r} on every task, when given {arguments}."
            if not isinstance(errors[0], ValueError | LookupError) and not is_about_arguments(errors[0]):
                raise UserError(f"{problem} Correct it. To refuse a model's arguments, raise ValueError.")
            warn(f"{problem} That is right only if those arguments are wrong. The model would be told the error.")
        return n_tried

    def _trace(self, task: int, first_reply: int, max_turns: int) -> list[object]:
        with closing(self.open(task)) as env:
            trace: list[object] = [env.reset()]
            for turn in range(max_turns):
                trace.append(step := env.step(_ODD_REPLIES[(first_reply + turn) % len(_ODD_REPLIES)]))
                if step.done:
                    break
        return trace


def _needs_its_own_thread(error: BaseException) -> bool:
    """Recognise the errors that `signal` and `sqlite3` raise when they are used from another thread."""
    return "only works in main thread" in str(error) or "only be used in that same thread" in str(error)


async def _gathered(results: AsyncIterator[Any]) -> list[Any]:
    return [result async for result in results]


class _CustomEnv:
    source = None
    preamble = ()

    def __init__(self, make: Callable[[int], Any], name: str, task: int, seconds: float) -> None:
        self._name = name
        self._who = f"{name}, on task {task},"
        self._time_limit = TimeLimit(seconds)
        self._seen = hashlib.sha256()
        # What the last call of a tool raised, if anything.
        self.tool_error: Exception | None = None
        self.own = self._call("its constructor", lambda: make(task))
        declared = self._call("tools", lambda: getattr(self.own, "tools", None) or ())
        try:
            declared = list(declared)
            self._functions = {tool.__name__: tool for tool in declared if callable(tool)}
            self.tools = [schema_of(tool) if callable(tool) else as_schema(tool) for tool in declared]
            for tool in self.tools:
                validator_of(tool)
        except PydanticUserError as error:
            raise UserError(
                f"{self._who} has a tool with a parameter whose type JSON cannot express "
                f"({str(error).partition('. ')[0]}). "
                "Use text, numbers, lists, dictionaries, enums or dataclasses."
            ) from error
        except (ValueError, TypeError, NameError, AttributeError) as error:
            raise UserError(
                f"{self._who} has a tool that cannot be described: {error}. Correct it. "
                "If `tools` is not meant for the model, give it another name."
            ) from error

    @property
    def state(self) -> str:
        """Return the environment's own `state`.

        If it has none, two episodes are in one state if they have seen the same.
        """
        own = self._call("state", lambda: getattr(self.own, "state", None))
        return self._seen.hexdigest()[:12] if own is None else repr(own)

    @property
    def hint(self) -> str | None:
        """Anything but text is no hint. It may be a tool of that name."""
        own = self._call("hint", lambda: getattr(self.own, "hint", None))
        return own if isinstance(own, str) else None

    @property
    def task_key(self) -> str | None:
        """Read it after `reset`. It is compared as JSON, so that the order of a set or a dictionary does not count."""
        key = self._call("task_key", lambda: getattr(self.own, "task_key", None))
        try:
            return None if key is None else json.dumps(key, sort_keys=True, default=as_plain_data)
        except (TypeError, ValueError) as error:
            raise UserError(f"{self._who} has {key!r:.80} as its task_key. Give numbers, text or a tuple.") from error

    def reset(self) -> str:
        return self._observed("reset", self._call("reset", lambda: self.own.reset()))

    def step(self, reply: str) -> Step:
        if self.tools and (answered := answer_calls(reply, self.tools, self.use_tool)):
            return answered
        return self._as_step("step", reply, self._call("step", lambda: self.own.step(str(reply))))

    def use_tool(self, name: str, arguments: dict[str, Any]) -> Step:
        """A policy will find arguments that a tool cannot take. It is told the error, and the turn is invalid."""
        if name not in self._functions and not hasattr(self.own, "call"):
            raise UserError(f"{self._who} has only a schema for the tool {name}. Add a method call(name, arguments).")
        shown, *rest = self._call(name, lambda: self._result_of(name, arguments))
        if isinstance(shown, str) and len(shown) > LONGEST_MESSAGE:
            shown = f"Error: The result has {len(shown):,} characters, and the limit is {LONGEST_MESSAGE:,}."
        return self._as_step(name, f"{name}({json.dumps(arguments, ensure_ascii=False)})", (shown, *rest))

    def _result_of(self, name: str, arguments: dict[str, Any]) -> Any:
        """A tool that is only a schema is for the environment's `call`."""
        function = self._functions.get(name)
        self.tool_error = None
        try:
            result = function(**typed_arguments(function, arguments)) if function else self.own.call(name, arguments)
            result = user_code.awaited(_gathered(result) if inspect.isasyncgen(result) else result)
            # A generator or a cursor does its work only as it is read, so it may raise here too.
            if values := as_step_values(result):
                return values
            raise UserError(
                f"{self._who} returned {result!r:.80} from {name}. A tuple means (result, reward, done), "
                "where done is True or False. Return a row of data as a list or a dictionary."
            )
        except UserError:
            raise
        except Exception as error:
            if _needs_its_own_thread(error):
                raise  # The model did nothing wrong, so it must not be told this as its mistake.
            if is_outage(error):
                if isinstance(error, OSError):
                    raise
                raise ConnectionError(f"{type(error).__name__}: {error}") from error
            self.tool_error = error
            return hide(f"Error: {type(error).__name__}: {error}"), 0.0, False, False

    def _as_step(self, method: str, reply: str, result: Any) -> Step:
        if not isinstance(result, tuple) or len(result) not in (3, 4):
            raise UserError(f"{self._who} returned {result!r:.80} from {method}. Return (observation, reward, done).")
        observation, given, done, fourth = (*result, True)[:4]
        info = fourth if isinstance(fourth, Mapping) else {"valid": fourth}
        if (reward := user_code.as_reward(given)) is None:
            raise UserError(f"{self._who} gave {given!r:.80} as a reward. Give a finite number.")
        check = grounding.well_formed(reply) if info.get("valid", True) else grounding.unparseable(None)
        said = info.get("success", info.get("is_success"))
        success = None if said is None else bool(said)
        metrics = self._numbers(info.get("metrics", {}))
        return Step(self._observed(method, observation), check, reward, bool(done), success=success, metrics=metrics)

    def close(self) -> None:
        if hasattr(self.own, "close"):
            with suppress(OSError):
                self._call("close", self.own.close)
        self._time_limit.close()

    def _numbers(self, metrics: Any) -> dict[str, float]:
        if not isinstance(metrics, Mapping) or None in map(user_code.as_reward, metrics.values()):
            raise UserError(f"{self._who} gave {metrics!r:.80} as its metrics. Give a dict of finite numbers.")
        return {str(name): float(value) for name, value in metrics.items()}

    def _observed(self, method: str, observation: Any) -> str:
        if not isinstance(observation, str):
            try:
                observation = content_of(observation)
            except ValueError as error:
                raise UserError(
                    f"{self._who} gave {observation!r:.80} as the observation of {method}. "
                    f"Give text, an image, or a list of them: {error}."
                ) from error
        if len(observation) > LONGEST_MESSAGE:
            raise OSError(
                f"{self._who} gave {len(observation):,} characters in {method}. The limit is {LONGEST_MESSAGE:,}"
            )
        images = getattr(observation, "images", {})
        # A file's name that is not UTF-8 comes with characters that cannot be tokenised or stored.
        text = without_false_marks(observation.encode(errors="backslashreplace").decode(), images)
        self._seen.update(repr(text).encode())
        return Content(text, images) if images else text

    def _call(self, what: str, work: Callable[[], Any]) -> Any:
        try:
            return self._time_limit.call(f"{self._who} in {what},", work)
        except (OSError, UserError):
            raise  # The first is a harness error, after which the episode is tried again.
        except (Exception, SystemExit) as error:
            place = f", at {user_code.place_of(error, self._name)}" if ":" in self._name else ""
            remedy = f" {_THREAD_REMEDY}" if _needs_its_own_thread(error) else ""
            raise UserError(f"{self._who} raised {error!r} in {what}{place}.{remedy}") from error
