"""Each hub's own client, against a mirror on loopback."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlparse

import pytest
from launching import run

COMMIT = "a" * 40


@pytest.fixture
def files(model_folder):
    return {path.name: path.read_bytes() for path in model_folder.iterdir()} | {"pytorch_model.bin": b"a pickle"}


@pytest.fixture
def mirror(files):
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
            self.send_response(200)
            for name, value in {
                "Content-Length": len(body),
                "ETag": hashlib.sha1(body).hexdigest(),
                "X-Repo-Commit": COMMIT,
            }.items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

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


def test_a_download_that_stopped_between_shards_is_not_taken_for_a_model(model, tmp_path, refused):
    model.save_pretrained(tmp_path, max_shard_size="50KB")
    lost = sorted(tmp_path.glob("*.safetensors"))[-1]
    lost.unlink()
    assert f"has no {lost.name}" in refused("download", tmp_path, "--out", tmp_path)
