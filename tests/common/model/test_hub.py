"""Models by hub name, against the real client and a small hub of the test's own."""

import hashlib
import http.server
import json
import threading

import huggingface_hub
import pytest
from huggingface_hub import constants

from kvrelay.common.model.files import fetch_weights, find_model, weight_files

NAME, COMMIT = "maker/model", "c0" * 20


class Hub(http.server.BaseHTTPRequestHandler):
    """Serves the files of `server.folder` as one model at one commit."""

    def do_GET(self):
        self.server.paths.append(path := self.path.split("?")[0])
        files = {file.name: file.read_bytes() for file in self.server.folder.iterdir()}
        if "/tree/" in path:
            listed = [
                {"type": "file", "path": name, "size": len(data), "oid": _etag(data)}
                for name, data in files.items()
            ]
            body = json.dumps(listed).encode()
        elif path.startswith("/api/"):
            siblings = [{"rfilename": name} for name in files]
            body = json.dumps({"id": NAME, "sha": COMMIT, "siblings": siblings}).encode()
        else:
            body = files[path.rpartition("/")[2]]
        self.send_response(200)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", _etag(body))
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_HEAD(self):
        self.do_GET()


def _etag(data):
    return hashlib.sha1(data).hexdigest()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.paths, url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        yield server
        server.shutdown()


@pytest.mark.parametrize("shard", ["1GB", "200KB"])
def test_files_that_another_program_left_uncached_are_fetched_once(hub, tiny, shard, capsys):
    hub.folder = tiny(shard=shard).folder
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):
        huggingface_hub.hf_hub_download(NAME, name)
    fetch_weights(NAME, folder := find_model(NAME, None))
    assert {path.name for path in folder.iterdir()} == {path.name for path in hub.folder.iterdir()}
    assert (len(weight_files(folder)) > 1) == (shard == "200KB")

    hub.paths.clear()
    capsys.readouterr()
    fetch_weights(NAME, find_model(NAME, None))
    assert (hub.paths, capsys.readouterr().err) == ([], "")
