"""A loss of your own: CISPO. Run this file, or add `ppo.loss=loss.py:cispo` to any run."""

import spa_rl


def cispo(inputs: spa_rl.LossInputs, cap: float = 2.0):
    """It clips the importance weight and not the update, so every token keeps its gradient."""
    ratios = (inputs.logprobs - inputs.old_logprobs).exp().detach()
    losses = -ratios.clamp(max=cap) * inputs.advantages * inputs.logprobs
    return losses, {"capped_share": ratios > cap}


if __name__ == "__main__":
    settings = {"ppo.loss": f"{__file__}:cispo", "ppo.loss_options.cap": 1.28}
    comparison = spa_rl.train(spa_rl.load_recipe("smoke", settings), "runs/examples", overwrite=True)
    print(f"Score: {comparison['a']['avg_reward']:.3f} before, {comparison['b']['avg_reward']:.3f} after")
