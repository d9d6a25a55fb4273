"""A user's own environment, as a task set. `docs/environments.md` has what its class must do."""

import hashlib
import inspect
import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import cache, cached_property, partial
from types import SimpleNamespace
from typing import Any

from spa_rl.config.presets import as_overrides
from spa_rl.config.tasks import TaskConfig
from spa_rl.data.experts import plain_dialogue
from spa_rl.data.images import Image, content_of, images_in
from spa_rl.data.tool_calls import Schema, as_schema
from spa_rl.envs import grounding
from spa_rl.envs.protocol import Step
from spa_rl.envs.source import TaskSource
from spa_rl.envs.splits import Splits
from spa_rl.envs.time_limit import within
from spa_rl.envs.tools import answer_calls, schema_of
from spa_rl.runtime import user_code
from spa_rl.runtime.console import warn
from spa_rl.runtime.errors import UserError

_ODD_REPLIES = ("", "I do not know.", "0", "[]{}<>\\\"'\n\u4f60\u597d", "word " * 2000)
_CHECKED_TASKS = 5
_DESCRIPTION = ("n_tasks", "rules", "waits")


class CustomSource(TaskSource):
    @property
    def title(self) -> str:
        return str(self.recipe.tasks.environment)

    @cached_property
    def tasks(self) -> "CustomTasks":
        return CustomTasks(self.recipe.tasks, self.recipe.prompt.tools)

    @cached_property
    def splits(self) -> Splits:
        return self.tasks.splits()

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

    def __init__(self, settings: TaskConfig, has_tools: bool = False) -> None:
        self._settings = settings
        self._has_tools = has_tools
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
        if type(self._count) is not int or self._count < 1:
            raise UserError(f"{self._name} needs n_tasks, a whole number above 0, as an attribute.")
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
        return _CustomEnv(self._make, self._name, task, self._settings.step_seconds, self._has_tools)

    def tasks_matching(self, first_observation: str) -> None:
        """Tasks that open alike may differ in what they hide."""

    def splits(self) -> Splits:
        return Splits.cut(self, range(min(self._settings.test_tasks, len(self))), self._settings.dev_tasks)

    def check(self, max_turns: int) -> int:
        """Play odd replies twice on a few tasks. Returns the steps taken, or raises what is wrong."""
        n_steps = 0
        for task in sorted({*range(min(_CHECKED_TASKS, len(self))), len(self) - 1}):
            for first in range(len(_ODD_REPLIES)):
                once, again = (self._trace(task, first, max_turns) for _ in range(2))
                if once != again:
                    raise UserError(
                        f"{self._name} answered the same replies to task {task} in two ways. "
                        "Seed its randomness with the task, and keep no state in the class."
                    )
                n_steps += 2 * (len(once) - 1)
        return n_steps

    def _trace(self, task: int, first_reply: int, max_turns: int) -> list[object]:
        with closing(self.open(task)) as env:
            trace: list[object] = [env.reset()]
            for turn in range(max_turns):
                trace.append(step := env.step(_ODD_REPLIES[(first_reply + turn) % len(_ODD_REPLIES)]))
                if step.done:
                    break
        return trace


@cache
def _warn_of_unshown_tools(name: str) -> None:
    warn(f"The tools of {name} are left to it. For the model to see and call them, set prompt.tools=true.")


class _CustomEnv:
    source = None
    preamble = ()

    def __init__(self, make: Callable[[int], Any], name: str, task: int, seconds: float, has_tools: bool) -> None:
        self._name = name
        self._who = f"{name}, on task {task},"
        self._seconds = seconds
        self._seen = hashlib.sha256()
        self.own = self._call("its constructor", lambda: make(task))
        # Only on request, since a released environment may keep `tools` for a use of its own.
        declared = self._call("tools", lambda: list(getattr(self.own, "tools", ()))) if has_tools else []
        if has_tools and not declared:
            raise UserError(f"{self._who} has no tools. Give it a list named tools, or unset prompt.tools.")
        if not has_tools and inspect.getattr_static(self.own, "tools", None) is not None:
            _warn_of_unshown_tools(name)
        self._functions = {tool.__name__: tool for tool in declared if callable(tool)}
        try:
            self.tools = [schema_of(tool) if callable(tool) else as_schema(tool) for tool in declared]
        except (ValueError, TypeError, NameError) as error:
            raise UserError(f"{self._who} has a tool that cannot be described: {error}. Correct it.") from error

    @property
    def state(self) -> str:
        """Without a `state` of its own, two episodes stand at the same point if they have seen the same."""
        own = self._call("state", lambda: getattr(self.own, "state", None))
        return self._seen.hexdigest()[:12] if own is None else repr(own)

    def reset(self) -> str:
        return self._observed("reset", self._call("reset", lambda: self.own.reset()))

    def step(self, reply: str) -> Step:
        if self.tools and (answered := answer_calls(reply, self.tools, self._use_tool)):
            return answered
        return self._as_step("step", reply, self._call("step", lambda: self.own.step(str(reply))))

    def _use_tool(self, name: str, arguments: dict[str, Any]) -> Step:
        """One that is only a schema is for the environment's `call`."""
        function = self._functions.get(name)
        result = self._call(name, lambda: function(**arguments) if function else self.own.call(name, arguments))
        if isinstance(result, dict | int | float | None):
            result = json.dumps(result, ensure_ascii=False, default=str)
        action = f"{name}({json.dumps(arguments, ensure_ascii=False)})"
        return self._as_step(name, action, result if isinstance(result, tuple) else (result, 0.0, False))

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
        self._seen.update(repr(observation).encode())
        return observation

    def _call(self, what: str, work: Callable[[], Any]) -> Any:
        try:
            return within(self._seconds, f"{self._who} in {what},", work)
        except (OSError, UserError):
            raise  # The first is a harness error, after which the episode is tried again.
        except (Exception, SystemExit) as error:
            place = f", at {user_code.place_of(error, self._name)}" if ":" in self._name else ""
            raise UserError(f"{self._who} raised {error!r} in {what}{place}.") from error
