import json
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from spa_rl.cli import main

NAMES = ["items_shuffle.json", "items_ins_v2.json", "items_human_ins.json", "test_indices.json", "train_indices.json"]
FILES = {name: json.dumps([name] * 2000).encode() for name in NAMES}


class Mirror(BaseHTTPRequestHandler):
    """Serves `files`, breaks off after `block` bytes of an answer, and sends `budget` bytes in all."""

    def do_GET(self):
        server, body = self.server, self.server.files.get(self.path.lstrip("/"))
        if body is None:
            return self.send_error(404)
        version, start = f'"{hash(body)}"', 0
        if server.ranges and self.headers["If-Range"] == version:
            start = int(self.headers["Range"].removeprefix("bytes=").rstrip("-"))
        self.send_response(206 if start else 200)
        self.send_header("Content-Length", str(len(body) - start))
        self.send_header("ETag", version)
        self.end_headers()
        part = body[start : start + min(server.block, server.budget - server.sent)]
        server.sent += len(part)
        self.wfile.write(part)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def mirror():
    with ThreadingHTTPServer(("127.0.0.1", 0), Mirror) as server:
        vars(server).update(files=dict(FILES), ranges=True, block=10**9, budget=10**9, sent=0)
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def arguments(out, *sources):
    return ["shop", "download", "--out", str(out), *(word for source in sources for word in ("--source", str(source)))]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_broken_connections_are_continued_and_no_byte_comes_twice(mirror, tmp_path):
    mirror.block = 5000
    for _ in range(2):
        main(arguments(tmp_path, mirror.url))
    assert contents(tmp_path) == FILES and mirror.sent == sum(map(len, FILES.values()))


@pytest.mark.parametrize("change", [None, "the file changed", "no ranges"])
def test_a_second_run_resumes_unless_it_cannot_trust_the_part(mirror, tmp_path, refused, change):
    mirror.budget = 10_000
    assert "items_shuffle.json (http" in refused(*arguments(tmp_path, mirror.url))
    assert not list(tmp_path.glob("*.json"))
    mirror.budget, mirror.ranges = 10**9, change != "no ranges"
    if change == "the file changed":
        mirror.files[NAMES[0]] = json.dumps(["new"] * 9000).encode()
    main(arguments(tmp_path, mirror.url))
    assert contents(tmp_path) == mirror.files
    assert mirror.sent - sum(map(len, mirror.files.values())) == (10_000 if change else 0)


def test_a_dead_source_says_which_files_to_put_where_and_keeps_the_others(mirror, tmp_path, refused):
    del mirror.files["test_indices.json"]
    mirror.files["items_ins_v2.json"] = b"<html>Sign in to download</html>"
    message = refused(*arguments(tmp_path, mirror.url)).partition("Error")[2]
    assert f"Put them in {tmp_path}" in message and "HTTP 404" in message and "not whole JSON" in message
    assert [name for name in NAMES if name in message] == ["items_ins_v2.json", "test_indices.json"]
    assert set(contents(tmp_path)) == {"items_shuffle.json", "items_human_ins.json", "train_indices.json"}


def test_files_are_found_in_the_manuals_layout_and_in_zips(tmp_path):
    data = tmp_path / "manual" / "envs" / "webshop" / "data"
    data.mkdir(parents=True)
    (data / NAMES[0]).write_bytes(FILES[NAMES[0]])
    (data / "broken.zip").write_bytes(b"PK")
    for path, names in ((data / "data.zip", NAMES[1:3]), (tmp_path / "lists.zip", NAMES[3:])):
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            for name in names:
                archive.writestr(f"../data/{name}", FILES[name])
    main(arguments(tmp_path / "out", tmp_path / "manual", tmp_path / "lists.zip"))
    assert contents(tmp_path / "out") == FILES and not (tmp_path / "data").exists()
    assert (data / NAMES[0]).read_bytes() == FILES[NAMES[0]]
