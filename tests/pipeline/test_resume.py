"""A run that is stopped anywhere ends as an unbroken one does."""

import json
import shutil
import signal
import tarfile
from pathlib import Path

import pytest
from helpers import load, ppo_log
from killing import CHECKPOINTS, assert_same_run, run_until

from spa_rl.cli import main
from spa_rl.data.episode import read_episodes
from spa_rl.envs.webshop.shop import Shop
from spa_rl.envs.webshop.tasks import WebShopTasks
from spa_rl.optim.checkpoints import Checkpoints
from spa_rl.runtime.errors import UserError
from spa_rl.runtime.folders import locked

# Everything that has state is switched on.
SETTINGS = """pretrain.steps=12 pretrain.copy_steps=3 sft.epochs=2 sft.batch_size=4 explore.tasks=6 rollout.max_turns=3
rollout.batch_size=4 rewards.match_outcome=false rewards.grounding_weight=1 ppo.stored_epochs=1 ppo.live_rounds=5
ppo.episodes_per_round=8 ppo.batch_size=4 ppo.dev_every=2 ppo.kl_target=0.001
ppo.estimator_learning_rate=1e-3 rollout.max_reply_tokens=6 pretrain.optimizer=muon pretrain.swap_share=0.2""".split()
COMMAND = ["run", str(Path(__file__).parent.with_name("shopper.toml")), *SETTINGS]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    status, changes = run_until([*COMMAND, *CHECKPOINTS], folder)
    assert status == 0
    return folder, changes


def test_a_run_that_is_killed_in_each_trainer_ends_with_the_same_weights_and_logs(unbroken, tmp_path, capfd):
    folder, changes = unbroken
    for stage in ("base", "sft", "prm", "ppo"):
        assert run_until([*COMMAND, *CHECKPOINTS], tmp_path, stage, changes[stage] * 6 // 10)[0] == -signal.SIGKILL
        assert len(list(tmp_path.glob(f"{stage}.partial/resume/step-*"))) in (1, 2) and not (tmp_path / stage).exists()
    assert run_until(COMMAND, tmp_path)[0] == 0
    assert_same_run(tmp_path, folder)


@pytest.mark.slow
def test_with_staleness_a_killed_run_loses_no_group_and_trains_none_twice(unbroken, tmp_path):
    """Which groups make a round depends on their timing, so the weights differ from run to run."""
    stale = [*COMMAND[1:], "ppo.staleness=2", "ppo.dev_every=1", "--from", str(unbroken[0])]
    assert run_until(["ppo", *stale, *CHECKPOINTS], tmp_path / "killed", "ppo", 250)[0] == -signal.SIGKILL
    [saved] = sorted((tmp_path / "killed").glob("ppo.partial/resume/step-*"))[-1:]
    assert load(saved / "checkpoint.json")["state"]["live"]["groups"]
    trained = []
    for folder in (tmp_path / "killed", tmp_path / "unbroken"):
        main(["ppo", *stale, "--out", str(folder)])
        trained.append(sorted(episode.task for episode in read_episodes(folder / "ppo")))
        assert max(line.get("staleness", 0) for line in ppo_log(folder)) <= 2
    assert trained[0] == trained[1]


@pytest.mark.slow
def test_a_killed_exploration_keeps_every_finished_episode(unbroken, tmp_path):
    run_until(COMMAND, tmp_path, "explore", 25)
    journal = tmp_path / "explore.partial" / "resume" / "episodes-0.jsonl"
    finished = journal.read_text().split("\n")[1:]
    journal.write_text("\n".join([*finished, finished[0][:40]]))
    assert 3 < len(finished) < 24 and run_until(COMMAND, tmp_path)[0] == 0
    assert set(finished) < set((tmp_path / "explore" / "episodes.jsonl").read_text().splitlines())
    assert_same_run(tmp_path, unbroken[0], tolerance=1e-2)


@pytest.mark.parametrize(("stage", "number"), [("sft", signal.SIGTERM), ("ppo", signal.SIGINT)])
@pytest.mark.slow
def test_a_signal_saves_and_stops(unbroken, tmp_path, stage, number):
    assert run_until(COMMAND, tmp_path, stage, {"sft": 9, "ppo": 40}[stage], number)[0] == 130
    [saved] = tmp_path.glob(f"{stage}.partial/resume/step-*")
    assert load(saved / "checkpoint.json")["step"] > 0
    assert run_until([*COMMAND, "ppo.checkpoint_minutes=3"], tmp_path)[0] == 0
    assert_same_run(tmp_path, unbroken[0])


@pytest.mark.slow
def test_a_stopped_stage_keeps_its_checkpoint_after_a_change_unless_it_may_be_overwritten(tmp_path, capsys, refused):
    run_until([*COMMAND, *CHECKPOINTS], tmp_path, "sft", 40)
    checkpoints = sorted(tmp_path.glob("sft.partial/resume/step-*"))
    changed = [*COMMAND[1:], "--out", str(tmp_path), "sft.learning_rate=0.01"]
    for command in (["sft"], ["run"], ["run", "--dry-run"]):
        message = refused(*command, *changed)
        assert "sft.learning_rate" in message and "--overwrite" in message
        assert checkpoints and sorted(tmp_path.glob("sft.partial/resume/step-*")) == checkpoints
    main(["sft", *changed, "--overwrite"])
    assert "Continuing" not in capsys.readouterr().err and (tmp_path / "sft" / "stage.json").is_file()


def test_a_second_process_on_the_same_folder_is_refused(tmp_path, refused):
    with locked(tmp_path):
        assert "Another process is working in" in refused(*COMMAND, "--out", tmp_path)


@pytest.mark.parametrize("name", ["ppo/stage.json", "eval/metrics.json", "eval/episodes.jsonl", "merged/prompt.json"])
def test_a_newer_format_is_refused_by_name(unbroken, tmp_path, refused, name):
    run = shutil.copytree(unbroken[0], tmp_path / "run")
    text = (run / name).read_text()
    first, end = json.JSONDecoder().raw_decode(text)
    (run / name).write_text(json.dumps(first | {"version": 7}) + text[end:])
    if name.startswith("merged"):
        for stage in ("eval", "credit"):
            shutil.rmtree(run / stage)
    message = refused(*COMMAND, "--out", run)
    assert name in message and "format version 7, and this spa-rl reads 1" in message


def test_the_stored_run_and_shop_of_each_format_still_open(tmp_path, capsys):
    """Never remake an archive. A new format adds one, by `tests/stored/make.py`."""
    archives = sorted(Path(__file__).parent.with_name("stored").glob("*.tar.xz"))
    assert archives
    for archive in archives:
        with tarfile.open(archive) as stored:
            stored.extractall(tmp_path / archive.name, filter="data")
        run = tmp_path / archive.name
        tasks, before = WebShopTasks(Shop(run / "shop")), (run / "prm" / "stage.json").read_bytes()
        for expert in read_episodes(run / "experts"):
            env = tasks.open(expert.task)
            pages = [env.reset(), *(env.step(turn.reply).observation for turn in expert.turns)]
            assert pages[:-1] == [turn.observation for turn in expert.turns]
        first_lines = (run / "ppo.partial" / "log.jsonl").read_text().splitlines()[:2]
        main(["run", str(run / "recipe.toml"), "--out", str(run)])
        assert "Continuing from step" in capsys.readouterr().err
        assert (run / "prm" / "stage.json").read_bytes() == before and (run / "report.html").is_file()
        assert (run / "ppo" / "log.jsonl").read_text().splitlines()[:2] == first_lines


def test_a_rank_that_is_lost_during_a_checkpoint_is_not_called_a_full_disk(tmp_path):
    def write(folder):
        raise RuntimeError("[gloo/transport/tcp/pair.cc:534] Connection closed by peer [127.0.0.1]:4000")

    with pytest.raises(UserError, match="Another rank ended"):
        Checkpoints(tmp_path, 1).keep_last(1, write)
