"""What the scripts ask before they start a step."""

import sys

from spa_rl.manual.workspace import enter, require_shop
from spa_rl.runtime.console import say


def import_shop() -> None:
    run = enter()
    require_shop(run)
    splits = run.source.splits
    say(
        f"Tasks: {len(splits.test)} test, {len(splits.dev)} dev and {len(splits.train)} training. "
        f"{splits.n_left_out} more are left out of training, for being or reading like held-out ones."
    )
    say(f"Expert episodes: {run.source.expert_file}")


def doctor() -> None:
    from spa_rl.pipeline.doctor.display import show
    from spa_rl.pipeline.doctor.report import examine

    report = examine(enter())
    show(report)
    sys.exit(0 if report["ok"] else 2)


def print_ranks() -> None:
    """How many PPO ranks to launch: the GPUs that its servers leave."""
    from spa_rl.pipeline.layout import check_trainer, count_ranks

    recipe = enter().recipe
    check_trainer(recipe, "ppo")
    print(max(count_ranks(recipe, "ppo"), 1))
