"""Each hub's own client, against a mirror on loopback."""

import hashlib
import json
import math
import os
import re
import shlex
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import parse_qs, urlparse

import pytest
from helpers import load
from launching import ENVIRONMENT, ROOT, run

COMMIT = "a" * 40
GUIDES = ("server.zh.md", "server.md")


@pytest.fixture
def files(model_folder):
    return {path.name: path.read_bytes() for path in model_folder.iterdir()} | {"pytorch_model.bin": b"a pickle"}


@pytest.fixture
def line():
    """`bytes_left` of weights pass before it goes dead."""
    return SimpleNamespace(bytes_left=math.inf, bytes_sent=0)


@pytest.fixture
def mirror(files, line):
    def answer(url):
        if url.path.endswith("/repo/files"):
            sums = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
            listed = [
                {"Path": name, "Name": name, "Type": "blob", "Size": len(files[name]), "Sha256": sums[name]}
                for name in files
            ]
            return {"Code": 200, "Success": True, "Data": {"Files": listed}}
        if url.path.endswith("/repo"):
            return files[parse_qs(url.query)["FilePath"][0]]
        if "/resolve/" in url.path:
            return files[url.path.rpartition("/")[2]]
        if "/tree/" in url.path:
            return [
                {"type": "file", "path": name, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
                for name, content in files.items()
            ]
        return {"id": "lab/tiny", "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = answer(urlparse(self.path))
            body = body if isinstance(body, bytes) else json.dumps(body).encode()
            start = int(self.headers.get("Range", "bytes=0-")[6:].partition("-")[0])
            self.send_response(206 if start else 200)
            for name, value in {
                "Content-Length": len(body) - start,
                "ETag": hashlib.sha1(body).hexdigest(),
                "X-Repo-Commit": COMMIT,
                # A mirror passes these on from the hub, and does not serve Xet.
                "X-Xet-Hash": hashlib.sha256(body).hexdigest(),
                "X-Xet-Refresh-Route": f"http://127.0.0.1:{self.server.server_port}/xet",
            }.items():
                self.send_header(name, str(value))
            self.end_headers()
            body = body[start:] if self.command == "GET" else b""
            if self.path.endswith(".safetensors"):
                body = body[: min(len(body), line.bytes_left)]
                line.bytes_left, line.bytes_sent = line.bytes_left - len(body), line.bytes_sent + len(body)
            self.wfile.write(body)

        do_HEAD = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize("name", ["lab/tiny", "modelscope:lab/tiny"])
def test_a_model_is_downloaded_whole_and_without_its_pickle(name, mirror, files, tmp_path):
    places = {"HF_HOME": tmp_path, "HOME": tmp_path, "HF_ENDPOINT": mirror, "MODELSCOPE_ENDPOINT": mirror}
    # Or ModelScope's client would ask a cloud's metadata service where it is.
    places |= {"MODELSCOPE_DOWNLOAD_INTRA_CLOUD": "false", "MODELSCOPE_DOWNLOAD_INTRA_CLOUD_REGION": "none"}
    run(["spa-rl", "download", name, "--out", tmp_path / "model"], **places)
    del files["pytorch_model.bin"]
    assert {path.name: path.read_bytes() for path in (tmp_path / "model").glob("[!.]*")} == files


def test_a_mirror_is_not_passed_by_for_xet_though_the_client_was_imported_first(mirror, files, tmp_path):
    program = "import huggingface_hub.constants, spa_rl.models.hubs as hubs; hubs.fetch_model('lab/tiny')"
    run(["env", "-u", "HF_HUB_DISABLE_XET", sys.executable, "-c", program], HF_HOME=tmp_path, HF_ENDPOINT=mirror)
    [weights] = tmp_path.rglob("model.safetensors")
    assert weights.read_bytes() == files["model.safetensors"]


def test_a_download_that_stopped_inside_a_shard_fetches_no_byte_twice(mirror, line, files, tmp_path):
    weights, places = files["model.safetensors"], {"HF_HOME": str(tmp_path), "HF_ENDPOINT": mirror}
    command = [sys.executable, "-m", "spa_rl", "download", "lab/tiny", "--out", tmp_path / "model"]
    for line.bytes_left, status in ((len(weights) // 2, 2), (math.inf, 0), (math.inf, 0)):
        assert subprocess.run(command, env=os.environ | places).returncode == status
    assert (tmp_path / "model" / "model.safetensors").read_bytes() == weights
    assert line.bytes_sent == len(weights)


def test_a_download_that_stopped_between_shards_is_not_taken_for_a_model(model, tmp_path, refused):
    model.save_pretrained(tmp_path, max_shard_size="50KB")
    lost = sorted(tmp_path.glob("*.safetensors"))[-1]
    lost.unlink()
    assert f"has no {lost.name}" in refused("download", tmp_path, "--out", tmp_path)


@pytest.mark.slow
def test_the_chinese_guide_prepares_with_no_gpu_and_only_a_mirror(mirror, files, data, server_command, tmp_path):
    """A tiny model and the 1,000 products stand in for the large files. Each product gets two goals."""
    attributes = load(data / "webshop-1k" / "items_ins_v2_1000.json")
    goal = {"instruction_attributes": ["sturdy"], "instruction_options": []}
    goals = {asin: [goal | {"instruction": f"i need {asin} in size {size}"} for size in (1, 2)] for asin in attributes}
    files["config.json"] = json.dumps(json.loads(files["config.json"]) | {"max_position_embeddings": 8192}).encode()
    files |= {
        "items_shuffle.json": (data / "webshop-1k" / "items_shuffle_1000.json").read_bytes(),
        "items_ins_v2.json": json.dumps(attributes).encode(),
        "items_human_ins.json": json.dumps(goals).encode(),
    }
    (programs := tmp_path / "programs").mkdir()
    (programs / "vllm").write_text(f'#!/bin/sh\nexec {shlex.join(server_command)} "$@"\n')
    (programs / "vllm").chmod(0o755)

    blocks = [re.findall(r"```bash\n(.*?)```", (ROOT / "docs" / name).read_text(), re.DOTALL) for name in GUIDES]
    chinese, english = (next(block for block in own if "shop.protocol=original" in block) for own in blocks)
    assert chinese == english
    variables = {"HF_ENDPOINT": mirror, "HF_HOME": tmp_path, "SPA_WORK": tmp_path, "SPA_CONDA": "none"}
    variables["PATH"] = f"{programs}{os.pathsep}{ENVIRONMENT['PATH']}"
    printed = run(["bash", "-ec", chinese], cwd=ROOT, **variables)
    assert printed.count("Done: ") == 5 and "When the GPUs are attached" in printed and "500 test, 1000 dev" in printed
    assert (tmp_path / "models" / "Qwen3-8B" / "model.safetensors").read_bytes() == files["model.safetensors"]
    assert "needs the recipe's GPUs" in run(["bash", "scripts/05_sft.sh"], cwd=ROOT, status=2, **variables)
