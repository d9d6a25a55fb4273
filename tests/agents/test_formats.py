"""Tool calls and thinking, under the real chat templates of the models that write them."""

import copy
import json
from pathlib import Path

import pytest
import trl
from agent_helpers import ADD

from spa_rl.chat import chat_completions, messages, responses
from spa_rl.config.model import PromptConfig
from spa_rl.data.chat import ChatRequest
from spa_rl.data.chat_template import Prompt
from spa_rl.data.episode import Episode, Turn
from spa_rl.data.renderer import Renderer
from spa_rl.data.tool_formats import HERMES, TOOL_FORMATS
from spa_rl.envs.protocol import Step
from spa_rl.envs.replies import Reply
from spa_rl.envs.tools import answer_calls
from spa_rl.rollout.conversations import Conversations
from spa_rl.rollout.engine import Completion

TYPES = {"text": "string", "code": "string", "count": "integer", "flag": "boolean", "list": "array", "more": "object"}
PROPERTIES = {name: {"type": kind} for name, kind in TYPES.items()}
PROPERTIES["maybe"] = {"anyOf": [{"type": "string"}, {"type": "null"}]}
NOTE = {"name": "note", "description": "Write.", "parameters": {"type": "object", "properties": PROPERTIES}}
TOOLS = [{"type": "function", "function": NOTE}]
ARGUMENTS = {"text": 'a "b"\n</parameter> <tool_call> é\n', "code": "007", "count": 7, "flag": True}
ARGUMENTS |= {"list": [1, "2"], "more": {"a": None}, "maybe": None}
QUESTION = {"role": "user", "content": "Take a note."}
RESULT = {"role": "tool", "content": 'Noted, "friend".\nBye.'}
TEMPLATES = ["qwen3", "qwen2_5", "qwen3_coder", "qwen3_5_think", "llama3_1", "chatml-tools"]


@pytest.fixture
def renderer_for(qwen3_tokenizer):
    def make(name, thinking=False):
        tokenizer = copy.deepcopy(qwen3_tokenizer)
        tokenizer.add_tokens(["<|eot_id|>", "<|start_header_id|>", "<|end_header_id|>"], special_tokens=True)
        tokenizer.bos_token = "<|endoftext|>"
        of_trl = Path(trl.__file__).parent / "chat_templates" / f"{name}.jinja"
        file = of_trl if of_trl.exists() else PromptConfig(chat_template=name).chat_template_file
        return Renderer(tokenizer, Prompt(preamble=[], thinking=thinking, chat_template=file.read_text()))

    return make


def request(*said, **body):
    return chat_completions.read_request({"messages": said, "tools": TOOLS} | body)


def sampled(renderer, text, ended=True):
    token_ids = renderer.tokenizer.encode(text, add_special_tokens=False) + [renderer.end_id] * ended
    return Completion(token_ids, [0.0] * len(token_ids))


def templated(renderer, *said):
    options = {"tools": TOOLS, "tokenize": False, "add_generation_prompt": True}
    return renderer.tokenizer.apply_chat_template(list(said), enable_thinking=renderer.prompt.thinking, **options)


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_call_survives_a_round_trip_through_the_real_template(renderer_for, name):
    renderer = renderer_for(name)
    decode = renderer.tokenizer.decode
    call = {"type": "function", "function": {"name": "note", "arguments": ARGUMENTS}}
    whole = templated(renderer, QUESTION, {"role": "assistant", "content": "", "tool_calls": [call]}, RESULT)
    written = renderer.tool_format.write_call("note", ARGUMENTS)
    assert written in whole

    conversations = Conversations(renderer)
    first = conversations.prompt_for(request(QUESTION))
    assert decode(first.prompt_ids) == templated(renderer, QUESTION)
    reply = conversations.reply_to(first, sampled(renderer, written))[1].message
    assert (reply.content, reply.calls) == ("", [("note", ARGUMENTS)])

    echoed = chat_completions.write_message(reply, "id")
    echoed["tool_calls"][0]["function"]["arguments"] = json.dumps(ARGUMENTS, indent=1, sort_keys=True)
    second = conversations.prompt_for(request(QUESTION, echoed, RESULT))
    assert second.parent == 0
    assert decode(second.prompt_ids) == decode(first.prompt_ids) + written + whole.partition(written)[2]


@pytest.mark.parametrize("name", TEMPLATES)
def test_sft_and_environments_use_the_models_own_format(renderer_for, name):
    renderer = renderer_for(name)
    recorded = Turn(observation="Add.", reply=HERMES.write("I will.", [("add", {"a": 1, "b": 2})]))
    [turn] = renderer.tokenize(Episode(task=0, tools=[ADD], turns=[recorded])).turns
    reply = Reply(renderer.reply_text(turn.reply_ids), tool_format=renderer.tool_format)
    assert reply.startswith("I will.") and reply.endswith(renderer.tool_format.write_call("add", {"a": 1, "b": 2}))
    assert answer_calls(reply, [ADD], lambda name, numbers: Step(str(sum(numbers.values())))).observation == "3"


@pytest.mark.parametrize("name", ["qwen3", "qwen3_coder", "llama3_1"])
def test_a_malformed_or_cut_off_call_comes_back_as_text(renderer_for, name):
    renderer = renderer_for(name)
    written = renderer.tool_format.write_call("note", {"count": 7})
    conversations = Conversations(renderer)
    for text, ended in ((written.partition("7")[0], True), (written, False)):
        tokens = sampled(renderer, text, ended)
        kept, reply = conversations.reply_to(conversations.prompt_for(request(QUESTION)), tokens)
        assert (kept, reply.message.content, reply.message.calls, reply.cut_off) == (tokens, text, [], not ended)


@pytest.mark.parametrize("name", ["qwen3", "qwen3_coder", "llama3_1"])
@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "note"}}])
def test_a_required_call_is_opened_in_the_context_and_not_trained(renderer_for, name, choice):
    renderer = renderer_for(name)
    conversations = Conversations(renderer)
    prompted = conversations.prompt_for(request(QUESTION, tool_choice=choice))
    assert prompted.opening and renderer.tokenizer.decode(prompted.context_ids).endswith(prompted.opening)
    rest = renderer.tool_format.write_call("note", {"count": 7}).removeprefix(prompted.opening)
    assert conversations.reply_to(prompted, sampled(renderer, rest))[1].message.calls == [("note", {"count": 7})]


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think"])
@pytest.mark.parametrize(
    ("echoes", "after", "is_kept"), [(True, RESULT, True), (False, RESULT, False), (True, QUESTION, False)]
)
def test_thinking_stays_only_where_both_the_client_and_the_template_keep_it(renderer_for, name, echoes, after, is_kept):
    renderer = renderer_for(name, thinking=True)
    conversations = Conversations(renderer)
    text = "<think>\nA secret plan.\n</think>\n\nDone.".removeprefix(renderer.reply_opening)
    reply = conversations.reply_to(conversations.prompt_for(request(QUESTION)), sampled(renderer, text))[1].message
    assert (reply.reasoning, reply.content) == ("A secret plan.", "Done.")
    echoed = chat_completions.write_message(reply, "id") if echoes else {"role": "assistant", "content": "Done."}
    prompted = conversations.prompt_for(request(QUESTION, echoed, after))
    assert (prompted.parent == 0) == ("A secret plan." in renderer.tokenizer.decode(prompted.prompt_ids)) == is_kept


def test_a_template_that_refuses_a_late_system_message_gets_it_as_the_users(renderer_for):
    renderer = renderer_for("qwen3_5_think")
    said = request(QUESTION, {"role": "assistant", "content": "No."}, {"role": "system", "content": "Retry."})
    assert "<|im_start|>user\nRetry." in renderer.tokenizer.decode(Conversations(renderer).prompt_for(said).prompt_ids)


@pytest.mark.parametrize("tool_format", TOOL_FORMATS)
def test_plain_json_and_a_call_inside_a_think_block_are_no_calls(tool_format):
    written = tool_format.write_call("note", {})
    for text in ('{"name": "Ada", "age": 36}', f"<think>\n{written}\n</think>No."):
        assert tool_format.read(text, TOOLS) == (text, [])
    assert tool_format.read(f"Both.\n{written}\n{written}", TOOLS) == ("Both.", [("note", {})] * 2)


def test_the_three_apis_give_one_normal_form_whatever_the_order_of_the_results():
    calls = [("x", {"count": 1}), ("y", {"count": 2})]
    as_chat = request(
        {"role": "developer", "content": [{"type": "text", "text": "Be brief."}]},
        QUESTION,
        {
            "role": "assistant",
            "content": "Both.",
            "tool_calls": [{"id": id, "function": {"name": "note", "arguments": json.dumps(own)}} for id, own in calls],
        },
        *({"role": "tool", "tool_call_id": id, "content": id} for id in "yx"),
    )
    items = [QUESTION, {"role": "assistant", "content": [{"type": "output_text", "text": "Both."}]}]
    items += [
        {"type": "function_call", "call_id": id, "name": "note", "arguments": json.dumps(own)} for id, own in calls
    ]
    items += [{"type": "function_call_output", "call_id": id, "output": id} for id in "xy"]
    flat_tool = {"type": "function", "strict": True, **NOTE}
    as_responses = responses.read_request({"instructions": "Be brief.", "input": items, "tools": [flat_tool]})
    uses = [{"type": "tool_use", "id": id, "name": "note", "input": own} for id, own in calls]
    said = [QUESTION, {"role": "assistant", "content": [{"type": "text", "text": "Both."}, *uses]}]
    said.append({"role": "user", "content": [{"type": "tool_result", "tool_use_id": id, "content": id} for id in "yx"]})
    tool = {"name": "note", "description": "Write.", "input_schema": NOTE["parameters"]}
    as_messages = messages.read_request({"system": "Be brief.", "messages": said, "tools": [tool]})
    assert isinstance(as_chat, ChatRequest) and as_chat == as_responses == as_messages
    assert [message.content for message in as_chat.messages] == ["Be brief.", "Take a note.", "Both.", "x", "y"]
