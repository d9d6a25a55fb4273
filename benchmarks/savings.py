"""What each saving of `webshop-1k-smol` buys: the tokens of an episode, and the seconds to train on it.

OMP_NUM_THREADS=1 python benchmarks/savings.py DATA_DIR
"""

import argparse
import random
import tempfile
import time
from contextlib import closing
from pathlib import Path

from spa_rl.config.loading import load_recipe
from spa_rl.data.episode import Episode, Turn
from spa_rl.envs.webshop.agents import play_agent
from spa_rl.eval.formats import markdown
from spa_rl.models.hubs import fetch_model
from spa_rl.models.packing import Pack
from spa_rl.models.policy import load_policy
from spa_rl.pipeline.rendering import load_renderer
from spa_rl.pipeline.run import Run

TASKS, GROUP, TIMED_PASSES = 40, 8, 2
# Each row adds its saving to those above it. The last field says whether a group shares one pass.
ROWS = [
    ("Compact pages", "shop.observation=compact shop.results=10 shop.title_words= shop.thoughts=true", False),
    ("Brief pages", "shop.observation=brief", False),
    ("Four results", "shop.results=4", False),
    ("Titles of eight words", "shop.title_words=8", False),
    ("No thoughts", "shop.thoughts=false", False),
    ("A group's shared start computed once", "", True),
    ("A LoRA on the top 8 of 30 layers", "ppo.lora.layers=8", True),
]


def teachers_groups(run: Run) -> list[list[Episode]]:
    """The same actions for every row."""
    renderer = load_renderer(run, fetch_model(run.base_model))
    rng = random.Random(0)
    groups = []
    for task in run.source.splits.train[:TASKS]:
        group = []
        for _ in range(GROUP):
            with closing(run.source.shop.visit(task)) as visit:
                played = play_agent(run.recipe.teacher.agent, visit, run.recipe.rollout.max_turns, rng)
            turns = run.source.tasks.restyled([Turn(observation=t.observation, reply=t.reply) for t in played.turns])
            group.append(renderer.tokenize(Episode(task=task, turns=turns)))
        groups.append(group)
    return groups


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    settings = [f"shop.data={parser.parse_args().data}", "ppo.lora.layers="]
    table = [["With", "Tokens computed", "Seconds"]]
    with tempfile.TemporaryDirectory() as scratch:
        for label, more, shares in ROWS:
            settings += more.split()
            run = Run(load_recipe("webshop-1k-smol", settings), Path(scratch))
            if not run.source.is_built:
                run.path("shop").mkdir()
                run.source.build(run.path("shop"))
            groups = teachers_groups(run)
            passes = groups if shares else [[episode] for group in groups for episode in group]
            policy = load_policy(fetch_model(run.base_model), run.recipe)
            sizes = [len(Pack.predicting_replies(episodes)[0].token_ids) for episodes in passes]
            started = time.process_time()
            for episodes in passes[:TIMED_PASSES]:
                policy(episodes)[0].sum().backward()
            seconds_a_token = (time.process_time() - started) / sum(sizes[:TIMED_PASSES])
            tokens = sum(sizes) / TASKS / GROUP
            table.append([label, f"{tokens:,.0f}", f"{tokens * seconds_a_token:.1f}"])
    print(markdown(table))


if __name__ == "__main__":
    main()
