"""Sends a batch's requests a few at a time, and retries while the cluster is busy or restarting.

An *answer* is an HTTP reply that becomes a line's result: a success, or an error that no retry
would change. Answers to other requests show that the cluster works.
"""

import asyncio
import contextlib
import json
import random
import time
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from typing import Any

import httpx

from kvrelay.common.config.settings import number, setting
from kvrelay.common.errors import KvrelayError, UnavailableError
from kvrelay.drills.batch.input_file import BatchLine
from kvrelay.drills.batch.output_file import Result
from kvrelay.drills.endpoint import EndpointClient

_RETRIED_STATUSES = (408, 429, 502, 503, 504)
_KEY_STATUSES = (401, 403)
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.25, 8.0
# A *lone failure* is a failed attempt, other than a 429, with an answer to another request since
# the attempt before. After this many, the request is at fault and not the cluster.
_MAX_LONE_FAILURES = 5
_MAX_CAUSE_CHARS = 500


@dataclass(frozen=True)
class BatchSettings:
    """How `kvrelay batch` sends its requests."""

    concurrency: int = setting(32, number(int, 1, 4096), "most requests in flight")
    priority: int = setting(
        1, number(int, 0, 2**31 - 1), "of the requests; lower goes first, and other clients have 0"
    )
    retry_timeout_s: float = setting(
        600.0, number(float, 0), "seconds to keep trying while the cluster answers no request"
    )
    request_timeout_s: float = setting(
        3600.0, number(float, 1e-3, 1e7), "seconds that one reply may take"
    )


class _NoReplyError(KvrelayError):
    """A request has reached --request-timeout."""


class BatchSender:
    """Turns each line into a `Result`.

    A fault of one request becomes that request's result. A fault of the cluster or of the key
    raises instead, and leaves the requests without results, so that the next run sends them.
    """

    def __init__(
        self,
        endpoint: EndpointClient,
        settings: BatchSettings,
        clock: Callable[[], float] = time.monotonic,
        sleep: Callable[[float], Awaitable[None]] = asyncio.sleep,
    ) -> None:
        self.waiting_for = ""  # Why the last attempt must be repeated. Empty after an answer.
        self._endpoint, self._settings = endpoint, settings
        self._clock, self._sleep = clock, sleep
        self._num_answers, self._last_answer_s = 0, clock()
        self._num_in_flight = 0
        self._attempt_ended = asyncio.Event()

    async def send_all(self, lines: Iterator[BatchLine], write: Callable[[Result], None]) -> None:
        """Send every line. Raises, at once or at the end, if some line is left with no result."""
        first_no_reply: _NoReplyError | None = None

        async def send_in_turn() -> None:
            nonlocal first_no_reply
            for line in lines:
                answers_before = self._num_answers
                try:
                    write(await self._result_of(line))
                except _NoReplyError as error:
                    if self._num_answers == answers_before:  # The cluster answers no request.
                        raise
                    first_no_reply = first_no_reply or error

        tasks = [asyncio.create_task(send_in_turn()) for _ in range(self._settings.concurrency)]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        if first_no_reply:
            raise first_no_reply

    async def _result_of(self, line: BatchLine) -> Result:
        if line.problem:
            return Result.of_failure(line, "invalid_line", line.problem)
        pause_s, first_failure_s, lone_failures = _FIRST_PAUSE_S, None, 0
        answers_at_last_failure = self._num_answers
        while True:
            reply = None
            try:
                reply = await self._post(line)
            except UnavailableError as error:
                self.waiting_for = str(error)
            else:
                if not _is_temporary(reply):
                    return self._final_result(line, reply)
                self.waiting_for = self._describe(reply)
            is_busy = reply is not None and reply.status_code == 429
            lone_failures += not is_busy and self._num_answers > answers_at_last_failure
            answers_at_last_failure = self._num_answers
            if lone_failures == _MAX_LONE_FAILURES:
                response = None if reply is None else _response_of(reply)
                return Result.of_failure(line, "server_error", self.waiting_for, response)
            first_failure_s = self._clock() if first_failure_s is None else first_failure_s
            left_s = await self._time_left_s(first_failure_s)
            wanted_s = max(pause_s, _retry_after_s(reply)) + random.uniform(0, pause_s)
            await self._sleep(min(wanted_s, left_s))
            pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)

    async def _time_left_s(self, first_failure_s: float) -> float:
        """The time for which a request may still be retried. Raises if there is none.

        When the time is up, this method first waits for the requests in flight. The cluster may be
        busy with those very requests, and stopping the run would throw their work away.
        """
        timeout_s, answers_before = self._settings.retry_timeout_s, self._num_answers
        left_s = max(first_failure_s, self._last_answer_s) + timeout_s - self._clock()
        if left_s > 0:
            return left_s
        while self._num_answers == answers_before:
            if not self._num_in_flight:
                raise KvrelayError(
                    f"no request got through for {timeout_s:g} s (--retry-timeout): "
                    f"{self.waiting_for}"
                )
            self._attempt_ended.clear()
            await self._attempt_ended.wait()
        return timeout_s

    async def _post(self, line: BatchLine) -> httpx.Response:
        body, timeout_s = json.loads(line.body), self._settings.request_timeout_s
        # Keep a line's own priority only if that is no more urgent than --priority.
        if type(own := body.get("priority")) is not int or own < self._settings.priority:
            body["priority"] = self._settings.priority
        self._num_in_flight += 1
        try:
            async with asyncio.timeout(timeout_s):
                return await self._endpoint.post(line.url, body)
        except TimeoutError:
            raise _NoReplyError(
                f"the request on line {line.number} got no reply in {timeout_s:g} s. "
                "Check the cluster, or raise --request-timeout."
            ) from None
        finally:
            self._num_in_flight -= 1
            self._attempt_ended.set()

    def _final_result(self, line: BatchLine, reply: httpx.Response) -> Result:
        response = _response_of(reply)
        is_api_reply = reply.is_error or (reply.is_success and isinstance(response["body"], dict))
        if reply.status_code in _KEY_STATUSES or not is_api_reply:
            raise KvrelayError(self._describe(reply))
        self.waiting_for = ""
        self._num_answers, self._last_answer_s = self._num_answers + 1, self._clock()
        if reply.is_success:
            return Result(line.result_id, line.custom_id, response, None)
        code = "invalid_request" if reply.is_client_error else "server_error"
        return Result.of_failure(line, code, _cause_of(reply), response)

    def _describe(self, reply: httpx.Response) -> str:
        return f"{self._endpoint.url} answered {reply.status_code}: {_cause_of(reply)}"


def _is_temporary(reply: httpx.Response) -> bool:
    # The router sends `x-should-retry: false` for a request that seems to crash its workers.
    return reply.status_code in _RETRIED_STATUSES and reply.headers.get("x-should-retry") != "false"


def _retry_after_s(reply: httpx.Response | None) -> float:
    text = "" if reply is None else reply.headers.get("retry-after", "")
    return float(text) if text.isdecimal() else 0.0


def _response_of(reply: httpx.Response) -> dict[str, Any]:
    try:
        body = reply.json()
    except ValueError:
        body = reply.text  # A proxy's error page, perhaps.
    request_id = reply.headers.get("x-request-id", "")
    return {"status_code": reply.status_code, "request_id": request_id, "body": body}


def _cause_of(reply: httpx.Response) -> str:
    cause = reply.text
    with contextlib.suppress(LookupError, TypeError, ValueError):
        cause = str(reply.json()["error"]["message"])
    return cause[:_MAX_CAUSE_CHARS]
