"""A real OpenEnv server on loopback, and an environment that is registered with the real Gymnasium."""

import socket
import threading
import time
from contextlib import ExitStack, closing

import gymnasium
import pytest
import uvicorn
from openenv.core.env_server.http_server import create_fastapi_app
from openenv.core.env_server.interfaces import Environment
from openenv.core.env_server.types import Action, Observation, State

from spa_rl.config.rollout import RolloutConfig
from spa_rl.config.tasks import TaskConfig
from spa_rl.envs.custom import CustomTasks
from spa_rl.rollout.engines.local.engine import LocalEngine
from spa_rl.rollout.worker import RolloutWorker, new_episodes
from spa_rl.runtime.errors import UserError


class Said(Action):
    message: str


class Guess(Action):
    number: int


class Hint(Observation):
    text: str


class Counting(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def reset(self, seed=None, **_):
        self.secret, self.n_steps = seed, 0
        return Hint(text=f"Say {seed}.")

    def step(self, action, **_):
        self.n_steps += 1
        said = getattr(action, "message", None) or str(getattr(action, "number", ""))
        if said == "crash":
            raise RuntimeError("It broke.")
        is_right = said == str(self.secret)
        return Hint(text=f"Step {self.n_steps}.", done=is_right, reward=1.0 if is_right else None)

    @property
    def state(self):
        return State()


@pytest.fixture
def serve():
    with ExitStack() as stack:

        def start(action, sessions=8):
            listening = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
            app = create_fastapi_app(Counting, action, Hint, max_concurrent_envs=sessions)
            server = uvicorn.Server(uvicorn.Config(app, log_level="critical"))
            thread = threading.Thread(target=server.run, args=([listening],), daemon=True)
            thread.start()
            stack.callback(thread.join, 30)
            stack.callback(setattr, server, "should_exit", True)
            while thread.is_alive() and not server.started:
                time.sleep(0.01)
            url = f"http://127.0.0.1:{listening.getsockname()[1]}"
            return CustomTasks(TaskConfig(environment="openenv", environment_options={"url": url}))

        yield start


def test_each_episode_has_its_own_session_and_a_servers_fault_is_the_harnesss(serve):
    tasks = serve(Said)
    with closing(tasks.open(3)) as one, closing(tasks.open(4)) as other:
        assert (one.reset(), other.reset(), tasks.rules) == ("Say 3.", "Say 4.", "")
        wrong, right = one.step("4"), one.step("<think>Hm.</think> 3")
        assert (wrong.reward, wrong.done, right.observation, right.reward, right.done) == (0, False, "Step 2.", 1, True)
        with pytest.raises(OSError, match="It broke"):
            other.step("crash")


def test_an_action_with_a_schema_is_json_and_a_wrong_one_is_an_invalid_turn(serve):
    tasks = serve(Guess)
    with closing(tasks.open(3)) as env:
        env.reset()
        assert not any(env.step(reply).grounding.valid for reply in ("3", '{"number": "many"}', "{number}"))
        assert '"number"' in tasks.rules and env.step('I say {"number": 3}.').reward == 1


def test_a_model_plays_many_sessions_and_a_full_server_is_named(serve, model, renderer):
    def play(tasks):
        worker = RolloutWorker(
            LocalEngine(model, 3), renderer, tasks, RolloutConfig(max_turns=2, max_reply_tokens=2), 512
        )
        return list(worker.rollout(new_episodes(range(6), 1.0), 0))

    assert [episode.last_observation for episode in play(serve(Said))] == ["Step 2."] * 6
    tasks = serve(Said, sessions=1)
    with closing(tasks.open(0)) as first, closing(tasks.open(1)) as second:
        first.reset()
        with pytest.raises(UserError, match=r"is full.*rollout\.batch_size"):
            second.reset()


class Echo(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Text(20)

    def __init__(self, word):
        self.word = word

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.wanted = f"{self.word}{self.np_random.integers(1000)}"
        return self.wanted, {}

    def step(self, action):
        return "Again", float(action == self.wanted), action == self.wanted, False, {}


def test_a_gymnasium_environment_is_seeded_by_the_task_and_ends_when_truncated():
    gymnasium.register("Echo-v0", Echo, max_episode_steps=2)
    options = {"id": "Echo-v0", "n_tasks": 50, "arguments": {"word": "hello"}}
    tasks = CustomTasks(TaskConfig(environment="gymnasium", environment_options=options))
    assert len(tasks) == 50 and tasks.check(3) > 0
    env = tasks.open(7)
    assert env.step(env.reset()).reward == 1 and tasks.open(8).reset() != env.reset()
    assert [env.step("no").done for _ in range(2)] == [False, True]
    with pytest.raises(UserError, match="not text"):
        CustomTasks(TaskConfig(environment="gymnasium", environment_options={"id": "CartPole-v1"}))
