"""Step 12: step rewards for PPO. Its code is in src/spa_rl/manual."""

from spa_rl.manual import run_step

if __name__ == "__main__":
    run_step("make_training_file")
