"""The one renderer: text to token ids for SFT, sampling, the estimator and PPO alike.

Chat templates may rewrite history: Qwen3's drops the think block from earlier replies. So the
template is run once, on placeholders, to learn the text around a page and a reply. An episode is
then built by appending alone, and a turn is trained in the very context that it was sampled in.
"""

import json
import re
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import cycle
from pathlib import Path
from typing import Any, Literal, Protocol

from jinja2 import TemplateError
from pydantic import BaseModel
from tokenizers import Tokenizer
from transformers import AutoTokenizer, PreTrainedTokenizerBase

from spa_rl.data.context import next_context
from spa_rl.data.episode import Episode, Message, Turn
from spa_rl.data.images import MARK, Content, Image, Images, images_in
from spa_rl.data.tool_calls import Schema, with_calls
from spa_rl.runtime.console import track, warn
from spa_rl.runtime.errors import UserError
from spa_rl.runtime.files import read_json, validate, write_json

_PROMPT_FILE = "prompt.json"
# The share of episodes that may be left out for their length, without the user asking for that.
_MOST_TOO_LONG = 0.1
_FIRST_PAGE = "\ue000first\ue000"
_REPLY = "\ue000reply\ue000"
_FENCE = "\ue000text\ue000"
_NEXT_PAGE = "\ue000next\ue000"


class Prompt(BaseModel):
    """What precedes the first page. It is saved with the model, so evaluation cannot drift."""

    version: Literal[1] = 1
    preamble: list[Message]
    thinking: bool = False
    # True for a mixture of environments. Each episode then opens with its own rules, and `preamble` has none.
    rules_in_episodes: bool = False

    def followed_by(self, messages: Sequence[Message]) -> list[Message]:
        """A task's own system message takes the place of ours."""
        own_system = [message for message in messages if message.role == "system"]
        system = own_system or [message for message in self.preamble if message.role == "system"]
        return system + [message for message in (*self.preamble, *messages) if message.role != "system"]

    @classmethod
    def saved_in(cls, folder: Path) -> "Prompt | None":
        path = folder / _PROMPT_FILE
        return validate(cls, read_json(path), str(path)) if path.is_file() else None


class Sight(Protocol):
    """A vision-language model's processor."""

    tokenizer: PreTrainedTokenizerBase
    image_token_id: int

    def token_ids(self, image: Image) -> list[int]: ...

    def as_input(self, reply_ids: list[int]) -> list[int]: ...

    def save(self, folder: Path) -> None: ...


class Renderer:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, prompt: Prompt, vision: Sight | None = None) -> None:
        if not tokenizer.chat_template:
            raise UserError(f"{tokenizer.name_or_path} has no chat template. Use a chat model.")
        self.tokenizer = tokenizer
        self.prompt = prompt
        self.vision = vision
        self._plain = _without_added_tokens(tokenizer)
        self._special_tokens = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]

        self._around_first = lru_cache(1024)(self._markup_around_first)
        self._around_results = lru_cache(16)(self._markup_around_results)
        self._encode_opening = lru_cache(1024)(self._encode_fenced)
        first = Message(role="user", content=_FIRST_PAGE)
        two_turns = self._render(
            first, Message(role="assistant", content=_REPLY), Message(role="user", content=_NEXT_PAGE)
        )
        before_reply, after_reply = two_turns.split(_REPLY)
        before_next, after_next = after_reply.split(_NEXT_PAGE)
        # SmolVLM's template has `User: text`, whose space goes with the first word, and `User:<image>`.
        self._page_gap = " " * bool(vision and before_next.endswith(" "))
        self._reply_gap = " " * bool(vision and before_reply.endswith(" ") and not after_next.endswith(" "))
        self.end_id, *between = self._encode_markup(before_next.removesuffix(self._page_gap))
        self._around_next = between, self._encode_markup(after_next)
        if self.end_id not in tokenizer.added_tokens_decoder:
            raise UserError(
                f"The chat template of {tokenizer.name_or_path} does not end a reply with a marker "
                "token. Use a model whose template does, such as Qwen3."
            )
        self.reply_opening = "<think>\n" if after_next.rstrip().endswith("<think>") else ""
        self.stop_ids = frozenset({self.end_id, tokenizer.eos_token_id} - {None})
        if vision:
            # Inside a reply, it would be taken for a part of the next image.
            self.stop_ids |= {vision.image_token_id}

    @classmethod
    def load(cls, folder: Path, prompt: Prompt, vision: Sight | None = None) -> "Renderer":
        if vision:
            return cls(vision.tokenizer, prompt, vision)
        if not (folder / "tokenizer_config.json").is_file():
            raise UserError(f"{folder} has no tokenizer. Name the folder of a whole model.")
        return cls(AutoTokenizer.from_pretrained(folder, trust_remote_code=False), prompt)

    def save(self, folder: Path) -> None:
        self.tokenizer.save_pretrained(folder)
        if self.vision:
            self.vision.save(folder)
        write_json(folder / _PROMPT_FILE, self.prompt.model_dump())

    def context_ids(
        self,
        earlier: list[Turn],
        observation: str,
        preamble: Sequence[Message] = (),
        images: Images | None = None,
        tools: Sequence[Schema] = (),
        after_results: str = "",
    ) -> list[int]:
        """The tokens to append after the earlier turns, up to where the next reply starts."""
        closing = [self.end_id] if earlier and earlier[-1].reply_ids[-1] != self.end_id else []
        if earlier and (results := getattr(observation, "tool_results", ())):
            return closing + self._result_ids(results, images, after_results)
        if earlier:
            before, after = closing + self._around_next[0], self._around_next[1]
        else:
            opening, after = self._around_first(json.dumps(tools) if tools else "", *preamble)
            before = self._with_images(opening, images, self._encode_opening)
        page = observation if MARK.match(observation) else self._page_gap + observation
        return before + self._with_images(page, images, self._encode_page) + after

    def as_input(self, reply_ids: list[int]) -> list[int]:
        return self.vision.as_input(reply_ids) if self.vision else reply_ids

    def reply_text(self, reply_ids: list[int]) -> str:
        return str(self.tokenizer.decode([token for token in reply_ids if token not in self.stop_ids]))

    def tokenize(self, written: Episode, history_turns: int | None = None) -> Episode:
        """Give token ids to a recorded episode. Sampled ids are kept, if this tokenizer reads them as the replies."""
        sampled = all(self._spells(turn.reply_ids, turn.reply) for turn in written.turns)
        turns: list[Turn] = []
        for turn in written.turns:
            shown = Content(turn.observation, tool_results=turn.tool_results)
            ids = next_context(self, written.changed(turns=turns), shown, history_turns, turn.after_results)._asdict()
            if not sampled:
                text = self._reply_gap + turn.reply.removeprefix(self._reply_gap)
                reply = self.tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True)
                ids |= {"reply_ids": [*reply, self.end_id], "logprobs": []}
            turns.append(turn.changed(**ids))
        return written.changed(turns=turns)

    def _spells(self, ids: list[int], reply: str) -> bool:
        return bool(ids) and self.reply_text(ids).strip() == reply.strip()

    def _with_images(self, text: str, images: Images | None, encode: Callable[[str], list[int]]) -> list[int]:
        first, *others = MARK.split(text)
        token_ids = encode(first)
        for image, after in zip(images_in([text], images or {}) if others else (), others[1::2], strict=True):
            if not self.vision:
                raise sees_no_images(self.tokenizer.name_or_path)
            token_ids = token_ids + self.vision.token_ids(image) + encode(after)
        return token_ids

    def _encode_page(self, text: str) -> list[int]:
        return self._plain.encode_batch_fast([text], add_special_tokens=False)[0].ids

    def _result_ids(self, results: Sequence[str], images: Images | None, after_results: str = "") -> list[int]:
        """Plain markup that touches a result is encoded with it, since one token may span the two."""
        token_ids: list[int] = []
        text = ""
        texts = [*results, after_results] if after_results else results
        for number, markup in enumerate(self._around_results(len(results), bool(after_results))):
            for piece in markup:
                if isinstance(piece, str):
                    text += piece
                else:
                    token_ids += [*self._with_images(text, images, self._encode_page), piece]
                    text = ""
            text += texts[number] if number < len(texts) else ""
        return token_ids + self._with_images(text, images, self._encode_page)

    def _markup_around_results(self, count: int, then_user: bool) -> list[list[str | int]]:
        """Before, between and after them, from the reply's end marker on: plain texts, and control tokens' ids."""
        reply = {"role": "assistant", "content": _REPLY}
        results = [{"role": "tool", "content": _NEXT_PAGE} for _ in range(count)]
        results += [{"role": "user", "content": _NEXT_PAGE}] * then_user
        text = self._render(Message(role="user", content=_FIRST_PAGE), more=[reply, *results]).split(_REPLY)[1]
        added = self.tokenizer.get_added_vocab()
        markers = re.compile(f"({'|'.join(map(re.escape, sorted(added, key=len, reverse=True)))})")
        pieces = [[added.get(one, one) for one in markers.split(markup) if one] for markup in text.split(_NEXT_PAGE)]
        return [pieces[0][1:], *pieces[1:]]

    def _require_tool_calls(self) -> None:
        call = {"type": "function", "function": {"name": "look", "arguments": {"at": "it"}}}
        more = [{"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "content": _NEXT_PAGE}]
        text = self._render(Message(role="user", content=_FIRST_PAGE), more=more)
        if with_calls("", [call]) not in text or _NEXT_PAGE not in text:
            raise UserError(
                f"The tasks have tools, and the chat template of {self.tokenizer.name_or_path} does not write calls as "
                "JSON between <tool_call> tags. Use a model whose template does, such as Qwen3 or Qwen2.5."
            )

    def _markup_around_first(self, tools: str, *preamble: Message) -> tuple[str, list[int]]:
        """The `tools` are JSON, which a cache can hold."""
        if tools:
            self._require_tool_calls()
        first = Message(role="user", content=_FIRST_PAGE)
        fenced = [Message(role=said.role, content=self._fence_special_tokens(said.content)) for said in preamble]
        before, after = self._render(*fenced, first, tools=json.loads(tools or "null")).split(_FIRST_PAGE)
        return before.removesuffix(self._page_gap), self._encode_markup(after)

    def _fence_special_tokens(self, text: str) -> str:
        """A task's own messages pass through the template, but a special token in them must stay text."""
        for token in self._special_tokens:
            text = text.replace(token, f"{_FENCE}{token}{_FENCE}")
        return text

    def _encode_fenced(self, text: str) -> list[int]:
        encoders = cycle((self._encode_markup, self._encode_page))
        return [token for piece, encode in zip(text.split(_FENCE), encoders, strict=False) for token in encode(piece)]

    def _render(self, *messages: Message, more: Sequence[Any] = (), tools: list[Schema] | None = None) -> str:
        dialogue = [*(message.model_dump() for message in self.prompt.followed_by(messages)), *more]
        for message in dialogue if self.vision else ():
            message["content"] = [{"type": "text", "text": message["content"]}]
        try:
            text = self.tokenizer.apply_chat_template(
                dialogue, tools=tools, tokenize=False, add_generation_prompt=True, enable_thinking=self.prompt.thinking
            )
        except TemplateError as error:
            has_system = dialogue[0]["role"] == "system"
            remedy = (
                "Unset prompt.system, and move any task's system message into its question, or use"
                if has_system
                else "Use"
            )
            raise UserError(
                f"The chat template of {self.tokenizer.name_or_path} refuses the dialogue: {error}. "
                f"{remedy} another model."
            ) from error
        return str(text)

    def _encode_markup(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False)


def sees_no_images(model: str) -> UserError:
    return UserError(f"The tasks have images, and {model} is shown none. Name a Qwen2.5-VL, Qwen3-VL or SmolVLM model.")


def tokenize_fitting(
    episodes: list[Episode],
    renderer: Renderer,
    max_context: int,
    skip_bad: bool = False,
    history_turns: int | None = None,
) -> list[Episode]:
    """The episodes that fit the context, whole. A few may be left out with a warning, but none is ever cut."""
    if empty := [episode.task for episode in episodes if not episode.turns]:
        raise UserError(f"The record for task {empty[0]} has no token to train on. Remove it.")
    tokenized = [renderer.tokenize(episode, history_turns) for episode in track(episodes, "tokenising")]
    fitting = [episode for episode in tokenized if episode.longest_row <= max_context]
    if len(fitting) < len(tokenized):
        problem = (
            f"{len(tokenized) - len(fitting)} of {len(tokenized)} episodes are longer than "
            f"model.max_context ({max_context} tokens)"
        )
        remedy = f"Raise it to {max(episode.longest_row for episode in tokenized)} to keep all."
        if not fitting:
            raise UserError(f"{problem}. {remedy}")
        if len(tokenized) - len(fitting) > _MOST_TOO_LONG * len(tokenized) and not skip_bad:
            raise UserError(f"{problem}. {remedy} To train on the short ones alone, set skip_bad_records=true.")
        warn(f"{problem} and are left out. {remedy}")
    return fitting


def _without_added_tokens(tokenizer: PreTrainedTokenizerBase) -> Tokenizer:
    """A copy that cannot turn a page's `<|im_end|>` or `<think>` into a control token."""
    definition = json.loads(tokenizer.backend_tokenizer.to_str())
    return Tokenizer.from_str(json.dumps(definition | {"added_tokens": [], "truncation": None, "padding": None}))
