"""The role binaries: several workers, and what happens when one is wrong or goes."""

import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.models import random_tokens
from tests.support.programs import Cluster, only_error, run, tokens_of, wait_for


@pytest.mark.slow
def test_round_robin_then_requests_outlive_their_workers(tiny):
    with Cluster(tiny(), max_local_prefill_tokens=0) as cluster:
        prefill, decodes = cluster.worker("prefill"), [cluster.worker("decode") for _ in range(2)]
        settings = {"policy": "round_robin", "failover_timeout": 1}
        api = cluster.route([prefill], decodes, **settings).wait_until_ready()
        responses = [api.post(random_tokens(40, seed)) for seed in range(4)]
        assert [r.headers["x-kvrelay-decode-worker"][-1] for r in responses] == list("0101")

        prompt, sampled = random_tokens(40, "moved"), {"temperature": 1, "seed": 5}
        with api.stream(prompt, 2000, **sampled) as response:
            lines = response.iter_lines()
            first = next(lines)
            decodes[0].kill()
            moved = tokens_of([first, *lines])
        assert api.total("decode-1", "received_tokens") != {"shm": 2 * 39}, "nothing moved"
        assert moved == api.generate(prompt, 2000, **sampled)

        prefill.process.send_signal(signal.SIGSTOP)
        with ThreadPoolExecutor() as pool:
            output = pool.submit(api.generate, prompt := random_tokens(50, "orphan"))
            wait_for(lambda: api.workers()["decode-1"]["rooms"] or output.done(), "the room")
            prefill.kill()
            tiny().assert_greedy(prompt, output.result(), 8)
        assert api.total("decode-1", "prefill_tokens") >= 49
        api.assert_clean()

        port = prefill.address.rpartition(":")[2]
        cluster.worker("prefill", port=port)
        wait_for(lambda: api.workers()["prefill-0"]["restarts"] == 1, "the restart")
        assert (
            api.post(random_tokens(50, "again")).headers["x-kvrelay-prefill-worker"] == "prefill-0"
        )

        decodes[1].kill()
        response = api.post("x")
        assert (response.status_code, api.http.get("/ready").status_code) == (503, 503)
        assert "1 s (--failover-timeout): no decode worker is ready" in response.text
        assert api.http.get("/health").status_code == 200


@pytest.mark.slow
def test_a_mismatched_worker_is_named_and_passed_over(tiny):
    with Cluster(tiny(), max_local_prefill_tokens=0) as cluster:
        odd, good = cluster.worker("prefill", page_size=32), cluster.worker("prefill")
        decode, stranger = cluster.worker("decode"), cluster.worker("decode", model=tiny("qwen2"))
        api = cluster.route([odd, good], [decode]).wait_until_ready()
        for seed in range(3):
            assert (
                api.post(random_tokens(40, seed)).headers["x-kvrelay-prefill-worker"] == "prefill-1"
            )
        message = "prefill-0 uses --page-size 32 but decode-0 uses 16"
        assert message in api.workers()["prefill-0"]["last_error"]

        api = cluster.route([odd], [decode, good, stranger])
        wait_for(lambda: message in api.post("x").text, "the refusal")
        errors = {name: worker["last_error"] for name, worker in api.workers().items()}
        assert "is a prefill worker" in errors["decode-1"]
        assert "serves the model qwen2" in errors["decode-2"]


def test_a_full_queue_answers_429_and_sigterm_finishes_what_is_in_hand(tiny):
    model = tiny(max_position_embeddings=60_000)
    with Cluster(model, max_total_tokens=50_000) as cluster:
        decode = cluster.worker(
            "decode", max_running_requests=1, max_queued_requests=1, drain_timeout=120
        )
        api = cluster.route([], [decode]).wait_until_ready()
        with ThreadPoolExecutor() as pool:
            with api.stream([1], 49_000):
                queued = pool.submit(api.generate, [2], 300)
                wait_for(lambda: api.workers()["decode-0"]["waiting"], "the queue to fill")
                refused = api.post([3])
                assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
                decode.process.terminate()
            model.assert_greedy([2], queued.result(), 300)
        assert decode.process.wait(60) == 0
        assert "Traceback" not in decode.log


@pytest.mark.slow
def test_requests_that_outlast_the_drain_get_an_error(tiny):
    with Cluster(tiny(max_position_embeddings=60_000), max_total_tokens=120_000) as cluster:
        api = cluster.route([], [cluster.worker("decode")]).wait_until_ready()
        with ThreadPoolExecutor() as pool, api.stream([1], 50_000) as stream:
            whole = pool.submit(api.post, [2], 50_000)
            wait_for(lambda: api.workers()["decode-0"]["running"] == 2, "both to run")
            cluster.router.process.terminate()
            *_, error, done = filter(None, stream.iter_lines())
        assert ("shutting down" in error, done) == (True, "data: [DONE]")
        assert (whole.result().status_code, "shutting down" in whole.result().text) == (503, True)
        assert cluster.router.process.wait(60) == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    [["kvrelay-decode"], ["kvrelay-router", "--decode", "127.0.0.1:1"], ["kvrelay", "serve"]],
    ids=lambda command: command[0],
)
def test_a_port_in_use_and_a_bad_model_get_one_line(tiny, tmp_path, command):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        error = only_error(run(*command, tiny().folder, "--port", port))
    assert f"port {port} on 127.0.0.1 is already in use" in error
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    assert "'gpt2' is not supported" in only_error(run(*command, tmp_path, "--port", 0))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["serve", "m", "--page-size", "0"], "--page-size: '0' is not a whole number from 1"),
        (["serve", "m", "--decode-dtype", "int8"], "'int8' is not one of auto, float32"),
        (["serve", "m", "--decode", "0"], "--decode"),
        (["serve", "m", "--pagesize", "4"], "unrecognized arguments"),
        (["serve", "./nowhere", "--port", "0"], "./nowhere does not exist"),
    ],
)
def test_a_bad_flag_gets_one_line(arguments, message):
    assert message in only_error(run("kvrelay", *arguments))


def test_a_command_without_a_cluster_says_so():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unused.getsockname()[1]}"
        assert f"no answer from {url}" in only_error(run("kvrelay", "status", "--url", url))
