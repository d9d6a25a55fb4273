"""A byte-level tokenizer learned from the episodes, so that any text can still be encoded."""

import json
from collections import Counter
from collections.abc import Iterable, Sequence

import regex
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

_PAD = "<|endoftext|>"
_START = "<|im_start|>"
_END = "<|im_end|>"
_CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# One token ends each message, and says who spoke. In a turn of a few words, ChatML's eight are half the cost.
_SHORT = (
    "{% for message in messages %}{{ message.content }}"
    "{% if message.role == 'assistant' %}<|im_end|>{% else %}<|im_start|>{% endif %}{% endfor %}"
)
_TEMPLATES = {"chatml": _CHATML, "short": _SHORT}
_ROLE_HEADERS = ("system\n", "user\n", "assistant\n")
_WORD = r" ?\$?[\p{L}\p{N}]+(?:\.\p{N}+)?(?:: )?"


def train_tokenizer(
    texts: Iterable[str],
    phrases: Sequence[str],
    vocabulary: int,
    patterns: Sequence[str] = (),
    n_passages: int = 0,
    template: str = "chatml",
) -> PreTrainedTokenizerFast:
    """Train a tokenizer.

    Beside the `vocabulary`, the `n_passages` commonest phrases and matches of the `patterns` get a token each.
    """
    patterns = patterns if n_passages else ()
    whole = [regex.escape(phrase, literal_spaces=True) for phrase in sorted(phrases, key=len, reverse=True)]
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex("|".join([*patterns, *whole, *_ROLE_HEADERS, _WORD])), behavior="isolated"),
            _as_bytes(),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocabulary,
        special_tokens=[_PAD, _START, _END],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    passages: Counter[str] = Counter()
    if patterns:
        passages, texts = _cut_out(regex.compile("|".join([*patterns, *whole])), texts)
    tokenizer.train_from_iterator([*texts, *_ROLE_HEADERS], trainer)
    if passages:
        _add_whole(tokenizer, [*_ROLE_HEADERS, *dict(passages.most_common(n_passages))])
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token=_END, pad_token=_PAD, chat_template=_TEMPLATES[template]
    )


def _as_bytes() -> pre_tokenizers.ByteLevel:
    return pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)


def _cut_out(pattern: regex.Pattern[str], texts: Iterable[str]) -> tuple[Counter[str], list[str]]:
    """The matches, and the text between them, which is all that merges are spent on. A repeated text counts once."""
    passages: Counter[str] = Counter()
    between: list[str] = []
    for text in dict.fromkeys(texts):
        passages.update(pattern.findall(text))
        between += pattern.split(text)
    return passages, between


def _add_whole(tokenizer: Tokenizer, passages: Sequence[str]) -> None:
    """Add passages as single tokens.

    With `ignore_merges`, a piece in the vocabulary needs no merges that lead to it.
    """
    model = json.loads(tokenizer.to_str())["model"]
    vocabulary = model["vocab"]
    for passage in passages:
        [(spelling, _)] = _as_bytes().pre_tokenize_str(passage)
        vocabulary.setdefault(spelling, len(vocabulary))
    tokenizer.model = models.BPE(vocabulary, [tuple(pair) for pair in model["merges"]], ignore_merges=True)
