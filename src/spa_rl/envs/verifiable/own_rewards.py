"""A user's reward function, called as the framework that it was written for would call it."""

import asyncio
import inspect
from collections.abc import Mapping
from functools import partial
from typing import Any

from spa_rl.data.images import with_bare_marks
from spa_rl.envs.replies import Reply
from spa_rl.envs.verifiable.task_files import Task
from spa_rl.envs.verifiable.worker import Worker
from spa_rl.runtime import user_code
from spa_rl.runtime.console import warn
from spa_rl.runtime.errors import UserError

_SCORE_KEYS = ("score", "overall", "reward", "rewards")
# The parameters that take a list of replies. They get a list of one.
_BATCHES = {"solution_strs", "reward_inputs", "predicts", "completions", "completion_ids", "queries"}


class OwnReward:
    def __init__(self, name: str, seconds: float) -> None:
        self._name = name
        self._worker = Worker(f"The reward {name}", partial(_Loaded, name), seconds)
        try:
            self._named, self._required, self._takes_more = self._worker.call("parameters")
        except OSError as error:
            raise UserError(f"{error} as it was imported. Run it with python to see why.") from error
        source = user_code.source_of(name).read_bytes()
        self._counts_tokens = b"response_length" in source or b"completion_ids" in source

    def check(self, task: Task, where: str) -> None:
        given = self._arguments(task, "", [])
        if missing := [name for name in self._required if name not in given]:
            raise UserError(
                f"The reward {self._name} takes {missing[0]}, which {where} does not have. Name its parameters from "
                "reply, ground_truth, data_source and extra_info, or as verl, TRL, EasyR1 or OpenRLHF does."
            )

    def score(self, task: Task, reply: str, where: str) -> tuple[float, str]:
        """The reward, and what the function returned."""
        if not isinstance(reply, Reply) and self._counts_tokens:
            warn(f"No tokenizer is at hand, so {self._name} gets lengths in words. Name one with model.name.")
            self._counts_tokens = False
        token_ids = reply.token_ids if isinstance(reply, Reply) else [0] * len(reply.split())
        return self._worker.call("score", self._arguments(task, str(reply), token_ids), where)

    def _arguments(self, task: Task, reply: str, token_ids: list[int]) -> dict[str, Any]:
        """`**kwargs` gets what its own framework gives and no more, since it may be passed on."""
        conventions = _conventions(task, reply, token_ids)
        own = next((given for marks, given in conventions.items() if set(marks.split()) & self._named), None)
        usual = conventions["reply"] | conventions["solution_str"] | conventions["reward_input"]
        known = usual | (own or {})
        return {name: known[name] for name in self._named & known.keys()} | ((own or usual) if self._takes_more else {})


def _conventions(task: Task, reply: str, token_ids: list[int]) -> dict[str, dict[str, Any]]:
    """Each framework's arguments, under the parameters by which it is known."""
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
    """The function, in its worker."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._function = user_code.load(name)
        # One loop for all calls, since a client that the function keeps is bound to it. `user_code.awaited`
        # would run the function outside the main thread, where signals, and so math-verify, fail.
        self._loop = asyncio.new_event_loop()

    def parameters(self) -> tuple[set[str], list[str], bool]:
        """Those with names, those that must be given, and whether it takes `**kwargs`."""
        every = inspect.signature(self._function).parameters.values()
        named = [one for one in every if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)]
        required = [one.name for one in named if one.default is one.empty]
        return {one.name for one in named}, required, any(one.kind is one.VAR_KEYWORD for one in every)

    def score(self, arguments: dict[str, Any], where: str) -> tuple[float, str]:
        try:
            result = self._function(**arguments)
            if inspect.isawaitable(result):
                result = self._loop.run_until_complete(result)
        except BaseException as error:  # sys.exit(), and math-verify's timeout, are no `Exception`.
            place = user_code.place_of(error, self._name)
            raise UserError(f"The reward {self._name} raised {error!r} on {where}, at {place}.") from error
        batch = bool(_BATCHES & arguments.keys())
        if (reward := user_code.as_reward(_number_in(result, batch))) is None:
            wanted = "a list with a number for each reply" if batch else "a number"
            raise UserError(f"The reward {self._name} returned {result!r:.80} on {where}. Return {wanted}.")
        return reward, f"{result!r:.200}"


def _number_in(result: Any, batch: bool) -> Any:
    if isinstance(result, Mapping):
        return _number_in(next((result[key] for key in _SCORE_KEYS if key in result), None), batch)
    result = result.tolist() if batch and hasattr(result, "tolist") else result
    return _number_in(result[0], False) if batch and isinstance(result, list | tuple) and len(result) == 1 else result
