"""The shop as a task set: whole replies in, pages and grounding out."""

from collections import defaultdict
from functools import cached_property

from spa_rl.envs import grounding
from spa_rl.envs.protocol import Step
from spa_rl.envs.webshop import dialogue
from spa_rl.envs.webshop.goals import without_price
from spa_rl.envs.webshop.pages import SEPARATOR, Session, split_action
from spa_rl.envs.webshop.shop import Shop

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


class WebShopEnv:
    def __init__(self, shop: Shop, task: int) -> None:
        self.session = Session(shop, task)

    def reset(self) -> str:
        return self.session.text

    def step(self, reply: str) -> Step:
        action = dialogue.find_action(reply)
        if action is None:
            return Step(dialogue.NO_ACTION_NOTICE, grounding.unparseable(None))
        session = self.session
        verb, argument = split_action(action)
        if verb in ("search", "click") and argument.strip():
            exists = session.has_search_bar if verb == "search" else argument in session.links
            before = session.state
            session.act(action)
            check = grounding.ground(verb, argument, exists, state_changed=session.state != before)
        else:
            check = grounding.unparseable(action)
        return Step(dialogue.OBSERVATION_PREFIX + session.text, check, session.reward, session.done)


class WebShopTasks:
    stock_phrases = _STOCK_PHRASES
    read_dialogue = staticmethod(dialogue.read_dialogue)

    def __init__(self, shop: Shop) -> None:
        self._shop = shop
        self.identity = {"shop": shop.manifest.fingerprint, "tagger": shop.tagger.name}

    def __len__(self) -> int:
        return len(self._shop.goals)

    def open(self, task: int) -> WebShopEnv:
        return WebShopEnv(self._shop, task)

    def tasks_matching(self, first_observation: str) -> list[int]:
        return self._tasks_by_wording.get(without_price(dialogue.instruction_on(first_observation) or ""), [])

    @cached_property
    def _tasks_by_wording(self) -> dict[str, list[int]]:
        tasks = defaultdict(list)
        for task, goal in enumerate(self._shop.goals):
            tasks[without_price(goal.instruction)].append(task)
        return tasks
