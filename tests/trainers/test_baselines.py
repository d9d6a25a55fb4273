"""RFT, DPO, ETO and distillation, and the parts of the public interface that they use."""

import copy
import itertools
import math
import random
import shutil

import pytest
import torch
from datasets import Dataset
from helpers import make_worker, paying, play, ppo_log, summary, untrained_model
from peft import get_peft_model_state_dict
from transformers import Qwen3Config, Qwen3ForCausalLM
from trl import DPOConfig, DPOTrainer

import spa_rl
from spa_rl.algorithms.advantages.distill import teacher_kl
from spa_rl.cli import main
from spa_rl.config.recipe import Recipe
from spa_rl.credit.policies import reply_logprobs
from spa_rl.data.episode import Episode, Turn
from spa_rl.data.group import Group, episodes_in, groups_by_task
from spa_rl.models.policy import Policy
from spa_rl.runtime import ranks
from spa_rl.trainers.rl.learner import Learner
from spa_rl.trainers.rl.teacher import check_teacher, open_teacher


def learner_of(model, settings, moved=False):
    recipe = Recipe().changed({"ppo.stored_epochs": 1} | settings)
    policy = Policy(model, recipe.ppo.lora)
    for name, weight in policy.named_parameters() if moved else ():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=0.05)
    return Learner(policy, recipe.ppo, 10, random.Random(0)), policy, recipe


def one_turn(prompt, reply, outcome=0.0, **fields):
    turn = Turn(observation="", reply="", context_ids=prompt, reply_ids=reply, reward=outcome)
    return Episode(task=0, turns=[turn], outcome=outcome, **fields)


def gradients(model):
    return {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}


def test_dpos_loss_and_gradient_are_trls(model, renderer, tmp_path):
    learner, policy, _ = learner_of(model, {"algorithm": "dpo", "ppo.loss_options.beta": 0.3}, moved=True)
    theirs = copy.deepcopy(policy.adapted)
    rows = {"prompt": ["buy a mug ", "a tent "], "chosen": ["click it", "search for a tent"], "rejected": ["no", "go"]}
    settings = DPOConfig(tmp_path, beta=0.3, use_cpu=True, bf16=False, report_to="none", gradient_checkpointing=False)
    reference = untrained_model(renderer)
    trainer = DPOTrainer(
        theirs, reference, settings, train_dataset=Dataset.from_dict(rows), processing_class=renderer.tokenizer
    )
    pairs = list(trainer.train_dataset)
    expected = trainer.compute_loss(theirs, trainer.data_collator(pairs))
    expected.backward()

    # The sampling temperature and the middle episode must change nothing.
    groups = [
        Group(number, number, [
            one_turn(pair["prompt_ids"], pair["rejected_ids"], 0.1, temperature=0.6),
            one_turn(pair["prompt_ids"], [5, 6], 0.5, temperature=0.6),
            one_turn(pair["prompt_ids"], pair["chosen_ids"], 0.9, temperature=0.6),
        ])
        for number, pair in enumerate(pairs)
    ]  # fmt: skip
    batch = learner.make_experience(groups, online=True)
    loss = sum(learner.compute_loss(batch, own)["loss"] for own in (batch[:2], batch[2:]))
    loss.backward()
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5) and abs(loss.item() - math.log(2)) > 0.01
    torch.testing.assert_close(gradients(policy.adapted), gradients(theirs), rtol=1e-3, atol=1e-5)


def test_rft_is_sft_on_the_episodes_that_succeeded(model):
    learner, policy, _ = learner_of(model, {"algorithm": "rft"})
    episodes = [one_turn([1, 2], [3, 4, 5], 1.0), one_turn([1, 2], [6], 0.9), one_turn([1, 2], [7], 1.0)]
    batch = learner.make_experience([Group(0, 0, episodes)], online=True)
    rows = torch.tensor([[1, 2, 3, 4, 5], [1, 2, 7, 0, 0]])
    labels = torch.tensor([[-100, -100, 3, 4, 5], [-100, -100, 7, -100, -100]])
    assert learner.compute_loss(batch, batch)["loss"].item() == pytest.approx(model(rows, labels=labels).loss.item())
    before = copy.deepcopy(get_peft_model_state_dict(policy.adapted))
    assert learner.train_round([Group(0, 0, [episodes[1]] * 2)], online=True).trained == []
    torch.testing.assert_close(before, get_peft_model_state_dict(policy.adapted))


def three_token_model(seed):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 2}
    return Qwen3ForCausalLM(Qwen3Config(vocab_size=3, num_hidden_layers=1, head_dim=8, initializer_range=0.5, **sizes))


def teaching(teacher):
    return torch.no_grad()(lambda episodes: reply_logprobs(teacher, episodes, 4096, ranks.map_gather))


def test_distillations_estimate_and_gradient_are_those_of_the_exact_reverse_kl():
    student, teacher = three_token_model(0), three_token_model(1)
    learner, policy, _ = learner_of(student, {"algorithm": "distill", "ppo.live_rounds": 1}, moved=True)
    learner.teacher = teaching(teacher)
    replies = list(map(list, itertools.product(range(3), repeat=2)))
    rows = torch.tensor([[0, *reply] for reply in replies])
    ours, theirs = (model(rows).logits[:, :2].log_softmax(-1) for model in (student, teacher))
    chances = ours.gather(-1, rows[:, 1:, None]).sum((1, 2)).exp().detach()
    exact = (chances * (ours.exp() * (ours - theirs.detach())).sum(-1).mean(-1)).sum()
    exact.backward()
    expected = gradients(student)
    policy.zero_grad()

    # Every reply with its own chance is the mean over endless samples.
    episodes = [one_turn([0], reply, temperature=1.0) for reply in replies]
    batch = learner.make_experience(groups_by_task(episodes), online=True)
    estimate = sum(chance * teacher_kl([one.episode]) for chance, one in zip(chances, batch, strict=True))
    sum(
        chance * learner.compute_loss([one], [one])["loss"] for chance, one in zip(chances, batch, strict=True)
    ).backward()
    assert exact.item() > 0.1 and estimate.item() == pytest.approx(exact.item(), rel=1e-4)
    torch.testing.assert_close(gradients(student), expected, rtol=1e-3, atol=1e-5)


@pytest.fixture
def sampled(model, renderer, tasks):
    episodes = play(make_worker(model, renderer, tasks, history_turns=1), [0, 0, 1, 1], temperature=0.7)
    return groups_by_task(paying(episode, episode.rollout) for episode in episodes)


def test_a_teacher_that_is_the_student_teaches_nothing(sampled, model, renderer, tmp_path):
    model.save_pretrained(tmp_path)
    renderer.save(tmp_path)
    settings = {"algorithm": "distill", "ppo.live_rounds": 1, "teacher.model": str(tmp_path)}
    learner, policy, recipe = learner_of(model, settings)
    learner.teacher = open_teacher(recipe, renderer, policy, learner.optimizer)
    update = learner.train_round(sampled, online=True)
    advantages = [value for one in update.trained for turn in one.turns for value in turn.token_advantages]
    assert len(advantages) > 40 and max(map(abs, advantages)) < 1e-5 and abs(update.metrics["teacher_kl"]) < 1e-6


def test_self_distillation_scores_the_same_tokens_after_a_hint_and_adds_to_grpo(sampled, model, renderer):
    settings = {"algorithm": "grpo", "ppo.live_rounds": 1, "teacher.model": "self", "ppo.distill_weight": 0.5}
    learner, policy, recipe = learner_of(model, settings | {"rollout.history_turns": 1})
    learner.teacher = open_teacher(recipe, renderer, policy, learner.optimizer)
    with pytest.raises(spa_rl.UserError, match="task 0 gave none"):
        learner.make_experience(sampled, online=True)
    hinted = groups_by_task(episode.changed(hint="Buy it.") for episode in episodes_in(sampled))
    turn = learner.make_experience(hinted, online=True)[0].episode.turns[0]
    row = torch.tensor([renderer.context_ids([], f"{turn.observation}\n\nHint: Buy it.") + turn.reply_ids])
    logprobs = (model(row).logits[0, :-1] / 0.7).log_softmax(-1).gather(-1, row[0, 1:, None])[-len(turn.reply_ids) :, 0]
    expected = -1 + 0.5 * (logprobs - torch.tensor(turn.logprobs))
    assert turn.token_advantages == pytest.approx(expected.tolist(), abs=1e-4)


def test_a_teacher_with_another_vocabulary_is_refused(renderer, tmp_path):
    renderer.save(tmp_path)
    (tmp_path / "config.json").write_text("{}")
    student = copy.deepcopy(renderer.tokenizer)
    student.add_tokens(["<new>"])
    with pytest.raises(spa_rl.UserError, match=r"a different vocabulary.*SFT on its episodes"):
        check_teacher(Recipe().changed({"teacher.model": str(tmp_path)}), student)


OWN = """
def advantage(group):
    return [None if one.rollout == 0 and one.task == 0 else [[float(t) for t in turn.reply_ids] for turn in one.turns]
            for one in group]
def loss(inputs):
    assert (inputs.advantages == inputs.token_ids).all() and len({one.task for one in inputs.episodes}) == 1
    return -inputs.logprobs, {"size": inputs.group_sizes[0] - 1 - inputs.episodes[0].task}
loss.needs_groups = True
"""


def test_a_users_parts_get_token_advantages_token_ids_and_whole_groups(sampled, model, tmp_path):
    (tmp_path / "mine.py").write_text(OWN)
    parts = {"ppo.advantage": f"{tmp_path}/mine.py:advantage", "ppo.loss": f"{tmp_path}/mine.py:loss"}
    learner, *_ = learner_of(model, parts | {"ppo.micro_batch_tokens": 1, "ppo.batch_size": 2})
    update = learner.train_round(sampled, online=True)
    assert len(update.trained) == 3 and update.metrics["size"] == 0 and learner.optimizer.steps == 2


def test_eto_pairs_the_replayed_expert_with_explored_and_live_episodes(shopper):
    folder = shopper.train("algorithm=eto", "rewards.credit=outcome", "ppo.stored_epochs=0", "ppo.group_size=1")
    lines = ppo_log(folder)[1:]
    assert all(line["groups_with_expert"] == 16 and 0 < line["trained_on"] <= 32 for line in lines)
    assert lines[0]["trained_on"] % 2 == 0 and "preference_accuracy" in lines[0]
    assert [one.rollout >= 0 for one in spa_rl.read_episodes(folder / "ppo")] == [True] * 16


def test_a_run_that_stops_after_sft_compares_it_with_the_model_before(shopper, tmp_path):
    main(["run", shopper.recipe, "algorithm=sft", "--from", str(shopper.folder), "--out", str(tmp_path / "run")])
    assert {path.name for path in (tmp_path / "run").iterdir() if path.is_dir()} == {"eval_baseline", "merged", "eval"}
    assert summary(tmp_path / "run", "eval")["avg_reward"] == summary(shopper.folder, "eval_baseline")["avg_reward"]
    assert "base" in (tmp_path / "run" / "eval_baseline" / "metrics.json").read_text()
    assert (tmp_path / "run" / "comparison.json").is_file() and (tmp_path / "run" / "report.html").is_file()


def test_the_model_before_sft_is_evaluated_under_the_prompt_of_sft_and_not_the_one_that_it_saved(shopper, tmp_path):
    settings = [f"model.name={shopper.folder / 'sft_merged'}", "prompt.system=Shop well.", "sft.max_episodes=4"]
    main(["run", shopper.recipe, "algorithm=sft", *settings, "eval.tasks=2", "--out", str(tmp_path)])
    before, after = (spa_rl.read_episodes(tmp_path / stage)[0].turns[0] for stage in ("eval_baseline", "eval"))
    assert before.context_ids == after.context_ids


STUDY = """
seeds = [1]
settings = { ppo.live_rounds = 1 }
[variants.sft]
settings.algorithm = "sft"
candidates = [{ sft.learning_rate = 1e-4 }, { sft.learning_rate = 1e-3 }]
[variants.rft]
settings = { algorithm = "rft", ppo.advantage_options.keep = "best", ppo.live_rounds = 0, sft.max_episodes = 8 }
[variants.dpo]
settings.algorithm = "dpo"
[variants.distill]
settings.algorithm = "distill"
teacher = "dpo"
"""


@pytest.mark.slow
def test_a_study_holds_them_all_and_variants_with_their_own_sft(shopper, tmp_path, capsys):
    (tmp_path / "study.toml").write_text(f"recipe = '{shopper.recipe}'\n{STUDY}")
    shutil.copytree(shopper.folder, tmp_path / "out" / "shared")
    command = ["study", str(tmp_path / "study.toml"), "--out", str(tmp_path / "out")]
    main(command)
    table = capsys.readouterr().out
    assert all(f"| {name} |" in table for name in ("sft", "rft", "dpo", "distill"))
    [rft] = tmp_path.glob("out/variants/rft/*")
    [distill] = tmp_path.glob("out/variants/distill/*")
    assert summary(rft, "sft")["episodes"] == 8 and (rft / "explore").is_dir() and not (distill / "sft").exists()
    assert ppo_log(distill)[1]["teacher_kl"] != 0
    main(command)
    assert capsys.readouterr().out == table
