"""What several nodes cost and buy. The nodes are processes on this machine, which talk over loopback.

1. RL with one rollout node and with two, on an environment that only waits.
2. The bytes of an episode in the queue, and the CPU time that node 0 spends to receive it.
"""

import multiprocessing
import os
import random
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROUNDS = 12
EPISODES_PER_ROUND = 32
STEP_SECONDS = 1.0
GROUP = 8
# Turns, and the tokens of each turn's observation and reply.
SHAPES = {"WebShop, 8 turns": (8, 450, 60), "Repair, 40 turns": (40, 600, 200)}


class Waiting:
    n_tasks = 10_000
    waits = True

    def __init__(self, task):
        self.task = task

    def reset(self):
        return f"Task {self.task}."

    def step(self, reply):
        time.sleep(STEP_SECONDS)
        return "Done.", len(reply) % 2, True


def episodes_a_second(folder, rollout_nodes):
    from spa_rl.runtime.log import read_log

    with socket.create_server(("127.0.0.1", 0)) as free:
        place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1]), "OMP_NUM_THREADS": "1"}
    settings = f"""algorithm=grpo model.max_context=256 rollout.max_reply_tokens=2 rollout.batch_size=8
    tasks.test_tasks=1 tasks.dev_tasks=1 eval.tasks=1 ppo.dev_tasks=1 ppo.dev_every=1000 ppo.kl_weight=0
    ppo.group_size=4 ppo.batch_size=32 ppo.episodes_per_round={EPISODES_PER_ROUND} ppo.live_rounds={ROUNDS}
    ppo.staleness=2 hardware.nodes={rollout_nodes + 1} hardware.rollout_nodes={rollout_nodes}""".split()
    out = folder / f"run-{rollout_nodes}"
    paths = [f"model.name={folder / 'model'}", f"tasks.environment={__file__}:Waiting", f"--out={out}"]
    command = [sys.executable, "-m", "spa_rl", "ppo", "smoke", *settings, *paths]
    nodes = [
        subprocess.Popen(command, env=os.environ | place | {"NODE_RANK": str(node)})
        for node in range(rollout_nodes + 1)
    ]
    assert not any([node.wait() for node in nodes])  # noqa: C419
    return ROUNDS * EPISODES_PER_ROUND / sum(line["seconds"] for line in read_log(out / "ppo")[1:])


def group_of(n_turns, n_observed, n_replied):
    """Make a group whose text has four characters for each token, with ids from a vocabulary like Qwen3's."""
    from spa_rl.data.episode import Episode, Turn
    from spa_rl.rollout import messages

    rng = random.Random(0)
    turn = Turn(
        observation="word" * n_observed,
        reply="word" * n_replied,
        context_ids=rng.choices(range(150_000), k=n_observed),
        reply_ids=rng.choices(range(150_000), k=n_replied),
        logprobs=[-rng.random() for _ in range(n_replied)],
    )
    episodes = messages.Episodes.of([Episode(task=0, turns=[turn] * n_turns, outcome=1.0)] * GROUP)
    return messages.Played(sampler="a", number=0, episodes=episodes, environment_seconds=0)


def send_groups(port, shape, count):
    import torch.distributed as dist

    from spa_rl.rollout import messages

    mailbox = messages.trainers_mailbox(dist.TCPStore("127.0.0.1", port), "order")
    group = group_of(*shape)
    for _ in range(count):
        mailbox.send(group)


def cost_of_receiving(shape, count=100):
    """Return an episode's bytes, and the CPU seconds of the process that holds the store and reads the queue."""
    import torch.distributed as dist

    from spa_rl.rollout import messages

    listening = socket.create_server(("127.0.0.1", 0))
    port = listening.getsockname()[1]
    store = dist.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listening.detach())
    started = time.process_time()
    sender = multiprocessing.get_context("spawn").Process(target=send_groups, args=(port, shape, count))
    sender.start()
    sender.join()
    n_episodes = sum(len(one.episodes.unpack()) for one in messages.trainers_mailbox(store, "order").receive())
    seconds = time.process_time() - started
    assert n_episodes == count * GROUP
    return len(group_of(*shape).model_dump_json()) / GROUP, seconds / n_episodes


def main():
    from uneven_steps import save_tiny_model

    with tempfile.TemporaryDirectory() as scratch:
        save_tiny_model(Path(scratch, "model"))
        one, two = (episodes_a_second(Path(scratch), count) for count in (1, 2))
    print(f"Episodes a second: {one:.1f} with one rollout node, and {two:.1f} with two: {two / one:.2f} times")
    for name, shape in SHAPES.items():
        n_bytes, seconds = cost_of_receiving(shape)
        n_tokens = shape[0] * (shape[1] + shape[2])
        print(f"{name}, {n_tokens:,} tokens: {n_bytes / 1e3:.0f} kB and {seconds * 1e3:.2f} ms of CPU for each episode")


if __name__ == "__main__":
    main()
