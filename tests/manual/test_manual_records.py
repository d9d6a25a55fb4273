"""The manual's steps that need no model: 4, 9, 12, and step 14's search for a checkpoint."""

import json
from pathlib import Path

import pytest

from spa_rl.data.episode import Turn
from spa_rl.envs.webshop.recorded import ground_recorded
from spa_rl.manual.formats import read_dialogues, read_training_file
from spa_rl.manual.ppo_folders import print_checkpoint
from spa_rl.manual.workspace import EXPLORATION, TRAINING_FILE, TRAJECTORIES, VALIDATION
from spa_rl.runtime.errors import UserError

START = "WebShop [SEP] Instruction: [SEP] a red hat [SEP] Search"
HEADER = "Observation:\nInstruction: [SEP] a red hat [SEP] Back to Search [SEP] "
RESULTS = HEADER + "Page 1 (Total results: 1) [SEP] Next > [SEP] B01 [SEP] Self-loading hat [SEP] $5"
LONG_OPTION = "a shade of red whose name runs to more than forty characters"
ITEM = HEADER + " [SEP] ".join(
    [
        "< Prev",
        "color",
        LONG_OPTION,
        "Hat",
        "Price: $5",
        "Rating: N.A.",
        "Description",
        "Features",
        "Reviews",
        "Buy Now",
    ]
)
NOTICE = "Observation: Invalid format. The input must contains 'Action: '"
PREAMBLE = ["The rules.", "OK"]
EXAMPLE = [START, "Action: search[hat]", RESULTS, "Action: click[B01]", ITEM, "Action: click[Buy Now]"]
EPISODE = [
    *(START, "Action: search[red hat]"),
    *(RESULTS, "Action: click[Self-loading hat]"),
    *(RESULTS, "I wonder"),
    *(NOTICE, "Action: click[B01]"),
    *(ITEM, f"Action: click[{LONG_OPTION}]"),
    *(ITEM, "Action: click[Buy Now]"),
]


def conversations(texts):
    return [{"from": ("human", "gpt")[position % 2], "value": text} for position, text in enumerate(texts)]


def write(path, value):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(json.dumps(value))
    return path


def read(path):
    return json.loads(Path(path).read_text(encoding="utf-8"))


def scored(texts=PREAMBLE + EPISODE, **fields):
    return {
        "conversations": conversations(texts),
        "agent_final_reward": 1,
        "turn_values": [0] * (len(texts) // 2),
    } | fields


def test_the_toy_files_go_through_step_12(step):
    step("scripts/make_demo_data.py")
    assert [list(record) for record in read("data/demo/webshop_sft_demo.json")] == [["conversations"]] * 3
    assert [one.episode.task for one in read_dialogues(Path("data/demo/exploration_demo.json"))] == [0, 1, 2]
    printed = step("prm/rl_data_org.py", "--inference_results", "data/demo/inference_results_demo.json")
    assert "action_anchoring_accuracy: 1.0" in printed
    assert len(read_training_file(TRAINING_FILE)) == 3


@pytest.mark.parametrize("n_examples", [0, 1, 2])
def test_step_9_removes_examples_and_the_last_page_and_drops_no_record(step, n_examples):
    texts = [*PREAMBLE, *EXAMPLE * n_examples, *(f" {text}\n" for text in EPISODE), "Thank you"]
    messages = [{"role": ("user", "assistant")[position % 2], "content": text} for position, text in enumerate(texts)]
    for part in range(2):
        records = [
            {"id": task, "iteration": part, "agent_conversations": messages, "agent_final_reward": task or None}
            for task in range(4)
        ]
        write(TRAJECTORIES / f"webshop_traj_{part}.json", records)
    step("prm/data_org.py")
    assert [record["conversations"] for record in read(EXPLORATION)] == [conversations(PREAMBLE + EPISODE)] * 8
    [first, second] = read(VALIDATION)
    assert first["id"] == second["id"] != 0


def test_step_12_equals_the_manuals_worked_rewards(step):
    write("in.json", [scored(turn_values=[9, 0.25, 0, 0, 0, 0, 0])])
    printed = step("prm/rl_data_org.py", "--inference_results", "in.json")
    data = read(TRAINING_FILE)
    # OK, a search, a title that is no link, no action, a click, an option that changes no text, and the purchase.
    assert data["reward"] == [pytest.approx([0, 0.75, -0.025, -0.2, 0.5, 0.40625, 0.5])]
    assert data["prompt"][0][1] == f"<|im_start|>user\n{START}<|im_end|>\n"
    assert data["response"][0][0] == "<|im_start|>assistant\nOK<|im_end|>\n"
    for line in (
        "n_actions: 6",
        "anchoring_accuracy: 0.6667",
        "parseable_rate: 0.8333",
        "existence_accuracy: 0.75",
        "change_rate: 0.5",
    ):
        assert line in printed


@pytest.mark.parametrize("template", ["qwen3", "llama3"])
def test_step_13_reads_step_12s_actions_and_rewards_without_the_preamble(step, template):
    write("in.json", [scored(turn_values=[0, 1, 2, 3, 4, 5, 6], id="webshop_17")])
    flags = ["--grounding_weight", 0, "--invalid_action_penalty", -0.5, "--progress_weight", 2]
    step("prm/rl_data_org.py", "--inference_results", "in.json", "--output", "out.json", "--template", template, *flags)
    [episode] = read_training_file(Path("out.json"))
    assert [text for turn in episode.turns for text in (turn.observation, turn.reply)] == EPISODE
    assert (episode.task, episode.step_rewards) == (17, [2, 3.5, 5.5, 8, 10, 12])


def test_step_12_counts_every_record_that_it_leaves_out(step):
    short = scored(PREAMBLE + EXAMPLE)
    write("in.json", [scored(), scored(turn_values=[]), scored(agent_final_reward=None), short, short, short])
    printed = step("prm/rl_data_org.py", "--inference_results", "in.json", "--max_turns", 7, "--max_samples", 2)
    assert "3 of 6 records are left out: max_turns 1, not_one_value_a_turn 1, no_reward_or_no_action 1" in printed
    assert "--max_samples left out 1" in printed and len(read(TRAINING_FILE)["reward"]) == 2


def test_checks_from_text_agree_with_the_live_page(tasks, experts):
    for expert in experts[:30]:
        env, turns, live = tasks.open(expert.task), [], []
        page = env.reset()
        for reply in [text for turn in expert.turns for text in ("Action: click[search]", "Hm", turn.reply)]:
            turns.append(Turn(observation=page, reply=reply))
            result = env.step(reply)
            page = result.observation
            live.append(result.grounding.valid)
        assert [check.valid for check in ground_recorded(turns)] == live


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"prompt": [["a"]], "response": [["b"]], "reward": []}, "differ in length"),
        ({"prompt": [["a"]], "response": [["b"]], "reward": [[]]}, "episode 1 needs one response and one reward"),
        ({"prompt": [["a"]], "response": [["b"]], "reward": [[1]]}, "qwen3 or llama3"),
        ({"prompt": [["a"]], "response": [["b"]], "reward": [[float("nan")]]}, "finite"),
    ],
)
def test_a_broken_training_file_is_refused(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        read_training_file(write(tmp_path / "in.json", content))


def test_a_step_whose_input_is_missing_says_so(step):
    assert "Run step 8 first" in step("prm/data_org.py", status=2)
    assert "Cannot read prm/exploration_inference_results_webshop.json" in step("prm/rl_data_org.py", status=2)


@pytest.mark.usefixtures("step")
def test_step_14_takes_the_newest_finished_run(capsys):
    def newest_after(folder):
        write(f"ckpts/{folder}/adapter_config.json", {})
        print_checkpoint()
        return capsys.readouterr().out.strip().removeprefix("ckpts/")

    old, ours = "steptool_qwen3-8b1750000000", "steptool_qwen3-8b_1760000000"
    assert newest_after(f"{old}/epoch-10") == newest_after(f"{old}/epoch-9") == f"{old}/epoch-10"
    assert newest_after(ours) == newest_after(f"{ours}/epoch-0") == ours
    assert newest_after("steptool_qwen3-8b_1770000000.partial") == ours
