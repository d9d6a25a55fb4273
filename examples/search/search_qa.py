"""Question answering with a search tool over your own corpus. Both files are JSON Lines."""

import json
import re
import sqlite3
from functools import cache
from pathlib import Path


@cache
def load(corpus: str, questions: str):
    """A line of the corpus has `text`, and a line of the questions has `question` and `answer`."""
    passages, rows = (list(map(json.loads, Path(name).read_bytes().splitlines())) for name in (corpus, questions))
    index = sqlite3.connect(":memory:", check_same_thread=False)
    index.execute("create virtual table passages using fts5(text)")
    index.executemany("insert into passages values (:text)", passages)
    return index, rows


class SearchQA:
    rules = "Use the search tool to find the answer. Then reply with the answer alone."

    def __init__(self, task: int, corpus: str, questions: str):
        self.index, rows = load(corpus, questions)
        self.n_tasks, self.row, self.tools = len(rows), rows[task], [self.search]
        self.hint = f"The answer is {self.row['answer']}."

    def reset(self) -> str:
        return self.row["question"]

    def search(self, query: str) -> list[str]:
        """Return the three passages that fit the query best."""
        words = " OR ".join(f'"{word}"' for word in re.findall(r"\w+", query)) or '""'
        return [text for (text,) in self.index.execute("select text from passages(?) order by rank limit 3", [words])]

    def step(self, reply: str):
        answer = reply.rpartition("</think>")[2].strip().rstrip(".")
        return "", float(answer.casefold() == str(self.row["answer"]).casefold()), True
