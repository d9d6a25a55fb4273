"""LoRA SFT and a live GRPO round, ours and trl's. Each sets itself up, and returns the work that is to be timed."""

import random
import tempfile
from collections.abc import Callable
from dataclasses import replace

from datasets import Dataset
from transformers import PrinterCallback
from trl import GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer

from spa_rl.algorithms.shaping import with_step_rewards
from spa_rl.config.model import ModelConfig
from spa_rl.config.rl import PpoConfig, RewardConfig
from spa_rl.config.training import LoraConfig, SftConfig
from spa_rl.data.group import groups_by_task
from spa_rl.models.loading import lora_config, prepare_for_training
from spa_rl.models.policy import Policy
from spa_rl.trainers.rl.learner import Learner
from spa_rl.trainers.sft.packed import PackedTrainer
from speed import rollouts
from speed.workload import Workload

Job = Callable[[], object]
GROUP, SFT_BATCH = 4, 8
_QUIET = {"use_cpu": True, "bf16": False, "report_to": "none", "save_strategy": "no", "disable_tqdm": True}


def _training(kind, work: Workload, config, settings: dict, *inputs, **options) -> Job:
    trainer = kind(
        *inputs,
        model=work.model,
        args=config(tempfile.gettempdir(), **_QUIET | settings),
        processing_class=work.renderer.tokenizer,
        peft_config=lora_config(work.model, LoraConfig(), task_type="CAUSAL_LM"),
        **options,
    )
    trainer.remove_callback(PrinterCallback)
    return trainer.train


def our_sft(work: Workload, tokens: int = SftConfig().micro_batch_tokens) -> Job:
    settings = {"num_train_epochs": 1, "activation_checkpointing": False}
    return _training(PackedTrainer, work, SFTConfig, settings, work.episodes, SFT_BATCH, tokens)


def trl_sft(work: Workload) -> Job:
    """At its quickest on a CPU: one episode a pass, so no padding, and no activation checkpointing."""
    rows = [
        {
            "input_ids": episode.token_ids,
            "labels": [label for turn in episode.turns for label in [-100] * len(turn.context_ids) + turn.reply_ids],
        }
        for episode in work.episodes
    ]
    settings = {
        "per_device_train_batch_size": 1,
        "gradient_accumulation_steps": SFT_BATCH,
        "activation_checkpointing": False,
    }
    settings |= {"num_train_epochs": 1, "max_length": None, "dataset_kwargs": {"skip_prepare_dataset": True}}
    return _training(SFTTrainer, work, SFTConfig, settings, train_dataset=Dataset.from_list(rows))


def our_grpo(work: Workload) -> Job:
    size = len(work.episodes)
    settings = PpoConfig(advantage="grpo", divide_by_std=True, kl_weight=0, batch_size=size, episodes_per_round=size)
    prepare_for_training(work.model, ModelConfig())
    trainer = Learner(Policy(work.model, settings.lora), settings, 1, random.Random(0))

    def play_and_train() -> None:
        episodes = []
        for played in rollouts.ours(work):
            task, rollout = divmod(played.task, GROUP)
            credited = played.with_turn_values(progress=[turn.env_reward for turn in played.turns])
            episodes.append(
                with_step_rewards(credited.changed(task=task, rollout=rollout), RewardConfig(credit="outcome"))
            )
        trainer.train_round(groups_by_task(episodes), online=True)

    return play_and_train


def trl_grpo(work: Workload) -> Job:
    """One update with no KL term, as ours. Its passes are set as in `trl_sft`."""

    def rollout(prompts: list[str], trainer: GRPOTrainer) -> dict[str, list]:
        episodes = rollouts.batched_generate(replace(work, episodes=[work.episodes[GROUP * int(n)] for n in prompts]))
        masks = [
            [bit for t in one.turns for bit in [0] * len(t.context_ids) + [1] * len(t.reply_ids)] for one in episodes
        ]
        starts = [len(episode.turns[0].context_ids) for episode in episodes]
        return {
            "prompt_ids": [episode.token_ids[:start] for episode, start in zip(episodes, starts, strict=True)],
            "completion_ids": [episode.token_ids[start:] for episode, start in zip(episodes, starts, strict=True)],
            "env_mask": [mask[start:] for mask, start in zip(masks, starts, strict=True)],
            "logprobs": None,
        }

    def reward(completions: list[str], **_) -> list[float]:
        return [float(len(completion) % 2) for completion in completions]

    size = len(work.episodes)
    settings = {"num_generations": GROUP, "per_device_train_batch_size": 1, "gradient_accumulation_steps": size}
    settings |= {"max_steps": 1, "activation_checkpointing": False, "beta": 0.0}
    tasks = Dataset.from_dict({"prompt": [str(number) for number in range(size // GROUP)]})
    return _training(
        GRPOTrainer, work, GRPOConfig, settings, train_dataset=tasks, reward_funcs=reward, rollout_func=rollout
    )
