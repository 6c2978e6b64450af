"""The rules of failover: when a job is tried again, isolated or given up."""

import asyncio
from types import SimpleNamespace

import pytest

from kvrelay.common.errors import (
    HandedBackError,
    KvrelayError,
    KVTransferError,
    OverloadedError,
    UnavailableError,
)
from kvrelay.router.dispatch.failover import (
    FORGIVE_DEATHS_AFTER_S,
    FailoverState,
    GaveUpError,
    WorkerKillerError,
)
from kvrelay.router.workers.job import JobAccepted, TokenUpdate
from kvrelay.router.workers.running_job import JobFailedError, RunningJob


class Request:
    def __init__(self):
        self.now_s = 0
        self.failover = FailoverState(lambda: self.now_s)

    def fail(self, error, cached_tokens=0):
        lost = type(error) is UnavailableError
        failure = JobFailedError("decode-0", error, lost_worker=lost)
        self.failover.note_failure(failure, "prefill-0", cached_tokens)

    def lose_worker(self):
        self.fail(UnavailableError("gone"))

    def stream_for(self, seconds):
        self.failover.note_update(TokenUpdate(token_ids=[1]))
        self.now_s += seconds
        self.failover.note_update(TokenUpdate(token_ids=[1]))


@pytest.fixture
def job():
    return Request()


def test_the_third_death_before_a_token_ends_a_request(job):
    job.lose_worker()
    job.lose_worker()
    with pytest.raises(WorkerKillerError, match="decode-0, decode-0, decode-0 each died"):
        job.lose_worker()


def test_a_request_that_makes_a_token_in_isolation_outlives_one_more_death_but_not_two(job):
    for _ in range(3):
        job.stream_for(1)
        job.lose_worker()
    job.stream_for(1)
    with pytest.raises(WorkerKillerError):
        job.lose_worker()


def test_a_long_stream_outlives_any_number_of_spaced_deaths_and_drains(job):
    for _ in range(100):
        job.stream_for(FORGIVE_DEATHS_AFTER_S)
        job.lose_worker()
        job.fail(HandedBackError("draining"))
        assert not job.failover.is_suspect


def test_after_two_failed_handoffs_decode_prefills_until_the_next_token(job):
    allowed = []
    for _ in range(2):
        job.fail(KVTransferError("bad checksum"))
        allowed.append(job.failover.may_hand_off)
    assert (allowed, job.failover.failed_on) == ([True, False], {"prefill-0"})
    job.stream_for(0)
    assert job.failover.may_hand_off


def test_attempts_without_progress_are_bounded(job):
    for _ in range(31):
        job.fail(HandedBackError("draining"))
    with pytest.raises(GaveUpError, match="after 32 attempts: draining"):
        job.fail(HandedBackError("draining"))


def test_a_refusal_rules_a_worker_out_and_a_models_failure_ends_the_request(job):
    job.fail(OverloadedError("full"))
    assert list(job.failover.refusals) == ["decode-0"]
    with pytest.raises(KvrelayError, match="NaN"):
        job.fail(KvrelayError("NaN"))


def test_what_a_failed_attempt_computed_is_not_reported_as_cached(job):
    job.fail(KVTransferError("bad checksum"), cached_tokens=16)
    job.fail(KVTransferError("bad checksum"), cached_tokens=96)
    job.failover.note_update(update := TokenUpdate(token_ids=[1], cached_tokens=96))
    assert update.cached_tokens == 16


@pytest.mark.parametrize("accepted", [False, True])
def test_a_hang_counts_against_a_request_only_if_the_worker_had_accepted_it(accepted):
    async def fail():
        updates = asyncio.Queue()
        reading = asyncio.ensure_future(updates.get())
        stream = SimpleNamespace(read=lambda: reading, cancel=lambda: reading.cancel())
        job = RunningJob("decode-0", stream, True, lambda _: None)
        if accepted:
            updates.put_nowait(JobAccepted())
            await job.read()
            reading = asyncio.ensure_future(updates.get())
        job.abort(UnavailableError("it is silent"))
        await job.read()

    with pytest.raises(JobFailedError) as caught:
        asyncio.run(fail())
    assert caught.value.lost_worker == accepted
