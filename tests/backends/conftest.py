"""Real DeepSpeed on CPU ranks, and servers behind the vLLM client."""

import os
import shlex
import subprocess
import sys
import tempfile
import threading
from contextlib import ExitStack
from pathlib import Path

import podman
import pytest
import torch
from helpers import untrained_model
from stand_in_server import StandIn


@pytest.fixture(scope="session")
def server_command():
    """SPA_RL_TEST_VLLM, such as "vllm serve", puts a real vLLM in the stand-in's place."""
    real = os.environ.get("SPA_RL_TEST_VLLM")
    return shlex.split(real) if real else [sys.executable, str(Path(__file__).with_name("stand_in_server.py"))]


@pytest.fixture(scope="session")
def sharing(server_command):
    """vLLM's CPU build refuses the flag. Its routes for sleep still pause it and drop its cache."""
    arguments = [] if torch.cuda.is_available() else ["--no-enable-sleep-mode"]
    server = {"rollout.engine": "vllm", "vllm.command": server_command, "vllm.arguments": arguments}
    return server | {"vllm.share_devices": True}


@pytest.fixture(scope="session")
def model_folder(renderer, tmp_path_factory):
    """Its own defaults ask for top-k, as Qwen3's do. vLLM needs heads of at least 32."""
    folder = tmp_path_factory.mktemp("model")
    model = untrained_model(renderer, hidden_size=128, initializer_range=0.08, tie_word_embeddings=False)
    model.generation_config.update(do_sample=True, top_k=1, top_p=0.1)
    model.save_pretrained(folder)
    renderer.save(folder)
    return folder


@pytest.fixture
def serve(model_folder):
    """Starts a stand-in in this process, where a test can look inside it."""
    with ExitStack() as stack:

        def start(**options):
            server = stack.enter_context(StandIn(model_folder, **options))
            threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
            stack.callback(server.shutdown)
            return server

        yield start


@pytest.fixture(scope="session")
def container_engine(unavailable):
    """Podman's settings for the whole session. A recipe must name it, since `docker` may be somebody else's."""
    if not podman.is_usable():
        unavailable("The tests of containers need root, podman and runc.")
    with tempfile.TemporaryDirectory() as scratch, pytest.MonkeyPatch.context() as patch:
        for name, value in podman.environment_for(Path(scratch)).items():
            patch.setenv(name, value)
        podman.import_base(Path(scratch))
        yield {"repair.containers": "podman", "repair.always_containers": True}
        podman.podman("rm", "--all", "--force", "--time=0")
        for mounted in ("store/overlay", "store/overlay-containers"):
            subprocess.run(["umount", "--lazy", Path(scratch, mounted)], capture_output=True)
