"""Which pins a machine gets, and where its environments and caches go."""

import os
import subprocess
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[2]
NO_DRIVER = "echo 'NVIDIA-SMI has failed'; exit 9"


@pytest.fixture
def bash(tmp_path):
    """Runs in `tmp_path`, on a machine whose nvidia-smi is the command `smi`."""

    def run(*arguments, smi="echo 550.54.15", status=0, **variables):
        program = tmp_path / "nvidia-smi"
        program.write_text(f"#!/bin/sh\n{smi}\n")
        program.chmod(0o755)
        machine = {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}", "HOME": str(tmp_path / "home")}
        environment = machine | {"SPA_WORK": "data disk"} | variables
        result = subprocess.run(["bash", *arguments], cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert result.returncode == status, result.stderr
        return result.stdout + result.stderr

    return run


@pytest.fixture
def exported(bash):
    def read(**variables):
        printed = bash("-c", f"source '{ROOT}/scripts/settings.sh' && env", **variables)
        return dict(line.split("=", 1) for line in printed.splitlines())

    return read


def pins(name):
    lines = (ROOT / "requirements" / name).read_text().splitlines()
    return dict(line.split("==") for line in lines)


@pytest.mark.parametrize(
    ("machine", "cuda"),
    [
        ({"smi": "echo 525.60.13"}, 12),
        ({"smi": "echo 579.99"}, 12),
        ({"smi": "echo 580.65.06"}, 13),
        ({"smi": NO_DRIVER}, 12),
        ({"smi": "echo 535.104.05", "SPA_CUDA": "13"}, 13),
    ],
)
def test_step_0_names_pins_whose_cuda_the_driver_runs(bash, machine, cuda):
    printed = bash(ROOT / "scripts" / "00_check_machine.sh", **machine)
    name = printed.partition(f"Pins: CUDA {cuda} (requirements/")[2].partition(")")[0]
    for file in (name, name.replace("SPA", "RL_train")):
        assert [package for package in pins(file) if package.startswith("nvidia-nccl")] == [f"nvidia-nccl-cu{cuda}"]


@pytest.mark.parametrize("step", ["00_check_machine.sh", "02_create_environments.sh"])
@pytest.mark.parametrize(
    ("machine", "message"),
    [
        ({"smi": "echo 470.82.01"}, "Driver 470.82.01 is too old"),
        ({"smi": "echo '[N/A]'"}, "gave '[N/A]' for the driver's version"),
        ({"SPA_CUDA": "12.8"}, "It must be 12 or 13"),
    ],
)
@pytest.mark.slow
def test_a_machine_that_no_pins_suit_is_refused(bash, step, machine, message):
    assert message in bash(ROOT / "scripts" / step, status=2, SPA_CONDA="none", **machine)


def test_step_2_does_not_mix_two_cudas_in_one_environment(bash, tmp_path):
    folder = tmp_path / "data disk" / "store" / "envs" / "SPA"
    for part in ("conda-meta", "lib/python3.11/site-packages/nvidia_nccl_cu13-2.30.7.dist-info"):
        (folder / part).mkdir(parents=True)
    script = ROOT / "scripts" / "02_create_environments.sh"
    printed = bash(script, status=2, SPA_CONDA="micromamba", PIP_NO_INDEX="1")
    assert f"micromamba env remove --prefix '{folder}'" in printed


@pytest.mark.parametrize("ending", [".txt", "-cuda12.txt"])
def test_both_environments_have_the_same_versions_and_the_package_allows_them(ending):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    everything, trainers = pins(f"SPA{ending}"), pins(f"RL_train{ending}")
    assert trainers.items() < everything.items()
    for pinned, more in ((trainers, []), (everything, extras["vllm"] + extras["modelscope"])):
        for needed in map(Requirement, project["dependencies"] + extras["deepspeed"] + more):
            assert pinned[canonicalize_name(needed.name)] in needed.specifier, needed


@pytest.mark.parametrize(("variables", "store"), [({}, "data disk/store"), ({"SPA_STORE": "other"}, "other")])
def test_caches_go_in_the_store(exported, tmp_path, variables, store):
    found = exported(**variables)
    for name in ("PIP_CACHE_DIR", "HF_HUB_CACHE", "MODELSCOPE_CACHE", "VLLM_CACHE_ROOT", "TRITON_CACHE_DIR"):
        assert Path(found[name]).is_relative_to(tmp_path / store)


def test_a_cache_that_has_a_place_stays_there(exported):
    found = exported(HF_HOME="/models", PIP_CACHE_DIR="/wheels")
    assert "HF_HUB_CACHE" not in found and found["PIP_CACHE_DIR"] == "/wheels"


def test_xet_is_off_only_with_a_mirror(exported):
    assert exported(HF_ENDPOINT="http://127.0.0.1:1")["HF_HUB_DISABLE_XET"] == "1"
    assert "HF_HUB_DISABLE_XET" not in exported()
