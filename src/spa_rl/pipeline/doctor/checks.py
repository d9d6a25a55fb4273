"""What must hold before a run starts. Each check says what it found, or raises `UserError` with the remedy."""

import os
import socket
from collections.abc import Callable, Collection
from contextlib import closing
from importlib.metadata import PackageNotFoundError, version

import torch

from spa_rl.models.checks import examine_model
from spa_rl.models.hubs import MODELSCOPE_PREFIX
from spa_rl.pipeline.doctor.machine import find_gpus
from spa_rl.pipeline.doctor.memory import GIB
from spa_rl.pipeline.layout import TRAINERS, check_trainer
from spa_rl.pipeline.run import Run
from spa_rl.rollout.engines.vllm.servers import Server, find_program, free_port
from spa_rl.rollout.placement import count_servers
from spa_rl.runtime import world
from spa_rl.runtime.errors import UserError

Stages = Collection[str]

# The oldest driver for each major version of CUDA.
_DRIVERS = {12: 525, 13: 580}
_TORCHRUN_PORT = 6603
_DEEPSPEED_PORT = 29500


def check_gpus(run: Run, stages: Stages) -> str:
    hardware = run.recipe.hardware
    gpus = find_gpus()
    if not gpus and not hardware.gpu_gib:
        return f"none, so {hardware.devices} CPU process(es) do the work"
    if len(gpus) < hardware.devices and not world.LAUNCHED:
        raise UserError(
            f"The recipe is for {hardware.devices} GPUs, and nvidia-smi shows {len(gpus)} that may be used. "
            "Check CUDA_VISIBLE_DEVICES, or set hardware.devices."
        )
    ours = gpus[: hardware.devices]
    # vLLM refuses to start unless its share of the card is free.
    if any(count_servers(run.recipe, stage) for stage in stages):
        for gpu in ours:
            if gpu.used > (1 - run.recipe.vllm.gpu_share) * gpu.memory:
                raise UserError(
                    f"GPU {gpu.index} has {gpu.used / GIB:.1f} GiB in use. Stop what nvidia-smi lists there, "
                    "or lower vllm.gpu_share."
                )
    return ", ".join(f"{gpu.index}: {gpu.name} ({gpu.memory / GIB:.0f} GiB)" for gpu in ours)


def check_driver(run: Run, stages: Stages) -> str:
    if not (gpus := find_gpus()):
        return "none"
    found = f"driver {gpus[0].driver}, torch {torch.__version__}"
    if torch.cuda.is_available():
        return found
    if not run.recipe.hardware.gpu_gib:
        return f"{found}, which cannot use the GPU, so the CPU does the work"
    if not torch.version.cuda:
        raise UserError(f"This torch has no CUDA ({found}). Make the environment from requirements/SPA.yml.")
    needed = _DRIVERS.get(int(torch.version.cuda.split(".")[0]), "a newer one")
    raise UserError(
        f"torch cannot use the GPUs ({found}). CUDA {torch.version.cuda} needs driver {needed}. "
        "Update the driver, or install NVIDIA's cuda-compat package."
    )


def check_packages(run: Run, stages: Stages) -> str:
    recipe = run.recipe
    needed = ["torch", "transformers", "peft", "trl"]
    if any(getattr(recipe, stage).zero_stage for stage in TRAINERS if stage in stages):
        needed.append("deepspeed")
    if (recipe.model.name or "").startswith(MODELSCOPE_PREFIX):
        needed.append("modelscope")
    try:
        found = [f"{name} {version(name)}" for name in needed]
    except PackageNotFoundError as error:
        raise UserError(
            f"The recipe needs {error.name}. Use the SPA environment, or `pip install {error.name}`."
        ) from error
    if any(count_servers(recipe, stage) for stage in stages):
        found.append(find_program(recipe.vllm))
    return ", ".join(found)


def check_data(run: Run, stages: Stages) -> str:
    return run.source.check()


def check_layout(run: Run, stages: Stages) -> str:
    for stage in TRAINERS:
        if stage in stages:
            check_trainer(run.recipe, stage)
    return "the trainers and servers fit the devices"


def check_named_model(run: Run, stages: Stages) -> str:
    if not run.recipe.model.name:
        return "a tiny one that the run builds"
    return examine_model(run.recipe.model.name, run.recipe)


def check_ports(run: Run, stages: Stages) -> str:
    for url in run.recipe.vllm.urls:
        with closing(Server(url, run.recipe.vllm)) as server:
            if not server.check_health():
                raise UserError(server.describe_failure())
    try:
        free_port()
    except OSError as error:
        raise UserError(f"No port can be opened on 127.0.0.1 ({error.strerror}). Bring the loopback up.") from error
    chosen = os.environ.get("SPA_PORT", "")
    ports = [int(chosen)] if chosen.isdigit() else [_TORCHRUN_PORT, _DEEPSPEED_PORT]
    for port in ports if run.recipe.hardware.devices > 1 else ():
        try:
            socket.create_server(("127.0.0.1", port)).close()
        except OSError as error:
            raise UserError(
                f"Port {port}, where the scripts' ranks meet, is taken. Stop the run that has it, or set SPA_PORT. "
                "`spa-rl run` does not use it."
            ) from error
    return "free"


# A run makes these itself. It checks the model when it reaches it, and finds its own ports.
BEFORE_A_RUN: dict[str, Callable[[Run, Stages], str]] = {
    "GPUs": check_gpus,
    "Driver": check_driver,
    "Packages": check_packages,
    "Data": check_data,
    "Layout": check_layout,
}
ALL = BEFORE_A_RUN | {"Model": check_named_model, "Ports": check_ports}
