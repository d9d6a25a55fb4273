"""The speed benchmark reaches into the rollout loop, so a change there can break it."""

from speed import measuring, rollouts
from speed.workload import Workload, prepare


def test_our_rollouts_replay_the_recorded_lengths_and_compact_pages_save_tokens(shop_folder, tmp_path):
    prepare(shop_folder / "webshop_sft.json", "tiny", tmp_path)
    work = Workload.load(tmp_path, 2)
    assert [one.n_reply_tokens for one in rollouts.ours(work)] == [one.n_reply_tokens for one in work.episodes]
    tokens = measuring.tokens_in_each_mode(tmp_path)
    assert tokens["compact"] < tokens["text"]
