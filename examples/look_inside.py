# %% Train an agent, or find it trained. Each cell can go in a notebook.
from transformers import AutoTokenizer

import spa_rl

run = "runs/smoke"
spa_rl.train("smoke", run)

# %% Sample it on two dev tasks, and give each turn its credit as training would.
episodes = spa_rl.sample(run, tasks=2, temperature=0.6)
episodes = spa_rl.assign_credit(episodes, run)

# %% Rewards and credit, turn by turn.
for episode in episodes:
    print(f"Task {episode.task}: {episode.ending}, outcome {episode.outcome:.2f}")
    for turn in episode.turns:
        print(f"  credit {turn.credit:+.3f}  reward {turn.reward:+.3f}  {turn.reply[-40:]!r}")

# %% The tokens of one reply, exactly as they were sampled.
tokenizer = AutoTokenizer.from_pretrained(f"{run}/merged")
turn = episodes[0].turns[0]
for token, logprob in zip(turn.reply_ids, turn.logprobs, strict=True):
    print(f"{logprob:8.3f}  {tokenizer.decode(token)!r}")

# %% What the run stored: the episodes that it trained on, and its result.
advantages = [turn.advantage for turn in spa_rl.read_episodes(f"{run}/ppo")[-1].turns]
print("Advantages in the last training episode:", advantages)
print("Change in score:", spa_rl.compare(f"{run}/eval_baseline", f"{run}/eval")["delta"])
