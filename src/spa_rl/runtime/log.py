"""A trainer's metrics over time, as JSON Lines."""

import json
from pathlib import Path
from typing import Any

from spa_rl.runtime import world
from spa_rl.runtime.folders import unfinished_folder

# A stage's or a step's results, by name.
Metrics = dict[str, Any]
# What the RL trainer itself logs. The report and the guards read these.
NAMES_OF_A_ROUND = frozenset(
    """round live_episodes source staleness mean_staleness outcome training_return reply_tokens endings replies
    replies_without_action replies_cut_off gradient_share sampled trained_on guards dev_score dev_success loss
    policy_loss value_loss kl kl_weight entropy mismatch grad_norm learning_rate seconds seconds_sampling
    seconds_environment seconds_training seconds_waiting rollouts_waited_seconds tokens_per_second
    gpu_utilization teacher_kl groups_with_expert episodes_kept""".split()
)
LOG_FILE = "log.jsonl"
# In the folder of RL while it runs: the episodes of the round that ended last.
LATEST_ROUND = "latest_round"


def log_metrics(folder: Path, **metrics: Any) -> None:
    if world.IS_MAIN:
        with (folder / LOG_FILE).open("a", encoding="utf-8") as stream:
            stream.write(json.dumps(metrics) + "\n")


def read_log(folder: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in (folder / LOG_FILE).read_text(encoding="utf-8").splitlines()]


def read_stage_log(stage_folder: Path | None) -> list[Metrics]:
    return [json.loads(line) for line in read_stage_lines(stage_folder, LOG_FILE)]


def read_stage_lines(stage_folder: Path | None, name: str) -> list[bytes]:
    """Read the whole lines of a stage's file. A stage that is running comes before an older, finished one."""
    for folder in (unfinished_folder(stage_folder), stage_folder) if stage_folder else ():
        try:
            return (folder / name).read_bytes().split(b"\n")[:-1]
        except FileNotFoundError:
            continue
    return []


def describe_round(line: Metrics) -> str:
    """Put a round's main figures into words. KL is not computed for online rounds at a KL weight of 0."""
    names = {"outcome": "reward", "kl": "KL", "entropy": "entropy"}
    figures = [f"{name} {line[key]:.3f}" if key in line else f"{name} not measured" for key, name in names.items()]
    figures += [f"KL to the teacher {line['teacher_kl']:.3f}"] if "teacher_kl" in line else []
    offline = " (offline)" if line.get("source") == "stored" else ""
    return f"round {line['round']}{offline}: {', '.join(figures)}"


def apart_from_ours(metrics: Metrics, prefix: str) -> Metrics:
    """A user's metric that has the name of one of ours is logged as `prefix/name`."""
    return {f"{prefix}/{name}" if name in NAMES_OF_A_ROUND else name: value for name, value in metrics.items()}
