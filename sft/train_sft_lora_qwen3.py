"""Step 5: LoRA SFT. Its code is in src/spa_rl/manual."""

from spa_rl.manual import run_step

if __name__ == "__main__":
    run_step("train_sft")
