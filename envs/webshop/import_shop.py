"""Step 3: import the files in envs/webshop/data. Its code is in src/spa_rl/manual."""

from spa_rl.manual import run_step

if __name__ == "__main__":
    run_step("import_shop")
