"""A user's reward function, called as the framework that it was written for would call it."""

import asyncio
import inspect
import threading
import time
import weakref
from collections.abc import Mapping, Sequence
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple

from tenacity import Retrying, retry_if_result, stop_after_attempt, wait_random_exponential

from spa_rl.config.tasks import TaskConfig
from spa_rl.data.images import with_bare_marks
from spa_rl.envs.replies import Reply
from spa_rl.envs.time_limit import TimeLimit
from spa_rl.envs.tools import is_outage
from spa_rl.envs.verifiable.task_files import Task
from spa_rl.envs.verifiable.worker import Worker
from spa_rl.runtime import user_code
from spa_rl.runtime.console import warn
from spa_rl.runtime.errors import UserError

_SCORE_KEYS = ("score", "overall", "reward", "rewards")
# The parameters that take a list of replies.
_BATCHES = {"solution_strs", "reward_inputs", "predicts", "completions", "completion_ids", "queries"}
_MOST_TRIES = 6
# After this many calls that each took more than half a second, the user is told how to make them at once.
_SLOW_CALLS = 8


class Score(NamedTuple):
    reward: float
    # The other numbers of a dictionary that the function returned.
    metrics: dict[str, float]
    returned: str


class OwnReward:
    """A user's reward function.

    It has a process of its own if calls come one at a time, and otherwise runs in threads.
    """

    def __init__(self, name: str, settings: TaskConfig) -> None:
        self._name = name
        self._seconds = settings.step_seconds
        self._places = threading.Semaphore(settings.reward_concurrency)
        self._in_threads = _Loaded(name, is_shared=True) if settings.reward_concurrency > 1 else None
        self._worker = Worker(f"The reward {name}", partial(_Loaded, name), self._seconds)
        self._n_slow_calls = 0
        try:
            self._named, self._required, self._takes_more = self._call("parameters")
        except OSError as error:
            raise UserError(f"{error} as it was imported. Run it with python to see why.") from error
        if settings.group_rewards and not _BATCHES & self._named:
            raise UserError(
                f"tasks.group_rewards gives a reward all the replies of a group, and {name} takes only one. "
                "Name its parameter `completions`, as TRL does, and return a list."
            )
        source = user_code.source_of(name).read_bytes()
        self._counts_tokens = b"response_length" in source or b"completion_ids" in source

    def check(self, task: Task, where: str) -> None:
        given = self._arguments(task, "", [])
        if missing := [name for name in self._required if name not in given]:
            raise UserError(
                f"The reward {self._name} takes {missing[0]}, which {where} does not have. Name its parameters from "
                "reply, ground_truth, data_source and extra_info, or as verl, TRL, EasyR1 or OpenRLHF does."
            )

    def score(self, task: Task, replies: Sequence[str], where: str) -> list[Score]:
        """Score some replies in one call. There is more than one only for a function that takes lists."""
        if not isinstance(replies[0], Reply) and self._counts_tokens:
            warn(f"There is no tokenizer, so {self._name} gets lengths in words. Set model.name to count tokens.")
            self._counts_tokens = False
        arguments, *others = (
            self._arguments(task, str(reply), reply.token_ids if isinstance(reply, Reply) else [0] * len(reply.split()))
            for reply in replies
        )
        # A parameter of another framework, such as `ground_truth` beside `predicts`, is the same for all the replies.
        listed = self._own_convention(_conventions(task, "", [])).keys() & arguments.keys()
        for more in others:
            arguments |= {name: arguments[name] + more[name] for name in listed}
        attempts = Retrying(
            retry=retry_if_result(lambda result: isinstance(result, OSError)),
            wait=wait_random_exponential(1, max=30),
            stop=stop_after_attempt(_MOST_TRIES),
            retry_error_callback=lambda state: state.outcome and state.outcome.result(),
        )
        result = attempts(self._call, "score", arguments, len(replies), where)
        if isinstance(result, OSError):
            raise result
        return result

    def _call(self, method: str, *arguments: Any) -> Any:
        with self._places:
            if self._in_threads:
                work = partial(getattr(self._in_threads, method), *arguments)
                with closing(TimeLimit(self._seconds)) as limit:
                    return limit.call(f"The reward {self._name}", work)
            started = time.monotonic()
            result = self._worker.call(method, *arguments)
            if time.monotonic() - started > 0.5:
                self._n_slow_calls += 1
                if self._n_slow_calls == _SLOW_CALLS:
                    warn(f"{self._name} is slow. If it waits for a server, set tasks.reward_concurrency=32.")
            return result

    def _own_convention(self, conventions: dict[str, dict[str, Any]]) -> dict[str, Any]:
        return next((given for marks, given in conventions.items() if set(marks.split()) & self._named), {})

    def _arguments(self, task: Task, reply: str, token_ids: list[int]) -> dict[str, Any]:
        """`**kwargs` gets what its own framework gives and no more, since it may be passed on."""
        conventions = _conventions(task, reply, token_ids)
        own = self._own_convention(conventions)
        usual = conventions["reply"] | conventions["solution_str"] | conventions["reward_input"]
        known = usual | own
        return {name: known[name] for name in self._named & known.keys()} | ((own or usual) if self._takes_more else {})


def _conventions(task: Task, reply: str, token_ids: list[int]) -> dict[str, dict[str, Any]]:
    """Return each framework's arguments, under the parameter names by which that framework is recognised."""
    truth = task.reward_model.ground_truth
    prompt = [said.model_dump() | {"content": with_bare_marks(said.content)} for said in task.prompt]
    question = prompt[-1]["content"]
    about = {"data_source": task.data_source, "ground_truth": truth, "extra_info": task.extra_info}
    verl = about | {"solution_str": reply}
    easyr1 = {"response": reply, "response_length": len(token_ids), "ground_truth": truth}
    extras = task.extra_info if isinstance(task.extra_info, dict) else {}
    trl = extras | about | task.columns
    trl |= {"reward_model": task.reward_model.model_dump(), "completion_ids": token_ids}
    trl["prompts"] = question if task.plain_prompt else prompt
    trl["completions"] = reply if task.plain_prompt else [{"role": "assistant", "content": reply}]
    return {
        "reply": about | {"reply": reply, "response_length": len(token_ids)},
        "solution_str": verl,
        "solution_strs": {f"{name}s": [value] for name, value in verl.items()},
        "reward_input": {"reward_input": easyr1},
        "reward_inputs": {"reward_inputs": [easyr1]},
        "predict": {"predict": reply, "ground_truth": truth},
        "predicts": {"predicts": [reply], "ground_truths": [truth]},
        "completions completion_ids": {name: [value] for name, value in trl.items()},
        "queries": {"queries": [question + reply], "prompts": [question], "labels": [truth]},
    }


class _Loaded:
    """The function itself. If it `is_shared`, several threads call it at once."""

    def __init__(self, name: str, is_shared: bool = False) -> None:
        self._name = name
        self._function = user_code.load(name)
        # One loop for all calls, since a client that the function keeps is bound to it. `user_code.awaited`
        # would run the function outside the main thread, where signals, and so math-verify, fail.
        self._await: Any = user_code.awaited
        if not is_shared:
            loop = asyncio.new_event_loop()
            weakref.finalize(self, loop.close)
            self._await = loop.run_until_complete

    def parameters(self) -> tuple[set[str], list[str], bool]:
        """Return the function's named parameters, its required ones, and whether it takes `**kwargs`."""
        every = inspect.signature(self._function).parameters.values()
        named = [one for one in every if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)]
        required = [one.name for one in named if one.default is one.empty]
        return {one.name for one in named}, required, any(one.kind is one.VAR_KEYWORD for one in every)

    def score(self, arguments: dict[str, Any], n_replies: int, where: str) -> list[Score] | OSError:
        """A failure that may pass, such as a rate limit, is returned and not raised."""
        try:
            result = self._function(**arguments)
            if inspect.isawaitable(result):
                result = self._await(result)
        except BaseException as error:  # sys.exit(), and math-verify's timeout, are no `Exception`.
            raised = f"The reward {self._name} raised {error!r} on {where}, at {user_code.place_of(error, self._name)}."
            if is_outage(error):
                return OSError(raised)
            if "only works in main thread" in str(error):
                raise UserError(f"{raised} It uses signals, so it needs tasks.reward_concurrency=1.") from error
            raise UserError(raised) from error
        is_batch = bool(_BATCHES & arguments.keys())
        entries = _entries_in(result) if is_batch else [result]
        scores = [score for entry in entries if (score := _score_in(entry))]
        if len(scores) != len(entries) or len(scores) != n_replies:
            wanted = "a list with a number for each reply" if is_batch else "a number"
            raise UserError(f"The reward {self._name} returned {result!r:.80} on {where}. Return {wanted}.")
        return scores


def _entries_in(result: Any) -> list[Any]:
    """Return an entry for each reply, from a list, or from a dictionary of lists as OpenRLHF has it."""
    if isinstance(result, Mapping):
        columns = {key: _entries_in(value) for key, value in result.items()}
        n_replies = len(next((columns[key] for key in _SCORE_KEYS if key in columns), []))
        return [{key: own[at] for key, own in columns.items() if len(own) == n_replies} for at in range(n_replies)]
    result = result.tolist() if hasattr(result, "tolist") else result
    return list(result) if isinstance(result, list | tuple) else [result]


def _score_in(entry: Any) -> Score | None:
    fields = entry if isinstance(entry, Mapping) else {"score": entry}
    key = next((key for key in _SCORE_KEYS if key in fields), None)
    if (reward := user_code.as_reward(fields.get(key))) is None:
        return None
    others = {str(name): user_code.as_reward(value) for name, value in fields.items() if name != key}
    return Score(reward, {name: value for name, value in others.items() if value is not None}, f"{entry!r:.200}")
