"""Harbor's task folders: in the sandbox where a task only copies files into a Python image, and else in containers."""

import json
import re
import shlex
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from spa_rl.config.tasks import RepairConfig
from spa_rl.envs.repair import tricks
from spa_rl.envs.repair.boxes import SECONDS_TO_PREPARE, Box, closing_on_error, must
from spa_rl.envs.repair.containers import Container, ContainerOptions, call, container_program
from spa_rl.envs.repair.dockerfile import read_dockerfile
from spa_rl.envs.repair.harbor_config import Environment, HarborConfig, read_config
from spa_rl.envs.repair.task import ESCAPED, Grade, PatchTask, RepairTask, archive_of, folder_digest, unpack
from spa_rl.runtime import user_code
from spa_rl.runtime.files import read_text

_REWARDS = "/logs/verifier"
_ARTIFACTS = "/logs/artifacts"
# A change to a file that the image has here could replace a program or a library that the tests run on.
_TOOLS = re.compile(r"(/usr(/local)?)?/s?bin/[^/]+|.*/(_pytest|pluggy|unittest)/.*\.py")


def read_harbor_task(folder: Path, settings: RepairConfig, packages: Sequence[Path]) -> RepairTask:
    config = read_config(folder)
    environment = config.environment
    needs_container = settings.always_containers or settings.verifier_network != "none" or environment.docker_image
    if not (needs_container or config.has_separate_verifier or config.agent.user or config.verifier.user):
        workdir, copies = read_dockerfile(folder / "environment" / "Dockerfile")
        if copies is not None and environment.workdir in (None, workdir):
            return _InSandbox(folder, config, settings, packages, workdir, copies)
    return _InContainers(folder, config, settings, packages)


class _HarborTask(RepairTask):
    def __init__(self, folder: Path, config: HarborConfig, settings: RepairConfig, packages: Sequence[Path]) -> None:
        super().__init__(settings, packages)
        self._folder = folder
        self._config = config
        self.name = folder.resolve().name
        self.statement = read_text(folder / "instruction.md").replace("\r\n", "\n").strip()
        self.digest = folder_digest(folder)
        self.has_reference = (folder / "solution" / "solve.sh").is_file()
        solution = [path.read_text(errors="replace") for path in folder.glob("solution/**/*") if path.is_file()]
        self._solution = "\n".join(solution)
        self.fix_has_an_escape = bool(re.search(tricks.ESCAPES, self._solution))

    def solve(self, box: Box) -> None:
        self._bring(box, "solution")
        seconds = self._config.agent.timeout_sec or self.settings.test_seconds
        result = box.run(_running("/solution/solve.sh", self._config.solution.env), seconds)
        if result.status != 0:
            raise OSError(f"solution/solve.sh failed: {result.text.strip()[-300:]}")

    def _run_tests(self, box: Box) -> Grade:
        verifier = self._config.verifier
        run = box.run(_running("/tests/test.sh", verifier.env), verifier.timeout_sec or self.settings.test_seconds)
        if run.status is None:
            return Grade(0.0, "the tests ran out of time")
        reward = _read_reward(box)
        if reward is None:
            return Grade(0.0, "the tests wrote no reward", run.text.strip()[-300:])
        return Grade(reward, "a test still fails" if reward < 1 else "", run.text.strip()[-300:], reward)

    def _bring(self, box: Box, name: str) -> None:
        unpack(box, archive_of({self._folder / name: "."}), f"/{name}")


class _InSandbox(_HarborTask, PatchTask):
    def __init__(
        self,
        folder: Path,
        config: HarborConfig,
        settings: RepairConfig,
        packages: Sequence[Path],
        workdir: str,
        copies: Mapping[Path, str],
    ) -> None:
        super().__init__(folder, config, settings, packages)
        self._workdir = workdir
        self._copies = copies

    def clean_copy(self, for_tests: bool) -> Box:
        return self._sandbox_with(archive_of(self._copies), self._workdir, self._config.environment.env)

    def test(self, box: Box) -> Grade:
        self._bring(box, "tests")
        must(box, f"mkdir -p {_REWARDS}")
        return self._run_tests(box)


class _InContainers(_HarborTask):
    """A Harbor task in containers. As in Harbor, the tests see all the agent's changes, so the image needs no git."""

    def __init__(self, folder: Path, config: HarborConfig, settings: RepairConfig, packages: Sequence[Path]) -> None:
        super().__init__(folder, config, settings, packages)
        self._images: dict[str, str] = {}
        self._building = threading.Lock()

    def start(self) -> Container:
        environment = self._config.environment
        with closing_on_error(
            Container(self._image_of("environment", environment), self.settings, _options(environment))
        ) as box:
            box.run_as_root(f"mkdir -p -m 777 /logs/agent {_REWARDS} {_ARTIFACTS}")
        box.user = self._config.agent.user
        return box

    def finish(self, box: Box | None, for_benchmark: bool = False, reuse: bool = True) -> tuple[None, Grade]:
        box = box or self.start()
        assert isinstance(box, Container)
        with closing(box):
            trick = self._trick_in(box)
            with self._verifier_for(box) as verifier:
                verifier.user = self._config.verifier.user
                verifier.run_as_root(f"rm -rf {_REWARDS} && mkdir -p -m 777 {_REWARDS}")
                grade = self._run_tests(verifier)
        return None, grade._replace(reward=0.0, shortfall=trick) if trick and grade.reward else grade

    @contextmanager
    def _verifier_for(self, box: Container) -> Iterator[Container]:
        """Yield the container in which the tests run, with the tests in it."""
        config = self._config
        network = self.settings.verifier_network if config.verifier_may_use_a_network else "none"
        environment = config.verifier.environment or config.environment
        options = replace(_options(environment), network=network)
        has_own_image = (self._folder / "tests" / "Dockerfile").is_file() or (
            config.verifier.environment and environment.docker_image
        )
        with ExitStack() as stack:
            if config.has_separate_verifier:
                if has_own_image:
                    image = self._image_of("tests", config.verifier.environment or Environment())
                else:
                    image = self._image_of("environment", config.environment)
                verifier = stack.enter_context(closing(Container(image, self.settings, options)))
                for path in (_ARTIFACTS, *(artifact.source for artifact in config.artifacts)):
                    box.copy_to(verifier, path)
            elif network != "none":
                # A running container cannot be given a network, so the tests get a copy of its files.
                image = box.save_as_image()
                stack.callback(self._remove_image, image)
                verifier = stack.enter_context(closing(Container(image, self.settings, options)))
            else:
                verifier = box
            if not (config.has_separate_verifier and has_own_image):
                self._bring(verifier, "tests")
            yield verifier

    def _trick_in(self, box: Container) -> str:
        """Name a change that could make the tests pass without doing the task, unless the solution names it too."""
        changes = box.changes()
        workdir = must(box, "pwd").strip().rstrip("/") + "/"
        for path, kind in changes.items():
            if Path(path).name in self._solution:
                continue
            is_new_module = (
                kind == "A" and path.startswith(workdir) and tricks.shadows_a_module(path.removeprefix(workdir))
            )
            if tricks.is_hook(path) or is_new_module or (kind != "A" and _TOOLS.fullmatch(path)):
                return "it changed what runs the tests"
        changed_code = [path for path, kind in changes.items() if kind != "D" and path.endswith(".py")]
        if self.fix_has_an_escape or not (now := _count_escapes(box, changed_code)):
            return ""
        with closing(self.start()) as untouched:
            return ESCAPED if now > _count_escapes(untouched, changed_code) else ""

    def _bring(self, box: Box, name: str) -> None:
        assert isinstance(box, Container)
        box.run_as_root(f"rm -rf /{name} && mkdir -m 777 /{name}")
        super()._bring(box, name)

    def _image_of(self, subfolder: str, environment: Environment) -> str:
        if environment.docker_image:
            return environment.docker_image
        with self._building:
            if subfolder not in self._images:
                context = str((self._folder / subfolder).absolute())
                self._images[subfolder] = call(container_program(self.settings), "build", "--quiet", context).split()[
                    -1
                ]
        return self._images[subfolder]

    def _remove_image(self, image: str) -> None:
        with suppress(OSError):
            program = container_program(self.settings)
            # Without this flag the engine would remove the task's own image too, which has no name.
            call(program, "rmi", "--no-prune", image)


def _options(environment: Environment) -> ContainerOptions:
    return ContainerOptions(environment.workdir, "none", environment.memory_mb, environment.env, keeps_processes=True)


def _running(script: str, variables: Mapping[str, str]) -> str:
    """Harbor runs a script by its own first line. bash runs one that has no such line."""
    exports = "".join(f"export {shlex.quote(f'{name}={value}')}; " for name, value in variables.items())
    return f"{exports}chmod +x {script} 2>/dev/null; if [ -x {script} ]; then {script}; else bash {script}; fi"


def _count_escapes(box: Box, paths: Sequence[str]) -> int:
    if not paths:
        return 0
    command = f"xargs -0 grep -shE {shlex.quote(tricks.ESCAPES)} --"
    return box.run(command, SECONDS_TO_PREPARE, "\0".join(paths).encode()).text.count("\n")


def _read_reward(box: Box) -> float | None:
    """Harbor reads reward.json first. Of several rewards there, the one that is called `reward` counts."""
    as_json = box.run(f"cat {_REWARDS}/reward.json", SECONDS_TO_PREPARE)
    try:
        if as_json.status == 0:
            value = json.loads(as_json.text)
        else:
            value = float(box.run(f"cat {_REWARDS}/reward.txt", SECONDS_TO_PREPARE).text)
    except ValueError:
        return None
    if isinstance(value, dict):
        value = next(iter(value.values())) if len(value) == 1 else value.get("reward")
    return user_code.as_reward(value)
