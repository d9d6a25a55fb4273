"""Describing each guard that went off in training, from its round's line in the log."""

from collections.abc import Mapping, Sequence
from typing import Any

from spa_rl.config.recipe import GuardConfig

Line = Mapping[str, Any]


def describe_guards(log: Sequence[Line], settings: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Return each guard's name with a sentence about it. `settings` is the recipe's table of guards."""
    limits = GuardConfig().model_dump() | dict(settings)
    first = next((line for line in log if line.get("source") == "live"), {})
    described = []
    for line in log:
        stored = ", on stored episodes" if line.get("source") == "stored" else ""
        for name in line.get("guards", []):
            described.append((name, f"Round {line['round']}{stored}: {_evidence(name, line, first, limits)}"))
    return described


def _evidence(name: str, line: Line, first: Line, limits: Mapping[str, Any]) -> str:
    """A guard of behaviour judges windows of episodes, which the log lacks. The round's own figures stand for them."""
    match name:
        case "kl":
            return f"KL was {line['kl']:.3g} a token, over the limit of {limits['kl']:g} (guards.kl)."
        case "mismatch":
            gap = f"the sampler's and the trainer's log-probabilities differed by {line['mismatch']:.3g}"
            return f"{gap}, over the limit of {limits['mismatch']:g} (guards.mismatch)."
        case "no_gradient":
            return "no group had given a gradient for 3 rounds, which is the limit."
        case "reward_gamed":
            now = f"training reward was {100 * line['training_return']:.1f}, and the score {100 * line['outcome']:.1f}."
            return f"{now} The limit is a fall in score of 5 points and 3 standard errors, while training reward rises."
        case "turn_limit":
            now = f"{_out_of_turns(line):.0%} of episodes ran out of turns"
            return f"{now}, against {_out_of_turns(first):.0%} in the first live round. The limit is 25 points more."
        case "shortest":
            now = f"an episode had {_turns(line):.1f} turns on average, against {_turns(first):.1f} in the first live"
            return f"{now} round. The limit is a rise of 25 points in the share that end in the fewest turns seen."
    return "it went off."


def _out_of_turns(line: Line) -> float:
    return line["endings"].get("max_turns", 0) / line["sampled"]


def _turns(line: Line) -> float:
    return line["replies"] / line["sampled"]
