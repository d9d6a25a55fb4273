"""Step 4: toy files in the manual's formats. Its code is in src/spa_rl/manual."""

from spa_rl.manual import run_step

if __name__ == "__main__":
    run_step("make_demo_data")
