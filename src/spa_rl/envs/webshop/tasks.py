"""The shop as a task set: whole replies in, pages and grounding out."""

import hashlib
import re
from contextlib import closing, suppress

from spa_rl.data.episode import Message, Turn
from spa_rl.envs import grounding
from spa_rl.envs.protocol import Step
from spa_rl.envs.tools import answer_calls
from spa_rl.envs.webshop import dialogue, with_tools
from spa_rl.envs.webshop.actions import well_formed
from spa_rl.envs.webshop.goals import without_price
from spa_rl.envs.webshop.pages import SEPARATOR, Page, Style, compacted
from spa_rl.envs.webshop.storefront import Storefront, Visit

_PLAIN = Style()
_STOCK_PHRASES = (
    "WebShop [SEP] Instruction: [SEP] ",
    "Observation:\nInstruction: [SEP] ",
    ", and price lower than ",
    " dollars [SEP] Search",
    " dollars [SEP] Back to Search [SEP] < Prev [SEP] ",
    " dollars [SEP] Back to Search [SEP] Page 1 (Total results: ",
    ") [SEP] Next > [SEP] ",
    " [SEP] Price: ",
    " [SEP] Rating: N.A. [SEP] Description [SEP] Features [SEP] Reviews [SEP] Buy Now",
    SEPARATOR,
    "\nAction: search[",
    "\nAction: click[",
    "Buy Now",
)
_FIELD = r"(?:(?! \[SEP\] ).)+"
_PASSAGES = (
    # A product's title with its price.
    rf"(?<=\[SEP\] ){_FIELD} \[SEP\] (?:Price: )?\$[0-9.]+(?: to \$[0-9.]+)?",
    # A product's id or an option's value: on a page, in a click, and in an instruction or a search.
    rf"(?<=\[SEP\] )(?<!Instruction: \[SEP\] ){_FIELD}(?= \[SEP\] )",
    r"(?<=click\[).+(?=\])",
    r"(?<=[a-z]: )(?<!Action: )(?<!Thought: )(?<!Instruction: )(?:(?!, and |\]| \[SEP\] ).)+",
    # How a compact page opens, and a reply with a short thought or none.
    r"Observation:\n(?:The same page|The option is chosen)\.",
    r"Observation:\nBack to Search \[SEP\] (?:< Prev|Page 1 \(Total results: 50\) \[SEP\] Next >)",
    r"(?:Thought: .{1,24}\n)?Action: (?:search|click)\[",
)


class WebShopEnv:
    source = None
    preamble = ()

    def __init__(self, visit: Visit, style: Style = _PLAIN, has_tools: bool = False) -> None:
        self.tools = with_tools.TOOLS if has_tools else []
        self.visit = visit
        self._style = style

    @property
    def state(self) -> str:
        """A hash of the page and the chosen options."""
        page = self.visit.page
        return hashlib.sha256(repr((_PLAIN.show(page), sorted(page.chosen.items()))).encode()).hexdigest()[:12]

    def reset(self) -> str:
        return self._style.show(self.visit.page)

    def step(self, reply: str) -> Step:
        if not self.tools:
            return self._act(dialogue.find_action(reply))
        answered = answer_calls(reply, self.tools, lambda *call: self._act(with_tools.as_action(*call)))
        return answered or Step(with_tools.NO_CALL_NOTICE, grounding.unparseable(None))

    def _act(self, action: str | None) -> Step:
        visit = self.visit
        before = self.visit.page
        if action is None:
            return Step(dialogue.NO_ACTION_NOTICE, grounding.unparseable(None))
        if parts := well_formed(action):
            verb, argument = parts
            products = {label: asin for asin, label in self._style.product_labels(before).items()}
            target = products.get(argument, argument) if verb == "click" else argument
            exists = before.has_search_bar if verb == "search" else before.offers(target)
            check = grounding.ground(verb, argument, exists, state_changed=visit.act(f"{verb}[{target}]"))
        else:
            check = grounding.unparseable(action)
        page = dialogue.as_observation(self._style.show(visit.page, before), self._style.mode)
        return Step(page, check, visit.reward, visit.page.done, visit.score.shortfalls if visit.score else ())

    def close(self) -> None:
        self.visit.close()


class WebShopTasks:
    stock_phrases = _STOCK_PHRASES
    passage_patterns = _PASSAGES

    def __init__(self, shop: Storefront, style: Style = _PLAIN, has_tools: bool = False, thoughts: bool = True) -> None:
        self._has_tools = has_tools
        self._thoughts = thoughts
        self._shop = shop
        self._style = style
        self.waits = shop.remote
        self.rules = dialogue.rules(style.mode, thoughts)
        self.identity = shop.about.model_dump(include={"shop", "tagger", "search"}) | {"observation": style.name}

    def __len__(self) -> int:
        return self._shop.about.n_tasks

    def open(self, task: int) -> WebShopEnv:
        return WebShopEnv(self._shop.visit(task), self._style, self._has_tools)

    def tasks_matching(self, first_observation: str) -> list[int]:
        return self._shop.tasks_worded(without_price(dialogue.instruction_on(first_observation) or ""))

    def read_dialogue(self, messages: list[Message]) -> list[Turn]:
        turns = dialogue.read_dialogue(messages)
        return self.restyled(turns if self._thoughts else [_without_thought(turn) for turn in turns])

    def restyled(self, turns: list[Turn]) -> list[Turn]:
        """Recorded turns in this task set's style."""
        turns = self._with_own_pages(turns)
        return with_tools.as_calls(turns) if self._has_tools else turns

    def _with_own_pages(self, turns: list[Turn]) -> list[Turn]:
        recorded = _style_of(turns)
        if recorded == self._style:
            return turns
        if self._style.shortens_results or self._style.mode == "brief":
            # A record does not show that its pages were shortened, so only a replay can tell.
            with suppress(ValueError):
                return self.replayed(turns, self._style)
        elif self._style.mode == "compact" and recorded == Style("text", self._style.list_actions):
            return compact_turns(turns)
        try:
            return self.replayed(turns)  # Text does not say which of its pieces are buttons.
        except ValueError as error:
            raise ValueError(f"it cannot be shown as {self._style.name}, because {error}") from error

    def replayed(self, turns: list[Turn], recorded: Style | None = None) -> list[Turn]:
        """The turns as this shop shows them in this style. `ValueError` if it shows other pages than were recorded."""
        start = turns[0].observation
        if not (tasks := self.tasks_matching(start)):
            raise ValueError("its instruction is not one of this shop's")
        recorded = recorded or _style_of(turns)
        styles = (recorded, self._style)
        instruction = dialogue.instruction_on(start) or ""
        replayed: list[Turn] = []
        with closing(WebShopEnv(self._shop.visit(tasks[0]), recorded)) as env:
            before = None
            for number, turn in enumerate(turns, 1):
                page = env.visit.page
                shown = turn.observation
                if shown != dialogue.NO_ACTION_NOTICE:
                    # The record's price limit may come from another draw.
                    theirs, ours = (
                        style.show(page, before).replace(page.instruction.strip(), instruction) for style in styles
                    )
                    if page.done or theirs.strip() != dialogue.bare_page(shown):
                        raise ValueError(f"its page {number} is not the one that this shop shows")
                    shown = dialogue.as_observation(ours, self._style.mode) if replayed else ours
                before = page
                check = env.step(turn.reply).grounding
                clicked = check.argument if check else None
                reply = turn.reply if recorded == self._style else self._with_own_label(turn.reply, clicked, page)
                replayed.append(Turn(observation=shown, reply=reply))
        return replayed

    def _with_own_label(self, reply: str, clicked: str | None, page: Page) -> str:
        """If the reply opens a product by its id, name the product as this style does."""
        if clicked is None or clicked not in _PLAIN.product_labels(page):
            return reply
        label = self._style.product_labels(page).get(clicked)
        if label is None:
            raise ValueError(f"it opens a product below the first {self._style.results} results (shop.results)")
        return reply if label == clicked else re.sub(re.escape(clicked), label, reply, flags=re.IGNORECASE)


def _without_thought(turn: Turn) -> Turn:
    action = dialogue.find_action(turn.reply)
    return turn.changed(reply=f"Action: {action}") if action else turn


def _style_of(turns: list[Turn]) -> Style:
    return Style.of([dialogue.bare_page(turn.observation) for turn in turns])


def compact_turns(turns: list[Turn]) -> list[Turn]:
    before = turns[0].observation
    changed = turns[:1]
    for turn in turns[1:]:
        if turn.observation != dialogue.NO_ACTION_NOTICE:
            page = dialogue.bare_page(turn.observation)
            turn = turn.changed(observation=dialogue.OBSERVATION_PREFIX + compacted(page, before))
            before = page
        changed.append(turn)
    return changed
