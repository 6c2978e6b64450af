"""Batch files, and a scripted HTTP server to run them on."""

import contextlib
import json
import signal
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from kvrelay.cli.commands import batch
from kvrelay.common.config.flags import FlagParser
from kvrelay.common.program import stop_signals


def request_line(custom_id, prompt=None, **body):
    body = {"prompt": custom_id if prompt is None else prompt, **body}
    line = {"custom_id": custom_id, "method": "POST", "url": "/v1/completions", "body": body}
    return json.dumps(line, ensure_ascii=False) + "\n"


def read_results(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def run_batch(*arguments):
    """`kvrelay batch`, in the tests' own process."""
    batch.add_arguments(parser := FlagParser())
    handlers = {number: signal.getsignal(number) for number in stop_signals()}
    try:
        batch.run(parser.parse_args(list(map(str, arguments))))
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


class ScriptedServer(ThreadingHTTPServer):
    """Echoes each prompt, unless `script(body)` returns a status, a reply and headers.

    A status of 0 closes the connection with no reply.
    """

    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.bodies, self.keys = [], set()
        self.script = lambda body: None

    def take_prompts(self):
        prompts, self.bodies = sorted(body["prompt"] for body in self.bodies), []
        return prompts


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self._reply(200, {"data": [{"id": "m"}]}, {})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.bodies.append(body)
        self.server.keys.add(self.headers["authorization"])
        usual = 200, {"echo": body["prompt"]}, {"x-request-id": "r1"}
        self._reply(*(self.server.script(body) or usual))

    def _reply(self, status, reply, headers):
        if status:
            with contextlib.suppress(ConnectionError):
                self.send_response(status)
                for name, value in headers.items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(reply if type(reply) is bytes else json.dumps(reply).encode())

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def scripted_server():
    with ScriptedServer() as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.shutdown()


def refusal(status, message="no", **headers):
    named = {name.replace("_", "-"): value for name, value in headers.items()}
    return status, {"error": {"message": message}}, named
