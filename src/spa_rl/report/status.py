"""The state of a run, read from its folder: whether it is alive, its stage, its trend, and when it will end."""

import time
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from statistics import fmean
from typing import Any

from spa_rl.data.stage_records import COMPARISON_FILE, StageRecord, finished_stages, stage_folders
from spa_rl.runtime.errors import UserError
from spa_rl.runtime.files import read_json
from spa_rl.runtime.folders import is_locked, unfinished_folder
from spa_rl.runtime.heartbeat import Heartbeat, read_heartbeat
from spa_rl.runtime.log import Metrics, describe_round, read_stage_log
from spa_rl.runtime.progress import duration

_ROUNDS_IN_A_SPAN = 5
# Each stage after RL takes about as long as this earlier stage did, or else very little time.
_TAKES_AS_LONG_AS = {"merged": "sft_merged", "eval": "eval_baseline", "credit": "audit", "reference": ""}


def read_status(folder: Path) -> dict[str, Any]:
    """Return what `spa-rl status --json` prints. docs/watching.md describes the fields."""
    stages = stage_folders(folder)
    finished = finished_stages(stages)
    unfinished = {name: place for name, own in stages.items() if (place := unfinished_folder(own)).is_dir()}
    is_held = is_locked(folder)
    if not (finished or unfinished or is_held or (folder / "job.sbatch").is_file()):
        raise UserError(
            f"No run was found in {folder}. Name the --out of `spa-rl run`. "
            "If you have only just started the run, try again in a minute."
        )
    running = running_stage(stages)
    stage = running or max(unfinished, key=lambda name: unfinished[name].stat().st_mtime, default=None)
    heartbeat = read_heartbeat(unfinished[stage]) if stage in unfinished else None
    if running or is_held:
        state = "running"
    elif heartbeat:
        state = "killed"
    else:
        state = "finished" if not stage and (folder / COMPARISON_FILE).is_file() else "stopped"
    seconds_left = _seconds_left(heartbeat, finished) if heartbeat and running else None
    comparison = read_json(folder / COMPARISON_FILE) if state == "finished" else None
    return {
        "version": 1,
        "state": state,
        "alive": state == "running",
        "stage": stage,
        "finished_stages": list(finished),
        "heartbeat": heartbeat and heartbeat.model_dump(),
        "seconds_left": seconds_left,
        "trend": _trend(read_stage_log(stages.get("ppo"))),
        "result": comparison and _result(comparison),
    }


def _result(comparison: Mapping[str, Any]) -> dict[str, float]:
    scores = {"baseline": comparison["a"]["avg_reward"], "final": comparison["b"]["avg_reward"]}
    return scores | {key: comparison[key] for key in ("delta", "ci_low", "ci_high")}


def running_stage(stages: Mapping[str, Path]) -> str | None:
    for name, folder in stages.items():
        heartbeat = read_heartbeat(unfinished_folder(folder))
        if heartbeat and heartbeat.is_alive:
            return name
    return None


def _seconds_left(heartbeat: Heartbeat, finished: Mapping[str, StageRecord]) -> float | None:
    """Estimate the whole run's time, which is possible only once no training is still to begin."""
    later = heartbeat.later_stages
    if heartbeat.seconds_left is None or not set(later) <= _TAKES_AS_LONG_AS.keys():
        return None
    alike = [_TAKES_AS_LONG_AS[name] for name in later]
    return heartbeat.seconds_left + sum(finished[name].seconds for name in alike if name in finished)


def _trend(log: list[Metrics]) -> dict[str, Any] | None:
    if not log:
        return None
    # Offline rounds replay the baseline's episodes, so their reward says nothing about the policy.
    rewards = [line["outcome"] for line in log if line.get("source") == "live" and "outcome" in line]
    span = min(_ROUNDS_IN_A_SPAN, len(rewards) // 2)
    return {
        "latest_round": log[-1],
        "span": span,
        "first_reward": fmean(rewards[:span]) if span else None,
        "latest_reward": fmean(rewards[-span:]) if span else None,
        "dev_scores": {line["round"]: line["dev_score"] for line in log if "dev_score" in line},
        "guards": [name for line in log for name in line.get("guards", [])],
    }


def describe_status(status: Mapping[str, Any]) -> str:
    lines = [_describe_state(status), f"Finished stages: {', '.join(status['finished_stages']) or 'none'}."]
    heartbeat = status["heartbeat"]
    if status["alive"] and heartbeat:
        lines += [f"Later stages: {', '.join(heartbeat['later_stages']) or 'none'}.", _describe_time(status)]
    if trend := status["trend"]:
        lines += _describe_trend(trend)
    if result := status["result"]:
        points = {key: 100 * value for key, value in result.items()}
        lines.append(
            "In the final evaluation, the score went from {baseline:.1f} to {final:.1f}. "
            "The change is {delta:+.1f}, with a 95% interval of {ci_low:+.1f} to {ci_high:+.1f}.".format_map(points)
        )
    return "\n".join(lines)


def _describe_state(status: Mapping[str, Any]) -> str:
    in_stage = f" in the stage {status['stage']}" if status["stage"] else ""
    in_stage += " (RL)" if status["stage"] == "ppo" else ""
    heartbeat = status["heartbeat"]
    if status["state"] == "running" and not status["stage"]:
        return "The run is alive, and is between two stages. Ask again in a moment to see the time left."
    if status["state"] == "running":
        return f"The run is alive{in_stage}" + (f", on the machine {heartbeat['host']}." if heartbeat else ".")
    if status["state"] == "killed":
        silence = duration(time.time() - heartbeat["time"])
        return f"The run was killed{in_stage}. Its last sign of life was {silence} ago. The same command resumes it."
    if status["state"] == "finished":
        return "The run has finished. Its folder has report.html, with the details."
    return (
        f"The run has stopped{in_stage}. The output of its command says why, and the same command resumes it. "
        "If it is a Slurm job, it may be waiting in the queue."
    )


def _describe_time(status: Mapping[str, Any]) -> str:
    heartbeat = status["heartbeat"]
    text = f"{heartbeat['work']}: {heartbeat['done']} of {heartbeat['total'] or '?'}. " if heartbeat["work"] else ""
    if status["seconds_left"] is not None:
        end = datetime.fromtimestamp(time.time() + status["seconds_left"])
        return f"{text}The run should end in about {duration(status['seconds_left'])}, on {end:%Y-%m-%d at %H:%M}."
    if heartbeat["seconds_left"] is not None:
        more = duration(heartbeat["seconds_left"])
        return f"{text}That should take {more} more. The end of the whole run is estimated once RL has started."
    return f"{text}The time left is not known yet."


def _describe_trend(trend: Mapping[str, Any]) -> list[str]:
    lines = [f"RL has reached {describe_round(trend['latest_round'])}."] if trend["latest_round"]["round"] else []
    if span := trend["span"]:
        rounds = f"{span} rounds" if span > 1 else "round"
        first, latest = trend["first_reward"], trend["latest_reward"]
        lines.append(f"The mean reward was {first:.3f} in the first {rounds}, and {latest:.3f} in the latest {rounds}.")
    if scores := list(trend["dev_scores"].items()):
        best = max(reversed(scores), key=lambda entry: entry[1])
        shown = sorted({scores[0], best, *scores[-3:]})
        lines.append(f"Dev score, of 100: {', '.join(f'{100 * score:.1f} at round {at}' for at, score in shown)}.")
    if trend["guards"]:
        lines.append(f"Guards that went off: {', '.join(trend['guards'])}. The report explains them.")
    return lines
