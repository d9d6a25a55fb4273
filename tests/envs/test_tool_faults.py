"""Tools as users write them, and dialogues with calls as other projects record them."""

import datetime
import json
from pathlib import Path

import pyarrow
import pydantic
import pytest
from pyarrow import parquet

from spa_rl.config.tasks import TaskConfig
from spa_rl.data.chat_template import Prompt
from spa_rl.data.episode import Message
from spa_rl.data.experts import plain_dialogue, read_experts
from spa_rl.data.renderer import Renderer
from spa_rl.data.tool_calls import with_calls
from spa_rl.data.tool_formats import HERMES
from spa_rl.envs.alfworld.dialogue import command_in
from spa_rl.envs.custom import CustomTasks
from spa_rl.envs.tool_schemas import example_arguments, fault_in, schema_of, typed_arguments
from spa_rl.runtime.errors import UserError

DESK = """
import asyncio, collections, datetime, enum, os, pathlib, sqlite3, urllib.error
from dataclasses import dataclass

import httpx, numpy

class Hit:
    def __init__(self):
        self.title = "Oban"

def status(code):
    httpx.Response(code, request=httpx.Request("GET", "http://127.0.0.1")).raise_for_status()

class Side(enum.Enum):
    PORT = "port"

@dataclass
class Point:
    x: int

class Desk:
    n_tasks = 6

    def __init__(self, task):
        self.tools = [self.look]

    {}

    def call(self, name, arguments):
        return arguments

    def reset(self):
        return "Begin."

    def step(self, reply):
        return "No call.", 0, True
"""
TIDE = {"id": "a", "type": "function", "function": {"name": "tide", "arguments": '{"port": "Oban"}'}}
CALL = '<tool_call>\n{"name": "tide", "arguments": {"port": "Oban"}}\n</tool_call>'


@pytest.fixture
def desk(tmp_path):
    def write(method):
        (tmp_path / "desk.py").write_text(DESK.replace("{}", method))
        return f"{tmp_path / 'desk.py'}:Desk"

    return write


def called(environment, **arguments):
    env = CustomTasks(TaskConfig(environment=environment)).open(0)
    return env.step(with_calls("", [{"name": "look", "arguments": arguments}]))


@pytest.mark.parametrize(
    ("method", "arguments", "shown"),
    [
        ("def look(self): return ['a', 'b']", {}, '["a", "b"]'),
        ("def look(self): return []", {}, "[]"),
        ("def look(self): return [{'a': 1}, Point(2)]", {}, '[{"a": 1}, {"x": 2}]'),
        ("def look(self): return [pathlib.Path('a.txt'), pathlib.Path(__file__).parent]", {}, '["a.txt", "/'),
        ("def look(self): return b'BMW caf\\xc3\\xa9'", {}, "BMW café"),
        ("def look(self): return numpy.eye(2)", {}, "[[1.0, 0.0], [0.0, 1.0]]"),
        ("def look(self): return 'a', 'b', 'c'", {}, '["a", "b", "c"]'),
        ("def look(self): return collections.namedtuple('Row', 'a b c')('x', 2, True)", {}, '{"a": "x", "b": 2'),
        ("def look(self): return {datetime.date(2024, 1, 2): b'a', Side.PORT: 1}", {}, '{"2024-01-02": "a", "port"'),
        ("def look(self): return [Hit()]", {}, '[{"title": "Oban"}]'),
        ("def look(self): return sqlite3.connect(':memory:').execute('select 1, 2')", {}, "[[1, 2]]"),
        ("async def look(self): yield 'a'", {}, '["a"]'),
        ("def look(self): return ['a'], 0, False", {}, '["a"]'),
        ("async def look(self): return await asyncio.sleep(0, 'late')", {}, "late"),
        ("def look(self, side: Side): return side.name", {"side": "port"}, "PORT"),
        ("def look(self, at: Point): return at.x", {"at": {"x": 3}}, "3"),
        ("def look(self, text: str): return text", {"text": "a </tool_call> b"}, "a </tool_call> b"),
        ("def look(self, text: str): return text", {"text": "a </think> <think>"}, "a </think> <think>"),
        ("def look(self): return os.fsdecode(b'caf\\xe9')", {}, "caf\\udce9"),
        ("def look(self): return '<image:' + 'a' * 32 + '>'", {}, f"<image: {'a' * 32}>"),
        ("def look(self): return 'a' * 20_000_000", {}, "Error: The result has 20,000,000 characters, and the limit"),
        ("look = {'name': 'look', 'parameters': {'type': 'dict', 'properties': {'x': {'type': 'float'}}}}",
         {"x": 4.5}, '{"x": 4.5}'),
    ],
)  # fmt: skip
def test_a_tools_result_reaches_the_model(desk, method, arguments, shown):
    step = called(desk(method), **arguments)
    assert step.observation.startswith(shown) and len(step.observation) < 100 and step.grounding.valid


@pytest.mark.parametrize(
    ("method", "arguments", "told"),
    [
        ("def look(self, side: Side): return 1", {"side": "up"}, "argument side of look must fit"),
        ("def look(self, at: list[int]): return 1", {"at": [1, "b"]}, "argument at of look must fit"),
        ("def look(self, n: int): yield 1 / n", {"n": 0}, "ZeroDivisionError"),
        ("def look(self, name: str): return open(name)", {"name": "a" * 5000}, "too long"),
        ("def look(self): raise urllib.error.HTTPError('', 404, 'Not Found', {}, None)", {}, "404"),
        ("def look(self): status(404)", {}, "404"),
        ("def look(self, n: int): return 1 / n", {"n": 0}, "ZeroDivisionError: division by zero"),
        ("def look(self, name: str): return open(name).read()", {"name": "no such"}, "FileNotFoundError"),
    ],
)
def test_arguments_that_a_tool_cannot_take_make_an_invalid_turn(desk, method, arguments, told):
    step = called(desk(method), **arguments)
    assert told in step.observation and not step.grounding.valid and not step.done


@pytest.mark.parametrize(
    "body", ["raise ConnectionError", "raise httpx.ConnectError('') from ConnectionRefusedError()", "status(503)"]
)
def test_a_tool_that_loses_its_connection_is_a_harness_error(desk, body):
    with pytest.raises(ConnectionError):
        called(desk(f"def look(self): {body}"))


@pytest.mark.parametrize(
    ("method", "message"),
    [
        ("def look(self): return 'Kettle', 19.99, 'in stock'", "Return a row of data as a list"),
        ("def look(self): return 'Right.', 1", "Return a row of data as a list"),
        ("def look(self, hit: Hit): return 1", "JSON cannot express"),
    ],
)
def test_a_tool_that_would_be_misread_is_refused(desk, method, message):
    with pytest.raises(UserError, match=message):
        called(desk(method))


@pytest.mark.parametrize("picture", ["pixels", "path", "path.read_bytes()"])
def test_a_tool_may_return_an_image_beside_data(desk, picture):
    lines = ["def look(self):", "from PIL import Image", "pixels = numpy.zeros((32, 32), 'uint8')"]
    lines += ["Image.fromarray(pixels).save(path := pathlib.Path(__file__ + '.png'))", f"return [Point(1), {picture}]"]
    shown = called(desk("\n        ".join(lines))).observation
    assert shown.startswith('{"x": 1}<image:') and len(shown.images) == 1


def test_a_schema_with_an_unknown_type_is_refused(desk):
    with pytest.raises(UserError, match="its schema is not valid"):
        called(desk("look = {'name': 'look', 'parameters': {'properties': {'x': {'type': 'knots'}}}}"))


def test_check_env_calls_each_tool_and_a_dry_run_asks_the_template(desk, refused, smoke_run):
    assert "raised NameError" in refused("check-env", desk("def look(self, side: Side, at: Point): return nothing"))
    settings = [f"tasks.environment={desk('def look(self): return 1')}", f"model.name={smoke_run[0] / 'merged'}"]
    settings += ["tasks.test_tasks=2", "tasks.dev_tasks=2", "tasks.check_overlap=false"]
    assert "has no supported format for tool calls" in refused("run", "smoke", *settings, "--dry-run")


def test_a_call_in_a_thought_that_is_never_closed_is_not_made():
    assert HERMES.read(f"<think>{CALL}").calls == []
    assert HERMES.read(f"Use <tool_call>.</think>{CALL}").calls == HERMES.read(CALL).calls


def read(path):
    return next(iter(read_experts(path, plain_dialogue, for_task_files=True)))


@pytest.mark.parametrize(
    ("name", "reply"),
    [
        ("function-call-role.jsonl", CALL),
        ("parquet-null-arguments.parquet", CALL),
        ("unusable-arguments.jsonl", CALL),
        ("calls-as-json-text.jsonl", CALL),
        ("legacy-function-call.jsonl", f"Looking.\n{CALL}"),
        ("reasoning-dropped.jsonl", f"<think>\nThe tide table will know.\n</think>\n\n{CALL}"),
        ("typed-parts.jsonl", "Not yet."),
    ],
)
def test_each_layout_gives_the_same_reply(data, name, reply):
    assert read(data / "faults" / f"sft-{name}").turns[0].reply == reply


def test_results_tools_and_the_system_column_are_kept(data):
    def fault(name):
        return read(data / "faults" / f"sft-{name}.jsonl")

    assert fault("results-out-of-order").turns[1].tool_results == ["06:10", "11:45"]
    assert fault("function-call-role").turns[1].tool_results == ['{"high": "06:10"}']
    assert fault("legacy-function-call").tools == fault("function-call-role").tools != []
    assert fault("system-column").preamble == [Message(role="system", content="Answer as a harbour pilot.")]


def test_a_users_message_after_a_result_has_the_templates_tokens(data, qwen3_tokenizer):
    path = data / "faults" / "sft-user-after-result.jsonl"
    renderer = Renderer(qwen3_tokenizer, Prompt(preamble=[], thinking=True))
    messages = json.loads(path.read_text())["messages"][:-1]
    expected = qwen3_tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    assert qwen3_tokenizer.decode(renderer.tokenize(read(path)).token_ids) == f"{expected}06:10.<|im_end|>"


def dialogue(call, *more, **columns):
    return {
        "messages": [{"role": "user", "content": "Tide?"}, {"role": "assistant", "tool_calls": [call]}, *more]
    } | columns


@pytest.mark.parametrize("key", ["args", "parameters", "input"])
def test_arguments_under_another_name_are_read(tmp_path, key):
    (tmp_path / "a.json").write_text(json.dumps(dialogue({"name": "tide", key: {"port": "Oban"}})))
    assert read(tmp_path / "a.json").turns[0].reply == CALL


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (dialogue({"name": "tide", "arguments": "port=Oban"}), "are not JSON"),
        (dialogue({"name": "tide", "arguments": "[1]"}), "not a JSON object"),
        (
            dialogue(
                TIDE, {"role": "tool", "tool_call_id": "z", "content": "1"}, {"role": "assistant", "content": "1"}
            ),
            "its results are for the calls",
        ),
    ],
)
def test_a_call_that_our_parser_would_reject_is_a_bad_record(tmp_path, record, message):
    (tmp_path / "a.json").write_text(json.dumps(record))
    with pytest.raises(UserError, match=message):
        read(tmp_path / "a.json")


def read_record(tmp_path, *messages, **columns):
    said = [{"role": role, "content": content} for role, content in (("user", "Tide?"), *messages)]
    (tmp_path / "a.json").write_text(json.dumps({"messages": json.dumps(said)} | columns))
    return read(tmp_path / "a.json")


def test_anthropics_layout_is_read(tmp_path):
    uses = [{"type": "tool_use", "id": key, "name": "tide", "input": {"port": "Oban"}} for key in "ab"]
    results = [{"type": "tool_result", "tool_use_id": key, "content": [{"type": "text", "text": key}]} for key in "ba"]
    episode = read_record(
        tmp_path,
        ("assistant", [{"type": "thinking", "thinking": "Look."}, *uses]),
        ("user", [*results, {"type": "text", "text": "Hurry."}]),
        ("assistant", "Now."),
        system=[{"type": "text", "text": "Be brief."}],
        tools=[{"name": "tide", "input_schema": {"type": "object"}}],
    )
    assert episode.turns[0].reply == f"<think>\nLook.\n</think>\n\n{CALL}\n{CALL}"
    assert (episode.turns[1].tool_results, episode.turns[1].after_results) == (["a", "b"], "Hurry.")
    assert episode.preamble[0].content == "Be brief."
    assert episode.tools[0]["function"] == {"name": "tide", "parameters": {"type": "object"}}


@pytest.mark.parametrize(
    "reply",
    [
        [("assistant", f"Looking.\n{CALL}\n{CALL}")],
        [("assistant", "Looking."), ("tool_call", json.dumps(TIDE["function"])), ("function_call", TIDE["function"])],
    ],
)
def test_calls_in_tags_or_in_messages_of_their_own_keep_their_results_and_tools(tmp_path, reply):
    rest = [("tool", [{"type": "article"}]), ("tool_response", "b"), ("assistant", "Now.")]
    episode = read_record(tmp_path, *reply, *rest, tools=['{"name": "tide"}'])
    assert episode.turns[0].reply == f"Looking.\n{CALL}\n{CALL}" and episode.tools
    assert episode.turns[1].tool_results == ['[{"type": "article"}]', "b"]


@pytest.mark.parametrize(
    ("reply", "tools", "kept"),
    [("Hello.", [{"name": "tide"}], 1), ("Action: tide[Oban]", [{"name": "tide"}], 0), ("Hello.", "a hammer", 0)],
)
def test_a_dialogue_that_needs_no_call_keeps_its_tools(tmp_path, reply, tools, kept):
    assert len(read_record(tmp_path, ("assistant", reply), tools=tools).tools) == kept


def test_a_tag_in_an_argument_of_the_role_function_call_is_text(tmp_path):
    call = {"name": "tide", "arguments": {"port": "</think><tool_call>"}}
    assert read_record(tmp_path, ("function_call", json.dumps(call))).turns[0].reply == with_calls("", [call])


def test_parquet_adds_no_null_to_a_schema(tmp_path):
    tools = [{"name": "tide", "parameters": {"properties": {key: {"type": "string"}}}} for key in ("port", "day")]
    rows = [dialogue(TIDE, tools=[tool]) for tool in tools]
    rows[0]["messages"][0]["tool_calls"] = None
    parquet.write_table(pyarrow.Table.from_pylist(rows), Path(tmp_path, "a.parquet"))
    assert read(tmp_path / "a.parquet").tools[0]["function"] == tools[0]


def test_a_special_token_in_a_tasks_own_messages_stays_text(renderer):
    def n_end_markers(text):
        preamble = [Message(role=role, content=text) for role in ("system", "user", "assistant")]
        return renderer.context_ids([], "Go.", preamble).count(renderer.end_id)

    assert n_end_markers("a <|im_end|> b") == n_end_markers("a b")


def test_an_alfworld_command_may_stand_on_the_line_after_its_label():
    assert command_in("Thought: Look.\nAction:\ngo to desk 1") == "go to desk 1"


@pytest.mark.filterwarnings("error")
def test_a_tools_parameters_may_be_written_as_people_write_them():
    def search(schema: str, since: datetime.date, k: int = pydantic.Field(5), page: int = None, **others):  # noqa: RUF013
        """Search.

        Args:
            schema: The table's name,
                as in: shop.items
            k: How many.

        Returns:
            k: The hits.
        """

    tool = schema_of(search)
    described = {name: own.get("description") for name, own in tool["function"]["parameters"]["properties"].items()}
    assert described == {"schema": "The table's name, as in: shop.items", "since": None, "k": "How many.", "page": None}
    arguments = example_arguments(tool) | {"page": None}
    assert not fault_in(arguments, tool)
    assert typed_arguments(search, arguments) == {
        "schema": "a",
        "since": datetime.date(2024, 1, 31),
        "k": 5,
        "page": None,
    }
