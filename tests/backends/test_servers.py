"""Servers that start, fail and stop."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import closing, contextmanager
from pathlib import Path

import psutil
import pytest
from helpers import play, replies
from transformers import AutoConfig, AutoModelForCausalLM

from spa_rl.config.recipe import Recipe
from spa_rl.config.rollout import RolloutConfig
from spa_rl.rollout.engine import EngineSetup
from spa_rl.rollout.engines.vllm import Vllm
from spa_rl.rollout.worker import RolloutWorker, in_task_order, new_episodes
from spa_rl.runtime.errors import UserError


@pytest.fixture
def connect(model_folder, renderer, tasks, tmp_path):
    @contextmanager
    def open_worker(urls=(), gpus=(), model=model_folder, max_context=2048, more=(), **settings):
        values = {f"vllm.{key}": value for key, value in ({"urls": urls, "episodes_per_server": 3} | settings).items()}
        recipe = Recipe().changed(values | {"model.precision": "fp32", "model.max_context": max_context}, dict(more))
        with closing(Vllm(EngineSetup(recipe, model, tmp_path, gpus=gpus, follows_training=True))) as engine:
            worker = RolloutWorker(engine, renderer, tasks, RolloutConfig(max_turns=3, max_reply_tokens=4), 2048)
            yield worker, engine._servers

    return open_worker


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def is_running(pid):
    return psutil.pid_exists(pid) and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE


def eventually(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def test_episodes_are_spread_over_the_servers_and_each_stays_on_one(connect, serve):
    stand_ins = [serve(), serve()]
    with connect([server.url + "/v1" for server in stand_ins]) as (worker, _):
        episodes = play(worker, range(10))
    assert all(server.prompts for server in stand_ins)
    for episode in episodes:
        prompts = [episode.token_ids[: span.start] for span in episode.reply_spans]
        assert sorted(sum(prompt in server.prompts for prompt in prompts) for server in stand_ins) == [0, 3]


@pytest.mark.parametrize("n_servers", [1, 2], ids=["restarted", "replaced"])
def test_a_server_killed_mid_run_loses_no_episode_and_changes_none(
    connect, server_command, tmp_path, capsys, n_servers
):
    with connect(gpus=["3", "5"][:n_servers], command=server_command) as (worker, servers):
        healthy = play(worker, range(12))
        playing = worker.rollout(new_episodes(range(12), 1.0), 0)
        episodes = [next(playing)]
        os.killpg(servers[0].process.pid, signal.SIGKILL)
        episodes = in_task_order([*episodes, *playing])
        pids = [server.process.pid for server in servers]
    assert "Its episodes will go on" in capsys.readouterr().err
    assert replies(episodes) == replies(healthy)
    assert [(episode.ending, episode.error) for episode in episodes] == [("max_turns", None)] * 12
    assert not any(map(is_running, pids))
    assert len(list(tmp_path.glob("model_worker*.log"))) == n_servers


def test_our_own_server_opens_no_port_and_only_we_can_reach_its_socket(connect, server_command):
    with connect(gpus=["0"], command=server_command) as (worker, [server]):
        assert len(play(worker)) == 4
        process = psutil.Process(server.process.pid)
        assert not [one for one in process.net_connections("tcp") if one.status == psutil.CONN_LISTEN]
        folder = Path(process.cmdline()[-1]).parent
        assert folder.stat().st_mode & 0o777 == 0o700


def test_a_server_that_stays_down_stops_the_run_and_no_episode_takes_the_blame(connect, serve):
    stand_in, finished = serve(), []
    with connect([stand_in.url], patience_seconds=2) as (worker, _), pytest.raises(UserError, match="No reply came"):
        for episode in worker.rollout(new_episodes(range(12), 1.0), 0):
            finished.append(episode)
            stand_in.shutdown()
            stand_in.server_close()
    assert finished and all(len(episode.turns) == 3 for episode in finished)


def test_a_server_that_is_still_loading_is_waited_for(connect, serve):
    port = free_port()
    threading.Timer(1, serve, kwargs={"port": port}).start()
    with connect([f"http://127.0.0.1:{port}"]) as (worker, _):
        assert len(play(worker)) == 4


def test_a_server_that_cannot_start_shows_the_end_of_its_log(connect):
    command = [sys.executable, "-c", "import os; exit('out of memory on GPU ' + os.environ['CUDA_VISIBLE_DEVICES'])"]
    expected = r"(?s)ended with status 1.*model_worker\.log.*out of memory on GPU 7"
    with pytest.raises(UserError, match=expected), connect(gpus=["7"], command=command):
        pass


def test_a_server_of_another_model_or_a_shorter_context_is_refused(connect, serve, model_folder, tmp_path):
    url = serve(max_model_len=1024).url
    with (
        pytest.raises(UserError, match="but this stage needs"),
        connect([url], model=shutil.copytree(model_folder, tmp_path / "other")),
    ):
        pass
    with pytest.raises(UserError, match="--max-model-len 2048"), connect([url]):
        pass


def test_a_server_that_takes_no_adapters_says_how_to_start_it(connect, serve, tmp_path):
    with connect([serve(max_lora_rank=0).url]) as (worker, _), pytest.raises(UserError, match="--enable-lora"):
        worker.engine.use_adapter(tmp_path)
        play(worker)


def test_one_server_that_misreads_the_model_stops_the_stage_before_any_episode(connect, serve, model_folder):
    sound, misreading = serve(), serve()
    config = AutoConfig.from_pretrained(model_folder)
    config.rope_parameters["rope_theta"] /= 100
    misreading.model = AutoModelForCausalLM.from_pretrained(model_folder, config=config)
    with pytest.raises(UserError, match=f"{misreading.url} does not compute"), connect([sound.url, misreading.url]):
        pass
    with connect([misreading.url], tolerance=10):
        pass


def test_log_probabilities_from_before_the_temperature_are_found_out_and_left_to_the_trainer(connect, serve):
    raw, processed = serve().url, serve(processed=True).url
    for url, is_scored in ((raw, False), (processed, True)):
        with connect([url]) as (worker, _):
            assert bool(play(worker, [0], temperature=0.6)[0].logprobs) == is_scored
            assert play(worker, [0], temperature=1.0)[0].logprobs
    stale = {"ppo.staleness": 1, "ppo.temperature": 0.6}
    with pytest.raises(UserError, match=f"{raw} gives only"), connect([processed, raw], more=stale):
        pass


def test_somebody_elses_server_gets_its_own_weights_back(connect, serve, model_folder, tmp_path):
    trained = AutoModelForCausalLM.from_pretrained(model_folder)
    trained.lm_head.weight.data *= 2
    trained.save_pretrained(tmp_path / "trained")
    url = serve(max_lora_rank=0, dev_mode=True).url
    with connect([url]) as (worker, _):
        before = replies(play(worker))
        worker.engine.use_weights(tmp_path / "trained")
        assert replies(play(worker)) != before
    with connect([url]) as (worker, _):
        assert replies(play(worker)) == before
    with connect([serve().url]) as (worker, _), pytest.raises(UserError, match="VLLM_SERVER_DEV_MODE=1"):
        worker.engine.use_weights(tmp_path / "trained")
        play(worker)


def test_a_download_proxy_is_not_asked_for_the_server(connect, serve, monkeypatch):
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{free_port()}")
    with connect([serve().url], patience_seconds=2) as (worker, _):
        assert len(play(worker)) == 4


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda stop: stop.name)
def test_no_server_and_no_child_of_one_outlives_the_command(tmp_path, stop):
    pids = tmp_path / "pids"
    server = ["sh", "-c", f"sleep 600 & echo $$ $! > {pids}; wait"]
    program = (
        "from pathlib import Path; from spa_rl.config.recipe import Recipe\n"
        "from spa_rl.rollout.engine import EngineSetup\n"
        "from spa_rl.runtime.errors import run_command\n"
        "from spa_rl.rollout.engines.vllm.servers import open_servers\n"
        "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        f"recipe = Recipe().changed({json.dumps({'vllm.command': server})})\n"
        "run_command(open_servers(EngineSetup(recipe, Path(), Path(), gpus=['0'])).__enter__)"
    )
    with subprocess.Popen([sys.executable, "-c", program], cwd=tmp_path, stderr=subprocess.PIPE, text=True) as command:
        assert "waiting for vLLM" in command.stderr.readline()
        eventually(lambda: pids.exists() and pids.read_text().endswith("\n"))
        command.send_signal(stop)
        assert "Traceback" not in command.stderr.read()
    eventually(lambda: not any(is_running(int(pid)) for pid in pids.read_text().split()))
