"""An attempt at an episode that a user's agent program plays. Each of its calls of the model is a turn."""

import hashlib
import time
from collections.abc import Mapping
from functools import cache
from itertools import takewhile
from typing import Any

from spa_rl.chat.inbox import PendingCall, Refusal, context_too_long
from spa_rl.data.chat import ChatReply, ChatRequest
from spa_rl.data.episode import PREVIOUS, Ending, Episode, Turn
from spa_rl.envs.agent.program import AgentRun, Exit
from spa_rl.envs.protocol import Step
from spa_rl.rollout.attempt import Attempt, RolloutSetup
from spa_rl.rollout.conversations import Conversations, why_new_row
from spa_rl.rollout.engine import Answer, ContextFull
from spa_rl.runtime.console import say, warn
from spa_rl.runtime.errors import UserError

# An agent may shorten its context by one message at a time, until that fits.
_MOST_REFUSALS_IN_A_ROW = 100
CRASHED = "the agent crashed"


class AgentAttempt(Attempt):
    """The program's calls are answered one at a time, in the order in which they arrive."""

    def __init__(self, setup: RolloutSetup, start: Episode, seed: int, version: int) -> None:
        super().__init__(setup, start, seed, version)
        self._tasks: Any = setup.tasks
        self._agent: AgentRun | None = None
        self._is_interrupted = False
        self._conversations = Conversations(setup.renderer)
        # For each turn: its call, that call as the model saw it, and the reply.
        self._answered: list[tuple[PendingCall, ChatRequest, ChatReply]] = []
        # The limit for which the latest call was refused, if it was.
        self._limit_met: Ending | None = None
        self._n_refusals = 0

    @property
    def starts_a_row(self) -> bool:
        return self._prompted.parent != len(self.episode.turns) - 1

    def begin(self) -> None:
        if self._start.turns:
            raise UserError(
                "An agent program cannot be started in the middle of an episode. Use another credit method."
            )
        self._started = time.monotonic()
        try:
            self._agent = self._tasks.start_agent(self.episode.task)
        except OSError as error:
            return self._fail(error)
        if self._is_interrupted:
            self.interrupt()
        self._await_call()

    def step(self, answer: Answer, version: int | None) -> None:
        if isinstance(answer, ContextFull):
            self._refuse(Refusal(str(answer), code="context_length_exceeded"), "context_full")
            return self._await_call()
        if isinstance(answer, OSError):
            return self._fail(answer)
        prompted = self._prompted
        request = prompted.request
        kept, reply = self._conversations.reply_to(prompted, answer)
        episode = self.episode
        if not episode.turns:
            episode = episode.changed(tools=request.tools, policy_version=version)
        newest = list(takewhile(lambda message: message.role != "assistant", reversed(request.messages)))[::-1]
        shown = [message.content for message in newest if message.role != "system"] or [newest[-1].content]
        turn = Turn(
            observation="\n".join(shown),
            reply=prompted.opening + self._setup.renderer.reply_text(kept.token_ids),
            state=self._call.state or hashlib.sha256("\n".join(shown).encode()).hexdigest()[:12],
            parent=prompted.parent if episode.turns and self.starts_a_row else PREVIOUS,
            messages=prompted.new_messages,
            tools=None if request.tools == episode.tools else request.tools,
            new_row=why_new_row(*self._answered[-1][1:], request) if episode.turns and self.starts_a_row else "",
            context_ids=prompted.context_ids,
            reply_ids=kept.token_ids,
            logprobs=kept.logprobs,
            policy_version=version,
            cut_off=reply.cut_off,
            seconds=time.monotonic() - self._shown_at,
        )
        self.episode = episode.changed(turns=[*episode.turns, turn])
        self._answered.append((self._call, request, reply))
        self._limit_met = None
        self._n_refusals = 0
        self._call.answer(reply)
        self._await_call()

    def interrupt(self) -> None:
        self._is_interrupted = True
        self._close()

    def _close(self) -> None:
        if self._agent:
            self._agent.close()

    def _await_call(self) -> None:
        """Wait until the program makes a call that the model can answer, or until the episode is over."""
        assert self._agent
        started = time.monotonic()
        try:
            while not self.is_over:
                event = self._agent.next_event()
                if isinstance(event, Exit):
                    self._conclude(event)
                elif self._accept(event):
                    break
        except OSError as error:
            self._fail(error)
        self._shown_at = time.monotonic()
        self.environment_seconds += self._shown_at - started

    def _accept(self, call: PendingCall) -> bool:
        setup = self._setup
        self._tasks.has_been_called = True
        self._call = call
        if self._limit_met == "max_turns" or self._n_refusals == _MOST_REFUSALS_IN_A_ROW:
            self._conclude(Exit(crash="It went on calling the model after its calls were refused."))
            return False
        if len(self.episode.turns) == setup.settings.max_turns:
            message = f"This episode has used all its {setup.settings.max_turns} calls (rollout.max_turns)."
            self._refuse(Refusal(message, code="max_turns"), "max_turns")
            return False
        self._prompted = self._conversations.prompt_for(call.request)
        self._prompt_ids = self._prompted.prompt_ids
        if len(self._prompt_ids) >= setup.max_context:
            self._refuse(context_too_long(len(self._prompt_ids), setup.max_context), "context_full")
            return False
        self._max_reply_tokens = min(setup.settings.max_reply_tokens, call.request.max_tokens or 1 << 60)
        if (call.request.temperature, call.request.top_p, call.request.seed) != (None, None, None):
            _say_once("  The agent sends a temperature, top_p or seed. The recipe's sampling is used in their place.")
        return True

    def _refuse(self, refusal: Refusal, limit: Ending) -> None:
        self._limit_met = limit
        self._n_refusals += 1
        self._call.answer(refusal)

    def _conclude(self, ending: Exit) -> None:
        delivered = [call.is_delivered for call, _, _ in self._answered]
        step = self._last_step(ending, any(delivered))
        paid_turn = max(number for number, is_delivered in enumerate(delivered) if is_delivered)
        rewards = [step.reward if number == paid_turn else 0.0 for number in range(len(delivered))]
        self.episode = self.episode.with_turn_values(trained=delivered, env_reward=rewards).changed(
            success=step.success,
            shortfalls=list(step.shortfalls),
            metrics=dict(step.metrics),
            crash=None if self._limit_met else ending.crash,
        )
        self._end(self._limit_met or "finished")

    def _last_step(self, ending: Exit, was_answered: bool) -> Step:
        """Raises `OSError` if the episode must have no score, and `UserError` if the program needs a change."""
        assert self._agent
        inbox = self._agent.inbox
        task = self.episode.task
        if isinstance(ending.result, Mapping) and ending.result.get("error"):
            raise OSError(f"On task {task}, the agent reported an error: {ending.result['error']}")
        if inbox.unsupported and (ending.crash or not was_answered):
            raise UserError(
                f"On task {task}, the agent ended after a request that we do not serve. {inbox.unsupported}"
            )
        if not was_answered:
            if self._limit_met:
                raise OSError(f"The first call of task {task} fills model.max_context. Raise it")
            problem = f"On task {task}, the agent ended before it had a reply from the model."
            if self._tasks.has_been_called or self._is_interrupted or ending.is_outage:
                raise OSError(f"{problem} {ending.crash or ending.output}".strip())
            advice = f"Check that it uses the address and the key that it is given.\n{ending.output}"
            raise UserError(f"{problem} {ending.crash or advice}".strip())
        if ending.crash is None:
            return self._tasks.last_step(task, ending.result, ending.output)
        if ending.is_outage or inbox.other_model_failed:
            raise OSError(f"On task {task}, the agent was stopped by a fault outside it. {ending.crash}")
        reward = self._tasks.agent.crash_reward or 0.0
        if not self._limit_met and not self._tasks.has_crashed:
            self._tasks.has_crashed = True
            warn(
                f"The agent crashed on task {task}. Each such episode scores agent.crash_reward ({reward:g}). "
                f"{ending.crash}"
            )
        return Step("", reward=reward, done=True, success=False, shortfalls=[] if self._limit_met else [CRASHED])


@cache
def _say_once(message: str) -> None:
    say(message)
