"""One contender's run."""

import os
import re
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from spa_rl.data.chat_template import Prompt
from spa_rl.data.episode import read_episodes
from spa_rl.data.renderer import Renderer
from spa_rl.envs.webshop.tasks import compact_turns
from speed import rollouts, training
from speed.workload import Workload

os.environ["TRL_EXPERIMENTAL_SILENCE"] = "1"


def _playing(play: Callable) -> Callable[[Workload], training.Job]:
    def job(work: Workload) -> None:
        assert [one.n_reply_tokens for one in play(work)] == [one.n_reply_tokens for one in work.episodes]

    return lambda work: partial(job, work)


CONTESTS = {
    "rollouts": {
        "ours": _playing(rollouts.ours),
        "generate, one at a time": _playing(rollouts.one_at_a_time),
        "generate, batched": _playing(rollouts.batched_generate),
        "continuous batching": _playing(rollouts.continuous_batching),
    },
    "SFT": {"ours": training.our_sft, "trl": training.trl_sft},
    "GRPO round": {"ours": training.our_grpo, "trl": training.trl_grpo},
}


def measure(folder: Path, contest: str, name: str, n_episodes: int) -> dict[str, float]:
    """The peak is the growth of resident memory from before the model was loaded."""
    before = _resident("VmRSS")
    work = Workload.load(folder, n_episodes, training.GROUP if contest == "GRPO round" else 1)
    metrics = {"episodes": n_episodes, "tokens": sum(one.n_tokens for one in work.episodes)}
    metrics["sft_flops"], job = work.useful_flops(), CONTESTS[contest][name](work)
    started = time.perf_counter()
    job()
    return metrics | {"seconds": time.perf_counter() - started, "peak_mb": _resident("VmHWM") - before}


def tokens_in_each_mode(folder: Path) -> dict[str, int]:
    renderer, episodes = Renderer.load(folder, Prompt.saved_in(folder)), read_episodes(folder)
    whole = sum(renderer.tokenize(episode).n_tokens for episode in episodes)
    episodes = [episode.changed(turns=compact_turns(episode.turns)) for episode in episodes]
    return {"text": whole, "compact": sum(renderer.tokenize(episode).n_tokens for episode in episodes)}


def _resident(key: str) -> float:
    return int(re.search(rf"{key}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6
