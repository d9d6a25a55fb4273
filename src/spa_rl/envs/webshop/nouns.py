"""The nouns of a title, by which the reward judges a product's type."""

from functools import cache
from typing import TYPE_CHECKING, Protocol

from spa_rl.errors import UserError

if TYPE_CHECKING:
    from spacy.language import Language

DEFAULT_TAGGER = "en_core_web_sm"


class Tagger(Protocol):
    name: str

    def nouns(self, title: str) -> list[str]: ...


class LexiconTagger:
    """For a generated shop, which knows every noun that it put into a title."""

    name = "lexicon"

    def __init__(self, nouns: list[str]) -> None:
        self._nouns = frozenset(nouns)

    def nouns(self, title: str) -> list[str]:
        return [word for word in title.lower().split() if word in self._nouns]


class SpacyTagger:
    def __init__(self, name_or_path: str) -> None:
        self._pipeline = _load_spacy(name_or_path)
        self._known: dict[str, list[str]] = {}
        self.name = "{lang}_{name}-{version}".format(**self._pipeline.meta)

    def nouns(self, title: str) -> list[str]:
        if title not in self._known:
            tokens = self._pipeline(title)
            self._known[title] = [token.text.lower() for token in tokens if token.pos_ in ("NOUN", "PROPN")]
        return self._known[title]


@cache
def _load_spacy(name_or_path: str) -> "Language":
    import spacy

    try:
        pipeline = spacy.load(name_or_path, exclude=["parser", "ner", "lemmatizer"])
    except OSError as error:
        model = name_or_path if name_or_path.isidentifier() else DEFAULT_TAGGER
        raise UserError(
            f"The reward needs the spaCy model {name_or_path}, which was not found. Install one with "
            f"`python -m spacy download {model}`, or give `spa-rl shop import` its folder with --tagger."
        ) from error
    if not {"tagger", "morphologizer"} & set(pipeline.pipe_names):
        raise UserError(f"The spaCy model {name_or_path} cannot tag nouns. Use one such as {DEFAULT_TAGGER}.")
    return pipeline
