"""A trainer's metrics over time, as JSON Lines."""

import json
from pathlib import Path
from typing import Any

from spa_rl.runtime import world

# A stage's or a step's results, by name.
Metrics = dict[str, Any]
# What the RL trainer itself logs. The report and the guards read these.
NAMES_OF_A_ROUND = frozenset(
    """round live_episodes source staleness mean_staleness outcome training_return reply_tokens endings replies
    replies_without_action replies_cut_off gradient_share sampled trained_on guards dev_score dev_success loss
    policy_loss value_loss kl kl_weight entropy mismatch grad_norm learning_rate seconds seconds_sampling
    seconds_environment seconds_training seconds_waiting rollouts_waited_seconds tokens_per_second
    gpu_utilization teacher_kl groups_with_expert""".split()
)
LOG_FILE = "log.jsonl"


def log_metrics(folder: Path, **metrics: Any) -> None:
    if world.IS_MAIN:
        with (folder / LOG_FILE).open("a", encoding="utf-8") as stream:
            stream.write(json.dumps(metrics) + "\n")


def read_log(folder: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in (folder / LOG_FILE).read_text(encoding="utf-8").splitlines()]


def apart_from_ours(metrics: Metrics, prefix: str) -> Metrics:
    """A user's metric that has the name of one of ours is logged as `prefix/name`."""
    return {f"{prefix}/{name}" if name in NAMES_OF_A_ROUND else name: value for name, value in metrics.items()}
