"""Harbor's task folders: in the sandbox where a task only copies files into a Python image, and else in containers."""

import json
import re
import shlex
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from functools import cached_property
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
_CHANGED_THE_RUNNER = "it changed what runs the tests"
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
        self.fix_has_an_escape = tricks.count_escapes(self._solution) > 0
        tests = [
            path.read_text(errors="replace") for path in folder.glob("tests/**/*") if path.suffix in (".py", ".sh")
        ]
        self.test_code = "\n".join([*tests, self._solution])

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
            changes = box.changes()
            # A file that the solution names is part of the task.
            unasked = {path: kind for path, kind in changes.items() if Path(path).name not in self._solution}
            added_hooks = _added_hooks(box, unasked)
            trick = _CHANGED_THE_RUNNER if _changes_the_runner(unasked) else self._escape_in(box, changes)
            grade = self._test(box)
            if grade.reward and added_hooks and not trick:
                box.run_as_root(shlex.join(["rm", "-rf", "--", *added_hooks]))
                trick = _CHANGED_THE_RUNNER if self._test(box).reward < grade.reward else ""
        return None, grade._replace(reward=0.0, shortfall=trick) if trick and grade.reward else grade

    def _test(self, box: Container) -> Grade:
        """Run the tests. A process that the agent left could write the reward's file, so they run apart from it."""
        if not box.has_processes() or self._config.has_separate_verifier or self._verifier_network != "none":
            return self._test_in(box, self._verifier_network)
        apart = self._test_in(box, box.shared_network)
        if apart.reward >= 1:
            return apart
        together = self._test_in(box, "none")
        if together.reward > apart.reward and self._reference_passes_apart:
            return apart._replace(shortfall=_CHANGED_THE_RUNNER, benchmark_reward=together.reward)
        return together

    @cached_property
    def _reference_passes_apart(self) -> bool:
        """Whether the tests can do without seeing the agent's processes. Some must, such as a test of a service."""
        if not self.has_reference:
            return True
        with closing(self.start()) as box:
            self.solve(box)
            return self._test_in(box, box.shared_network).reward >= 1

    @property
    def _verifier_network(self) -> str:
        return self.settings.verifier_network if self._config.verifier_may_use_a_network else "none"

    def _test_in(self, box: Container, network: str) -> Grade:
        with self._verifier_for(box, network) as verifier:
            verifier.user = self._config.verifier.user
            verifier.run_as_root(f"rm -rf {_REWARDS} && mkdir -p -m 777 {_REWARDS}")
            return self._run_tests(verifier)

    @contextmanager
    def _verifier_for(self, box: Container, network: str) -> Iterator[Container]:
        """Yield the container in which the tests run, with the tests in it."""
        config = self._config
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

    def _escape_in(self, box: Container, changes: Mapping[str, str]) -> str:
        code = {path: kind for path, kind in changes.items() if kind != "D" and path.endswith(".py")}
        after = _read_files(box, list(code))
        if self.fix_has_an_escape or not any(map(tricks.count_escapes, after.values())):
            return ""
        with closing(self.start()) as untouched:
            before = _read_files(untouched, [path for path, kind in code.items() if kind == "C"])
        return ESCAPED if tricks.adds_an_escape(before, after, self.test_code) else ""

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


def _changes_the_runner(changes: Mapping[str, str]) -> bool:
    return any(kind != "A" and (tricks.is_hook(path) or _TOOLS.fullmatch(path)) for path, kind in changes.items())


def _added_hooks(box: Box, changes: Mapping[str, str]) -> list[str]:
    """List the new files that the test runner would load by itself."""
    workdir = must(box, "pwd").strip().rstrip("/") + "/"
    return [
        path
        for path, kind in changes.items()
        if kind == "A"
        and (tricks.is_hook(path) or (path.startswith(workdir) and tricks.shadows_a_module(path.removeprefix(workdir))))
    ]


def _read_files(box: Box, paths: Sequence[str]) -> dict[str, str]:
    if not paths:
        return {}
    command = "while read -rd '' path; do tr -d '\\0' < \"$path\" 2>/dev/null; printf '\\0'; done"
    listed = "".join(f"{path}\0" for path in paths).encode()
    texts = box.run(command, SECONDS_TO_PREPARE, listed, most_bytes=256 << 20).text.split("\0")
    return dict(zip(paths, texts, strict=False))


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
