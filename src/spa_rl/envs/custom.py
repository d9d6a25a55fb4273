"""A user's own environment, as a task set. `docs/environments.md` has what its class must do."""

import hashlib
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from typing import Any

from spa_rl.config.recipe import TaskConfig
from spa_rl.data.experts import plain_dialogue
from spa_rl.envs import grounding
from spa_rl.envs.protocol import Step
from spa_rl.envs.splits import Splits
from spa_rl.envs.time_limit import within
from spa_rl.runtime import user_code
from spa_rl.runtime.errors import UserError

_ODD_REPLIES = ("", "I do not know.", "0", "[]{}<>\\\"'\n\u4f60\u597d", "word " * 2000)
_CHECKED_TASKS = 5


class CustomTasks:
    stock_phrases = passage_patterns = ()
    read_dialogue = staticmethod(plain_dialogue)

    def __init__(self, settings: TaskConfig) -> None:
        assert settings.environment
        self._settings = settings
        self._name = settings.environment
        self._kind = user_code.load(settings.environment)
        self._count: Any = getattr(self._kind, "n_tasks", None)
        if type(self._count) is not int or self._count < 1:
            raise UserError(f"{self._name} needs n_tasks, a whole number above 0, as an attribute of the class.")
        self.rules = getattr(self._kind, "rules", "")
        self.waits = bool(getattr(self._kind, "waits", False))
        if not isinstance(self.rules, str):
            raise UserError(f"The rules of {self._name} must be text.")
        self.identity = {"environment": user_code.fingerprint(self._name)}

    def __len__(self) -> int:
        return self._count

    def open(self, task: int) -> "_CustomEnv":
        return _CustomEnv(self._kind, task, f"{self._name}, on task {task},", self._settings.step_seconds)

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


class _CustomEnv:
    source = None
    preamble = ()

    def __init__(self, kind: Any, task: int, who: str, seconds: float) -> None:
        self._who = who
        self._seconds = seconds
        self._seen = hashlib.sha256()
        self._env = self._call("its constructor", lambda: kind(task))

    @property
    def state(self) -> str:
        """Without a `state` of its own, two episodes stand at the same point if they have seen the same."""
        own = self._call("state", lambda: getattr(self._env, "state", None))
        return self._seen.hexdigest()[:12] if own is None else repr(own)

    def reset(self) -> str:
        return self._observed("reset", self._call("reset", lambda: self._env.reset()))

    def step(self, reply: str) -> Step:
        result = self._call("step", lambda: self._env.step(str(reply)))
        if not isinstance(result, tuple) or len(result) not in (3, 4):
            raise UserError(f"{self._who} returned {result!r:.80} from step. Return (observation, reward, done).")
        observation, given, done, fourth = (*result, True)[:4]
        info = fourth if isinstance(fourth, Mapping) else {"valid": fourth}
        if (reward := user_code.as_reward(given)) is None:
            raise UserError(f"{self._who} gave {given!r:.80} as a reward. Give a finite number.")
        if reward and not done:
            raise UserError(f"{self._who} gave a reward before the end. Add them up, and give the sum when done.")
        check = grounding.well_formed(reply) if info.get("valid", True) else grounding.unparseable(None)
        said = info.get("success", info.get("is_success"))
        success = None if said is None else bool(said)
        return Step(self._observed("step", observation), check, reward, bool(done), success=success)

    def close(self) -> None:
        if hasattr(self._env, "close"):
            with suppress(OSError):
                self._call("close", self._env.close)

    def _observed(self, method: str, observation: Any) -> str:
        if not isinstance(observation, str):
            raise UserError(f"{self._who} gave {observation!r:.80} as the observation of {method}. Give text.")
        self._seen.update(repr(observation).encode())
        return observation

    def _call(self, what: str, work: Callable[[], Any]) -> Any:
        try:
            return within(self._seconds, f"{self._who} in {what},", work)
        except OSError:
            raise  # A harness error, after which the episode is tried again.
        except (Exception, SystemExit) as error:
            raise UserError(f"{self._who} raised {error!r} in {what}, at {user_code.place_of(error)}.") from error
