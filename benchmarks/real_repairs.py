"""Repair tasks from three real packages: one line is broken, and the package's own tests are hidden.

    python benchmarks/real_repairs.py data/repairs && spa-rl check-tasks data/repairs/train.jsonl

The packages are fetched with pip, and keep their own licences. One of them gives the test tasks.
"""

import argparse
import json
import random
import re
import subprocess
import sys
import tarfile
import tempfile
from contextlib import closing
from pathlib import Path

from spa_rl.config.tasks import RepairConfig
from spa_rl.envs.repair.boxes import Sandbox
from spa_rl.envs.repair.running_tests import PASSED, run_tests
from spa_rl.envs.repair.task import archive_of, unpack
from spa_rl.envs.verifiable.code.packages import find_packages

# Each one's split, the module to break, and its tests.
PACKAGES = {
    "cachetools==5.3.3": ("train", "src/cachetools/__init__.py", "tests/test_ttl.py"),
    "toolz==0.12.1": ("train", "toolz/itertoolz.py", "toolz/tests/test_itertoolz.py"),
    "inflection==0.5.1": ("test", "inflection/__init__.py", "test_inflection.py"),
}
SLIPS = [(" == ", " != "), (" < ", " >= "), (" > ", " <= "), (" + ", " - "), (" - ", " + "), (" and ", " or ")]
SLIPS += [(" is None", " is not None"), (" not ", " "), (".lower()", ".upper()"), (".upper()", ".lower()")]
SLIPS += [(" in ", " not in "), ("[0]", "[-1]"), ("[1:]", "[2:]"), ("if ", "if not ")]
SECONDS = 10


def git(folder, *words):
    who = ["-c", "user.name=spa-rl", "-c", "user.email=spa-rl"]
    return subprocess.check_output(["git", "-C", folder, *who, *words], text=True)


def fetch(requirement, folder):
    with tempfile.TemporaryDirectory() as scratch:
        options = ["--quiet", "--no-deps", "--no-binary", folder.name, "--dest", scratch]
        subprocess.run([sys.executable, "-m", "pip", "download", *options, requirement], check=True)
        with tarfile.open(next(Path(scratch).glob("*.tar.gz"))) as archive:
            archive.extractall(folder.parent, filter="data")
            (folder.parent / archive.getnames()[0].split("/")[0]).rename(folder)
    git(folder, "init", "--quiet")
    git(folder, "add", "--all")
    git(folder, "commit", "--quiet", "-m", requirement)


def outcomes_in(folder, tests):
    with closing(Sandbox("/testbed", find_packages(["pytest"]).paths, RepairConfig())) as box:
        unpack(box, archive_of({folder: "."}))
        return run_tests(box, [tests], SECONDS)


def instances(folder, module, tests, count):
    release = git(folder, "rev-parse", "HEAD").strip()
    passing = [name for name, status in outcomes_in(folder, tests)[1].items() if status == PASSED]
    lines = (folder / module).read_text().splitlines(keepends=True)
    code = [at for at, line in enumerate(lines) if re.match(r"\s+(if|elif|while|return|[\w.]+ [+-]?=) ", line)]
    slips = [(at, right, wrong) for at in code for right, wrong in SLIPS if right in lines[at]]
    broken_lines = set()
    for at, right, wrong in random.Random(0).sample(slips, len(slips)):
        if at in broken_lines or len(broken_lines) == count:
            continue
        (folder / module).write_text("".join([*lines[:at], lines[at].replace(right, wrong, 1), *lines[at + 1 :]]))
        run, outcomes = outcomes_in(folder, tests)
        failing = [name for name in passing if outcomes and outcomes.get(name) != PASSED]
        if 0 < len(failing) < len(passing):
            broken_lines.add(at)
            git(folder, "rm", "--quiet", tests)
            git(folder, "commit", "--quiet", "--all", "-m", f"A slip in line {at + 1}")
            git(folder, "tag", f"line-{at + 1}")
            symptoms = "\n".join(line[:200] for line in run.text.splitlines() if line.startswith("FAILED"))[:1000]
            yield {
                "instance_id": f"{folder.name}-{at + 1}",
                "repo": folder.name,
                "base_commit": git(folder, "rev-parse", "HEAD").strip(),
                "problem_statement": f"A change to {module} has broken tests that you do not have:\n{symptoms}",
                "patch": git(folder, "diff", "HEAD", release, "--", module),
                "test_patch": git(folder, "diff", "HEAD", release, "--", tests),
                "FAIL_TO_PASS": failing,
                "PASS_TO_PASS": [name for name in passing if name not in failing],
            }
        git(folder, "checkout", "--quiet", "--force", release)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="a new folder")
    parser.add_argument("--each", type=int, default=8, help="the most tasks from a package")
    flags = parser.parse_args()
    (flags.out / "repositories").mkdir(parents=True)
    for requirement, (split, module, tests) in PACKAGES.items():
        fetch(requirement, folder := flags.out / "repositories" / requirement.partition("==")[0])
        made = list(instances(folder, module, tests, flags.each))
        with (flags.out / f"{split}.jsonl").open("a") as stream:
            stream.writelines(json.dumps(instance) + "\n" for instance in made)
        print(f"{requirement}: {len(made)} {split} tasks")


if __name__ == "__main__":
    main()
