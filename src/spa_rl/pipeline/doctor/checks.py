"""The checks before a run starts. Each check says what it found, or raises `UserError` with the remedy."""

import os
import socket
from collections.abc import Callable, Collection
from contextlib import closing
from importlib.metadata import PackageNotFoundError, version
from statistics import fmean

import torch
from transformers import AutoTokenizer

from spa_rl.algorithms.shaping import require_groups_for_credit, require_useful_estimator
from spa_rl.data.chat_template import Prompt
from spa_rl.data.renderer import Renderer
from spa_rl.models.checks import examine_model, require_sight
from spa_rl.models.hubs import MODELSCOPE_PREFIX, fetch_model
from spa_rl.pipeline.doctor.memory import GIB
from spa_rl.pipeline.doctor.workload import image_token_counts
from spa_rl.pipeline.layout import TRAINERS, check_servers, check_trainer
from spa_rl.pipeline.rendering import chat_template_of
from spa_rl.pipeline.resuming import begun_with
from spa_rl.pipeline.run import Run
from spa_rl.rollout.engines.vllm.servers import Server, find_program
from spa_rl.rollout.placement import count_servers
from spa_rl.runtime import world
from spa_rl.runtime.cores import own_cores
from spa_rl.runtime.errors import UserError
from spa_rl.runtime.gpu_specs import find_gpus
from spa_rl.runtime.ranks import why_cuda_fails
from spa_rl.runtime.user_code import source_of
from spa_rl.trainers.rl.teacher import check_teacher

Stages = Collection[str]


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
    if reason := why_cuda_fails():
        if run.recipe.hardware.gpu_gib:
            raise UserError(reason)
        return f"the CPU does the work. {reason}"
    return f"driver {gpus[0].driver}, torch {torch.__version__}" if (gpus := find_gpus()) else "none"


def check_cores(run: Run, stages: Stages) -> str:
    cores = own_cores()
    found = f"{cores} of the host's {os.cpu_count()}"
    if run.recipe.hardware.gpu_gib and cores < run.recipe.hardware.devices:
        raise UserError(
            f"This process may use {found} cores, and each of {run.recipe.hardware.devices} GPUs needs one. "
            "Raise the container's limit, or lower hardware.devices."
        )
    return found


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
    check_servers(run.recipe)
    for stage in TRAINERS:
        if stage in stages:
            check_trainer(run.recipe, stage)
    return "the trainers and servers fit the devices"


def check_method(run: Run, stages: Stages) -> str:
    """Training that has begun may go on as it began."""
    credit = run.recipe.rewards.part("credit")
    if credit.is_users and not run.source.can_replay and b"continue_from(" in source_of(credit.name).read_bytes():
        raise UserError(f"{credit} calls continue_from, and an agent program cannot be replayed. Use another method.")
    if "ppo" in stages and run.recipe.teacher.model and run.recipe.model.name:
        student = AutoTokenizer.from_pretrained(
            fetch_model(run.recipe.model.name, weights=False), trust_remote_code=False
        )
        check_teacher(run.recipe, student)
    if "ppo" in stages and not run.path("ppo").exists() and begun_with(run.path("ppo")) is None:
        require_groups_for_credit(run.recipe)
        if "prm" in stages and not run.path("prm").exists():
            require_useful_estimator(run.recipe)
    return "the credit method has the episodes that it needs"


def check_named_model(run: Run, stages: Stages) -> str:
    name = run.recipe.model.name
    found = examine_model(name, run.recipe) + _describe_images(run) if name else "a tiny one that the run builds"
    try:
        tools = run.source.tools
    except (UserError, OSError):
        return found  # The check of the data says why.
    prompt = Prompt(preamble=[], chat_template=chat_template_of(run.recipe))
    if tools and not name and not prompt.chat_template:
        raise UserError("The tasks have tools, so the tiny model needs prompt.chat_template=chatml-tools.")
    if tools and name:
        Renderer.load(fetch_model(name, weights=False), prompt).context_ids([], "", tools=tools)
    return found


def _describe_images(run: Run) -> str:
    try:
        if not run.source.sample_images():
            return ""
    except UserError:
        return ""  # The check of the data says why.
    require_sight(run.base_model, run.recipe)
    counts = image_token_counts(run)
    if max(counts) >= run.recipe.model.max_context:
        raise UserError(
            f"A task's images take {max(counts)} tokens, and model.max_context is {run.recipe.model.max_context}. "
            "Raise it, or lower model.max_pixels."
        )
    return f" In {len(counts)} tasks, images take {fmean(counts):.0f} tokens on average, and at most {max(counts)}."


def check_node(run: Run, stages: Stages) -> None:
    """Check what each node needs for itself. Node 0 checks the rest."""
    for check in (check_gpus, check_driver, check_packages):
        check(run, stages)


def check_ports(run: Run, stages: Stages) -> str:
    for url in run.recipe.vllm.urls:
        with closing(Server(url, run.recipe.vllm)) as server:
            if not server.check_health():
                raise UserError(server.describe_failure())
    try:
        socket.create_server(("127.0.0.1", 0)).close()
    except OSError as error:
        raise UserError(
            f"No port can be opened on 127.0.0.1 ({error.strerror}). Turn on the loopback network interface."
        ) from error
    return "free"


# A run makes these itself. It checks the model when it reaches it, and finds its own ports.
BEFORE_A_RUN: dict[str, Callable[[Run, Stages], str]] = {
    "GPUs": check_gpus,
    "Driver": check_driver,
    "Packages": check_packages,
    "Data": check_data,
    "Layout": check_layout,
    "Method": check_method,
}
ALL = BEFORE_A_RUN | {"Model": check_named_model, "Ports": check_ports, "Cores": check_cores}
