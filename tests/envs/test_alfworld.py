"""Our ALFWorld, on the official games."""

import json
import lzma
import tarfile

import gymnasium
import pytest
from alfworld_check.walks import chosen_games, digest_of, expert_commands, in_move_dialect, walk
from gymnasium.utils.env_checker import check_env
from helpers import load, summary

import spa_rl.envs
from spa_rl.cli import main
from spa_rl.envs.alfworld import rules
from spa_rl.envs.alfworld.dialogue import command_in, shown
from spa_rl.envs.alfworld.folders import games_in
from spa_rl.envs.alfworld.game import GAME_FILE, read_game
from spa_rl.envs.alfworld.room import Room
from spa_rl.runtime.errors import UserError
from spa_rl.runtime.files import write_json

# Of walks in the original, as `benchmarks/alfworld_check/replay.py` prints them.
ORIGINAL = """
0:efa69b4e896c 2:fee78c5e5750 4:8290de427bc0 6:18cb3c16b3e0 8:2d25c41c4379 10:67bce64be5a4 12:356221a41819
14:10f02fabf948 16:b216e4136551 19:4d41629308b0 21:22cecf53590c 23:3380d46a9889 25:360ac308022e 27:57dbf6799e83
29:5e339d3c95a6 31:86f8126f3b39 33:7e1d653ba963 35:15b10d98e01f 36:4fddbb84ef7d 38:f95c9561cc0a 40:023139404ed1
42:70e12fd564af 44:4a6e2941edab 46:1814d7c75fb7 48:643258f8b19f 50:4f4edbb2f8fe 52:bf5d6b9ddf1e 55:1ef22b66bbf9
57:729a89661f7f 59:b9ffe9c2bfb1 61:a6ba2508de70 63:71c06ef91582 65:4c937832d200 67:29dffb9b60c4 69:04520eb8e950
71:38141b3c0377 72:9ef77d75d050 74:4cc4da6e4a92 76:0433c8617919 78:6e4a88acccce 80:d86deaa0842f 82:19440eb877f5
84:d7b65ca8c462 86:0bdc0db41db4 88:fa186b8b6f40 91:5890418e2b0d 93:757caacb257c 95:891a33999e60 97:7c057d18bfbd
99:f7d876bd2f22
"""


def unpacked(archive, folder):
    with tarfile.open(archive) as files:
        files.extractall(folder, filter="data")
    return folder / "json_2.1.1"


@pytest.fixture(scope="module")
def games(data, tmp_path_factory):
    """All the seen and unseen games, and 150 of the training games."""
    return unpacked(data / "alfworld" / "games_sample.tar.xz", tmp_path_factory.mktemp("games"))


@pytest.fixture(scope="module")
def dialogues(data):
    with lzma.open(data / "alfworld" / "expert_train.jsonl.xz", "rt") as lines:
        return [json.loads(line) for line in lines]


def write_dialogues(path, records):
    path.write_text("\n".join(map(json.dumps, records)))
    return f"sft.data={path}"


@pytest.mark.slow
def test_every_expert_dialogue_wins_at_its_last_command_and_sees_what_was_recorded(data, dialogues, tmp_path):
    folder = unpacked(data / "alfworld" / "train_games_all.tar.xz", tmp_path)
    assert len(dialogues) == 3554
    for record in dialogues:
        said = [message["value"] for message in record["conversations"]]
        room = Room(read_game(folder / record["game"] / GAME_FILE))
        assert room.opening == said[0]
        for command, recorded in zip(said[1::2], said[2::2], strict=True):
            assert not room.won and shown(room.step(command)) == recorded
        assert room.won


def test_random_walks_are_the_originals(data, games):
    names = chosen_games(games, 100)
    experts = expert_commands(data / "alfworld" / "expert_train.jsonl.xz")

    def walked(name):
        room = Room(read_game(games / name / GAME_FILE))
        start = room.opening, room.admissible, room.won
        return walk(start, lambda command: (room.step(command), room.admissible, room.won), experts.get(name, []), name)

    expected = dict(entry.split(":") for entry in ORIGINAL.split())
    assert len(expected) == 50
    assert {number: digest_of(walked(names[int(number)])) for number in expected} == expected


def test_a_game_with_unknown_rules_is_refused(games, dialogues, tmp_path):
    record = next(one for one in dialogues if "simple" in one["game"] and (games / one["game"]).is_dir())
    text = (games / record["game"] / GAME_FILE).read_text()
    (tmp_path / GAME_FILE).write_text(text.replace("{lend.", "{r."))
    with pytest.raises(UserError, match="from no release of ALFWorld"):
        read_game(tmp_path / GAME_FILE)


def test_the_game_file_decides_the_dialect(games, dialogues, tmp_path, monkeypatch):
    record = next(one for one in dialogues if "simple" in one["game"] and (games / one["game"]).is_dir())
    text = (games / record["game"] / GAME_FILE).read_text()
    (tmp_path / GAME_FILE).write_text(text.replace("put {o} in/on {r}", "move {o} to {r}").replace("{lend.", "{r."))
    # This edit has the two changes of the newer releases, but not their exact text.
    monkeypatch.setattr(rules, "_digest", lambda text: min(rules._CHECKED))
    monkeypatch.setattr("spa_rl.envs.alfworld.game.read_rules", rules.read_rules.__wrapped__)
    room = Room(read_game(tmp_path / GAME_FILE))
    *commands, last = (message["value"] for message in record["conversations"][1::2])
    first, *_ = [room.step(command) for command in commands]
    assert first.startswith(f"You arrive at {commands[0].removeprefix('go to ')}. ")
    assert room.step(last) == "Nothing happens."
    assert room.step(*in_move_dialect([last])).startswith("You move the ") and room.won


def test_gymnasium_takes_the_folder_that_holds_the_splits(games):
    assert spa_rl.envs.gymnasium is gymnasium
    env = gymnasium.make("spa_rl/ALFWorld-v0", games=games, split="valid_unseen")
    check_env(env.unwrapped, skip_render_check=True)
    assert env.unwrapped.n_tasks == 134
    assert gymnasium.make("spa_rl/ALFWorld-v0", games=games.parent, split="valid_seen").unwrapped.n_tasks == 140
    opening, info = env.reset(options={"task": 0})
    assert "Your task is to" in opening and info["task_type"] == "examine"
    command = next(each for each in info["admissible_commands"] if each.startswith("go to"))
    feedback, reward, terminated, _, info = env.step(command)
    assert feedback.startswith("You arrive at loc ") and (reward, terminated) == (0, False)
    assert command not in info["admissible_commands"] and env.step(command)[0] == "Nothing happens."


@pytest.mark.parametrize(
    ("reply", "command"),
    [
        (" go to shelf 1\n", "go to shelf 1"),
        ("Thought: it may be there.\nAction: go to shelf 1", "go to shelf 1"),
        ("<think>Action: look</think>\n<action> go to shelf 1 </action>", "go to shelf 1"),
        ("<think>go to shelf 1", None),
        ("look\ngo to shelf 1", None),
        ("Action:", None),
    ],
)
def test_the_command_in_a_reply(reply, command):
    assert command_in(reply) == command


def test_a_run_has_the_standard_splits_and_success_by_type(games, dialogues, tmp_path):
    """One dialogue is of an unseen game, and must not be learned."""
    room = Room(read_game(min((games / "valid_unseen").glob(f"*/*/{GAME_FILE}"))))
    command = next(each for each in room.admissible if each.startswith("go to"))
    said = [room.opening, command, room.step(command), "look"]
    leaked = {"messages": [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(said)]}
    own = [record for record in dialogues if (games / record["game"]).is_dir()][:20]
    small = "pretrain.steps=2 rollout.max_turns=2 rollout.max_reply_tokens=2 ppo.dev_tasks=2 ppo.live_rounds=1".split()
    small += ["ppo.episodes_per_round=32", "ppo.batch_size=32"]
    inputs = [f"alfworld.games={games}", write_dialogues(tmp_path / "experts.jsonl", [*own, leaked])]
    main(["run", "alfworld-tiny", "--out", str(tmp_path / "run"), *inputs, *small])
    experts = summary(tmp_path / "run", "experts")
    assert experts["tasks"] == {"test": 134, "dev": 140, "train": 150, "overlap_left_out": 0}
    assert (experts["kept"], experts["left_out_same_wording"], experts["not_in_shop"]) == (20, 1, 0)
    by_type = load(tmp_path / "run" / "eval" / "metrics.json")["by_source"]
    counts = {"place": 24, "clean": 31, "heat": 23, "cool": 21, "examine": 18, "place_two": 17}
    assert {name: metrics["n_tasks"] for name, metrics in by_type.items()} == counts
    assert "bought" not in (tmp_path / "run" / "report.html").read_text()


def test_dialogues_in_the_other_dialect_are_refused(games, dialogues, tmp_path, refused):
    record = json.loads(json.dumps(dialogues[0]).replace('"put kettle 2 in/on', '"move kettle 2 to'))
    inputs = [f"alfworld.games={games}", write_dialogues(tmp_path / "experts.jsonl", [record]), "skip_bad_records=true"]
    assert "could not win" in refused("run", "alfworld-tiny", "--out", tmp_path / "run", *inputs)


def test_a_wrong_folder_or_file_is_named(tmp_path, refused):
    assert "has no solvable game.tw-pddl" in refused("run", "alfworld-tiny", "--out", tmp_path, "alfworld.games=.")
    (tmp_path / GAME_FILE).write_text(json.dumps({"pddl_domain": "", "grammar": "", "pddl_problem": ""}))
    with pytest.raises(spa_rl.UserError, match="is not one of ALFWorld's games: it has no task"):
        read_game(tmp_path / GAME_FILE)


def test_compact_observations_lose_only_articles_commas_and_the_last_stop():
    page = "The fridge 1 is open. In it, you see a apple 2, a egg 10, and a mug 1."
    assert shown(page, compact=True) == "The fridge 1 is open. In it, you see a apple 2 egg 10 mug 1"
    assert shown(page) == page


def test_games_that_do_not_say_whether_they_are_solvable_are_counted(tmp_path, capsys):
    for name, game in (("a", {"solvable": True}), ("b", {})):
        write_json(tmp_path / "train" / "pick" / name / GAME_FILE, game)
    assert len(games_in(tmp_path, "train")) == 1 and "1 games of train have no `solvable`" in capsys.readouterr().err
