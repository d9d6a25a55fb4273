"""Agents on the real client libraries, each in an environment of its own, play episodes that are trained on."""

import shlex
from pathlib import Path

import pytest
from helpers import ppo_log

import spa_rl
from spa_rl.cli import main

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples" / "agents"
OTHERS = Path(__file__).with_name("clients")
SMALL = """algorithm=grpo ppo.live_rounds=1 ppo.episodes_per_round=2 ppo.group_size=2 ppo.batch_size=2 ppo.dev_tasks=1
ppo.temperature=0.05 rollout.max_turns=4 sft.data= agent.function=""".split()


@pytest.fixture
def train(adder_run, tmp_path, unavailable):
    def run(script, environment="clients", *settings):
        python = ROOT / ".venv" / environment / "bin" / "python"
        if not python.exists():
            unavailable(f"Run `make .venv/.{environment}`.")
        given = [f"agent.command={shlex.join([str(python), str(script)])}", f"model.name={adder_run / 'merged'}"]
        main(["ppo", str(adder_run / "recipe.toml"), "--out", str(tmp_path / "run"), *SMALL, *given, *settings])
        assert ppo_log(tmp_path / "run")[-1]["mismatch"] < 1e-2
        episodes = spa_rl.read_episodes(tmp_path / "run" / "ppo")
        assert [episode.crash for episode in episodes] == [None, None]
        assert all(turn.trained and turn.advantage is not None for one in episodes for turn in one.turns)
        return episodes

    return run


@pytest.mark.parametrize(
    ("script", "environment"),
    [
        (EXAMPLES / "openai_loop.py", "clients"),
        (EXAMPLES / "langgraph_agent.py", "clients"),
        (EXAMPLES / "agents_sdk.py", "clients"),
        pytest.param(OTHERS / "pydantic_agent.py", "more-clients", marks=pytest.mark.slow),
    ],
    ids=lambda value: Path(value).stem,
)
def test_a_tool_loop_makes_one_row(train, script, environment):
    assert len(script.read_text().splitlines()) < 40
    for episode in train(script, environment):
        assert len(episode.rows) == 1 and [message.role for message in episode.turns[1].messages] == ["tool"]


def test_anthropics_stream_equals_its_plain_reply(train):
    for episode in train(OTHERS / "anthropic_agent.py"):
        assert episode.turns[2].messages[0].role == "tool" and episode.parent_of(2) == 1
        assert episode.metrics["stream_agreed"] or episode.turns[2].reply != episode.turns[3].reply


@pytest.mark.slow
@pytest.mark.parametrize("script", ["smol_agent.py", "mini_swe_agent.py"])
def test_agents_that_rewrite_or_drop_replies_make_several_rows(train, script):
    for episode in train(OTHERS / script, "more-clients"):
        assert len(episode.rows) > 1 and sum(bool(turn.new_row) for turn in episode.turns) == len(episode.rows) - 1


@pytest.mark.slow
def test_an_agent_trains_through_vllm(train, server_command):
    command = str(server_command).replace("'", '"')
    engine = ["rollout.engine=vllm", f"vllm.command={command}", "vllm.ppo_servers=1", "hardware.devices=2"]
    assert all(len(episode.turns) == 2 for episode in train(EXAMPLES / "openai_loop.py", "clients", *engine))
