"""Credit, advantages, losses, engines and model families of a user's own."""

import random
import re
import shutil
import textwrap
from pathlib import Path

import pytest
from families import save_tiny_model
from helpers import make_worker, paying, play, ppo_log, replies, summary, with_turn

import spa_rl
from spa_rl import UserError, load_recipe
from spa_rl.cli import main
from spa_rl.config.loading import with_checked_parts
from spa_rl.config.model import ModelConfig
from spa_rl.config.rl import PpoConfig
from spa_rl.config.training import LoraConfig
from spa_rl.credit import methods
from spa_rl.data.group import episodes_in, groups_by_task
from spa_rl.models.family import takes_fast_path
from spa_rl.models.loading import load_language_model
from spa_rl.models.policy import Policy
from spa_rl.optim.checkpoints import Checkpoints
from spa_rl.rollout.worker import branches_of
from spa_rl.trainers.rl.learner import Learner

GUIDE = (Path(__file__).parents[2] / "docs" / "your-own-method.md").read_text(encoding="utf-8")


@pytest.fixture
def mine(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda source: Path("mine.py").write_text(textwrap.dedent(source).lstrip())


@pytest.fixture
def learn(model, renderer, tasks):
    policy = Policy(model, LoraConfig(rank=4))
    episodes = play(make_worker(policy.language_model, renderer, tasks), [0, 0, 0, 1, 1])
    episodes[0].turns.pop()
    groups = groups_by_task(paying(episode, number) for number, episode in enumerate(episodes))

    def one_round(**settings):
        settings = PpoConfig(**{"advantage": "grpo", "learning_rate": 1e-12} | settings)
        update = Learner(policy, settings, 10, random.Random(0)).train_round(groups, online=True)
        return update.metrics, episodes_in(update.groups)

    return one_round


def test_options_are_typed_by_the_signature_and_mean_the_same_by_any_route(mine):
    mine("def a(group, divide_by_std, scale=1.0, cap: int | None = None, name='x', gamma=0.5): ...")
    typed = load_recipe(
        "smoke", ["ppo.advantage=mine.py:a", "ppo.advantage_options.scale=2", "ppo.advantage_options.cap=3"]
    )
    assert typed == load_recipe(
        "smoke", {"ppo": {"advantage": "mine.py:a", "advantage_options": {"scale": 2, "cap": 3}}}
    )
    # Only a parameter with no default is taken from the section: its own gamma stays.
    assert typed.ppo.part("advantage").options() == {"divide_by_std": False, "scale": 2.0, "cap": 3}
    Path("again.toml").write_text(typed.as_toml())
    assert load_recipe("again.toml") == typed


@pytest.mark.parametrize(
    ("source", "overrides", "message"),
    [
        ("def a(group, scale=1.0): ...", ["ppo.advantage_options.scale=big"], "ppo.advantage_options.scale: Input"),
        ("def a(group, scale=1.0): ...", ["ppo.advantage_options.scal=2"], "has no option scal.*it takes: scale"),
        ("def a(group, gamma): ...", ["ppo.advantage_options.gamma=1"], "Set ppo.gamma"),
        ("x = 1\ndef a(group, scale): ...", [], r"mine.py, line 2\) takes scale"),
        ("def a(): ...", [], r"mine.py, line 1\) must take 1 argument"),
        ("x = 1\ndef a(group:", [], "SyntaxError.*mine.py, line 2"),
        ("import json\njson.loads('{')", [], "JSONDecodeError.*mine.py, line 2"),
        ("def b(group): ...", [], "no function or class named a"),
        ("import spa_rl\nspa_rl.load_recipe('smoke', 'ppo.advantage=mine.py:a')", [], "__main__"),
        (
            "",
            ["ppo.advantage=rloo"],
            "Give one of: distill, gae, gigpo, graphgpo, grpo, pair, rft. Name your own",
        ),
        ("", ["ppo.advantage=no.such:a"], "There is no module no.such"),
        ("def a(group): ...", ["ppo.group_size=1"], "group_size of 2 or more"),
    ],
)
def test_a_part_that_cannot_serve_is_refused_with_the_recipe(mine, source, overrides, message):
    mine(source)
    with pytest.raises(UserError, match=message):
        load_recipe("smoke", ["ppo.advantage=mine.py:a", *overrides])


@pytest.mark.parametrize(
    ("key", "body", "message"),
    [
        ("advantage", "return statistics.fmean([])", "StatisticsError.*mine.py, line 3"),
        ("advantage", "pass", r"mine.py, line 2\) returned None"),
        ("advantage", "return [0.0]", "returned 1 entries for"),
        ("advantage", "return [[0.0]] * len(given)", "Give a finite number for each"),
        ("advantage", "return [float('nan')] * len(given)", "Give a finite number for each"),
        ("loss", "return given.logprobs @ given.turn_advantages", "RuntimeError.*mine.py, line 3"),
        ("loss", "return given.logprobs.mean()", r"line 2\) returned a tensor of shape \[\].*take no mean"),
        ("loss", "return given.old_logprobs", "no gradient"),
        ("loss", "return given.logprobs, ['a']", "Give a dict"),
    ],
)
def test_a_mistake_in_training_names_the_users_file_and_line(mine, learn, key, body, message):
    mine(f"import statistics\ndef part(given):\n    {body}\n")
    with pytest.raises(UserError, match=message):
        learn(**{key: "mine.py:part"})


def test_the_guides_rloo_equals_a_worked_example(mine, learn):
    mine(re.search(r"# mine.py\n(.*?)```", GUIDE, re.DOTALL)[1])
    _, episodes = learn(advantage="mine.py:rloo")
    # The returns are 0, 3 and 6 on one task, and 9 and 12 on the other.
    assert [{turn.advantage for turn in one.turns} for one in episodes] == [{-4.5}, {0}, {4.5}, {-3}, {3}]


def test_an_advantage_with_value_targets_gets_a_critic_and_the_whole_round(mine, learn):
    mine("""
        import numpy
        class Baseline:
            needs_groups = False
            def __call__(self, episodes):
                return [numpy.array([len(episodes) - turn.value for turn in one.turns]) for one in episodes]
            def value_targets(self, episodes):
                return [2.0] * len(episodes)
    """)
    metrics, episodes = learn(advantage="mine.py:Baseline")
    assert metrics["value_loss"] == pytest.approx(2) and episodes[0].turns[0].advantage == 5


@pytest.mark.parametrize("micro_batch_tokens", [1, 9999])
def test_a_loss_over_episodes_counts_each_alike_however_they_are_split(mine, learn, micro_batch_tokens):
    mine("""
        def part(inputs):
            gap = (inputs.logprobs - inputs.reference_logprobs).abs()
            return inputs.episode_means(inputs.advantages.abs() + 0 * inputs.logprobs), {"gap": gap, "one": 1}
        part.averages, part.needs_reference = "episodes", True
    """)
    metrics, _ = learn(loss="mine.py:part", kl_weight=0, micro_batch_tokens=micro_batch_tokens)
    assert metrics["policy_loss"] == pytest.approx((3 + 0 + 3 + 1.5 + 1.5) / 5)
    assert (metrics["gap"], metrics["one"]) == pytest.approx((0, 1), abs=1e-4)


def test_a_branch_repeats_the_turns_before_it_and_samples_the_rest(model, renderer, tasks):
    worker = make_worker(model, renderer, tasks)
    first, second = play(worker, [3, 1])
    starts = [(first, 2), (second, 0), (first, 2), (second, 3)]
    branches = sorted(worker.rollout(branches_of(starts, 1.0), seed=5), key=lambda branch: branch.rollout)
    assert [branch.task for branch in branches] == [1, 3, 1, 3]
    assert replies(branches)[0][:2] == replies(branches)[2][:2] == replies([first])[0][:2]
    assert len({str(one.turns[2].reply_ids) for one in (first, branches[0], branches[2])}) == 3
    assert branches[3].token_ids == second.token_ids != branches[1].token_ids
    edited = with_turn(first, 1, observation="Another page")
    with pytest.raises(UserError, match="different results for the same replies"):
        list(worker.rollout(branches_of([(edited, 2)], 1.0), seed=5))


LEARNING_CREDIT = """
    import json
    class Counting:
        def fit(self, episodes, context):
            (context.folder / "n.json").write_text(json.dumps(len(episodes)))
            return {"held": len(context.held_out)}
        def setup(self, context):
            self.n = json.loads((context.folder / "n.json").read_text())
        def __call__(self, episodes, context):
            return [[self.n] * len(one.turns) for one in episodes]
        def update(self, episodes, context):
            self.n += 1
            def gap(reference):
                scored = context.logprobs(episodes, reference)
                pairs = (zip(one.logprobs, sum(turns, []), strict=True) for one, turns in zip(episodes, scored))
                return max(abs(a - b) for pair in pairs for a, b in pair)
            context.continue_from([(episodes[0], 1)] * 3)
            return {"n": self.n, "policy_gap": gap(False), "reference_gap": gap(True)}
        def save(self, folder):
            (folder / "n.json").write_text(json.dumps(self.n))
        def load(self, folder):
            self.n = json.loads((folder / "n.json").read_text())
"""


@pytest.mark.slow
def test_a_credit_method_is_fitted_audited_updated_and_resumed_and_its_file_is_an_input(
    mine, copied_run, monkeypatch, refused
):
    mine(LEARNING_CREDIT)
    command = [
        "run",
        "smoke",
        "--out",
        str(copied_run),
        "rewards.credit=mine.py:Counting",
        "ppo.checkpoint_minutes=1e-9",
    ]
    after = Checkpoints.after

    def stop_after_the_first_online_round(checkpoints, step, write, **options):
        after(checkpoints, step, write, **options)
        if step == 3:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(Checkpoints, "after", stop_after_the_first_online_round)
        main([*command, "--overwrite"])
    main([*command, "--overwrite"])
    assert summary(copied_run, "prm") == {"training_episodes": 12, "validation_episodes": 4, "held": 4}
    assert {turn.credit for one in spa_rl.read_episodes(copied_run / "rewards") for turn in one.turns} == {12}
    online = [line for line in ppo_log(copied_run) if line.get("source") == "live"]
    assert [(line["n"], line["branch_episodes"]) for line in online] == [(13, 3), (14, 3)]
    assert all(line["policy_gap"] < 1e-3 < line["reference_gap"] for line in online)
    assert summary(copied_run, "audit")["episodes"] == 4
    mine(LEARNING_CREDIT.replace("+= 1", "+= 2"))
    assert "the code of rewards.credit" in refused(*command)


def test_a_new_built_in_method_is_one_new_file(smoke_run, tmp_path, monkeypatch):
    (tmp_path / "first_turn.py").write_text(
        "def first_turn(episodes, context):\n    return [[7] + [0] * (len(one.turns) - 1) for one in episodes]"
    )
    monkeypatch.setattr(methods, "__path__", [*methods.__path__, str(tmp_path)])
    with_checked_parts(load_recipe("smoke", "rewards.credit=first_turn"))
    episodes = spa_rl.read_episodes(smoke_run[0] / "eval")
    credited = spa_rl.assign_credit(episodes, smoke_run[0], "rewards.credit=first_turn")
    assert {one.turns[0].credit for one in credited} == {7} and episodes[0].turns[0].credit == 0


def test_an_engine_of_ones_own_samples_an_evaluation_and_is_closed(mine, smoke_run, tmp_path):
    mine("""
        import pathlib, torch, transformers
        class Greedy:
            capacity = 2
            def __init__(self, setup, note="no"):
                self.model = transformers.AutoModelForCausalLM.from_pretrained(setup.model)
                self.done, self.note = {}, note
            def submit(self, request):
                prompt = torch.tensor([request.prompt_ids])
                stops = list(request.stop_ids)
                ids = self.model.generate(prompt, max_new_tokens=request.max_tokens, eos_token_id=stops)
                self.done[request.key] = ids[0, prompt.shape[1] :].tolist(), []
            def collect(self):
                done, self.done = self.done, {}
                return done
            def release(self, key): ...
            def close(self):
                pathlib.Path(self.note).touch()
    """)
    recipe = load_recipe(
        "smoke", ["rollout.engine=mine.py:Greedy", "rollout.engine_options.note=closed", "eval.tasks=2"]
    )
    spa_rl.evaluate(smoke_run[0], recipe, out=tmp_path / "theirs")
    assert replies(spa_rl.read_episodes(tmp_path / "theirs")) == replies(
        spa_rl.read_episodes(smoke_run[0] / "eval")[:2]
    )
    assert Path("closed").exists()
    with pytest.raises(UserError, match="needs use_adapter"):
        spa_rl.train(recipe, tmp_path / "run")
    with pytest.raises(UserError, match="needs use_weights"):
        spa_rl.train(recipe.changed({"ppo.full_weights": True}), tmp_path / "run")


def test_a_familys_claim_to_the_fast_path_is_checked(mine, model, tmp_path):
    mine("def always(config): return True")
    model.save_pretrained(tmp_path / "qwen3")
    save_tiny_model("granite", tmp_path / "granite")
    settings = ModelConfig(family="mine.py:always", max_context=64)
    assert takes_fast_path(load_language_model(tmp_path / "qwen3", settings))
    assert not takes_fast_path(load_language_model(tmp_path / "qwen3", ModelConfig(family="plain")))
    with pytest.raises(UserError, match="whose log-probabilities are off by"):
        load_language_model(tmp_path / "granite", settings)


@pytest.mark.slow
def test_a_study_compares_a_users_part_with_ours_and_redoes_only_it_after_an_edit(mine, shopper, capsys):
    mine(re.search(r"# mine.py\n(.*?)```", GUIDE, re.DOTALL)[1])
    design = re.search(r"# rloo.toml\n(.*?)```", GUIDE, re.DOTALL)[1]
    Path("rloo.toml").write_text(design.replace("careless-shoppers", shopper.recipe).replace("[0, 1]", "[0]"))
    shutil.copytree(shopper.folder, "runs/rloo/shared")
    main(["study", "rloo.toml", "ppo.live_rounds=1"])
    assert "| rloo |" in capsys.readouterr().out
    ours, theirs = (next(Path("runs/rloo/variants", name).iterdir()) for name in ("grpo", "rloo"))
    assert ppo_log(ours)[1]["outcome"] == ppo_log(theirs)[1]["outcome"]
    assert ppo_log(ours)[1]["policy_loss"] != ppo_log(theirs)[1]["policy_loss"]
    mine(Path("mine.py").read_text() + "# Edited.\n")
    main(["study", "rloo.toml", "ppo.live_rounds=1"])
    assert [len(list(run.parent.iterdir())) for run in (ours, theirs)] == [1, 2]
