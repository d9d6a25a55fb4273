"""Steps 1, 2 and 4, and what the scripts ask about the recipe before they start a step."""

import shlex
import sys
from pathlib import Path

from spa_rl.manual.workspace import PLACES, enter
from spa_rl.runtime.console import say
from spa_rl.runtime.gpu_specs import find_gpus

# A machine that is rented without its GPUs also has few cores and little RAM.
_CHECKS_THAT_WAIT_FOR_GPUS = ("GPUs", "Driver", "Cores", "RAM", "Disk /dev/shm")


def describe_recipe() -> None:
    """Print shell assignments for `scripts/common.sh`. An empty value means no."""
    recipe = enter(with_model=False).recipe
    name = recipe.model.name
    if not name:
        folder = PLACES["base"]
    else:
        folder = Path(name) if Path(name).is_dir() else Path("models", Path(name.rpartition(":")[2]).name)
    facts = {
        "MODEL_SOURCE": name,
        "MODEL_FOLDER": folder.absolute(),
        "FOR_GPUS": recipe.hardware.gpu_gib,
        "EXPLORES": recipe.needs_exploration,
        "FITS_CREDIT": recipe.fits_credit,
        "TRAINS_ON_STORED": recipe.ppo.stored_epochs,
    }
    for variable, value in facts.items():
        print(f"{variable}={shlex.quote(str(value or ''))}")


def launch_ranks() -> None:
    """Take a stage and a script with its flags, and run the script on as many ranks as that stage has."""
    from spa_rl.pipeline.layout import check_trainer, count_ranks
    from spa_rl.runtime.launcher import run_script

    stage, *script = sys.argv[1:]
    recipe = enter().recipe
    check_trainer(recipe, stage)
    run_script(script, max(count_ranks(recipe, stage), 1))


def build_tiny_model() -> None:
    """Step 1, for a recipe that names no model."""
    from spa_rl.manual.shop import require_shop
    from spa_rl.manual.steps import command_on, run_stage
    from spa_rl.pipeline.plan import stage_named
    from spa_rl.pipeline.stages.experts import gather_experts

    run = enter()
    require_shop(run)
    run_stage(run, stage_named(run.recipe, "base"), command_on(run), inputs={"experts": gather_experts(run)[0]})


def check_packages() -> None:
    """Step 2, for a recipe that needs no GPU, and so no environment with CUDA."""
    from spa_rl.pipeline.doctor import checks
    from spa_rl.pipeline.layout import TRAINERS

    found = checks.check_packages(enter(), TRAINERS)
    say(f"The recipe needs no GPU, so the environment in {sys.prefix} will do: {found}")


def doctor() -> None:
    from spa_rl.pipeline.doctor.display import show
    from spa_rl.pipeline.doctor.report import examine

    run = enter()
    report = examine(run)
    checks = report["checks"]
    waiting = bool(run.recipe.hardware.gpu_gib) and not find_gpus()
    if waiting:
        checks = {name: finding for name, finding in checks.items() if name not in _CHECKS_THAT_WAIT_FOR_GPUS}
    show(report | {"checks": checks})
    if not all(finding["ok"] for finding in checks.values()) or not all(row["fits"] for row in report["stages"]):
        sys.exit(2)
    if waiting:
        print(
            "No GPU is attached. All that can be prepared without one is ready.\n"
            "These checks are left: the GPUs, the driver, the cores, the RAM and /dev/shm.\n"
            "When the GPUs are attached, make those checks and start the run with: bash scripts/run_all.sh 4"
        )
