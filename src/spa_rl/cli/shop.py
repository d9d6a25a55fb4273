"""`spa-rl shop`: getting, making, serving and trying shops."""

import random
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import App, Parameter, validators

from spa_rl.cli.arguments import Flag
from spa_rl.config.loading import with_overrides
from spa_rl.config.recipe import Recipe
from spa_rl.config.tasks import MOST_GENERATED_PRODUCTS
from spa_rl.runtime.console import format_metrics, say
from spa_rl.runtime.folders import new_folder

app = App(name="shop", help="Download, import, generate, serve or play a shop.")


@app.command
def download(
    *, out: Path, size: Literal["full", "1k"] = "full", source: Annotated[tuple[str, ...], Parameter(negative="")] = ()
) -> None:
    """Gather WebShop's official files. Run it again to resume.

    Parameters
    ----------
    out
        The folder, which `shop import` then reads.
    size
        1.18 million products (5.7 GB) with SPA-RL's id lists, or 1,000 products.
    source
        A folder, a zip or a server's address to take them from, in place of the public copies. It may be repeated.
    """
    from spa_rl.envs.webshop.download import gather_files

    gather_files(out, size, source)
    goals = "human" if size == "full" else "synthetic"
    say(f"Next: spa-rl shop import {out} --out shops/webshop-{size} --goals {goals}")


@app.command(name="import")
def import_(
    data_dir: Path, /, *, out: Path, goals: Literal["human", "synthetic"], tagger: str = "en_core_web_sm", seed: int = 0
) -> None:
    """Build a shop from WebShop's official files.

    Parameters
    ----------
    data_dir
        Holds items_shuffle.json, items_ins_v2.json (or their _1000 twins) and items_human_ins.json.
    out
        A new folder for the shop.
    goals
        Instructions written by people, or made from templates.
    tagger
        The spaCy model that finds nouns for the reward: a name or a folder.
    seed
        Decides the prices drawn from ranges, and the price limits.
    """
    from spa_rl.envs.webshop.importing import import_shop

    with new_folder(out) as folder:
        manifest = import_shop(data_dir, folder, goals, tagger, seed)
    say(f"Wrote {out}: {format_metrics(manifest.metrics)}")


@app.command
def generate(
    *,
    out: Path,
    products: Annotated[int, Parameter(validator=validators.Number(gte=1, lte=MOST_GENERATED_PRODUCTS))] = 240,
    seed: int = 0,
) -> None:
    """Make a seeded shop with goals and demonstrations. It needs no download.

    Parameters
    ----------
    out
        A new folder for the shop.
    products
        How many products it has. Each gives 12 or 24 tasks.
    seed
        Decides the products, the goals and the demonstrations.
    """
    from spa_rl.envs.webshop.generator import generate_shop

    with new_folder(out) as folder:
        metrics = generate_shop(folder, products, seed)
    say(f"Wrote {out}: {format_metrics(metrics)}")


@app.command
def serve(
    shop: Path,
    /,
    *,
    host: str = "127.0.0.1",
    port: Annotated[int, Parameter(validator=validators.Number(gte=0, lte=65535))] = 3000,
    idle_seconds: Annotated[float, Parameter(validator=validators.Number(gt=0))] = 3600,
    save: Path | None = None,
    lucene_index: Path | None = None,
) -> None:
    """Serve a shop: pages for people, and a JSON API for agents.

    Parameters
    ----------
    shop
        The shop's folder.
    host
        Any address but loopback needs a secret in SPA_RL_SHOP_TOKEN.
    port
        0 takes a free one.
    idle_seconds
        A session that is not used for this long expires.
    save
        A JSON Lines file that people's finished episodes are added to, as SFT data.
    lucene_index
        Search this index with pyserini, in place of the built-in one.
    """
    from spa_rl.envs.webshop.shop import Shop
    from spa_rl.envs.webshop.site import server

    server.serve(Shop(shop, lucene_index), host, port, idle_seconds, save)


@app.command
def play(
    shop: Path,
    /,
    *,
    task: int | None = None,
    observation: Literal["text", "text_rich"] = "text_rich",
    list_actions: Flag = False,
    save: Path | None = None,
    lucene_index: Path | None = None,
) -> None:
    """Do a task in the terminal.

    Parameters
    ----------
    shop
        The shop's folder.
    task
        By default, a random one.
    observation
        How pages are shown.
    list_actions
        List the available actions under each page.
    save
        A JSON Lines file that the episode is added to, as SFT data, if it ends in a purchase.
    lucene_index
        Search this index with pyserini, in place of the built-in one.
    """
    from spa_rl.envs.webshop.pages import Style
    from spa_rl.envs.webshop.shop import Shop
    from spa_rl.envs.webshop.terminal import play_in_terminal
    from spa_rl.envs.webshop.transcript import ExpertFile, Transcript

    opened = Shop(shop, lucene_index)
    transcript = Transcript(opened.visit(random.randrange(opened.about.n_tasks) if task is None else task))
    expert_file = ExpertFile(save) if save else None
    play_in_terminal(transcript, Style(observation, list_actions))
    if expert_file and transcript.session.page.done:
        expert_file.add(transcript)
        say(f"Added to {save}")


@app.command
def reference(
    agent: Literal["rule", "copy", "browse", "skim", "oracle"],
    shop: Path,
    /,
    *overrides: str,
    split: Literal["test", "dev", "train"] = "test",
    out: Path | None = None,
) -> None:
    """Score an agent that has no model.

    Parameters
    ----------
    agent
        rule searches the instruction and buys the first result. copy also chooses the options that the instruction
        names, and browse and skim leave products at random. oracle knows the reward.
    shop
        The shop's folder.
    overrides
        Recipe settings as key=value, such as shop.protocol=1k or rollout.max_turns=15.
    split
        The tasks to play.
    out
        A new folder for the metrics, the episodes, and the episodes as SFT data.
    """
    from spa_rl.pipeline.run import Run
    from spa_rl.pipeline.stages.reference import evaluate_reference

    run = Run(with_overrides(Recipe(), overrides).changed({"shop.path": str(shop), "shop.url": None}), Path())
    tasks = run.eval_tasks if split == "test" else getattr(run.source.splits, split)
    with new_folder(out) if out else nullcontext() as folder:
        metrics = evaluate_reference(run, agent, tasks, folder)
    score, success = (100 * metrics[key] for key in ("avg_reward", "task_completion_rate"))
    print(f"{agent} on {len(tasks)} {split} tasks: score {score:.1f}, success {success:.1f}%")
