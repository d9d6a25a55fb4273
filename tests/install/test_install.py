"""The package as users get it. `make test-install` runs these; they build it, so they need pip's index."""

import json
import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).parents[2]


def built_wheel(folder):
    subprocess.run([sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "-w", folder, ROOT], check=True)
    return next(folder.glob("*.whl"))


def install(source, tmp_path):
    venv.create(tmp_path / "venv", with_pip=True)
    programs, packages = tmp_path / "venv" / "bin", next((tmp_path / "venv").glob("lib/*/site-packages"))
    subprocess.run([programs / "pip", "install", "--quiet", "--no-deps", source], check=True)
    # Borrow the pinned libraries. The checkout stays out of sight, as their own .pth files are not read.
    (packages / "pinned.pth").write_text(site.getsitepackages()[0])

    where = subprocess.check_output([programs / "python", "-c", "import spa_rl; print(spa_rl.__file__)"], cwd=tmp_path)
    assert Path(where.decode().strip()).is_relative_to(packages)
    return programs


def run_example(programs, name, folder):
    assert len(Path(shutil.copy(ROOT / "examples" / name, folder)).read_text().splitlines()) <= 40
    return subprocess.check_output([programs / "python", name], cwd=folder, text=True)


def test_a_wheel_runs_smoke_and_the_example_methods_outside_the_checkout(tmp_path):
    programs = install(built_wheel(tmp_path), tmp_path)
    subprocess.run([programs / "spa-rl", "run", "smoke"], cwd=tmp_path, check=True)
    assert "credit +" in run_example(programs, "look_inside.py", tmp_path)
    run = shutil.copytree(tmp_path / "runs" / "smoke", tmp_path / "runs" / "examples")
    for name in ("advantage.py", "loss.py", "credit.py"):
        assert "after" in run_example(programs, name, tmp_path)
        assert f"{name}:" in (run / "recipe.toml").read_text()
        assert json.loads((run / "ppo" / "log.jsonl").read_text().splitlines()[-1])["gradient_share"] > 0


def test_a_git_url_runs_the_example_environment_which_learns(tmp_path):
    run_example(install(f"git+{ROOT.as_uri()}", tmp_path), "environment.py", tmp_path)
    assert json.loads((tmp_path / "runs" / "corridor" / "comparison.json").read_text())["uplift"]
