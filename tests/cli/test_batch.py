"""`kvrelay batch` as a process: signals, its progress bar, and a real cluster."""

import json
import os
import pty
import signal
import subprocess
import threading
from urllib.parse import urlsplit

import pytest

from kvrelay.common.errors import UnavailableError
from tests.support.batches import read_results, request_line, run_batch, scripted_server
from tests.support.programs import BIN, Cluster, Program, environment, wait_for


def num_lines(path):
    return path.read_bytes().count(b"\n") if path.exists() else 0


@pytest.mark.parametrize(
    ("stop", "status"),
    [(signal.SIGKILL, -9), pytest.param(signal.SIGTERM, 130, marks=pytest.mark.slow)],
)
def test_a_run_after_a_kill_sends_only_what_is_missing(tmp_path, stop, status):
    source, out, released = tmp_path / "in", tmp_path / "out", threading.Event()
    source.write_text("".join(map(request_line, "abcdef")))
    with scripted_server() as server:
        server.script = lambda body: body["prompt"] in "be" and released.wait(120) and None
        arguments = source, "-o", out, "--url", server.url
        with Program(BIN / "kvrelay", "batch", *arguments) as first:
            wait_for(lambda: num_lines(out) == 4 and len(server.bodies) == 6, "four results")
            first.process.send_signal(stop)
            assert first.process.wait(60) == status
            assert ("Run the same command again" in first.log) == (stop == signal.SIGTERM)
        released.set()
        server.take_prompts()
        run_batch(*arguments)
        assert server.take_prompts() == ["b", "e"]
    assert sorted(result["custom_id"] for result in read_results(out)) == list("abcdef")
    run_batch(*arguments)  # A finished batch needs no cluster.
    source.write_text(source.read_text() + request_line("g"))
    with pytest.raises(UnavailableError, match="Is a cluster running there"):
        run_batch(*arguments)


@pytest.mark.slow
def test_a_terminal_gets_a_progress_bar_and_the_input_may_be_a_pipe(tmp_path):
    ours, terminal = pty.openpty()
    with scripted_server() as server:
        command = [
            BIN / "kvrelay",
            "batch",
            "/dev/stdin",
            "-o",
            tmp_path / "o",
            "--url",
            server.url,
        ]
        lines = "".join(map(request_line, "abc")).encode()
        options = {"stderr": terminal, "env": environment(TERM="xterm"), "timeout": 120}
        subprocess.run(command, input=lines, check=True, **options)
    shown = os.read(ours, 1 << 16).decode()
    os.close(ours)
    os.close(terminal)
    assert "━" in shown
    assert "0/3" in shown
    assert "3 succeeded, 0 failed" in shown


@pytest.mark.slow
def test_a_batch_outlasts_a_restart_of_the_router(tiny, tmp_path):
    source, out = tmp_path / "in", tmp_path / "out"
    prompts = {str(n): [10 + n, 11, 12] for n in range(12)}
    options = {"temperature": 0, "ignore_eos": True, "return_token_ids": True, "max_tokens": 8}
    chat = {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 4}
    others = {
        "/v1/chat/completions": chat,
        "/v1/messages": chat,
        "/v1/responses": {"input": "hi", "max_output_tokens": 16},
        "/v1/completions": {"prompt": "hi", "max_tokens": -1},
    }
    source.write_text(
        "".join(request_line(name, prompt, **options) for name, prompt in prompts.items())
        + "\n".join(json.dumps({"custom_id": u, "url": u, "body": b}) for u, b in others.items())
    )
    with Cluster(tiny()) as cluster:
        decode = cluster.worker("decode", enable_fault_injection=True)
        api = cluster.route([], [decode], api_key="k").wait_until_ready()
        api.pace("decode-0", 0.05)
        model = api.http.get("/v1/models").json()["data"][0]["id"]
        flags = "--url", api.url, "--api-key", "k", "--concurrency", 2, "--model", model
        with Program(BIN / "kvrelay", "batch", source, "-o", out, *flags) as batch:
            wait_for(lambda: num_lines(out), "a result")
            cluster.router.kill()
            assert num_lines(out) < len(prompts)
            cluster.route([], [decode], api_key="k", port=urlsplit(api.url).port)
            assert batch.process.wait(240) == 0
        results = {result["custom_id"]: result for result in read_results(out)}
        assert len(results) == num_lines(out) == 16
        assert [name for name, result in results.items() if result["error"]] == ["/v1/completions"]
        for name, prompt in prompts.items():
            [choice] = results[name]["response"]["body"]["choices"]
            assert choice["token_ids"] == api.generate(prompt)
