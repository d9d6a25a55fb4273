"""The batch script of `spa-rl submit`."""

import math
import re
import shlex
import subprocess
import sys
from pathlib import Path

from spa_rl.config.model import SlurmConfig
from spa_rl.config.recipe import Recipe
from spa_rl.runtime.errors import UserError
from spa_rl.runtime.files import write_text

_CORES_FOR_EACH_GPU = 4

_BODY = """
# The settings are at the end of this script, so that an edit to the recipe's file does not change a queued job.
sed '1,/^exit $status$/d' "$0" > {settings} || exit

# Slurm sends USR1 shortly before the time limit. The run then saves a checkpoint, and the job is queued again.
# On pre-emption Slurm sends TERM to the run and requeues the job itself. This shell must live until the run has saved.
trap 'out_of_time=1; scancel --signal=TERM "$SLURM_JOB_ID"' USR1
trap : TERM

# The run itself decides what the loss of a node means, so Slurm must not end the others.
SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK srun --mpi=none --no-kill --kill-on-bad-exit=0 --wait=0 {command} &
run=$!
# A signal makes wait return early.
while kill -0 $run 2>/dev/null; do wait $run; done
wait $run
status=$?

if [ -n "$out_of_time" ] && [ $status != 0 ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit $status
"""


def batch_script(recipe: Recipe, out: Path, parent: Path | None) -> str:
    """Return a script that runs the recipe on each node, from the current folder."""
    hardware = recipe.hardware
    _check_options(recipe.slurm)
    options = [
        f"--job-name={re.sub(r'[^A-Za-z0-9_.-]', '_', out.name)}",
        f"--nodes={hardware.nodes}",
        "--ntasks-per-node=1",
        f"--cpus-per-task={hardware.devices * (_CORES_FOR_EACH_GPU if hardware.gpu_gib else 1)}",
        *([f"--gres=gpu:{hardware.devices}"] if hardware.gpu_gib else []),
        *([f"--mem={math.ceil(hardware.ram_gib)}G"] if hardware.ram_gib else []),
        # Slurm reads a % in this path as the start of a pattern.
        f"--output={str(out.absolute()).replace('%', '%%')}/slurm-%j.log",
        "--open-mode=append",
        "--requeue",
        "--no-kill",
        f"--signal=B:USR1@{recipe.slurm.warning_seconds}",
        *recipe.slurm.options,
    ]
    if bad := [option for option in options if re.search(r'["\\\n\r]', option)]:
        raise UserError(f"A batch script cannot hold the quotation mark, backslash or line break in {bad[0]!r}.")
    header = ["#!/bin/bash", *(f"#SBATCH {_quoted(option)}" for option in options), ""]
    header += [f"cd {shlex.quote(str(Path.cwd()))} || exit", *recipe.slurm.setup]
    settings = str(out.absolute() / "job.toml")
    command = [
        sys.executable,
        "-m",
        "spa_rl",
        "run",
        settings,
        f"--out={out}",
        *([f"--from={parent}"] if parent else []),
    ]
    body = _BODY.format(settings=shlex.quote(settings), command=shlex.join(command))
    return "\n".join([*header, body, recipe.as_toml()])


def _check_options(settings: SlurmConfig) -> None:
    for option in settings.options:
        if re.match(r"--nodes\b|-N|--ntasks|-n", option):
            raise UserError(f"Remove {option} from slurm.options. Set hardware.nodes: each node gets one task.")
        # Slurm reads a time as minutes, minutes:seconds or hours:minutes:seconds, and 0 as no limit.
        if limit := re.fullmatch(r"(?:--time[= ]|-t ?)(?:(\d+):(?=\d+:))?(\d+)(?::(\d+))?", option):
            hours, minutes, seconds = (int(part or 0) for part in limit.groups())
            if 0 < 3600 * hours + 60 * minutes + seconds <= 2 * settings.warning_seconds:
                raise UserError(
                    f"With {option}, the job would have almost no time before it stops to save. "
                    f"Ask for more time, or lower slurm.warning_seconds from {settings.warning_seconds}."
                )


def _quoted(option: str) -> str:
    name, _, value = option.partition("=")
    return f'{name}="{value}"' if re.search(r"[\s#']", value) else option


def submit_script(script: str, out: Path) -> str:
    """Keep the script in the run's folder, submit it, and return the job's id."""
    path = out / "job.sbatch"
    write_text(path, script)
    try:
        answer = subprocess.run(["sbatch", "--parsable", path.absolute()], capture_output=True, text=True)
    except FileNotFoundError as error:
        raise UserError(f"There is no sbatch here. Run this on the cluster's login node, or submit {path}.") from error
    if answer.returncode:
        raise UserError(f"Slurm refused {path}: {answer.stderr.strip()}. Give what it needs in slurm.options.")
    return answer.stdout.strip().partition(";")[0]
