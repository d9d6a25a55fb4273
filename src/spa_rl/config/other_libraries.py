"""The settings of verl 0.9 and of TRL 1.20's `GRPOConfig`, each with the key that does the same job here."""

from typing import NamedTuple

_ACTOR = "actor_rollout_ref.actor."
_MODEL = "actor_rollout_ref.model."
_ROLLOUT = "actor_rollout_ref.rollout."


class Counterpart(NamedTuple):
    ours: str
    verl: str = ""
    trl: str = ""
    difference: str = ""


COUNTERPARTS = [
    Counterpart("algorithm", "algorithm.adv_estimator", "loss_type", "It also sets the clip and the KL weight."),
    Counterpart("model.name", _MODEL + "path", "model_name_or_path"),
    Counterpart("model.gradient_checkpointing", _MODEL + "enable_gradient_checkpointing", "gradient_checkpointing"),
    Counterpart("model.max_context", "data.max_prompt_length", "vllm_max_model_length", "It counts the whole episode."),
    Counterpart("tasks.train", "data.train_files"),
    Counterpart("tasks.test", "data.val_files", "", "Checks during training use held-out training tasks."),
    Counterpart("tasks.prompt_column", "data.prompt_key"),
    Counterpart("tasks.rewards", "reward.custom_reward_function.path", "reward_funcs", "Write `*=file.py:name`."),
    Counterpart("rollout.engine", _ROLLOUT + "name", "use_vllm", "Write `vllm` or `local`."),
    Counterpart("rollout.max_reply_tokens", "data.max_response_length", "max_completion_length", "It limits one turn."),
    Counterpart("rollout.max_turns", _ROLLOUT + "multi_turn.max_assistant_turns", "max_tool_calling_iterations"),
    Counterpart("ppo.live_rounds", "trainer.total_training_steps", "max_steps", "It counts rounds of sampling."),
    Counterpart(
        "ppo.episodes_per_round",
        "data.train_batch_size",
        "generation_batch_size",
        "It counts episodes, and verl counts prompts.",
    ),
    Counterpart("ppo.group_size", _ROLLOUT + "n", "num_generations"),
    Counterpart(
        "ppo.batch_size",
        _ACTOR + "ppo_mini_batch_size",
        "gradient_accumulation_steps",
        "It counts the episodes of one update, over all ranks.",
    ),
    Counterpart(
        "ppo.micro_batch_tokens",
        _ACTOR + "ppo_max_token_len_per_gpu",
        "per_device_train_batch_size",
        "It counts tokens, and does not change the update.",
    ),
    Counterpart("ppo.passes", _ACTOR + "ppo_epochs", "num_iterations"),
    Counterpart("ppo.temperature", _ROLLOUT + "temperature", "temperature"),
    Counterpart("ppo.learning_rate", _ACTOR + "optim.lr", "learning_rate", "A LoRA needs a higher rate."),
    Counterpart("ppo.schedule", _ACTOR + "optim.lr_scheduler_type", "lr_scheduler_type"),
    Counterpart("ppo.warmup_steps", _ACTOR + "optim.lr_warmup_steps", "warmup_steps"),
    Counterpart("ppo.weight_decay", _ACTOR + "optim.weight_decay", "weight_decay"),
    Counterpart("ppo.max_grad_norm", _ACTOR + "optim.clip_grad", "max_grad_norm"),
    Counterpart("ppo.kl_weight", _ACTOR + "kl_loss_coef", "beta"),
    Counterpart("ppo.clip", _ACTOR + "clip_ratio_low", "epsilon"),
    Counterpart("ppo.clip_high", _ACTOR + "clip_ratio_high", "epsilon_high"),
    Counterpart("ppo.entropy_weight", _ACTOR + "entropy_coeff", "entropy_coef"),
    Counterpart("ppo.loss", _ACTOR + "loss_agg_mode", "importance_sampling_level", "Write token, episode or gspo."),
    Counterpart("ppo.divide_by_std", "algorithm.norm_adv_by_std_in_grpo", "scale_rewards"),
    Counterpart("ppo.dynamic_sampling", "algorithm.filter_groups.enable"),
    Counterpart("ppo.gamma", "algorithm.gamma", "", "It applies to each turn, and not to each token."),
    Counterpart("ppo.gae_lambda", "algorithm.lam", "", "It applies to each turn, and not to each token."),
    Counterpart("ppo.lora.rank", _MODEL + "lora_rank", "lora_r", "For no LoRA, set `ppo.full_weights=true`."),
    Counterpart("ppo.lora.alpha", _MODEL + "lora_alpha", "lora_alpha"),
    Counterpart("ppo.dev_every", "trainer.test_freq", "eval_steps"),
    Counterpart("ppo.checkpoint_minutes", "trainer.save_freq", "save_steps", "It counts minutes."),
    Counterpart("eval.rollouts", _ROLLOUT + "val_kwargs.n", "num_generations_eval"),
    Counterpart("hardware.devices", "trainer.n_gpus_per_node"),
    Counterpart("hardware.nodes", "trainer.nnodes"),
    Counterpart("vllm.gpu_share", _ROLLOUT + "gpu_memory_utilization", "vllm_gpu_memory_utilization"),
    Counterpart("vllm.tensor_parallel", _ROLLOUT + "tensor_model_parallel_size", "vllm_tensor_parallel_size"),
    Counterpart("trackers", "trainer.logger", "report_to"),
]


def counterpart_of(key: str) -> Counterpart | None:
    """Find a key that is typed as verl or TRL has it, perhaps with one of our sections in front: `ppo.beta`."""
    typed = key.lstrip("+")
    for counterpart in COUNTERPARTS:
        names = {counterpart.verl, counterpart.trl} - {""}
        section = counterpart.ours.partition(".")[0]
        endings = {name.rpartition(".")[2] for name in names}
        if typed in names or typed.removeprefix(f"{section}.") in endings:
            return counterpart
    return None
