"""An episode of repair: one command a turn, in mini-swe-agent's conventions."""

import hashlib
import re
from collections.abc import Callable
from typing import Any

from spa_rl.config.recipe import Recipe
from spa_rl.envs import grounding
from spa_rl.envs.protocol import Step
from spa_rl.envs.repair.boxes import Box
from spa_rl.envs.repair.task import RepairTask
from spa_rl.envs.replies import without_thinking
from spa_rl.envs.tool_schemas import schema_of
from spa_rl.envs.tools import answer_calls

SUBMIT = "COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"
OPENING = "```mswea_bash_command\n"
_BLOCK_START = re.compile(r"```(?:mswea_bash_command|bash|sh)[ \t]*\n")
_BLOCK_END = "\n```"
_HERE_DOCUMENT = re.compile(r"""<<-?[ \t]*['"\\]?(\w+)""")
_BY_BLOCK = f"Each reply must hold exactly one command, in a block like this:\n{OPENING}ls\n```"
_BY_CALL = "Each reply must call the bash tool."
# Linux takes no longer argument.
_LONGEST_COMMAND = 100_000
STOCK_PHRASES = (OPENING, "\n```", f"echo {SUBMIT}", "<returncode>0</returncode>\n<output>\n", "</output>")


def bash(command: str) -> None:
    """Run a command in a fresh shell, in the repository's folder.

    Args:
        command: The command.
    """


def rules(with_tools: bool) -> str:
    return (
        "You repair a repository from a shell. Each command runs in a fresh shell in its folder, with no network. "
        f"{_BY_CALL if with_tools else _BY_BLOCK}\n"
        "Change the code, and not the tests or their settings: such changes are undone. "
        f"When you have finished, run `echo {SUBMIT}`."
    )


def commands_in(reply: str) -> list[str]:
    """Return the command of each block. A block ends at a fence that starts a line, outside any here-document."""
    commands = []
    position = 0
    while start := _BLOCK_START.search(reply, position):
        position = start.end()
        while (end := reply.find(_BLOCK_END, position)) >= 0:
            if not (document := _HERE_DOCUMENT.search(reply, position, end)):
                break
            closing = re.compile(rf"\n\t*{document[1]}(?=\n)").search(reply, document.end())
            position = (closing or document).end()
        if end < 0:
            break
        commands.append(reply[start.end() : end])
        position = end + len(_BLOCK_END)
    return commands


class Shell:
    source = None
    preamble = ()

    def __init__(
        self, task: RepairTask, recipe: Recipe, require_gradable: Callable[[], None], is_test_task: bool
    ) -> None:
        self._task = task
        self._settings = recipe.repair
        self._turns_left = recipe.rollout.max_turns
        self._require_gradable = require_gradable
        self._is_test_task = is_test_task
        self._commands = hashlib.sha256()
        self._box: Box | None = None
        self.tools = [schema_of(bash)] if recipe.prompt.tools else []

    @property
    def state(self) -> str:
        return self._commands.hexdigest()[:12]

    def reset(self) -> str:
        self._require_gradable()
        return self._task.statement

    def step(self, reply: str) -> Step:
        """The last turn submits too. The observation that ends an episode is its patch."""
        self._turns_left -= 1
        step = self._act(reply)
        if not (step.done or self._turns_left == 0):
            return step
        box = self._box
        self._box = None
        patch, grade = self._task.finish(box, for_benchmark=self._is_test_task)
        changed_nothing = patch == "" and grade.shortfall != "no patch could be made"
        shortfalls = ["it changed nothing" if changed_nothing else grade.shortfall] if grade.reward < 1 else []
        metrics = {"submitted": float(step.done)}
        if self._is_test_task:
            metrics["benchmark_reward"] = grade.benchmark_reward
        return Step(patch or "", step.grounding, grade.reward, True, shortfalls, metrics=metrics)

    def close(self) -> None:
        if self._box:
            self._box.close()
            self._box = None

    def _act(self, reply: str) -> Step:
        if self.tools:
            return answer_calls(reply, self.tools, self._call) or Step(_BY_CALL, grounding.unparseable(None))
        commands = commands_in(without_thinking(reply))
        return self._run(commands[0]) if len(commands) == 1 else Step(_BY_BLOCK, grounding.unparseable(None))

    def _call(self, name: str, arguments: dict[str, Any]) -> Step:
        return self._run(arguments["command"])

    def _run(self, command: str) -> Step:
        if "\0" in command or len(command.encode()) > _LONGEST_COMMAND:
            return Step("That command is too long, or holds a null character.", grounding.unparseable(command[:80]))
        settings = self._settings
        self._commands.update(repr(command).encode())
        self._box = self._box or self._task.start()
        result = self._box.run(command, settings.command_seconds, most_bytes=settings.output_bytes)
        text = result.text
        if left_out := result.size - len(result.output):
            head, tail = result.output[: len(result.output) // 2], result.output[len(result.output) // 2 :]
            text = f"{head.decode(errors='replace')}\n[{left_out} bytes left out]\n{tail.decode(errors='replace')}"
        status = f"stopped after {settings.command_seconds:g} seconds" if result.status is None else result.status
        submits = result.status == 0 and text.lstrip().partition("\n")[0].strip() == SUBMIT
        page = f"<returncode>{status}</returncode>\n<output>\n{text}</output>"
        return Step(page, grounding.well_formed(command), done=submits)
