"""Steps 6 and 14: merge an adapter. Its code is in src/spa_rl/manual."""

from spa_rl.manual import run_step

if __name__ == "__main__":
    run_step("merge")
