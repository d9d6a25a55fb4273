"""An advantage of your own: RLOO. Run this file, or add `ppo.advantage=advantage.py:rloo` to any run."""

import spa_rl


def rloo(group: list[spa_rl.Episode]) -> list[float]:
    """Each episode's return, less the mean return of the other episodes of its task."""
    returns = [sum(episode.step_rewards) for episode in group]
    return [own - (sum(returns) - own) / (len(group) - 1) for own in returns]


if __name__ == "__main__":
    settings = {"algorithm": "grpo", "ppo.advantage": f"{__file__}:rloo", "ppo.group_size": 4}
    # The examples share a folder, so only the stages that differ are run again.
    comparison = spa_rl.train(spa_rl.load_recipe("smoke", settings), "runs/examples", overwrite=True)
    print(f"Score: {comparison['a']['avg_reward']:.3f} before, {comparison['b']['avg_reward']:.3f} after")
