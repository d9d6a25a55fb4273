"""Seeded property tests. SPA_RL_TEST_FUZZ=N fuzzes instead: N examples of each, from a fresh seed."""

import json
import os
import re
from contextlib import suppress

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from test_readers import CONTAINERS

from spa_rl.cli.checking import check_file
from spa_rl.data import records
from spa_rl.data.episode import Episode, Turn
from spa_rl.envs.verifiable.code.finding import find_code
from spa_rl.envs.verifiable.maths.finding import find_answer
from spa_rl.envs.webshop.actions import split_action, well_formed
from spa_rl.envs.webshop.analysis import analyse
from spa_rl.envs.webshop.dialogue import find_action
from spa_rl.runtime.errors import UserError

FUZZ = int(os.environ.get("SPA_RL_TEST_FUZZ", "0"))
seeded = settings(
    max_examples=FUZZ or 100,
    derandomize=not FUZZ,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
MARKS = [
    "Action",
    "action",
    ":",
    "\uff1a",
    "**",
    "```",
    "\n",
    "\r",
    " ",
    "[",
    "]",
    "click",
    "search",
    "<think>",
    "</think>",
]
MARKS += ["<|im_end|>", "\\boxed{", "}", "####", "[SEP]", "python"]
tricky = st.lists(st.sampled_from(MARKS) | st.text(max_size=3), max_size=25).map("".join)
words = st.text("abc xyz019.-/'\u00e9", min_size=1, max_size=12).filter(str.strip)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=8,
)
FORMS = [
    "Action: {}",
    "Thought: the next action: look.\nAction:\n{}",
    "<think>Action: click[no]</think>\n\nAction: {}",
    "**Action:** {}",
    "**Action**: **{}**",
    "### ACTION\uff1a{}",
    "Action: `{}`",
    "Action:\n```text\n{}\n```",
    "```\nThought: fine\nAction: {}\n```",
    "I will go on. Action: {} because [it] fits.",
    "Action: {}\r\nObservation: made up\nAction: click[no]",
]


@pytest.mark.parametrize("form", FORMS)
@settings(seeded, max_examples=FUZZ or 20)
@given(verb=st.sampled_from(["search", "click"]), argument=words | st.builds("{}[{}]{}".format, words, words, words))
def test_an_action_is_found_however_it_is_dressed(form, verb, argument):
    action = f"{verb}[{argument}]"
    assert find_action(form.format(action)) == action
    assert well_formed(action)[0] == verb


@pytest.mark.parametrize("reply", ["", "Transaction: click[a]", "<think>Action: click[a]", "click[a]"])
def test_a_reply_with_no_action_has_none(reply):
    assert find_action(reply) is None


@pytest.mark.parametrize("piece", [" ", "\n", "[", "*", "`", "```\n", "Action:", "\\boxed{", "####"])
def test_the_parsers_finish_on_the_longest_reply(piece):
    """A parser that is not linear would take hours."""
    reply = "Action: " + piece * (10**6 // len(piece))
    assert find_action(reply) is not None and not find_answer(reply) and not (find_code(reply) or "").strip()


@seeded
@given(tricky)
def test_any_reply_is_a_step_and_what_is_parsed_comes_from_it(tasks, reply):
    step = tasks.open(0).step(reply)
    assert 0 <= step.grounding.score <= 1 and not step.done
    for found in (find_action(reply), find_answer(reply)):
        assert found is None or (found in reply and "<think>" not in found)


@seeded
@given(tricky)
def test_the_actions_grammar_is_the_originals(action):
    match = re.match(r"(.+)\[(.+)\]", action)
    assert split_action(action) == ((match[1], match[2].lower()) if match else ("", ""))


@seeded
@given(st.lists(st.tuples(tricky, tricky), min_size=1, max_size=3))
def test_an_episode_grows_by_appending_and_keeps_its_text(renderer, pairs):
    turns = [Turn(observation=page, reply=reply) for page, reply in pairs]
    whole, shorter = (renderer.tokenize(Episode(task=0, turns=part)) for part in (turns, turns[:-1]))
    assert whole.token_ids[: shorter.n_tokens] == shorter.token_ids
    for turn in whole.turns:
        assert turn.observation in renderer.tokenizer.decode(turn.context_ids)
        assert renderer.reply_text(turn.reply_ids) == turn.reply and turn.reply_ids.count(renderer.end_id) == 1


@seeded
@given(
    st.lists(st.dictionaries(st.text(max_size=3), values, min_size=1, max_size=3), min_size=1, max_size=4),
    st.sampled_from([name for name in CONTAINERS if "parquet" not in name and "arrow" not in name]),
    st.integers(1, 40),
)
def test_records_survive_every_container_and_block_size(tmp_path, monkeypatch, written, container, block):
    monkeypatch.setattr(records, "_BLOCK", block)
    (tmp_path / "data").write_bytes(CONTAINERS[container](written))
    assert list(records.read_records(tmp_path / "data", dict)) == written


@seeded
@given(st.sampled_from(list(CONTAINERS)), st.floats(0, 1), st.integers(0, 9), st.binary(max_size=6))
def test_a_damaged_file_is_read_or_refused_and_never_crashes(tmp_path, container, where, n_lost, inserted):
    said = [
        {"from": "human", "value": "WebShop [SEP] Instruction: [SEP] a [SEP] Search"},
        {"from": "gpt", "value": "b"},
    ]
    content = CONTAINERS[container]([{"id": 1, "conversations": said, "reward": 0.5}] * 2)
    at = int(where * len(content))
    (tmp_path / "data").write_bytes(content[:at] + inserted + content[at + n_lost :])
    with suppress(UserError):
        assert check_file(tmp_path / "data", False, None)["records"] >= 1


FIELDS = """conversations messages turns start steps id reward prompt response problem question answer reward_model
data_source images version""".split()
INNER = st.dictionaries(
    st.sampled_from("from value role content loss action observation reply".split()),
    values | st.sampled_from(["user", "gpt"]),
)


@seeded
@given(st.dictionaries(st.sampled_from(FIELDS), values | st.lists(INNER, max_size=3), max_size=5))
def test_a_record_of_any_shape_is_counted_or_skipped(tmp_path, record):
    (tmp_path / "data").write_text(json.dumps(record))
    try:
        assert check_file(tmp_path / "data", True, None)["records"] == 1
    except UserError as error:
        assert "format version" in str(error)


@seeded
@given(st.text(max_size=30), st.text("abcXYZ019 ", max_size=30))
def test_the_analyser_takes_words_one_by_one_and_ignores_their_case(anything, plain):
    assert analyse(f"{plain} \n{anything}") == analyse(plain.swapcase()) + analyse(anything)
    assert all(term and " " not in term for term in analyse(anything))


@seeded
@given(st.integers(0, 500), st.lists(st.integers(0, 30) | tricky, max_size=20))
def test_only_what_a_page_offers_changes_it_and_only_a_purchase_pays(shop, task, moves):
    session = shop.visit(task)
    for move in moves:
        page = session.page
        label = page.clickables[move % len(page.clickables)] if isinstance(move, int) else f"no such {len(move)}"
        if page.has_search_bar:
            assert session.act(f"search[{session.goal.instruction}]") and session.page.kind == "results"
        elif not session.act(f"click[{label}]"):
            assert session.page == page and (not page.offers(label) or label in page.chosen.values())
        assert session.page.done == (label == "buy now") and 0 <= session.reward <= session.page.done
        assert session.page.kind not in ("start", "results") or not session.page.chosen
        if session.page.done:
            break
