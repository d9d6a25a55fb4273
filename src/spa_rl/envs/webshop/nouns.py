"""The nouns of a title, by which the reward judges a product's type."""

import json
import os
import sqlite3
import threading
from functools import cache, lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from spa_rl.runtime.console import warn
from spa_rl.runtime.errors import NotHereError, UserError
from spa_rl.runtime.files import read_json

if TYPE_CHECKING:
    from spacy.language import Language

DEFAULT_TAGGER = "en_core_web_sm"


class Tagger(Protocol):
    """A tagger finds the nouns of a title, by which the reward compares the types of two products."""

    name: str

    def nouns(self, title: str) -> list[str]: ...


class LexiconTagger:
    """The tagger of a generated shop, which knows every noun that it put into a title."""

    name = "lexicon"

    def __init__(self, nouns: list[str]) -> None:
        self._nouns = frozenset(nouns)

    def nouns(self, title: str) -> list[str]:
        return [word for word in title.lower().split() if word in self._nouns]


class SpacyTagger:
    """Loads spaCy only for a title that no process has tagged before. `memory` is the file that they share."""

    def __init__(self, name_or_path: str, memory: Path | None = None) -> None:
        self._source = name_or_path
        self._memory = memory
        self.name = _read_model_name(name_or_path)
        self._lock = threading.Lock()
        # By process, since a connection must not be used across a fork.
        self._connections: dict[int, sqlite3.Connection] = {}
        self._recent = lru_cache(1 << 14)(self._recall_or_tag)

    def nouns(self, title: str) -> list[str]:
        return self._recent(title)

    def _recall_or_tag(self, title: str) -> list[str]:
        with self._lock:
            if known := self._ask("SELECT nouns FROM titles WHERE tagger = ? AND title = ?", title):
                return json.loads(known[0][0])
            tokens = load_spacy(self._source)(title)
            nouns = [token.text.lower() for token in tokens if token.pos_ in ("NOUN", "PROPN")]
            self._ask("INSERT OR IGNORE INTO titles VALUES (?, ?, ?)", title, json.dumps(nouns))
            return nouns

    def _ask(self, query: str, *values: str) -> list[tuple[str]]:
        if self._memory is None:
            return []
        try:
            if os.getpid() not in self._connections:
                self._connections[os.getpid()] = _connect(self._memory)
            return self._connections[os.getpid()].execute(query, (self.name, *values)).fetchall()
        except sqlite3.Error as error:
            warn(f"Tagged titles cannot be kept in {self._memory} ({error}). This process will tag them itself.")
            self._memory = None
            return []


def _connect(path: Path) -> sqlite3.Connection:
    connection = sqlite3.connect(path, timeout=30, isolation_level=None, check_same_thread=False)
    # Whatever a power cut loses can be tagged again.
    connection.executescript(
        "PRAGMA synchronous = OFF; "
        "CREATE TABLE IF NOT EXISTS titles (tagger TEXT, title TEXT, nouns TEXT, PRIMARY KEY (tagger, title))"
    )
    return connection


def _read_model_name(name_or_path: str) -> str:
    """Read a spaCy model's name without importing spaCy, which takes seconds."""
    package = find_spec(name_or_path) if name_or_path.isidentifier() else None
    description = (Path(package.origin).parent if package and package.origin else Path(name_or_path)) / "meta.json"
    if not description.is_file():
        model = name_or_path if name_or_path.isidentifier() else DEFAULT_TAGGER
        raise NotHereError(
            f"The reward needs the spaCy model {name_or_path}, which was not found. Install one with "
            f"`python -m spacy download {model}`, or give `spa-rl shop import` its folder with --tagger."
        )
    meta = read_json(description)
    return f"{meta.get('lang')}_{meta.get('name')}-{meta.get('version')}"


@cache
def load_spacy(name_or_path: str) -> "Language":
    import spacy

    try:
        pipeline = spacy.load(name_or_path, exclude=["parser", "senter", "ner", "lemmatizer"])
    except OSError as error:
        raise UserError(
            f"spaCy cannot load {name_or_path} ({error}). Give an installed model's name, or the folder with its "
            "config.cfg."
        ) from error
    if not {"tagger", "morphologizer"} & set(pipeline.pipe_names):
        raise UserError(f"The spaCy model {name_or_path} cannot tag nouns. Use one such as {DEFAULT_TAGGER}.")
    return pipeline
