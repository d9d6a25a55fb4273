"""How an agent talks to the shop: the rules, the form of pages and replies, and recorded talks."""

import re

from spa_rl.data.dialogues import spoken_texts
from spa_rl.data.episode import Message, Turn
from spa_rl.envs.replies import without_thinking
from spa_rl.envs.webshop.actions import split_action
from spa_rl.envs.webshop.pages import ACTIONS_HEADING, CHOSEN, UNCHANGED, Mode

_RULES = """\
You are shopping in a web shop. Buy the product that best fits the instruction, with the options that it asks for.
Each message shows a page, with {layout}. Answer with one action:
search[keywords] looks for products. click[label] presses a button, a product id or an option on the page.
"""
_BRIEF_RULES = """\
You are shopping in a web shop. Buy the product that best fits the instruction, with the options that it asks for.
Answer with one action. search[keywords] lists products, and click[1] opens the first of them.
On a product, click[red] chooses the option red if it is offered, click[< Prev] goes back, and click[Buy Now] buys.
"""
_WITH_THOUGHT = "Write two lines:\nThought: your reasoning\nAction: your action"
_WITHOUT_THOUGHT = "Write one line:\nAction: your action"
_LAYOUTS = {
    "text": "[SEP] between its parts",
    "compact": "[SEP] between its parts",
    "compact_feedback": "[SEP] between its parts",
    "text_rich": "[button] and [button_] around what can be clicked",
}
OBSERVATION_PREFIX = "Observation:\n"
NO_ACTION_NOTICE = "Observation: Invalid format. The input must contains 'Action: '"

# With any of Markdown's marks around it, and either colon.
_MARKED = r"[*_`]{0,3}[ \t]?[:\uff1a][*_]{0,3}"
_LINE_LABEL = re.compile(rf"^[ \t#>*_`-]*+(thought|action){_MARKED}", re.MULTILINE | re.IGNORECASE)
_INLINE_LABEL = re.compile(rf"\bAction{_MARKED}")
_BEFORE_ACTION = re.compile(r"(?:\s|```\w*+[ \t]*+\n|[`*])*+")
_START_PAGES = (
    ("WebShop [SEP] Instruction: [SEP] ", " [SEP] Search"),
    ("WebShop\nInstruction:\n", "\n[button] Search [button_]"),
)
_RECORDED_PREFIX = re.compile(r"^Observation:\s*")


def rules(mode: Mode, thoughts: bool = True) -> str:
    actions = _BRIEF_RULES if mode == "brief" else _RULES.format(layout=_LAYOUTS[mode])
    return actions + (_WITH_THOUGHT if thoughts else _WITHOUT_THOUGHT)


def as_observation(page: str, mode: Mode) -> str:
    """Label a page that answers an action. The brief mode saves the label's tokens."""
    return page if mode == "brief" else OBSERVATION_PREFIX + page


def find_action(reply: str) -> str | None:
    """The one parser of replies. `docs/method.md` has its rules."""
    answer = without_thinking(reply)
    labels = (match for match in _LINE_LABEL.finditer(answer) if match[1].lower() == "action")
    if not (label := next(labels, None) or _INLINE_LABEL.search(answer)):
        return None
    line = _BEFORE_ACTION.sub("", answer[label.end() :], count=1).partition("\n")[0].strip()
    depth = 0
    lowest = 1
    end = len(line)
    for bracket in re.finditer(r"[\[\]]", line):
        depth += 1 if bracket[0] == "[" else -1
        if bracket[0] == "]" and (depth < lowest or lowest == 1):
            lowest = min(depth, 1)
            end = bracket.end()
    return line[:end]


def _with_plain_labels(reply: str) -> str:
    before, *parts = _LINE_LABEL.split(reply)
    lines = [f"{label.capitalize()}: {text.strip()}" for label, text in zip(parts[::2], parts[1::2], strict=True)]
    return "\n".join([before.strip(), *lines]).strip()


def instruction_on(page: str) -> str | None:
    """The instruction, if this is a start page."""
    page = page.partition(ACTIONS_HEADING)[0]
    for opening, closing in _START_PAGES:
        if (rest := page.partition(opening)[2]).endswith(closing):
            return rest.removesuffix(closing)
    return None


def read_dialogue(messages: list[Message]) -> list[Turn]:
    """The turns of a recorded episode, less its preamble and examples, in the live form."""
    pages, replies = spoken_texts(messages)
    pages = [bare_page(page) for page in pages]
    replies = [_with_plain_labels(reply) for reply in replies]

    start = find_episode(pages, replies)
    if start is None:
        raise ValueError("it has no start page (`WebShop [SEP] Instruction: [SEP] ... [SEP] Search`)")
    # A closing page has no reply, and so makes no turn.
    pairs = list(zip(pages, replies, strict=False))[start:]
    if not pairs:
        raise ValueError("no reply follows the shop's start page")
    return [
        Turn(observation=_live_form(page) if position else page, reply=reply)
        for position, (page, reply) in enumerate(pairs)
    ]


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
        if pages[position - 1].endswith(("Buy Now", UNCHANGED, CHOSEN))
        and split_action(find_action(replies[position - 1]) or "") == ("click", "buy now")
    ]
    return after_purchase[-1] if after_purchase else starts[0]


def _live_form(page: str) -> str:
    return NO_ACTION_NOTICE if page == bare_page(NO_ACTION_NOTICE) else OBSERVATION_PREFIX + page
