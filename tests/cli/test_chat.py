"""`kvrelay chat` prints what a model or a server says as text, whatever it is."""

import http.server
import json
import threading

import pytest

from tests.support.programs import run

TRICKS = "\x1b]0;title\x07\x1b[2J\x9b1m\rover\x08\ud800"
SHOWN = r"\x1b]0;title\x07\x1b[2J\x9b1m\rover\x08\ud800"


@pytest.fixture
def url():
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["content-length"]))
            self.send_response(200)
            self.end_headers()
            chunks = [{"choices": [{"delta": {"content": text}}]} for text in ("é\t😀\n", *TRICKS)]
            for chunk in [*chunks, {"error": {"message": TRICKS}}]:
                self.wfile.write(f"data: {json.dumps(chunk)}\n\n".encode())

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_control_characters_in_a_reply_or_an_error_are_spelled_out(url):
    result = run("kvrelay", "chat", "hi", "--url", url)
    assert result.stdout == f"é\t😀\n{SHOWN}"
    assert result.stderr == f"kvrelay: error: {SHOWN}\n"
