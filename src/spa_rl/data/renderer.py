"""The one renderer: text to token ids for SFT, sampling, the estimator and PPO alike.

Chat templates may rewrite history: Qwen3's drops the think block from earlier replies. So the
template is run once, on placeholders, to learn the text around a page and a reply. An episode is
then built by appending alone, and a turn is trained in the very context that it was sampled in.
"""

import json
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from itertools import cycle
from pathlib import Path
from typing import Any, Protocol

from tokenizers import Tokenizer
from transformers import AutoTokenizer, PreTrainedTokenizerBase

from spa_rl.data.chat import ChatMessage, ChatRequest
from spa_rl.data.chat_template import FIRST_PAGE, NEXT_PAGE, REPLY, ChatTemplate, Prompt, placeholder
from spa_rl.data.context import chat_ids, next_context
from spa_rl.data.episode import Episode, Message, Turn
from spa_rl.data.images import MARK, Content, Image, Images, images_in
from spa_rl.data.tool_calls import Schema
from spa_rl.data.tool_formats import HERMES, ToolFormat
from spa_rl.runtime.errors import UserError

# It marks off the special tokens in a task's own messages.
_FENCE = placeholder()


class Sight(Protocol):
    """A vision-language model's processor, as the renderer uses it: it gives the tokens that stand for an image."""

    tokenizer: PreTrainedTokenizerBase
    image_token_id: int

    def token_ids(self, image: Image) -> list[int]: ...

    def as_input(self, reply_ids: list[int]) -> list[int]: ...

    def save(self, folder: Path) -> None: ...


class Renderer:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, prompt: Prompt, vision: Sight | None = None) -> None:
        self._template = ChatTemplate(tokenizer, prompt, content_as_parts=vision is not None)
        self.tokenizer = tokenizer
        self.prompt = prompt
        self.vision = vision
        # This copy cannot turn a page's `<|im_end|>` or `<think>` into a control token.
        self._plain = _copy_of(tokenizer, added_tokens=[])
        self._special_tokens = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]

        self._around_first = lru_cache(1024)(self._markup_around_first)
        self._encode_opening = lru_cache(1024)(self._encode_fenced)
        first = Message(role="user", content=FIRST_PAGE)
        two_turns = self._template.render(
            first, Message(role="assistant", content=REPLY), Message(role="user", content=NEXT_PAGE)
        )
        before_reply, after_reply = two_turns.split(REPLY)
        before_next, after_next = after_reply.split(NEXT_PAGE)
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
        self.has_thinking_switch = "enable_thinking" in str(tokenizer.chat_template)
        # Qwen3's template opens a reply with an empty think block, and leaves that out of the earlier replies.
        in_history = before_reply.split(FIRST_PAGE)[1]
        self.opening_that_the_template_drops = (
            after_next[len(in_history) :] if after_next.startswith(in_history) else ""
        )
        self.reply_opening = "<think>\n" if after_next.rstrip().endswith("<think>") else ""
        # Llama may end a tool call with a marker of its own.
        end_of_call = tokenizer.get_added_vocab().get("<|eom_id|>")
        self.stop_ids = frozenset({self.end_id, tokenizer.eos_token_id, end_of_call} - {None})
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
        self.prompt.save(folder)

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
        if not earlier:
            opening, after = self._around_first(json.dumps(tools, ensure_ascii=False) if tools else "", *preamble)
            return (
                self._with_images(opening, images, self._encode_opening) + self._page_ids(observation, images) + after
            )
        messages = [ChatMessage(role="tool", content=result) for result in getattr(observation, "tool_results", ())]
        if not messages or after_results:
            messages.append(ChatMessage(role="user", content=after_results if messages else observation))
        return self.ids_after_reply(earlier[-1].reply_ids, messages, images)

    def ids_after_reply(
        self, reply_ids: list[int], messages: Sequence[ChatMessage], images: Images | None = None
    ) -> list[int]:
        closing = [] if reply_ids[-1] == self.end_id else [self.end_id]
        if [message.role for message in messages] == ["user"]:
            before, after = self._around_next
            return closing + before + self._page_ids(messages[0].content, images) + after
        return closing + self._message_ids(messages, images)

    def written_reply_ids(self, reply: ChatMessage) -> list[int]:
        text = self.tool_format.write(reply.content, reply.calls) if reply.calls else reply.content
        if reply.reasoning or self.reply_opening:
            text = f"<think>\n{reply.reasoning}\n</think>\n\n{text}".removeprefix(self.reply_opening)
        return [*self._encode_reply(text), self.end_id]

    def forced_opening(self, request: ChatRequest) -> tuple[str, list[int]]:
        text = self.tool_format.opening(request.tool_name) if request.tool_choice == "required" else request.prefill
        if text and self.reply_opening:
            text = f"\n</think>\n\n{text}"
        return text, self._encode_reply(text) if text else []

    @property
    def tool_format(self) -> ToolFormat:
        return self._template.tool_format

    def keeps_reasoning(self, before_user: bool) -> bool:
        return self._template.keeps_reasoning(before_user)

    def as_input(self, reply_ids: list[int]) -> list[int]:
        return self.vision.as_input(reply_ids) if self.vision else reply_ids

    def reply_text(self, reply_ids: list[int]) -> str:
        return str(self.tokenizer.decode([token for token in reply_ids if token not in self.stop_ids]))

    def tokenize(self, written: Episode, history_turns: int | None = None) -> Episode:
        """Give token ids to a recorded episode. Sampled ids are kept, if this tokenizer reads them as the replies."""
        sampled = all(self._spells(turn.reply_ids, turn.reply) for turn in written.turns)
        turns: list[Turn] = []
        for turn in written.turns:
            tools = written.tools if turn.tools is None else turn.tools
            if turn.messages:
                parent = written.parent_of(len(turns))
                parent_reply = None if parent is None else turns[parent].reply_ids
                turn = turn.changed(context_ids=chat_ids(self, turn.messages, tools, parent_reply))
            else:
                shown = Content(turn.observation, tool_results=turn.tool_results)
                context = next_context(self, written.changed(turns=turns), shown, history_turns, turn.after_results)
                turn = turn.changed(**context._asdict())
            if not sampled:
                reply = self._in_own_format(turn.reply) if tools else turn.reply
                turn = turn.changed(reply=reply, reply_ids=[*self._encode_reply(reply), self.end_id], logprobs=[])
            turns.append(turn)
        return written.changed(turns=turns)

    def _in_own_format(self, reply: str) -> str:
        text, calls = HERMES.read(reply)
        if self.tool_format is HERMES or not calls or not all(calls):
            return reply
        return self.tool_format.write(text, [call for call in calls if call])

    def _encode_reply(self, reply: str) -> list[int]:
        text = self._reply_gap + reply.removeprefix(self._reply_gap)
        return self._for_replies.encode(text, add_special_tokens=False).ids

    @cached_property
    def _for_replies(self) -> Tokenizer:
        """A copy that reads special tokens as text. Switching that on in the original is not safe between threads."""
        tokenizer = _copy_of(self.tokenizer)
        tokenizer.encode_special_tokens = True
        return tokenizer

    def _page_ids(self, page: str, images: Images | None) -> list[int]:
        return self._with_images(page if MARK.match(page) else self._page_gap + page, images, self._encode_page)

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

    def _message_ids(self, messages: Sequence[ChatMessage], images: Images | None) -> list[int]:
        """Plain markup that touches a message is encoded with it, since one token may span the two."""
        texts = [self._as_result(said.content) if said.role == "tool" else said.content for said in messages]
        token_ids: list[int] = []
        text = ""
        for markup, after in zip(
            self._template.around_messages(*(said.role for said in messages)), [*texts, ""], strict=True
        ):
            for piece in markup:
                if isinstance(piece, str):
                    text += piece
                else:
                    token_ids += [*self._with_images(text, images, self._encode_page), piece]
                    text = ""
            text += after
        return token_ids + self._with_images(text, images, self._encode_page)

    def _as_result(self, result: str) -> str:
        return json.dumps(result, ensure_ascii=False)[1:-1] if self._template.quotes_results else result

    def _markup_around_first(self, tools: str, *preamble: Message) -> tuple[str, list[int]]:
        """Return the template's markup around the first observation. The `tools` are JSON, which a cache can hold."""
        if tools:
            assert self.tool_format  # It refuses a template that cannot write calls.
            tools = self._fence_special_tokens(tools)
        first = Message(role="user", content=FIRST_PAGE)
        fenced = [Message(role=said.role, content=self._fence_special_tokens(said.content)) for said in preamble]
        before, after = self._template.render(*fenced, first, tools=json.loads(tools or "null")).split(FIRST_PAGE)
        return before.removesuffix(self._page_gap), self._encode_markup(after)

    def _fence_special_tokens(self, text: str) -> str:
        """A task's own messages pass through the template, but a special token in them must stay text."""
        for token in self._special_tokens:
            text = text.replace(token, f"{_FENCE}{token}{_FENCE}")
        return text

    def _encode_fenced(self, text: str) -> list[int]:
        encoders = cycle((self._encode_markup, self._encode_page))
        return [token for piece, encode in zip(text.split(_FENCE), encoders, strict=False) for token in encode(piece)]

    def _encode_markup(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False)


def sees_no_images(model: str) -> UserError:
    return UserError(
        f"The tasks have images, and {model} cannot read images. Name a Qwen2.5-VL, Qwen3-VL or SmolVLM model."
    )


def _copy_of(tokenizer: PreTrainedTokenizerBase, **changes: Any) -> Tokenizer:
    definition = json.loads(tokenizer.backend_tokenizer.to_str())
    return Tokenizer.from_str(json.dumps(definition | {"truncation": None, "padding": None} | changes))
