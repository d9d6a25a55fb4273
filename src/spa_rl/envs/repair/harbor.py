"""Harbor's task folders."""

import json
import re
import shlex
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path, PurePosixPath

from spa_rl.config.loading import read_toml
from spa_rl.config.tasks import RepairConfig
from spa_rl.envs.repair.boxes import Box, Container, call, container_program
from spa_rl.envs.repair.task import Grade, RepairTask, archive_of, folder_digest, must, unpack
from spa_rl.runtime import user_code
from spa_rl.runtime.errors import UserError
from spa_rl.runtime.files import read_text

_USUAL_WORKDIR = "/app"
_REWARDS = "/logs/verifier"


class HarborTask(RepairTask):
    def __init__(self, folder: Path, settings: RepairConfig, packages: Sequence[Path]) -> None:
        super().__init__(settings, packages)
        self._folder = folder
        self.name = folder.resolve().name
        self.statement = read_text(folder / "instruction.md").replace("\r\n", "\n").strip()
        self.digest = folder_digest(folder)
        if not (folder / "tests" / "test.sh").is_file():
            raise UserError(f"{folder} has no tests/test.sh. Add it, or remove the task.")
        described = read_toml(folder / "task.toml")
        self._test_seconds = described.get("verifier", {}).get("timeout_sec", settings.test_seconds)
        self._solving_seconds = described.get("agent", {}).get("timeout_sec", settings.test_seconds)
        self._ready_image = described.get("environment", {}).get("docker_image")
        dockerfile = folder / "environment" / "Dockerfile"
        self._workdir, self._copies = _read_dockerfile(dockerfile) if not self._ready_image else (_USUAL_WORKDIR, None)

    def clean_copy(self) -> Box:
        if self._copies is None:
            return Container(self._image, self._workdir, self.settings)
        return self._sandbox_with(archive_of(self._copies), self._workdir)

    def solve(self, box: Box) -> None:
        self._bring(box, "solution")
        if (result := box.run("bash /solution/solve.sh", self._solving_seconds)).status != 0:
            raise OSError(f"solution/solve.sh failed: {result.text.strip()[-300:]}")

    def test(self, box: Box) -> Grade:
        self._bring(box, "tests")
        must(box, f"rm -rf {_REWARDS} && mkdir -p {_REWARDS}")
        if (run := box.run("bash /tests/test.sh", self._test_seconds)).status is None:
            return Grade(0.0, "the tests ran out of time")
        written = box.run(f"cat {_REWARDS}/reward.txt 2>/dev/null || cat {_REWARDS}/reward.json", self._test_seconds)
        if (reward := _reward_in(written.text)) is None:
            return Grade(0.0, "the tests wrote no reward", run.text.strip()[-300:])
        return Grade(reward, "a test still fails" if reward < 1 else "", run.text.strip()[-300:])

    def _bring(self, box: Box, name: str) -> None:
        must(box, f"mkdir -p /{name}")
        unpack(box, archive_of({self._folder / name: "."}), f"/{name}")

    @cached_property
    def _image(self) -> str:
        program = container_program(self.settings)
        return self._ready_image or call(program, "build", "--quiet", str(self._folder / "environment")).split()[-1]


def _reward_in(text: str) -> float | None:
    """A number, or an object with a `reward` or with one value."""
    try:
        value = json.loads(text)
    except ValueError:
        return None
    if isinstance(value, dict):
        value = next(iter(value.values())) if len(value) == 1 else value.get("reward")
    return user_code.as_reward(value)


def _read_dockerfile(path: Path) -> tuple[str, dict[Path, str] | None]:
    """Its working folder and, if it only copies files there from a Python image, each one's name in that folder."""
    # dockerfile-parse would replace only the next two lines: it does not split the arguments of COPY.
    lines = re.sub(r"\\\r?\n", " ", read_text(path)).splitlines()
    steps = [line.split(None, 1) for line in lines if len(line.split()) > 1 and not line.lstrip().startswith("#")]
    workdir = PurePosixPath("/")
    targets: dict[Path, PurePosixPath] = {}
    is_plain = True
    for verb, rest in ((verb.upper(), rest.strip()) for verb, rest in steps):
        if verb == "WORKDIR":
            workdir /= rest
        elif verb == "COPY" and not re.search(r"^--|[$\[<]", rest):
            *patterns, target = shlex.split(rest)
            for source in (source for pattern in patterns for source in _sources(path, pattern)):
                into_folder = source.is_file() and (target.endswith(("/", ".")) or workdir / target == workdir)
                targets[source] = workdir / target / (source.name if into_folder else "")
        elif verb == "FROM":
            is_plain &= bool(re.fullmatch(r"(docker\.io/)?(library/)?python(:\S+)?", rest))
        else:
            is_plain &= verb in ("CMD", "LABEL")
    folder = _USUAL_WORKDIR if workdir == PurePosixPath("/") else str(workdir)
    is_plain &= all(target.is_relative_to(folder) for target in targets.values()) and len(Path(folder).parts) == 2
    return folder, {source: str(target.relative_to(folder)) for source, target in targets.items()} if is_plain else None


def _sources(dockerfile: Path, pattern: str) -> list[Path]:
    context = dockerfile.parent.resolve()
    found = [context] if pattern.strip("./") == "" else sorted(context.glob(pattern.strip("/")))
    if not found or not all(path.resolve().is_relative_to(context) for path in found):
        raise UserError(f"{dockerfile} copies {pattern}, which is not in its folder. Correct it, or remove the task.")
    return found
