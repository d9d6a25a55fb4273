"""Each advantage and loss, against a worked example and against trl."""

import copy
import random

import pytest
import torch
from datasets import Dataset
from helpers import make_worker, play
from torch.nn.utils.rnn import pad_sequence
from trl import GRPOConfig, GRPOTrainer

from spa_rl.algorithms import objectives, returns
from spa_rl.algorithms.advantage import with_advantages
from spa_rl.algorithms.loss import LossInputs
from spa_rl.config.rl import PpoConfig
from spa_rl.config.training import LoraConfig
from spa_rl.data.episode import Episode, Turn
from spa_rl.data.group import episodes_in, groups_by_task
from spa_rl.models.policy import Policy
from spa_rl.models.weights import trainable
from spa_rl.trainers.rl.learner import Learner


def advantages(name, tasks, rewards, states=None, **settings):
    episodes = [
        Episode(
            task=ord(task),
            turns=[Turn(observation=state, reply="", reward=reward) for state, reward in zip(seen, own, strict=True)],
        )
        for task, own, seen in zip(tasks, rewards, states or [[""] * len(own) for own in rewards], strict=True)
    ]
    part = PpoConfig(advantage=name, **settings).part("advantage")
    numbered = [episode.changed(rollout=number) for number, episode in enumerate(episodes)]
    judged = episodes_in(with_advantages(part, part.build(), groups_by_task(numbered)))
    return [[turn.advantage for turn in one.turns] for one in sorted(judged, key=lambda one: one.rollout)]


def losses_of(name, log_ratios, gains, lengths, clip, clip_high):
    inputs = LossInputs(log_ratios, torch.zeros(len(log_ratios)), None, torch.tensor(gains), lengths, [sum(lengths)])
    return PpoConfig(loss=name, clip=clip, clip_high=clip_high).part("loss").build()(inputs)[0]


def approx_rows(*rows):
    return [pytest.approx(row) for row in rows]


def test_gae_equals_a_worked_example_with_a_zero_reward():
    # The deltas are 0.2 + 0.9 * 0.4 - 0.5 = 0.06, then 0 + 0.9 * 0.7 - 0.4 = 0.23, then 1 - 0.7 = 0.3.
    found = returns.generalized_advantages([0.2, 0.0, 1.0], [0.5, 0.4, 0.7], gamma=0.9, lam=0.5)
    assert found == pytest.approx([0.06 + 0.45 * 0.365, 0.23 + 0.45 * 0.3, 0.3])


@pytest.mark.parametrize(("divide", "size"), [(False, 0.25), (True, 1)])
def test_grpo_equals_a_worked_example(divide, size):
    # Task a returns 1 and 0.5. Task b's returns differ only by rounding, and c has no peer.
    rewards = [[0.25, 0.75], [0.1, 0.2], [0.5], [0.3], [1.0]]
    assert advantages("grpo", "ababc", rewards, divide_by_std=divide) == [[size, size], [0, 0], [-size], [0], [0]]


def test_gigpo_equals_a_worked_example():
    rewards = [[0, 0, 1], [0, 0.4], [0, 0.1], [0, 1]]
    states = [["start", "item", "sized"], ["start", "item"], ["start", "other"], ["start", "item"]]
    # Task a's mean return is 0.5. At gamma 0.5, "start" is followed by 0.25, 0.2 and 0.05, and "item" by 0.5 and 0.4.
    start = [value - 0.5 / 3 for value in (0.25, 0.2, 0.05)]
    assert advantages("gigpo", "aaab", rewards, states, gigpo_gamma=0.5, gigpo_weight=2) == approx_rows(
        [0.5 + 2 * start[0], 0.5 + 2 * 0.05, 0.5],
        [-0.1 + 2 * start[1], -0.1 - 2 * 0.05],
        [-0.4 + 2 * start[2], -0.4],
        [0, 0],
    )


@pytest.mark.parametrize(("divide", "size"), [(False, 0.5), (True, 1)])
def test_gigpo_adds_nothing_to_grpo_on_a_task_of_one_turn(divide, size):
    # Task b has one longer episode, so its first turns are compared too.
    rewards, states = [[1], [0], [1], [0, 0]], [["asked"], ["asked"], ["asked"], ["asked", "again"]]
    found = advantages("gigpo", "aabb", rewards, states, gigpo_gamma=0.5, divide_by_std=divide)
    assert found == [[size], [-size], [2 * size], [-2 * size, -size]]


def test_choosing_an_option_changes_the_state_though_not_the_page(tasks, shop):
    env, goal = tasks.open(0), shop.goal(0)
    env.step(f"Action: search[{shop.product(goal.asin).title}]")
    page, before = env.step(f"Action: click[{goal.asin}]").observation, env.state
    env.step("Action: click[nothing]")
    assert env.state == before
    assert env.step(f"Action: click[{goal.options['color']}]").observation == page
    assert env.state != before


def test_the_token_loss_clips_each_side_at_its_own_bound():
    log_ratios = torch.tensor([1.5, 0.5, 1.5, 0.5]).log()
    losses = losses_of("token", log_ratios, [2.0, -2.0], [2, 2], 0.2, 0.28)
    assert losses.tolist() == pytest.approx([-2.56, -1, 3, 1.6])


def test_gspo_clips_the_geometric_mean_of_a_turns_ratios():
    # The turns' ratios are 2, 1 and 0.5.
    log_ratios = torch.tensor([1, 4, 4, 0.25, 0.5]).log()
    losses = losses_of("gspo", log_ratios, [1.0, 3.0, -1.0], [2, 2, 1], 0.1, 0.3)
    assert losses.tolist() == pytest.approx([-1.3, -3, 0.9])


def test_the_kl_and_value_losses_equal_worked_examples():
    kl = objectives.kl_to_reference(torch.tensor([0.25, 0.5]).log(), torch.tensor([0.5, 0.25]).log())
    assert kl.tolist() == pytest.approx([0.306853, 0.193147], abs=1e-6)
    assert objectives.value_loss(torch.tensor(3.0), torch.tensor(1.0)) == 2
    assert [objectives.adapted_kl_weight(0.3, kl, 0.1) for kl in (0.2, 0.1, 0.05)] == pytest.approx([0.45, 0.3, 0.2])


@pytest.mark.parametrize("loss", ["token", "gspo"])
def test_extreme_log_ratios_give_finite_gradients(loss):
    logprobs = torch.tensor([200.0, -200.0, 200.0, -200.0], requires_grad=True)
    losses = losses_of(loss, logprobs, [1.0, 1, -1, -1], [1] * 4, 0.2, 0.2)
    (losses + objectives.kl_to_reference(logprobs, torch.zeros(4))).sum().backward()
    assert logprobs.grad.isfinite().all()


def trl_inputs(experiences):
    def padded(rows, side="right"):
        return pad_sequence([torch.as_tensor(row) for row in rows], batch_first=True, padding_side=side)

    prompts = [experience.episode.turns[0].context_ids for experience in experiences]
    replies = [experience.episode.turns[0].reply_ids for experience in experiences]
    return {
        "prompt_ids": padded(prompts, "left"),
        "prompt_mask": padded([[1] * len(row) for row in prompts], "left"),
        "completion_ids": padded(replies),
        "completion_mask": padded([[1] * len(row) for row in replies]),
        "advantages": torch.cat([experience.advantages for experience in experiences]),
        "old_per_token_logps": padded(experience.old_logprobs for experience in experiences),
        "ref_per_token_logps": padded(experience.reference_logprobs for experience in experiences),
    }


@pytest.mark.parametrize(
    ("loss", "clips", "theirs"),
    [
        ("token", (0.2, 0.28), {"loss_type": "bnpo"}),
        ("episode", (0.2, 0.28), {"loss_type": "grpo"}),
        ("gspo", (0.03, 0.04), {"loss_type": "grpo", "importance_sampling_level": "sequence"}),
    ],
)
def test_the_loss_and_its_gradient_equal_trls(model, renderer, tasks, tmp_path, loss, clips, theirs):
    policy = Policy(model, LoraConfig(rank=4))
    episodes = play(make_worker(policy.language_model, renderer, tasks, max_turns=1), [0] * 4 + [1] * 4)
    for number, episode in enumerate(episodes):
        reply_ids = episode.turns[0].reply_ids[: 2 + number % 5]
        episodes[number] = episode.with_turn_values(reward=[number % 3 / 2], reply_ids=[reply_ids], logprobs=[[]])
    settings = PpoConfig(advantage="grpo", loss=loss, clip=clips[0], clip_high=clips[1], kl_weight=0.1)
    trainer = Learner(policy, settings, 10, random.Random(0))
    experiences = trainer.make_experience(groups_by_task(episodes), online=True)
    for weight in trainable(policy):
        weight.data += 0.02 * torch.randn_like(weight)

    options = {"epsilon": clips[0], "epsilon_high": clips[1], "beta": 0.1, "use_bias_correction_kl": False}
    plain = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": []}
    peer = GRPOTrainer(
        copy.deepcopy(policy.adapted),
        reward_funcs=lambda **_: [],
        args=GRPOConfig(tmp_path, **options, **theirs, **plain),
        train_dataset=Dataset.from_dict({"prompt": [""]}),
        processing_class=copy.deepcopy(renderer.tokenizer),
    )
    expected = peer.compute_loss(peer.model.eval(), trl_inputs(experiences))
    metrics = trainer.compute_loss(experiences, experiences)
    assert 0 < metrics["clipped_share"] < 1
    torch.testing.assert_close(metrics["loss"], expected, atol=1e-5, rtol=0)
    gradients = torch.autograd.grad(metrics["loss"], trainable(policy.adapted))
    torch.testing.assert_close(gradients, torch.autograd.grad(expected, trainable(peer.model)), atol=1e-4, rtol=0)


def test_the_dual_clip_bounds_only_the_loss_of_a_negative_advantage():
    log_ratios = torch.tensor([2.0, 5.0, 5.0]).log().requires_grad_()
    inputs = LossInputs(log_ratios, torch.zeros(3), None, torch.tensor([-2.0, -2.0, 2.0]), [1, 1, 1], [3])
    losses = PpoConfig(loss_options={"dual_clip": 3}).part("loss").build()(inputs)[0]
    assert losses.tolist() == pytest.approx([4.0, 6.0, -2.4])
    assert torch.autograd.grad(losses.sum(), log_ratios)[0].tolist() == pytest.approx([4.0, 0.0, 0.0])
