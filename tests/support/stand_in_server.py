"""A stand-in for a vLLM server, for the faults that a real server does not make on request."""

import json
import select
import threading
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.models import byte_tokenizer

_TOKENIZER = byte_tokenizer()
_LETTERS = _TOKENIZER.encode("abcdefghijklmnopqrstuvwxyz").ids


def continuation(prompt, count):
    """The stand-in's model: each token is a letter that depends on all the tokens before it."""
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(_LETTERS[zlib.crc32(repr(tokens).encode()) % len(_LETTERS)])
    return tokens[len(prompt) :]


class StandInServer(ThreadingHTTPServer):
    """Serves `continuation`, until a test changes one of the attributes."""

    request_queue_size = 64

    def __init__(self, model_path, host="127.0.0.1", port=0):
        super().__init__((host, port), _Handler)
        self.url = f"http://{host}:{self.server_port}"
        self.card = {"id": "m", "owned_by": "vllm", "root": str(model_path), "max_model_len": 512}
        self.generate = continuation
        self.breaks_after = None  # The next stream is cut off after this many tokens.
        self.stalls_after = None  # Each stream waits after this many tokens, while this is set.
        self.reply = None  # The status, headers and bytes with which to answer each job.
        self.answers = threading.Event()  # While this is clear, no route answers.
        self.answers.set()
        self.headers_seen, self.jobs, self.num_open_streams = [], [], 0

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01]).start()
        return self

    def __exit__(self, *_):
        self.stalls_after = None
        self.answers.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """The router closes a connection to cancel a job."""


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        server.headers_seen.append({k.lower(): v for k, v in self.headers.items()})
        server.answers.wait()
        body = json.loads(self.rfile.read(int(self.headers.get("content-length", 0))) or "{}")
        if self.path == "/v1/completions":
            server.jobs.append(body)
            return self._send(*server.reply) if server.reply else self._stream(body)
        replies = {
            "/health": {},
            "/version": {"version": "0.0"},
            "/v1/models": {"data": [server.card]},
            "/detokenize": {"prompt": _TOKENIZER.decode(body.get("tokens", []), False)},
        }
        status = 200 if self.path in replies else 404
        return self._send(status, {}, json.dumps(replies.get(self.path, {})).encode())

    do_POST = do_GET

    def log_message(self, *_):
        pass

    def _send(self, status, headers, data):
        self.send_response(status)
        for header in headers.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(data)

    def _stream(self, body):
        server = self.server
        breaks_after, server.breaks_after = server.breaks_after, None
        tokens = server.generate(body["prompt"], body["max_tokens"])
        self._send(200, {"content-type": "text/event-stream"}, b"")
        server.num_open_streams += 1
        try:
            for count, token in enumerate(tokens[:breaks_after]):
                while count == server.stalls_after:
                    if select.select([self.connection], [], [], 0.01)[0]:
                        return  # The router has closed the connection.
                reason = "length" if count + 1 == body["max_tokens"] else None
                event = {"choices": [{"token_ids": [token], "finish_reason": reason}]}
                self.wfile.write(f"data: {json.dumps(event)}\n\n".encode())
        finally:
            server.num_open_streams -= 1
