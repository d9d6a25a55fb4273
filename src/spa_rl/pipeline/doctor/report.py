"""`spa-rl doctor`: every check, and the memory plan beside what the machine has."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table
from transformers import PretrainedConfig, Qwen3Config

from spa_rl.models.checks import read_config
from spa_rl.models.shape import Shape
from spa_rl.pipeline.doctor import checks
from spa_rl.pipeline.doctor.machine import find_gpus, free_disk, total_ram
from spa_rl.pipeline.doctor.memory import GIB, QWEN3_8B
from spa_rl.pipeline.doctor.needs import STAGES, Planner
from spa_rl.pipeline.plan import plan
from spa_rl.pipeline.run import Run
from spa_rl.runtime.console import warn
from spa_rl.runtime.errors import UserError
from spa_rl.trainers.pretrain.loop import tiny_config

_NO_PLAN = (
    "The memory plan is for dense Qwen, Llama and Mistral on the fast path. It cannot tell whether this one fits."
)


def require_ready(run: Run, stages: list[str]) -> None:
    """The plan is an estimate for the longest episodes, so it only warns."""
    for check in checks.BEFORE_A_RUN.values():
        check(run, stages)
    if not run.recipe.hardware.gpu_gib:
        return
    if not (planner := _planner(run)):
        warn(_NO_PLAN)
    for row in _plan(run, planner) if planner else ():
        if not row["fits"] and row["stage"] in stages:
            warn(f"By the plan of `spa-rl doctor`, the {row['stage']} stage may not fit. {_advice(row)}")


def examine(run: Run) -> dict[str, Any]:
    findings = {}
    for name, check in checks.ALL.items():
        try:
            findings[name] = {"ok": True, "found": check(run, _stages(run))}
        except UserError as error:
            findings[name] = {"ok": False, "found": str(error)}
    report: dict[str, Any] = {"checks": findings, "stages": []}
    try:
        if not (planner := _planner(run)):
            findings["Plan"] = {"ok": True, "found": _NO_PLAN}
    except UserError as error:
        planner = None
        findings["Plan"] = {"ok": False, "found": str(error)}
    if planner:
        rows = list(_plan(run, planner))
        report |= {"stages": rows, "gpu_gib": _gib(planner.card or 0), "ram_gib": _gib(planner.ram)}
        ram = max(row["ram_gib"] for row in rows)
        has_ram = _gib(total_ram())
        disk = sum(row["disk_gib"] for row in rows if not run.path(row["stage"]).exists())
        has_disk = _gib(free_disk(run.folder))
        findings["RAM"] = {"ok": ram <= has_ram, "found": f"{has_ram} GiB, for a planned peak of {ram}"}
        findings["Disk"] = {
            "ok": disk <= has_disk,
            "found": f"{has_disk} GiB free at {run.folder}, for {disk:.1f} to come",
        }
    return {
        "ok": all(finding["ok"] for finding in findings.values()) and all(row["fits"] for row in report["stages"]),
        **report,
    }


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
        cards = f"{report['gpu_gib']:g} GiB GPUs" if report["gpu_gib"] else "no GPU"
        plan = Table("Stage", title="Planned peaks in GiB", caption=f"For {cards} and {report['ram_gib']:g} GiB of RAM")
        for heading in ("Each GPU", "RAM", "Disk"):
            plan.add_column(heading, justify="right")
        plan.add_column("Fits", overflow="fold")
        for row in report["stages"]:
            sizes = (f"{row[key]:.1f}" for key in ("gpu_gib", "ram_gib", "disk_gib"))
            plan.add_row(row["stage"], *sizes, "yes" if row["fits"] else f"No. {_advice(row)}")
        console.print(plan)


def _stages(run: Run) -> list[str]:
    return [stage.name for stage in plan(run.recipe) if stage.name in STAGES]


def _planner(run: Run) -> Planner | None:
    """For the cards that are here or, if there are none, for the machine that the recipe describes."""
    hardware = run.recipe.hardware
    gpus = find_gpus()[: run.recipe.hardware.devices]
    card = min((gpu.memory for gpu in gpus), default=None)
    ram = total_ram()
    if not gpus and hardware.gpu_gib:
        card = int(hardware.gpu_gib * GIB)
        ram = int(hardware.ram_gib * GIB) if hardware.ram_gib else ram
    config = _config(run)
    return (
        Planner(config, card, ram)
        if Shape.describes(config) and run.recipe.model.part("family").build()(config)
        else None
    )


def _config(run: Run) -> PretrainedConfig:
    recipe = run.recipe
    name = run.recipe.model.name
    if not name:
        return tiny_config(
            recipe.pretrain, recipe.pretrain.vocabulary + recipe.pretrain.passages, recipe.model.max_context
        )
    if name.endswith("Qwen3-8B") and not Path(name).is_dir():
        return Qwen3Config(**QWEN3_8B)
    return read_config(name)


def _plan(run: Run, planner: Planner) -> Iterator[dict[str, Any]]:
    for stage in _stages(run):
        need = planner.need(run.recipe, stage)
        fits = planner.fits(need)
        sizes = {"gpu_gib": _gib(need.gpu), "ram_gib": _gib(need.ram), "disk_gib": _gib(need.disk)}
        yield {"stage": stage, **sizes, "fits": fits, "remedy": None if fits else planner.remedy(run.recipe, stage)}


def _advice(row: dict[str, Any]) -> str:
    if not row["remedy"]:
        return "It needs a larger machine or a smaller model."
    return "It would with " + " ".join(f"{key}={str(value).lower()}" for key, value in row["remedy"].items())


def _gib(size: int) -> float:
    return round(size / GIB, 1)
