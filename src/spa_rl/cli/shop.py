"""`spa-rl shop`: making shops."""

from pathlib import Path
from typing import Annotated, Literal

from cyclopts import App, Parameter, validators

from spa_rl.console import format_figures, say

app = App(name="shop", help="Import WebShop's files, or generate a small shop.")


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
    from spa_rl.envs.webshop.shop import import_shop, new_shop_folder

    with new_shop_folder(out) as folder:
        manifest = import_shop(data_dir, folder, goals, tagger, seed)
    say(f"Wrote {out}: {format_figures(manifest.figures)}")


@app.command
def generate(
    *, out: Path, products: Annotated[int, Parameter(validator=validators.Number(gte=1))] = 240, seed: int = 0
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
    from spa_rl.envs.webshop.shop import new_shop_folder

    with new_shop_folder(out) as folder:
        figures = generate_shop(folder, products, seed)
    say(f"Wrote {out}: {format_figures(figures)}")
