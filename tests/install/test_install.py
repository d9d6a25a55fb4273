"""The package as users get it. `make test-install` runs these; they build it, so they need pip's index."""

import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def built_wheel(folder):
    subprocess.run([sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "-w", folder, ROOT], check=True)
    return next(folder.glob("*.whl"))


@pytest.mark.parametrize("source", [built_wheel, lambda _: f"git+{ROOT.as_uri()}"], ids=["wheel", "git"])
def test_an_installed_copy_runs_smoke_outside_the_checkout(source, tmp_path):
    venv.create(tmp_path / "venv", with_pip=True)
    programs, packages = tmp_path / "venv" / "bin", next((tmp_path / "venv").glob("lib/*/site-packages"))
    subprocess.run([programs / "pip", "install", "--quiet", "--no-deps", source(tmp_path)], check=True)
    # Borrow the pinned libraries. The checkout stays out of sight, as their own .pth files are not read.
    (packages / "pinned.pth").write_text(site.getsitepackages()[0])

    where = subprocess.check_output([programs / "python", "-c", "import spa_rl; print(spa_rl.__file__)"], cwd=tmp_path)
    assert Path(where.decode().strip()).is_relative_to(packages)
    subprocess.run([programs / "spa-rl", "run", "smoke"], cwd=tmp_path, check=True)
    assert (tmp_path / "runs" / "smoke" / "comparison.json").is_file()
