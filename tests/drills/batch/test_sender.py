"""How `kvrelay batch` tells a request's faults from the cluster's, and waits out the latter."""

import asyncio
import json
import threading
from contextlib import aclosing

import httpx
import pytest

from kvrelay.common.errors import KvrelayError
from kvrelay.drills.batch.input_file import BatchLine
from kvrelay.drills.batch.sender import BatchSender, BatchSettings
from kvrelay.drills.endpoint import EndpointClient
from tests.support.batches import refusal, scripted_server

DROP = 0, None, {}


class Run:
    """One sender on a clock that only its own pauses advance."""

    def __init__(self, server):
        self.server, self.now_s, self.results = server, 0.0, {}

    async def sleep(self, seconds):
        self.now_s += seconds

    def send(self, prompts, stand_in=None, **settings):
        async def send_all():
            async with aclosing(EndpointClient(self.server.url)) as endpoint:
                options = BatchSettings(**{"concurrency": 1, **settings})
                sender = BatchSender(stand_in or endpoint, options, lambda: self.now_s, self.sleep)
                await sender.send_all(lines, lambda r: self.results.update({r.custom_id: r}))

        lines = (BatchLine(1, p, "/v1/completions", json.dumps({"prompt": p})) for p in prompts)
        asyncio.run(send_all())
        return self.results


@pytest.fixture
def run():
    with scripted_server() as server:
        yield Run(server)


@pytest.mark.parametrize("reply", [refusal(429), refusal(503), (502, b"<html>", {}), DROP])
def test_a_busy_or_absent_cluster_is_waited_out(run, reply):
    run.server.script = lambda body: run.now_s < 60 and reply
    assert [result.error for result in run.send("ab").values()] == [None, None]
    assert 6 < len(run.server.bodies) < 20


def test_retry_after_is_obeyed(run):
    run.server.script = lambda body: not run.now_s and refusal(429, retry_after="90")
    assert not run.send("a")["a"].error
    assert 90 <= run.now_s < 91


def test_the_wait_has_a_deadline_and_leaves_the_request_for_the_next_run(run):
    run.server.script = lambda body: (
        body["prompt"] == "b" and refusal(503, "down", retry_after="70")
    )
    with pytest.raises(KvrelayError, match=r"for 100 s \(--retry-timeout\).*503: down"):
        run.send("abc", retry_timeout_s=100)
    assert (list(run.results), run.now_s) == (["a"], pytest.approx(100))


@pytest.mark.parametrize(("status", "code"), [(503, "server_error"), (429, None)])
def test_a_request_that_alone_keeps_failing_is_given_up_unless_it_is_told_to_wait(
    run, status, code
):
    def script(body):
        return body["prompt"] == "bad" and len(run.results) < 40 and refusal(status)

    run.server.script = script
    results = run.send(["bad", *map(str, range(40))], concurrency=2, retry_timeout_s=1e9)
    assert (results.pop("bad").error or {}).get("code") == code
    assert [result.error for result in results.values()] == [None] * 40


@pytest.mark.parametrize("reply", [refusal(503, x_should_retry="false"), (500, b"oops", {})])
def test_a_failure_that_a_retry_would_repeat_is_the_result(run, reply):
    run.server.script = lambda body: reply
    assert run.send("a")["a"].response["status_code"] == reply[0]
    assert len(run.server.bodies) == 1


@pytest.mark.parametrize("reply", [refusal(401), refusal(403), (200, b"<html>", {}), refusal(302)])
def test_a_revoked_key_or_a_foreign_reply_stops_the_run_and_fails_no_line(run, reply):
    run.server.script = lambda body: reply
    with pytest.raises(KvrelayError, match=f"answered {reply[0]}"):
        run.send("abc")
    assert (run.results, len(run.server.bodies)) == ({}, 1)


def test_a_reply_that_never_comes_stops_the_run(run):
    released = threading.Event()
    run.server.script = lambda body: released.wait(60) and None
    with pytest.raises(KvrelayError, match="raise --request-timeout"):
        run.send("a", request_timeout_s=0.05)
    released.set()


class SlowEndpoint:
    """Serves one request at a time, as for a team with that limit, and refuses the others."""

    url = "slow"

    def __init__(self):
        self.is_busy = False

    async def post(self, path, body):
        if self.is_busy:
            return httpx.Response(429, json={})
        self.is_busy = True
        for _ in range(1000):  # Far more turns of the event loop than the retries take.
            await asyncio.sleep(0)
        self.is_busy = False
        return httpx.Response(200, json={})


def test_the_run_does_not_give_up_while_the_cluster_is_serving_one_of_its_requests(run):
    results = run.send("abc", SlowEndpoint(), concurrency=3, retry_timeout_s=10)
    assert [result.error for result in results.values()] == [None] * 3


class OneStuckRequest:
    """Never answers the prompt "stuck". Answers "a" at once, and the rest after "stuck" ends."""

    url = "stuck"

    def __init__(self):
        self.has_ended = False

    async def post(self, path, body):
        if body["prompt"] == "stuck":
            try:
                await asyncio.Event().wait()
            finally:
                self.has_ended = True
        if body["prompt"] == "a" or self.has_ended:
            return httpx.Response(200, json={})
        await asyncio.sleep(0.01)
        return httpx.Response(429, json={})


def test_one_request_with_no_reply_is_left_for_the_next_run_and_the_others_are_sent(run):
    settings = {"concurrency": 2, "request_timeout_s": 0.5, "retry_timeout_s": 1e9}
    with pytest.raises(KvrelayError, match="raise --request-timeout"):
        run.send(["stuck", *"abc"], OneStuckRequest(), **settings)
    assert sorted(run.results) == list("abc")
