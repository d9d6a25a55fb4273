"""A real `spa-rl shop serve` and its client, and shopping in a terminal."""

import gc
import io
import json
import resource
import socket
import tracemalloc
from contextlib import closing

import gymnasium
import httpx
import pytest
from gymnasium.utils.env_checker import check_env
from helpers import make_worker, play
from shop_sessions import play_rounds, serving, wander

import spa_rl.envs  # noqa: F401
from spa_rl.cli import main
from spa_rl.config.loading import load_recipe
from spa_rl.data.episode import read_episodes
from spa_rl.data.experts import read_experts
from spa_rl.envs.splits import Splits
from spa_rl.envs.webshop.pages import Style
from spa_rl.envs.webshop.site import visits
from spa_rl.envs.webshop.site.server import create_app
from spa_rl.envs.webshop.storefront import open_storefront
from spa_rl.envs.webshop.tasks import WebShopTasks
from spa_rl.envs.webshop.transcript import ExpertFile, Transcript
from spa_rl.pipeline.run import Run
from spa_rl.pipeline.stages.experts import select_experts
from spa_rl.runtime.errors import UserError

TOKEN = "a-secret-for-this-test"


@pytest.fixture(scope="module")
def url(shop_folder):
    with serving(shop_folder) as (address, _):
        yield address


@pytest.fixture
def client(url):
    with httpx.Client(base_url=url, trust_env=False) as opened:
        yield opened


def open_sessions(client):
    return client.get("/api/shop").json()["open_sessions"]


@pytest.mark.slow
def test_256_sessions_at_once_give_the_episodes_of_the_shop_in_process(url, tasks, client):
    before = open_sessions(client)
    [episodes] = play_rounds(url, n_sessions=256, n_rounds=1)
    assert episodes == {seed: wander(tasks.open(seed), seed) for seed in range(256)}
    assert sum(steps[-1].reward > 0 for steps in episodes.values()) > 50 and open_sessions(client) == before


@pytest.mark.slow
def test_a_run_on_a_served_shop_has_the_same_splits_and_rollouts(url, shop_folder, model, renderer, client, tmp_path):
    before = open_sessions(client)
    local, remote = (
        Run(load_recipe("smoke", [place, "shop.observation=text_rich"]), tmp_path)
        for place in (f"shop.path={shop_folder}", f"shop.url={url}")
    )
    assert (remote.source.identity, remote.source.splits) == (local.source.identity, local.source.splits)
    here, there = (play(make_worker(model, renderer, run.source.tasks)) for run in (local, remote))
    assert [episode.token_ids for episode in here] == [episode.token_ids for episode in there]
    assert open_sessions(client) == before


def test_a_teacher_demonstrates_the_same_on_a_served_shop(url, shop_folder, tmp_path):
    taught = []
    for place in (f"shop.path={shop_folder}", f"shop.url={url}"):
        run = Run(load_recipe("demo", [place, "teacher.rollouts=1"]), tmp_path)
        run.source.splits = Splits(test=[0], dev=[1], train=list(range(2, 12)), n_left_out=0)
        select_experts(run, tmp_path)
        taught.append(read_episodes(tmp_path))
    assert taught[0] == taught[1] and len(taught[0]) == 10


def test_the_client_is_a_gymnasium_environment(url):
    with closing(gymnasium.make("spa_rl/WebShop-v0", shop=url)) as env:
        check_env(env.unwrapped)


def test_a_server_that_has_gone_is_a_harness_error(shop_folder, model, renderer):
    with serving(shop_folder) as (address, _):
        tasks = WebShopTasks(open_storefront(address))
    [episode] = play(make_worker(model, renderer, tasks), [0])
    assert (episode.ending, episode.outcome) == ("harness_error", None)
    with pytest.raises(UserError, match="No shop answers"):
        open_storefront(address)


def test_the_api_serves_a_client_that_knows_only_its_observations(client, shop):
    goal, style = shop.goal(5), Style("text_rich")
    answer = client.post("/api/reset", json={"task": 5, "observation": "text_rich"}).json()
    assert answer["observation"] == style.show(shop.visit(5).page) and answer["has_search_bar"]
    labels = [goal.asin, *goal.options.values(), "buy now"]
    for action in [f"search[{shop.product(goal.asin).title}]", *(f"click[{label}]" for label in labels)]:
        answer = client.post("/api/step", json={"session": answer["session"], "action": action}).json()
    assert (answer["reward"], answer["done"], answer["score"]["options_matched"]) == (1, True, len(goal.options))


def test_a_shortfall_names_the_missing_option_here_and_on_a_served_shop(url, shop, tasks):
    goal = shop.goal(5)
    *others, last = goal.options
    labels = [goal.asin, *(goal.options[name] for name in others), "buy now"]
    actions = [f"search[{shop.product(goal.asin).title}]", *(f"click[{label}]" for label in labels)]
    expected = ["missing option", f"missing option: {last}"]
    for env in (tasks.open(5), WebShopTasks(open_storefront(url)).open(5)):
        assert [env.step(f"Action: {action}") for action in actions][-1].shortfalls == expected
    # A person's goal gives values alone, and not always the product's own.
    worded = goal.model_copy(update={"options": [goal.options[last], "unheard of"]})
    assert shop.score(worded, shop.product(goal.asin), []).shortfalls == expected


@pytest.mark.parametrize(
    ("route", "body", "status", "message"),
    [
        ("step", {"session": "unknown", "action": "search[a]"}, 404, "no such session"),
        ("close", {"session": "unknown"}, 404, "no such session"),
        ("step", {"action": "search[" + "a " * 1000 + "]"}, 413, "the limit is 2000"),
        ("step", {"action": "a" * 70_000}, 413, "at most 65536 bytes"),
        ("step", {"action": 3}, 400, "action: Input should be a valid string"),
        ("step", {"action": "search[\ud800]"}, 400, "Invalid JSON"),
        ("reset", {"task": 10**30}, 400, "There is no task"),
        ("reset", {}, 400, "task: Field required"),
        ("reset", {"task": 0, "shop": "another"}, 400, "not another"),
    ],
)
def test_a_bad_request_gets_a_clear_answer(client, route, body, status, message):
    if route == "step":
        body = {"session": client.post("/api/reset", json={"task": 0}).json()["session"]} | body
    response = client.post(f"/api/{route}", content=json.dumps(body), headers={"Content-Type": "application/json"})
    assert response.status_code == status and message in response.json()["error"]


def test_other_sites_cannot_reach_a_shop_through_a_browser(client):
    assert client.get("/api/shop", headers={"Host": "elsewhere.example"}).status_code == 403
    assert client.post("/visit", headers={"Sec-Fetch-Site": "cross-site"}).status_code == 403
    assert client.post("/api/reset", content='{"task": 0}').status_code == 400


def test_any_address_but_loopback_needs_a_token(shop_folder, refused, monkeypatch):
    monkeypatch.delenv("SPA_RL_SHOP_TOKEN", raising=False)
    assert "SPA_RL_SHOP_TOKEN" in refused("shop", "serve", shop_folder, "--host", "0.0.0.0")


def test_a_port_that_is_taken_is_named(shop_folder, refused):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        assert "Choose another" in refused("shop", "serve", shop_folder, "--port", holder.getsockname()[1])


def test_a_shop_with_a_token_admits_only_its_holders(shop_folder, monkeypatch):
    monkeypatch.setenv("SPA_RL_SHOP_TOKEN", TOKEN)
    with serving(shop_folder) as (address, _), httpx.Client(base_url=address, trust_env=False) as browser:
        assert open_storefront(address).visit(0).page.has_search_bar
        monkeypatch.setenv("SPA_RL_SHOP_TOKEN", TOKEN + "é")
        with pytest.raises(UserError, match="token is missing or wrong"):
            open_storefront(address)
        assert browser.post("/sign-in", data={"token": "guess"}).status_code == 401
        assert browser.post("/visit").headers["Location"] == "/sign-in"
        assert "Start shopping" in browser.post("/sign-in", data={"token": TOKEN}, follow_redirects=True).text


def test_idle_sessions_expire_and_make_room_for_new_ones(shop, monkeypatch):
    now = 0
    monkeypatch.setattr(visits.time, "monotonic", lambda: now)
    monkeypatch.setattr(visits, "MOST_VISITS", 2)
    api = create_app(shop, None, 60, None).test_client()
    used, idle, refusal = (api.post("/api/reset", json={"task": 0}) for _ in range(3))
    assert refusal.status_code == 503

    def step(opened):
        return api.post("/api/step", json={"session": opened.json["session"], "action": "search[a]"}).status_code

    now = 50
    assert step(used) == 200
    now = 100
    assert (step(used), step(idle), api.post("/api/reset", json={"task": 0}).status_code) == (200, 404, 200)


@pytest.mark.slow
def test_finished_and_closed_sessions_leave_nothing_on_the_server(shop):
    api = create_app(shop, None, 3600, None).test_client()

    def memory_after(n_episodes):
        for number in range(n_episodes):
            key = {"session": api.post("/api/reset", json={"task": number}).json["session"]}
            label = api.post("/api/step", json=key | {"action": "search[jacket]"}).json["clickables"][2]
            api.post("/api/step", json=key | {"action": f"click[{label}]"})
            route, body = ("step", {"action": "click[buy now]"}) if number % 2 else ("close", {})
            assert api.post(f"/api/{route}", json=key | body).status_code == 200
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        early, late = memory_after(200), memory_after(200)
    finally:
        tracemalloc.stop()
    assert late - early < 20_000


def test_a_purchase_in_the_terminal_is_scored_and_saved(shop, shop_folder, tasks, tmp_path, monkeypatch, capsys):
    goal, saved = shop.goal(7), tmp_path / "people.jsonl"
    typed = [shop.product(goal.asin).title, "no such label", f"click[{goal.asin}]", *goal.options.values(), "Buy Now"]
    for lines in (typed[:2], typed, typed):
        monkeypatch.setattr("sys.stdin", io.StringIO("\n".join(lines)))
        main(["shop", "play", str(shop_folder), "--task", "7", "--save", str(saved)])
    printed = capsys.readouterr().out
    assert "no such label" in printed and f"Options: {len(goal.options)} of {len(goal.options)}" in printed
    episodes = list(read_experts(saved, tasks.read_dialogue))
    assert [(episode.task, len(episode.turns)) for episode in episodes] == [(7, len(typed) - 1)] * 2


def test_episodes_are_not_added_to_a_json_array(shop_folder, refused):
    assert "not whole JSON Lines" in refused("shop", "play", shop_folder, "--save", shop_folder / "webshop_sft.json")


def test_a_write_that_stops_part_way_leaves_no_half_line(shop, tmp_path):
    people = ExpertFile(tmp_path / "people.jsonl")
    transcript = Transcript(shop.visit(0))
    transcript.play("search[hat]")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20, limits[1]))
    try:
        with pytest.raises(UserError, match="Cannot write"):
            people.add(transcript)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    people.add(transcript)
    assert json.loads((tmp_path / "people.jsonl").read_text())["id"] == 0
