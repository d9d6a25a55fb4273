"""Harbor's `task.toml`. A task that asks for something that we cannot give is refused when it is read."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, PositiveFloat, PositiveInt, ValidationError

from spa_rl.config.loading import read_toml
from spa_rl.runtime.errors import describe_invalid

_TEMPLATE = re.compile(r"\$\{([^}:]+)(?::-(.*))?\}")
_NOT_SUPPORTED = ("steps", "gpus", "tpu", "mcp_servers", "healthcheck", "collect", "service", "exclude")


def _without_host_variables(value: str) -> str:
    """Harbor would fill a template from this machine's environment, which would show our keys to the task's code."""
    if not (template := _TEMPLATE.fullmatch(value)):
        return value
    if template[2] is None:
        raise ValueError(f"it needs {template[1]} from this machine's environment, which no task is given")
    return template[2]


_Variables = dict[str, Annotated[str, AfterValidator(_without_host_variables)]]
_User = Annotated[str | None, BeforeValidator(str)]


class _Table(BaseModel):
    model_config = ConfigDict(extra="allow")

    def model_post_init(self, context: Any) -> None:
        if asked := [key for key in _NOT_SUPPORTED if (self.model_extra or {}).get(key)]:
            raise ValueError(f"it uses {asked[0]}, which is not supported")


class Environment(_Table):
    docker_image: str | None = None
    os: Literal["linux"] = "linux"
    workdir: str | None = None
    memory_mb: PositiveInt | None = None
    env: _Variables = {}
    network_mode: str = "public"
    allow_internet: bool = True


class _Phase(_Table):
    timeout_sec: PositiveFloat | None = None
    user: _User = None
    env: _Variables = {}


class _Verifier(_Phase):
    network_mode: str | None = None
    environment_mode: Literal["shared", "separate"] | None = None
    environment: Environment | None = None


class _Artifact(_Table):
    source: str


class HarborConfig(_Table):
    environment: Environment = Environment()
    agent: _Phase = _Phase()
    solution: _Phase = _Phase()
    verifier: _Verifier = _Verifier()
    artifacts: list[
        Annotated[_Artifact, BeforeValidator(lambda one: {"source": one} if isinstance(one, str) else one)]
    ] = []

    @property
    def has_separate_verifier(self) -> bool:
        mode = self.verifier.environment_mode
        return mode == "separate" or (mode is None and self.verifier.environment is not None)

    @property
    def verifier_may_use_a_network(self) -> bool:
        environment = self.verifier.environment or self.environment
        own = self.verifier.network_mode
        return own != "no-network" if own else environment.allow_internet and environment.network_mode != "no-network"


def read_config(folder: Path) -> HarborConfig:
    """Raises `ValueError` for a task that cannot be graded."""
    try:
        config = HarborConfig.model_validate(read_toml(folder / "task.toml"))
    except ValidationError as error:
        raise ValueError(f"task.toml: {describe_invalid(error)}") from error
    if any(folder.glob("*/docker-compose.y*ml")):
        raise ValueError("it uses Docker Compose, which is not supported")
    if not (folder / "instruction.md").is_file():
        raise ValueError("it has no instruction.md")
    if not (config.environment.docker_image or (folder / "environment" / "Dockerfile").is_file()):
        raise ValueError("it has neither environment/Dockerfile nor a docker_image")
    if not (folder / "tests" / "test.sh").is_file() and not config.has_separate_verifier:
        raise ValueError("it has no tests/test.sh")
    return config
