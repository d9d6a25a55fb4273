"""vLLM servers, ours or the user's: starting them, knowing which are up, and stopping ours."""

import json
import os
import shutil
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import httpx

from spa_rl.config.rollout import VllmConfig
from spa_rl.models.vision import family_of
from spa_rl.rollout.engine import EngineSetup
from spa_rl.runtime import world
from spa_rl.runtime.console import say, warn
from spa_rl.runtime.errors import STOP_ASKED, UserError
from spa_rl.runtime.processes import Child
from spa_rl.runtime.secrets import expand

_MAX_RESTARTS = 3
_LOG_LINES_SHOWN = 20
_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)


class Server:
    """A vLLM server that somebody else has started."""

    def __init__(self, url: str, settings: VllmConfig, socket_file: Path | None = None) -> None:
        self.url = expand(url).rstrip("/").removesuffix("/v1")
        key = os.environ.get("VLLM_API_KEY")
        # vLLM closes a connection that idles for 5 seconds, so we let go of it sooner.
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=None, keepalive_expiry=2)
        self.client = httpx.Client(
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=httpx.Timeout(settings.patience_seconds, connect=5),
            transport=httpx.HTTPTransport(uds=str(socket_file) if socket_file else None, limits=limits),
            trust_env=False,  # A proxy meant for downloads must not be asked for 127.0.0.1.
        )
        self.up = False
        self.model_id = ""
        self.folder = Path()
        # Whether its log-probabilities come after the temperature, and so after top-p and top-k too.
        self.applies_temperature = False
        # What it is known to have been sent.
        self.adapter: str | None = None
        self.weights: Path | None = None
        self.loading = threading.Lock()

    @property
    def lost(self) -> bool:
        """Waiting for it is of no use."""
        return False

    def post(self, route: str, body: dict[str, Any], **options: Any) -> httpx.Response:
        return self.client.post(self.url + route, json=body, **options)

    def is_healthy(self) -> bool:
        try:
            return self.client.get(f"{self.url}/health", timeout=2).is_success
        except httpx.TransportError:
            return False

    def check_health(self) -> bool:
        self.up = self.is_healthy()
        return self.up

    def note_failure(self) -> None:
        self.up = False
        self.weights = None  # It may come back with its first ones, and under the same name.

    def revive(self) -> None:
        self.check_health()

    def identify(self, model: Path, max_context: int) -> None:
        """Results would be put down to the wrong model if the server held another."""
        response = self.client.get(f"{self.url}/v1/models")
        if not response.is_success:
            raise UserError(f"{self.url}/v1/models answered {response.status_code}. Check vllm.urls and VLLM_API_KEY.")
        cards = [card for card in response.json()["data"] if not card.get("parent")]
        for card in cards:
            if model.resolve() in (Path(card["id"]).resolve(), Path(card.get("root") or card["id"]).resolve()):
                if (card.get("max_model_len") or max_context) < max_context:
                    raise UserError(
                        f"{self.url} has too short a context length. Start it with --max-model-len {max_context}."
                    )
                self.model_id = card["id"]
                self.folder = Path(card.get("root") or card["id"])
                return
        raise UserError(
            f"{self.url} serves {[card['id'] for card in cards]}, but this stage needs {model.resolve()}. "
            "Serve that folder. For a copy of it, give that path as --served-model-name."
        )

    def describe_failure(self) -> str:
        return f"{self.url} does not answer. Start it, or correct vllm.urls."

    def close(self) -> None:
        self.client.close()


class OwnServer(Server):
    """A vLLM server that we start, on a private socket file. On a port, any local user could replace its weights."""

    def __init__(self, command: list[str], environment: dict[str, str], log: Path, settings: VllmConfig) -> None:
        self._private = tempfile.TemporaryDirectory(prefix="vllm-")
        self._socket_file = Path(self._private.name, "socket")
        super().__init__(f"http://{log.stem.replace('_', '-')}", settings, self._socket_file)
        self._command = command
        self._environment = environment
        self._log = log
        self._restarts_left = 0  # One that cannot start will not start the next time either.
        self._start()

    @property
    def lost(self) -> bool:
        return self.process.exit_status is not None and not self._restarts_left

    def identify(self, model: Path, max_context: int) -> None:
        super().identify(model, max_context)
        self._restarts_left = _MAX_RESTARTS

    def revive(self) -> None:
        if self.process.exit_status is not None:
            self.process.stop()  # Its workers may still hold the GPU.
            if self._restarts_left:
                warn(f"Restarting a server. {self.describe_failure()}")
                self._restarts_left -= 1
                self._start()
        self.check_health()

    def describe_failure(self) -> str:
        status = self.process.exit_status
        state = "does not answer" if status is None else f"ended with status {status}"
        tail = self._log.read_text(encoding="utf-8", errors="replace").splitlines()[-_LOG_LINES_SHOWN:]
        return "\n    ".join([f"The server at {self.url} {state}. The end of {self._log}:", *tail])

    def close(self) -> None:
        self.process.stop()
        super().close()
        self._private.cleanup()

    def _start(self) -> None:
        self._socket_file.unlink(missing_ok=True)
        self.adapter = self.weights = None
        self._log.parent.mkdir(parents=True, exist_ok=True)
        with self._log.open("ab") as log:
            self.process = Child([*self._command, "--uds", str(self._socket_file)], self._environment, log)


@contextmanager
def open_servers(setup: EngineSetup) -> Iterator[list[Server]]:
    """Healthy servers of the model: those of `vllm.urls`, or else new ones on the setup's GPUs."""
    settings = setup.recipe.vllm
    was_stop_asked = STOP_ASKED.is_set()
    with ExitStack() as stack:
        servers = [Server(url, settings) for url in settings.urls]
        for server in servers:
            stack.callback(server.close)
        width = settings.tensor_parallel
        for number in range(0 if settings.urls else len(setup.gpus) // width):
            gpus = ",".join(setup.gpus[number * width : (number + 1) * width])
            command = _command(setup)
            log = setup.logs / (f"model_worker_{number}.log" if number else "model_worker.log")
            servers.append(OwnServer(command, _environment(setup, gpus, command[0]), log, settings))
            stack.callback(servers[-1].close)
        say(f"  waiting for vLLM at {', '.join(server.url for server in servers)}")
        deadline = time.monotonic() + settings.patience_seconds
        while waiting := [server for server in servers if not server.check_health()]:
            if failed := [server for server in waiting if server.lost or time.monotonic() > deadline]:
                raise UserError(failed[0].describe_failure())
            # Python drops a signal's exception if it is raised inside a finalizer.
            if STOP_ASKED.is_set() and not was_stop_asked:
                raise KeyboardInterrupt
            time.sleep(0.25)
        for server in servers:
            server.identify(setup.model, setup.recipe.model.max_context)
        yield servers


def find_program(settings: VllmConfig) -> str:
    """Looks beside this Python too, since its environment need not be activated."""
    name = expand(settings.command[0])
    if program := shutil.which(name, path=os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])):
        return program
    raise UserError(
        f"There is no program {name}. Use the SPA environment, give the path of vLLM in vllm.command, "
        "attach to servers with vllm.urls, or set rollout.engine=local."
    )


def _command(setup: EngineSetup) -> list[str]:
    recipe = setup.recipe
    settings = recipe.vllm
    options = {
        "--dtype": "float32" if recipe.model.precision == "fp32" else "bfloat16",
        "--max-model-len": recipe.model.max_context,
        "--gpu-memory-utilization": settings.gpu_share,
        # Otherwise the model's own top-p and top-k would apply.
        "--generation-config": "vllm",
        "--logprobs-mode": "processed_logprobs",
    }
    switches = ["--enable-prefix-caching", "--disable-uvicorn-access-log"]
    if settings.tensor_parallel > 1:
        options["--tensor-parallel-size"] = settings.tensor_parallel
    if lora_rank := setup.lora_rank:
        options["--max-lora-rank"] = next((rank for rank in _LORA_RANKS if rank >= lora_rank), lora_rank)
        switches.append("--enable-lora")
    if family_of(setup.model):
        switches.append("--trust-request-chat-template")
        options["--limit-mm-per-prompt"] = '{"video": 0}'
        if recipe.model.processor_options:
            options["--mm-processor-kwargs"] = json.dumps(recipe.model.processor_options)
    if setup.shares_devices:
        switches.append("--enable-sleep-mode")
    flags = [str(word) for option in options.items() for word in option]
    model = str(setup.model.resolve())
    return [
        find_program(settings),
        *expand(settings.command[1:]),
        model,
        *flags,
        *switches,
        *expand(settings.arguments),
    ]


def _environment(setup: EngineSetup, gpus: str, program: str) -> dict[str, str]:
    # flashinfer's sampler is compiled on first use, and training asks for neither top-p nor top-k.
    defaults = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "VLLM_USE_FLASHINFER_SAMPLER": "0"}
    environment = defaults | world.environment_without_rank()
    # Those are the trainer's choice, and vLLM cannot sleep with expandable segments.
    for name in ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"):
        environment.pop(name, None)
    if setup.shares_devices or (setup.follows_training and not setup.lora_rank):
        environment["VLLM_SERVER_DEV_MODE"] = "1"  # It opens the routes for sleep and for new weights.
    return environment | {
        # The processes of one server talk to each other, and to no other machine.
        **world.LOOPBACK_ONLY,
        "CUDA_VISIBLE_DEVICES": gpus,
        "PATH": os.pathsep.join([str(Path(program).parent), *os.get_exec_path()]),
        "VLLM_ALLOW_RUNTIME_LORA_UPDATING": str(bool(setup.lora_rank)),
    }
