"""The doctor's report, for a terminal."""

from typing import Any

from rich.console import Console
from rich.table import Table


def show(report: dict[str, Any]) -> None:
    console = Console(markup=False, emoji=False, highlight=False)
    found = Table(show_header=False, box=None)
    for _ in range(3):
        found.add_column(overflow="fold")
    for name, finding in report["checks"].items():
        found.add_row(
            name, "ok" if finding["ok"] else "PROBLEM", finding["found"], style=None if finding["ok"] else "red"
        )
    console.print(found)
    if report["stages"]:
        console.print(_plan(report))
        console.print(_basis(report))
    if report.get("proposal"):
        console.print(f"The fast recipe's form for this machine: spa-rl run {report['proposal']}")
    elif "proposal" in report:
        console.print("By the plan, no form of the fast recipe fits these GPUs and this RAM.")


def advice(row: dict[str, Any]) -> str:
    if not row["remedy"]:
        return "It needs a larger machine or a smaller model."
    return "It would with " + " ".join(f"{key}={str(value).lower()}" for key, value in row["remedy"].items())


def _plan(report: dict[str, Any]) -> Table:
    cards = f"{report['gpu_gib']:g} GiB GPUs" if report["gpu_gib"] else "no GPU"
    plan = Table("Stage", title="Planned peaks in GiB", caption=f"For {cards} and {report['ram_gib']:g} GiB of RAM")
    by_role = "nodes" in report["stages"][0]
    if by_role:
        plan.add_column("On each node of")
    timed = report["hours"] is not None
    hours = [f"Hours, {'from measurement' if report['measured'] else 'calculated'}"] * timed
    for heading in ("Each GPU", "RAM", "Disk", *hours):
        plan.add_column(heading, justify="right")
    plan.add_column("Fits", overflow="fold")
    for row in report["stages"]:
        sizes = [f"{row[key]:.1f}" for key in ("gpu_gib", "ram_gib", "disk_gib")]
        sizes += [f"{row['hours']:.2f}"] if timed else []
        plan.add_row(
            row["stage"], *([row["nodes"]] if by_role else []), *sizes, "yes" if row["fits"] else f"No. {advice(row)}"
        )
    if timed:
        plan.add_section()
        plan.add_row("all", "", "", "", f"{report['hours']:.2f}")
    return plan


def _basis(report: dict[str, Any]) -> str:
    if not report["has_a_forecast"]:
        return "There is no forecast of hours for several nodes, for tensor parallelism or for a mixture of experts."
    if report["hours"] is None:
        return "The speed of these devices is not known. `--measure` times a few steps, and then gives the hours."
    work = report["workload"]
    if report["measured"]:
        basis = "Updates were timed here. Sampling and scoring are calculated from the rates that were measured."
    else:
        basis = f"The hours are a calculation for {report['card']}, not a measurement. `--measure` times real steps."
    left_out = ", ".join(["downloads", "the environment's own time", *report["untimed"]])
    return (
        f"{basis} They take {work['train']} training tasks and episodes of {work['tokens']} tokens, "
        f"{work['replies']} of them in replies, and leave out: {left_out}."
    )
