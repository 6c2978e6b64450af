"""A small Hugging Face hub on loopback, for the real client to talk to."""

import contextlib
import hashlib
import http.server
import json
import threading
import urllib.parse

from huggingface_hub import constants

NAME, COMMIT = "maker/model", "c0" * 20


class Hub(http.server.BaseHTTPRequestHandler):
    """Serves the files under `server.folder` as one model at one commit."""

    def do_GET(self):
        self.server.paths.append(path := urllib.parse.unquote(self.path.split("?")[0]))
        folder = self.server.folder
        files = {
            file.relative_to(folder).as_posix(): file.read_bytes()
            for file in folder.rglob("*")
            if file.is_file()
        }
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
            body = files[path.partition("/resolve/")[2].partition("/")[2]]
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


@contextlib.contextmanager
def running_hub(cache, monkeypatch):
    """The server, with this process's client pointed at it. Set its `folder` before use."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.paths, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        try:
            yield server
        finally:
            server.shutdown()
