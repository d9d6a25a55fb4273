"""Exploration and live PPO through `spa-rl`, on two devices that DeepSpeed's ranks share with servers."""

import json

from helpers import ppo_log, summary

from spa_rl.cli import main
from spa_rl.data.episode import read_episodes, write_episodes

SETTINGS = """model.max_context=2048 rollout.max_turns=2 rollout.max_reply_tokens=5
sft.max_episodes=4 explore.temperature=1 ppo.temperature=0.8 ppo.stored_epochs=0 ppo.batch_size=8 ppo.zero_stage=2
ppo.learning_rate=0.003 rewards.match_outcome=false""".split()


def test_the_server_samples_each_new_version_of_the_policy(shop_folder, model_folder, sharing, tmp_path):
    servers = [f"{key}={json.dumps(value)}" for key, value in sharing.items()]
    inputs = [f"shop.path={shop_folder}", f"model.name={model_folder}", *servers]
    arguments = ["smoke", "--out", str(tmp_path), "model.precision=fp32", *SETTINGS, *inputs]
    for command in ("sft", "merge", "explore"):
        main([command, *arguments])
    episodes = read_episodes(tmp_path / "explore")
    assert len(episodes) == 16 and all(len(episode.logprobs) == episode.n_reply_tokens for episode in episodes)
    # The model never buys. These give the estimator, and so PPO, something to learn.
    for number, episode in enumerate(episodes):
        episodes[number] = episode.changed(outcome=number % 3 / 2)
    write_episodes(tmp_path / "explore", episodes)
    main(["prm", *arguments])
    main(["ppo", *arguments, "hardware.devices=2"])

    metrics = summary(tmp_path, "ppo")
    assert (metrics["engine"], metrics["ranks"], metrics["live_rounds"]) == ("DeepSpeed ZeRO-2", 2, 2)
    lines = map(json.loads, (tmp_path / "ppo" / "log.jsonl").read_text().splitlines())
    first, second = (line for line in lines if "source" in line)
    # The policy has left the reference, and the server has followed it.
    assert first["kl"] < 1e-6 and second["kl"] > 0.01
    assert first["mismatch"] < 1e-3 and second["mismatch"] < 1e-3
    assert len(list(tmp_path.glob("ppo/logs/model_worker*.log"))) == 2
    assert not (tmp_path / "ppo" / "adapters").exists()

    # With staleness, the episodes that are unfinished wait while the servers sleep.
    stale = ["ppo.staleness=1", "ppo.live_rounds=3", "vllm.episodes_per_server=3", "--overwrite"]
    main(["ppo", *arguments, "hardware.devices=2", *stale])
    assert [line["staleness"] for line in ppo_log(tmp_path)[1:]] in ([0, 1, 0], [0, 1, 1])
