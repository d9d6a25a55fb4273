"""A credit method of your own. Run this file, or add `rewards.credit=credit.py:branching` to any run."""

from itertools import pairwise
from statistics import fmean

import spa_rl


def branching(episodes: list[spa_rl.Episode], context: spa_rl.CreditContext, branches: int = 4):
    """A turn's credit is how much it changed the expected outcome, which fresh rollouts from each turn measure."""
    starts = [(episode, turn) for episode in episodes for turn in range(1, len(episode.turns))]
    rollouts = iter(context.continue_from([start for start in starts for _ in range(branches)]))
    credits = []
    for episode in episodes:
        values = [fmean(next(rollouts).outcome or 0 for _ in range(branches)) for _ in episode.turns[1:]]
        credits.append([after - before for before, after in pairwise([0, *values, episode.outcome])])
    return credits


if __name__ == "__main__":
    settings = {"algorithm": "ppo", "rewards.credit": f"{__file__}:branching", "rewards.credit_options.branches": 1}
    comparison = spa_rl.train(spa_rl.load_recipe("smoke", settings), "runs/examples", overwrite=True)
    print(f"Score: {comparison['a']['avg_reward']:.3f} before, {comparison['b']['avg_reward']:.3f} after")
