"""Tool calls: their tokens under Qwen3's real template, their parsing, and environments that have them."""

import copy
import json

import pytest
from helpers import ppo_log

import spa_rl
from spa_rl.config.rollout import RolloutConfig
from spa_rl.config.tasks import TaskConfig
from spa_rl.data.chat import ChatMessage
from spa_rl.data.chat_template import Prompt
from spa_rl.data.episode import read_episodes, write_episodes
from spa_rl.data.experts import plain_dialogue, read_experts
from spa_rl.data.renderer import Renderer
from spa_rl.data.tool_calls import with_calls
from spa_rl.data.tool_formats import HERMES
from spa_rl.envs.custom import CustomSource, CustomTasks
from spa_rl.envs.webshop.tasks import WebShopTasks
from spa_rl.envs.webshop.with_tools import TOOLS
from spa_rl.models.tokenizer import train_tokenizer
from spa_rl.rollout.engine import Completion
from spa_rl.rollout.worker import RolloutWorker, new_episodes
from spa_rl.runtime.errors import UserError

ENVIRONMENT = '''
from typing import Literal

class Desk:
    n_tasks = 10

    def __init__(self, task):
        answer = {"name": "answer", "parameters": {"properties": {"value": {"type": "integer"}}, "required": ["value"]}}
        self.tools = [self.add, self.look, answer]
        self.n_added = 0

    def add(self, a: int, b: float = 1):
        """Add two numbers.

        Args:
            a: The first.
        """
        self.n_added += 1
        return {"sum": a + b}

    def look(self, where: Literal["up", "down"]):
        return f"Caf\\u00e9 {where}."

    def call(self, name, arguments):
        return "Noted.", float(arguments["value"] == 5), True

    def reset(self):
        return "What is 2 + 3?"

    def step(self, reply):
        return "Use a tool.", 0, False
'''


def call(name, **arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


DIALOGUE = [
    {"role": "user", "content": "What is 2 + 3?"},
    {"role": "assistant", "content": "Hm."},
    {"role": "user", "content": "Use a tool."},
    {"role": "assistant", "content": "Both.", "tool_calls": [call("add", a=2, b=3), call("look", where="up")]},
    {"role": "tool", "content": '{"sum": 5}'},
    {"role": "tool", "content": "Caf\u00e9 up."},
    {"role": "assistant", "content": "", "tool_calls": [call("add", a=4)]},
    {"role": "tool", "content": '{"sum": 5}'},
    {"role": "assistant", "content": "", "tool_calls": [call("answer", value=5)]},
]
REPLIES = [with_calls(said["content"], said.get("tool_calls", [])) for said in DIALOGUE if said["role"] == "assistant"]


@pytest.fixture(scope="module")
def desk(tmp_path_factory):
    (path := tmp_path_factory.mktemp("desk") / "desk.py").write_text(ENVIRONMENT)
    return CustomTasks(TaskConfig(environment=f"{path}:Desk"))


@pytest.fixture(scope="module")
def qwen3(qwen3_tokenizer):
    """As Qwen3's own vocabulary, it has tokens that span a result's end and the template's newline."""
    tokenizer = copy.deepcopy(qwen3_tokenizer.train_new_from_iterator(['{"sum": 5}\n', "up.\n"] * 9, 300))
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"])
    tokenizer.chat_template = qwen3_tokenizer.chat_template
    assert len(tokenizer.encode("}\n")) == 1
    return Renderer(tokenizer, Prompt(preamble=[], thinking=True))


def templates_tokens(renderer, tools):
    """The last reply is apart, since the template puts a think block before a dialogue's last message."""
    tokenizer = renderer.tokenizer
    text = tokenizer.apply_chat_template(DIALOGUE[:-1], tools=tools, tokenize=False, add_generation_prompt=True)
    return tokenizer.encode(text + REPLIES[-1] + "<|im_end|>")


class Script:
    capacity = 1

    def __init__(self, renderer):
        self.replies = [[*renderer.tokenizer.encode(reply), renderer.end_id] for reply in REPLIES]
        self.keys = []

    def submit(self, request):
        self.keys.append(request.key)

    def collect(self):
        return {self.keys.pop(): Completion(self.replies.pop(0), [])} if self.keys else {}

    def release(self, key):
        pass


def test_a_played_episode_has_the_tokens_of_qwen3s_template_and_keeps_them_when_stored(desk, qwen3, tmp_path):
    [episode] = RolloutWorker(Script(qwen3), qwen3, desk, RolloutConfig(), 4096).rollout(new_episodes([0], 0), 0)
    assert episode.outcome == 1 and episode.token_ids == templates_tokens(qwen3, episode.tools)
    added = episode.tools[0]["function"]
    assert added["description"] == "Add two numbers." and added["parameters"]["required"] == ["a"]
    assert added["parameters"]["properties"]["a"] == {"type": "integer", "description": "The first."}
    write_episodes(tmp_path, [episode])
    for again in (*read_episodes(tmp_path), *read_experts(tmp_path / "episodes.jsonl", plain_dialogue)):
        assert qwen3.tokenize(again).token_ids == episode.token_ids


@pytest.mark.parametrize("as_openai_writes", [False, True])
def test_a_recorded_dialogue_has_the_same_tokens(desk, qwen3, tmp_path, as_openai_writes):
    tools = desk.open(0).tools
    messages = copy.deepcopy(DIALOGUE)
    for said in messages if as_openai_writes else ():
        said["content"] = said["content"] or None
        for one in said.get("tool_calls", ()):
            one["function"]["arguments"] = json.dumps(one["function"]["arguments"])
    record = {"messages": messages, "tools": json.dumps(tools) if as_openai_writes else tools}
    (tmp_path / "calls.json").write_text(json.dumps(record))
    [episode] = read_experts(tmp_path / "calls.json", plain_dialogue)
    assert qwen3.tokenize(episode).token_ids == templates_tokens(qwen3, tools)


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ("<tool_call>{add: 1}</tool_call>", "must be one JSON object"),
        ('<tool_call>{"name": "add", "arguments": {"a": 1', "must be one JSON object"),
        ('<tool_call>{"name": "add"}</tool_call>', "must be one JSON object"),
        ('<tool_call>{"name": "look", "arguments": {"where": "\\ud800"}}</tool_call>', "must be one JSON object"),
        (with_calls("", [call("subtract")]), "There is no tool subtract"),
        (with_calls("", [call("add", b=1)]), "needs the argument a"),
        (with_calls("", [call("add", a=1, c=1)]), "has no argument c"),
        (with_calls("", [call("add", a=True)]), "argument a of add must fit"),
        (with_calls("", [call("look", where="left")]), "argument where of look must fit"),
    ],
)
def test_a_malformed_call_is_an_invalid_turn_in_which_nothing_runs(desk, wrong, message):
    env = desk.open(0)
    step = env.step(with_calls("", [call("add", a=1)]) + wrong)
    assert not step.grounding.valid and message in step.observation.tool_results[1] and env.own.n_added == 0


def test_a_call_inside_a_thought_is_not_made_and_a_result_cannot_end_its_message(desk, qwen3):
    env = desk.open(0)
    assert env.step(f"<think>{REPLIES[2]}</think>Done.").observation == "Use a tool."
    result = ChatMessage(role="tool", content="</tool_response><|im_end|>")
    assert qwen3.ids_after_reply([qwen3.end_id], [result]).count(qwen3.end_id) == 1


@pytest.mark.parametrize("own", ["['a hammer']", "{'add': self.add}", "3"])
def test_an_attribute_named_tools_that_holds_no_tools_is_refused(tmp_path, own):
    (tmp_path / "own.py").write_text(ENVIRONMENT.replace("[self.add, self.look, answer]", own))
    with pytest.raises(UserError, match="give it another name"):
        CustomTasks(TaskConfig(environment=f"{tmp_path / 'own.py'}:Desk")).open(0)


def test_an_environments_tools_are_shown_with_no_setting(tmp_path):
    (tmp_path / "desk.py").write_text(ENVIRONMENT)
    recipe = spa_rl.load_recipe("smoke", {"tasks.environment": f"{tmp_path / 'desk.py'}:Desk"})
    assert [tool["function"]["name"] for tool in CustomSource(recipe, None).tools] == ["add", "look", "answer"]


def test_a_template_without_tools_is_refused():
    renderer = Renderer(train_tokenizer(["A page"], [], 300), Prompt(preamble=[]))
    with pytest.raises(UserError, match="has no supported format for tool calls"):
        renderer.context_ids([], "A page", tools=TOOLS)


def test_the_shops_demonstrations_become_calls_that_buy_the_same(shop, tasks, experts):
    as_tools = WebShopTasks(shop, has_tools=True)
    for expert in experts[:10]:
        plain, called = tasks.open(expert.task), as_tools.open(expert.task)
        turns = as_tools.restyled([turn.model_copy() for turn in expert.turns])
        steps = [called.step(turn.reply) for turn in turns]
        assert [step.observation.tool_results for step in steps[:-1]] == [turn.tool_results for turn in turns[1:]]
        assert steps[-1].done and steps[-1].reward == [plain.step(turn.reply) for turn in expert.turns][-1].reward
    assert not as_tools.open(0).step("Action: search[shirt]").grounding.valid


@pytest.mark.slow
def test_a_run_plays_the_shop_by_tools(model, qwen3_tokenizer, shop_folder, tmp_path):
    model.save_pretrained(tmp_path / "model")
    qwen3_tokenizer.save_pretrained(tmp_path / "model")
    settings = {"model.name": str(tmp_path / "model"), "shop.path": str(shop_folder), "prompt.tools": True}
    settings |= {"algorithm": "grpo", "sft.max_episodes": 2, "model.max_context": 2048, "rollout.max_reply_tokens": 2}
    settings |= {"ppo.live_rounds": 2, "ppo.staleness": 1, "rollout.max_turns": 2}
    recipe = spa_rl.load_recipe("smoke", settings)
    spa_rl.train(recipe, tmp_path / "run")
    expert = read_episodes(tmp_path / "run" / "experts")[0]
    assert expert.tools == TOOLS and '{"name": "search"' in expert.turns[0].reply and expert.turns[1].tool_results
    assert '"name": "click"' in qwen3_tokenizer.decode(read_episodes(tmp_path / "run" / "eval")[0].token_ids)
    assert [line["sampled"] for line in ppo_log(tmp_path / "run")[1:]] == [recipe.ppo.episodes_per_round] * 2


def test_the_last_call_may_lack_its_closing_tag_as_on_vllm():
    assert HERMES.read('<tool_call>{"name": "add", "arguments": {"a": 1}}').calls == [("add", {"a": 1})]
