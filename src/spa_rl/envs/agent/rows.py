"""Task rows with any columns: what an agent may see of them, and which of them are the same task."""

import json
import re
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from spa_rl.config.tasks import TaskConfig
from spa_rl.data.message_layouts import text_of
from spa_rl.envs.verifiable.task_files import ANSWER_COLUMNS, PROMPT_COLUMNS
from spa_rl.envs.wording import PromptFinder, QuestionFinder, without_shared_instruction, words_of
from spa_rl.runtime.errors import UserError

Row = dict[str, Any]

_TRUTH_COLUMNS = (*ANSWER_COLUMNS, "reward_model", "extra_info")
_QUESTION_COLUMNS = (*PROMPT_COLUMNS, "instruction", "query", "problem_statement", "task", "goal", "input", "text")
_ID_COLUMN = re.compile(r"(.*_)?(id|idx|index|uid|uuid|split)", re.IGNORECASE)
# A column with another name counts as the question if its texts have this many words on average.
_FEWEST_WORDS = 4
_MOST_TWINS = 0.8


def as_json(row: Row) -> Row:
    """Convert a task's record for JSON. A table may hold values that JSON lacks.

    A date becomes text, and NaN, which is an empty cell, becomes null.
    """

    def as_text(value: Any) -> str:
        if isinstance(value, bytes):
            raise ValueError("one of its columns holds bytes, which JSON cannot give to an agent. Store a file's path")
        return str(value)

    return json.loads(json.dumps(row, default=as_text), parse_constant=lambda _: None)


def without_truth(row: Row, settings: TaskConfig) -> Row:
    hidden = (*_TRUTH_COLUMNS, (settings.answer_column or "").lower())
    shown = {key: value for key, value in row.items() if key.lower() not in hidden}
    for key, value in shown.items():
        if _is_dialogue(value) and value[-1]["role"] == "assistant":
            shown[key] = value[:-1]  # The last message is the reference answer.
    return shown


def _is_dialogue(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(one, dict) and "role" in one for one in value)


def question_in(cell: Any) -> str:
    if _is_dialogue(cell):
        cell = next((text_of(message.get("content")) for message in cell[::-1] if message["role"] == "user"), "")
    return cell if isinstance(cell, str) else ""


class SameTasks:
    """Two rows are the same task if they ask the same question, or differ only in an id."""

    def __init__(self, files: Sequence[Sequence[Row]], named_column: str | None) -> None:
        rows = [row for file in files for row in file]
        if named_column and not any(named_column in row for row in rows):
            raise UserError(f"No task has the column {named_column}, which tasks.prompt_column names. Correct it.")
        self.column = named_column or _question_column(rows)
        by_file = [[question_in(row.get(self.column or "")) for row in file] for file in files]
        self._prompts = [prompt for file in by_file for prompt in file]
        self._questions = [question for file in by_file for question in _bare_questions(file)]
        if named_column and not any(self._prompts):
            self._contents = [json.dumps(row.get(named_column), sort_keys=True) for row in rows]
            return
        without_ids = [{key: value for key, value in row.items() if not _ID_COLUMN.fullmatch(key)} for row in rows]
        self._contents = [_wording_of(row) for row in without_ids]
        if 2 * len(set(self._contents)) <= len(rows) and not self.column:
            # The id is what tells these tasks apart.
            self._contents = [_wording_of({key: row[key] for key in row.keys() - {"split"}}) for row in rows]

    @property
    def has_questions(self) -> bool:
        return any(self._prompts)

    def finder(self, tasks: Sequence[int]) -> QuestionFinder:
        return QuestionFinder({task: self._questions[task] for task in tasks if self._questions[task]})

    def without_twins(self, held_out: Sequence[int], candidates: Sequence[int]) -> list[int]:
        contents = {self._contents[task] for task in held_out}
        finder = self.finder(held_out)
        prompts = PromptFinder({task: self._prompts[task] for task in held_out})

        def is_twin(task: int) -> bool:
            question = self._questions[task]
            if not question:
                return self._contents[task] in contents
            return bool(finder.asked_in(question) or finder.asked_in(self._prompts[task]) or prompts.holding(question))

        return [task for task in candidates if not is_twin(task)]

    def require_mostly_distinct(self, n_test: int) -> None:
        others = range(n_test, len(self._prompts))
        n_twins = len(others) - len(self.without_twins(range(n_test), others))
        if n_twins > _MOST_TWINS * len(others):
            raise UserError(
                f"{n_twins} of {len(others)} training tasks equal a test task in {self.column or 'their columns'}. "
                "If another column tells the tasks apart, name it with tasks.prompt_column."
            )


def _question_column(rows: Sequence[Row]) -> str | None:
    """Return a column with a usual name for a question, or else the one with the longest texts."""
    names = dict.fromkeys(key for row in rows for key in row if key.lower() not in _TRUTH_COLUMNS)
    texts = {name: {question_in(row.get(name)) for row in rows} - {""} for name in names}
    n_words = {name: fmean(len(words_of(text)) for text in own) for name, own in texts.items() if len(own) > 1}
    usual = [name for wanted in _QUESTION_COLUMNS for name in n_words if name.lower() == wanted]
    others = sorted((name for name in n_words if n_words[name] >= _FEWEST_WORDS), key=lambda name: -n_words[name])
    return next(iter(usual + others), None)


def _bare_questions(prompts: list[str]) -> list[str]:
    bare = iter(without_shared_instruction([prompt for prompt in prompts if prompt]))
    return [next(bare) if prompt else "" for prompt in prompts]


def _wording_of(row: Row) -> str:
    return " ".join(words_of(json.dumps(row, sort_keys=True, ensure_ascii=False)))
