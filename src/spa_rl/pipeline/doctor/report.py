"""`spa-rl doctor`: every check, and the plan of memory and hours beside what the machine has."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from spa_rl.pipeline.cluster.node import Node
from spa_rl.pipeline.cluster.place import has_place
from spa_rl.pipeline.cluster.roles import on_every_node
from spa_rl.pipeline.doctor import checks
from spa_rl.pipeline.doctor.disks import Use, check_disks, other_uses
from spa_rl.pipeline.doctor.display import advice
from spa_rl.pipeline.doctor.forms import propose_form
from spa_rl.pipeline.doctor.hours import Timetable
from spa_rl.pipeline.doctor.measuring import Findings, measure, stored_rates
from spa_rl.pipeline.doctor.memory import GIB
from spa_rl.pipeline.doctor.needs import STAGES, Planner, planned_stages, planner_for
from spa_rl.pipeline.doctor.nodes import advise_split, check_links, describe_roles
from spa_rl.pipeline.doctor.rates import assumed_rates
from spa_rl.pipeline.doctor.workload import Workload, expect_workload
from spa_rl.pipeline.layout import TRAINERS
from spa_rl.pipeline.plan import plan
from spa_rl.pipeline.run import Run
from spa_rl.rollout.placement import nodes_with_samplers
from spa_rl.runtime.console import warn
from spa_rl.runtime.cores import total_ram
from spa_rl.runtime.errors import UserError
from spa_rl.runtime.gpu_specs import find_gpus, peak_of

_NO_PLAN = (
    "The memory plan is for Qwen, Qwen3-MoE, Llama and Mistral on the fast path. It cannot tell whether this one fits."
)
# By `hardware.gpu_gib`, for a machine that has no GPU yet.
_USUAL_CARDS = {24: "RTX 4090", 40: "A100-PCIE-40GB", 80: "A100 80GB PCIe"}
# Their time is in that of the stage before.
_TIMED_WITH_OTHERS = ("audit", "credit")


def require_ready(run: Run, stages: list[str]) -> None:
    """Refuse to start if a check fails. The plan is an estimate for the longest episodes, so it only warns."""
    for check in checks.BEFORE_A_RUN.values():
        check(run, stages)
    if not run.recipe.hardware.gpu_gib:
        return
    if not (planner := planner_for(run.recipe)):
        warn(_NO_PLAN)
    for row in _plan(run, planner) if planner else ():
        if not row["fits"] and row["stage"] in stages:
            warn(f"By the plan of `spa-rl doctor`, the {row['stage']} stage may not fit. {advice(row)}")


def examine_nodes(run: Run, measuring: bool) -> dict[str, Any] | None:
    """Join the nodes as a run would, under srun or torchrun. Only node 0 gets the report."""
    if run.recipe.hardware.nodes == 1 or not has_place():
        return examine(run, measuring)

    def lead(node: Node) -> dict[str, Any]:
        return examine(run, measuring, check_links(node))

    return on_every_node(run.recipe, run.folder, lead, lambda: checks.check_node(run, planned_stages(run.recipe)))


def examine(run: Run, measuring: bool = False, links: Findings | None = None) -> dict[str, Any]:
    findings: Findings = {}
    for name, check in checks.ALL.items():
        try:
            findings[name] = {"ok": True, "found": check(run, planned_stages(run.recipe))}
        except UserError as error:
            findings[name] = {"ok": False, "found": str(error)}
    try:
        if not (planner := planner_for(run.recipe)):
            findings["Plan"] = {"ok": True, "found": _NO_PLAN}
    except UserError as error:
        planner = None
        findings["Plan"] = {"ok": False, "found": str(error)}

    is_one_node = run.recipe.hardware.nodes == 1
    if not is_one_node:
        unchecked = "They were not checked. To check them, start this command on every node, as you would a run."
        findings |= links or {"Other nodes": {"ok": True, "found": unchecked}}
        findings["Split"] = advise_split(run, planner)

    work = expect_workload(run)
    if measuring and not is_one_node:
        findings["Measuring"] = {"ok": False, "found": "--measure times a run on one node. Leave it out."}
    elif measuring:
        if obstacles := [name for name in ("GPUs", "Driver", "Packages", "Layout") if not findings[name]["ok"]]:
            findings["Measuring"] = {"ok": False, "found": f"It needs these mended first: {', '.join(obstacles)}."}
        else:
            # The trial's steps are on text alone.
            of_text = None if planner and planner.shape(run.recipe).tower else planner
            trainers = [stage for stage in planned_stages(run.recipe) if stage in TRAINERS]
            findings |= measure(run, of_text, work, trainers)

    report: dict[str, Any] = {"checks": findings, "stages": []}
    if is_one_node and run.recipe.hardware.gpu_gib and run.recipe.uses_shop and (gpus := find_gpus()):
        report["proposal"] = propose_form(gpus)
    rows = list(_plan(run, planner)) if planner else []
    if planner:
        report |= {"stages": rows, "gpu_gib": _gib(planner.card or 0), "ram_gib": _gib(planner.ram)}
        report |= _add_hours(run, planner, work, rows)
        ram = max(row["ram_gib"] for row in rows)
        has_ram = _gib(total_ram())
        findings["RAM"] = {"ok": ram <= has_ram, "found": f"{has_ram} GiB, for a planned peak of {ram}"}
    to_come = sum(row["disk_gib"] for row in rows if not run.path(row["stage"]).exists())
    weights = planner.shape(run.recipe).weights() if planner else 0
    findings |= check_disks([Use("run", run.folder, int(to_come * GIB)), *other_uses(run.recipe, weights)])
    return {"ok": all(finding["ok"] for finding in findings.values()) and all(row["fits"] for row in rows), **report}


def _add_hours(run: Run, planner: Planner, work: Workload, rows: list[dict[str, Any]]) -> dict[str, Any]:
    """Gives each row its hours, and returns their sum and what they rest on."""
    gpus = find_gpus()
    card = gpus[0].name if gpus else _USUAL_CARDS.get(round(run.recipe.hardware.gpu_gib or 0))
    measured = stored_rates(run)
    peak = peak_of(card or "")
    rates = measured or (assumed_rates(peak) if peak else None)
    shape = planner.shape(run.recipe)
    is_covered = run.recipe.hardware.nodes == run.recipe.vllm.tensor_parallel == 1 and not shape.experts
    timetable = Timetable(run.recipe, shape, work, rates, planner.card) if rates and is_covered else None
    for row in rows:
        row["hours"] = round(timetable.seconds(row["stage"]) / 3600, 4) if timetable else None
    return {
        "hours": round(sum(row["hours"] for row in rows), 4) if timetable else None,
        "has_a_forecast": is_covered,
        "measured": bool(measured),
        "card": card,
        "workload": asdict(work),
        "untimed": [stage.name for stage in plan(run.recipe) if stage.name not in STAGES + _TIMED_WITH_OTHERS],
    }


def _plan(run: Run, planner: Planner) -> Iterator[dict[str, Any]]:
    for role, node in describe_roles(run.recipe).items():
        for stage in planned_stages(run.recipe):
            if node and node not in nodes_with_samplers(run.recipe, stage):
                continue
            need = planner.need(run.recipe, stage, node)
            fits = planner.fits(need)
            sizes = {"gpu_gib": _gib(need.gpu), "ram_gib": _gib(need.ram), "disk_gib": _gib(need.disk)}
            remedy = None if fits else planner.remedy(run.recipe, stage, node)
            yield {"stage": stage, **({"nodes": role} if role else {}), **sizes, "fits": fits, "remedy": remedy}


def _gib(size: int) -> float:
    return round(size / GIB, 1)
