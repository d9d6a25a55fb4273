"""Step 9: join the explored episodes. Its code is in src/spa_rl/manual."""

from spa_rl.manual import run_step

if __name__ == "__main__":
    run_step("join_exploration")
