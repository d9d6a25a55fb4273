"""`spa-rl doctor --measure`: the probe and each trainer's trial on the recipe's devices, and their rates."""

import sys
import tempfile
import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from spa_rl.config.fingerprints import without_defaults
from spa_rl.pipeline.doctor import probe, trial
from spa_rl.pipeline.doctor.hours import Timetable
from spa_rl.pipeline.doctor.memory import GIB
from spa_rl.pipeline.doctor.needs import Planner, training_of
from spa_rl.pipeline.doctor.rates import Rates, Update
from spa_rl.pipeline.doctor.workload import Workload
from spa_rl.pipeline.layout import count_ranks
from spa_rl.pipeline.run import Run
from spa_rl.runtime.console import say
from spa_rl.runtime.errors import UserError
from spa_rl.runtime.files import read_json, validate, write_json
from spa_rl.runtime.gpu_specs import find_gpus
from spa_rl.runtime.launcher import rank_environment
from spa_rl.runtime.processes import Child

MEASURED_FILE = "measured.json"
_SECONDS_TO_MEET = 120
_SECONDS_FOR_A_TRIAL = 1800
_CURE = (
    "A fault in peer-to-peer copies is the usual cause: set NCCL_P2P_DISABLE=1, for the run too. "
    "If that fails, add NCCL_SHM_DISABLE=1, and read what NCCL_DEBUG=INFO prints."
)

Findings = dict[str, dict[str, Any]]


class _Record(BaseModel):
    version: Literal[1] = 1
    # The recipe's settings and the GPUs.
    made_from: dict[str, Any]
    rates: Rates


def stored_rates(run: Run) -> Rates | None:
    """Return the stored rates, if they were measured for this very recipe on the same kind of GPU."""
    path = run.folder / MEASURED_FILE
    record = validate(_Record, read_json(path), str(path)) if path.is_file() else None
    return record.rates if record and record.made_from == _made_from(run) else None


def measure(run: Run, planner: Planner | None, work: Workload, trainers: list[str]) -> Findings:
    """Measure this machine, and store the rates if every part succeeds.

    A model with no plan gets only the all-reduce.
    """
    recipe = run.recipe
    (run.folder / MEASURED_FILE).unlink(missing_ok=True)
    say("Measuring the devices and an all-reduce")
    try:
        moving = probe_devices(recipe.hardware.devices)
    except UserError as error:
        return {"All-reduce": {"ok": False, "found": str(error)}}
    between = f"{moving['link'] / 1e9:.1f} GB/s between devices" if "link" in moving else "one device"
    findings: Findings = {"All-reduce": {"ok": True, "found": f"{between}, {moving['host'] / 1e9:.1f} GB/s from RAM"}}

    if not planner:
        return findings
    outcomes = {}
    for stage in trainers:
        say(f"Measuring {stage}")
        job = trial.Job(
            recipe=recipe, stage=stage, config=planner.config.to_dict(), tokens=work.tokens, replies=work.replies
        )
        try:
            if planner.need(recipe, stage).ram > planner.ram:
                raise UserError("This step was not tried, because the memory plan says that RAM would run out.")
            outcomes[stage] = _on_ranks(trial.__name__, max(count_ranks(recipe, stage), 1), _SECONDS_FOR_A_TRIAL, job)
        except UserError as error:
            findings[f"Steps of {stage}"] = {"ok": False, "found": str(error)}
    if not outcomes:
        return findings

    rates = Rates(
        **moving,
        # A sharded trainer's forward pass also gathers weights, so the quickest is the device's own.
        operations=max(outcome["operations"] for outcome in outcomes.values()),
        start=min(outcome["start"] for outcome in outcomes.values()),
    )
    formulas = Timetable(recipe, planner.shape(recipe), work, rates, planner.card)
    findings |= {f"Steps of {stage}": _describe(stage, outcome, formulas) for stage, outcome in outcomes.items()}
    if len(outcomes) == len(trainers):
        rates.updates = {stage: Update.model_validate(outcome) for stage, outcome in outcomes.items()}
        write_json(run.folder / MEASURED_FILE, _Record(made_from=_made_from(run), rates=rates).model_dump())
    return findings


def probe_devices(n_devices: int, seconds: float = _SECONDS_TO_MEET) -> dict[str, Any]:
    return _on_ranks(probe.__name__, n_devices, seconds)


def _describe(stage: str, outcome: dict[str, Any], formulas: Timetable) -> dict[str, Any]:
    expected = replace(formulas, work=replace(formulas.work, tokens=round(outcome["tokens"]))).update(stage)
    found = f"an update takes {outcome['seconds']:.3g} s, and {expected:.3g} by the formula at these rates"
    if outcome["peak"]:
        planned = training_of(formulas.recipe, stage, formulas.shape).device
        found += f". Its tensors peak at {outcome['peak'] / GIB:.1f} GiB, for a planned {planned / GIB:.1f}"
    return {"ok": True, "found": found}


def _made_from(run: Run) -> dict[str, Any]:
    return without_defaults(run.recipe.flat()) | {"the GPUs": [gpu.name for gpu in find_gpus()]}


def _on_ranks(module: str, n_ranks: int, seconds: float, job: trial.Job | None = None) -> dict[str, Any]:
    """Run a job on new ranks and watch them from outside, since a rank that hangs in a collective cannot report it."""
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        folder = Path(scratch)
        if job:
            write_json(folder / trial.JOB_FILE, job.model_dump(mode="json"))
        children = []
        for rank in range(n_ranks):
            log = stack.enter_context((folder / f"{rank}.log").open("wb"))
            children.append(
                Child([sys.executable, "-m", module, scratch], rank_environment(rank, n_ranks, folder), log)
            )
            stack.callback(children[-1].stop, 1)
        deadline = time.monotonic() + seconds
        while None in (statuses := [child.exit_status for child in children]) and not any(statuses):
            if time.monotonic() > deadline:
                raise UserError(f"It did not finish in {seconds:g} seconds." + f" {_CURE}" * (n_ranks > 1))
            time.sleep(0.1)
        for rank, status in enumerate(statuses):
            if status:
                raise UserError(_failure(rank, status, (folder / f"{rank}.log").read_text(errors="replace")))
        return dict(read_json(folder / probe.RESULT_FILE))


def _failure(rank: int, status: int, printed: str) -> str:
    if status == -9:
        return f"Rank {rank} was killed, probably because RAM ran out."
    lines = printed.strip().splitlines()
    errors = [line for line in lines if "Error" in line] or lines or [""]
    return f"Rank {rank} ended with status {status}: {errors[-1]}" + f" {_CURE}" * ("NCCL error" in printed)
