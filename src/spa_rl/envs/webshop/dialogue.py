"""How an agent talks to the shop: the rules, the form of pages and replies, and recorded talks."""

import re

from spa_rl.envs.webshop.actions import split_action
from spa_rl.envs.webshop.pages import ACTIONS_HEADING, Mode
from spa_rl.episode import Message, Turn

_RULES = """\
You are shopping in a web shop. Buy the product that best fits the instruction, with the options that it asks for.
Each message shows a page, with {layout}. Answer with one action:
search[keywords] looks for products. click[label] presses a button, a product id or an option on the page.
Write two lines:
Thought: your reasoning
Action: your action"""
_LAYOUTS = {"text": "[SEP] between its parts", "text_rich": "[button] and [button_] around what can be clicked"}
OBSERVATION_PREFIX = "Observation:\n"
NO_ACTION_NOTICE = "Observation: Invalid format. The input must contains 'Action: '"

_ACTION_LINE = re.compile(r"Action:\s*(.*)")
_START_PAGES = (
    re.compile(r"WebShop \[SEP\] Instruction: \[SEP\] (.*) \[SEP\] Search$", re.DOTALL),
    re.compile(r"WebShop\nInstruction:\n(.*)\n\[button\] Search \[button_\]$", re.DOTALL),
)
_RECORDED_PREFIX = re.compile(r"^Observation:\s*")
_LABEL = re.compile(r"\s*^(Thought|Action):\s*", re.MULTILINE)


def rules(mode: Mode) -> str:
    return _RULES.format(layout=_LAYOUTS[mode])


def find_action(reply: str) -> str | None:
    """The first line of text after the first `Action:` outside a think block."""
    answer = reply.rpartition("</think>")[2].partition("<think>")[0]
    match = _ACTION_LINE.search(answer)
    return match[1].strip() if match else None


def instruction_on(page: str) -> str | None:
    """The instruction, if this is a start page."""
    page = page.partition(ACTIONS_HEADING)[0]
    return next((match[1] for pattern in _START_PAGES if (match := pattern.search(page))), None)


def read_dialogue(messages: list[Message]) -> list[Turn]:
    """The turns of a recorded episode, less its preamble and examples, in the live form."""
    pages, replies = spoken_texts(
        [message.model_copy(update={"content": message.content.replace("\r\n", "\n")}) for message in messages]
    )
    pages = [bare_page(page) for page in pages]
    replies = [_LABEL.sub(r"\n\1: ", reply).strip() for reply in replies]

    start = find_episode(pages, replies)
    if start is None:
        raise ValueError("it has no start page (`WebShop [SEP] Instruction: [SEP] ... [SEP] Search`)")
    # A closing page has no reply, and so makes no turn.
    pairs = list(zip(pages, replies, strict=False))[start:]
    if not pairs:
        raise ValueError("no reply follows the shop's start page")
    if not all(reply for _, reply in pairs):
        raise ValueError("one of its replies is empty")
    return [
        Turn(observation=_live_form(page) if position else page, reply=reply)
        for position, (page, reply) in enumerate(pairs)
    ]


def spoken_texts(messages: list[Message]) -> tuple[list[str], list[str]]:
    """The user's texts and the assistant's, trimmed."""
    spoken = [message for message in messages if message.role != "system"]
    if any(message.role != ("user", "assistant")[position % 2] for position, message in enumerate(spoken)):
        raise ValueError("its messages must alternate, the user's first")
    texts = [message.content.strip() for message in spoken]
    return texts[::2], texts[1::2]


def bare_page(observation: str) -> str:
    return _RECORDED_PREFIX.sub("", observation)


def find_episode(pages: list[str], replies: list[str]) -> int | None:
    """An example ends with a purchase, so the episode opens at the last start page after one."""
    starts = [position for position, page in enumerate(pages) if instruction_on(page) is not None]
    if not starts:
        return None
    after_purchase = [
        position
        for position in starts[1:]
        if pages[position - 1].endswith("Buy Now")
        and split_action(find_action(replies[position - 1]) or "") == ("click", "buy now")
    ]
    return after_purchase[-1] if after_purchase else starts[0]


def _live_form(page: str) -> str:
    return NO_ACTION_NOTICE if page == bare_page(NO_ACTION_NOTICE) else OBSERVATION_PREFIX + page
