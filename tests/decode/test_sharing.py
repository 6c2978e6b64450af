"""Requests share a prefill and a decode worker fairly, handoffs included."""

from concurrent.futures import Future
from itertools import chain, count
from unittest import mock

import pytest

from kvrelay.common.errors import HandedBackError, OverloadedError
from kvrelay.decode.grammars import TIMEOUT_S, GrammarPoller
from kvrelay.decode.record import DecodeRecord
from kvrelay.engine.scheduler.request import Request
from kvrelay.worker.role import JobCall
from tests.support.pair import Client, Side, World, toy_job
from tests.support.toy import PAGE, toy_output


class Job(Client):
    """A client whose jobs have these fields."""

    rooms = count(1 << 20)

    def __init__(self, prefill, decode, prompt, length, **fields):
        self.reports, self.calls, room = [], {}, next(self.rooms)
        for side, peer in ((decode, prefill), (prefill, decode)):
            if side is decode or self.reports[0].accepted.awaits_handoff:
                job = toy_job(prompt, length, room, peer)
                job.MergeFrom(type(job)(**fields))
                self.calls[side] = JobCall(job, self.reports.append if side is decode else id)
                side.role.submit(self.calls[side])


@pytest.fixture
def world():
    with World("tcp") as world:
        yield world


def test_a_prompt_is_not_prefilled_after_all_the_prompts_of_an_earlier_batch(world):
    prefill, decode = Side(world, "prefill"), Side(world, "decode")
    batch = [Job(prefill, decode, [token] * 20, 1, group=1) for token in range(20)]
    world.step()
    single = Job(prefill, decode, [99] * 20, 1)
    world.run_until_clean()
    # Requests end in the order in which their KV arrives, which depends on the sockets' threads.
    # Only the order in which prefill computes the prompts is the same in every run.
    chunks = chain.from_iterable(prefill.engine.runner.batches)
    first_tokens = [chunk.request.tokens[0] for chunk in chunks if chunk.start == 0]
    assert first_tokens.index(99) == 2
    assert single.tokens == toy_output([99] * 20, 1)
    assert [client.tokens for client in batch] == [toy_output([t] * 20, 1) for t in range(20)]


def test_a_prompt_for_which_decode_has_no_room_does_not_hold_back_a_smaller_one(world):
    prefill, decode = Side(world, "prefill"), Side(world, "decode", num_pages=64)
    stream = Job(None, decode, [1] * 30 * PAGE, 100)
    world.run_until(lambda: stream.tokens)
    large, small = Job(prefill, decode, [2] * 40 * PAGE, 1), Job(prefill, decode, [3] * 9, 1)
    world.step()
    world.now_s += 0.3
    world.run_until(lambda: len(world.sent("invite")) >= 2 or stream.ended)
    assert not stream.ended
    world.run_until_clean()
    assert (small.tokens, large.tokens) == (toy_output([3] * 9, 1), toy_output([2] * 160, 1))


def test_a_handed_off_request_takes_a_slot_from_a_request_with_many_choices(world):
    prefill, decode = Side(world, "prefill"), Side(world, "decode", num_pages=256, max_running=4)
    choices = [Job(None, decode, [1], 100, group=1) for _ in range(8)]
    world.step()
    single = Job(prefill, decode, range(9), 2)
    for _ in range(3):
        world.step()
    assert len(world.sent("destinations")) == 1
    world.run_until_clean()
    assert single.tokens == toy_output(range(9), 2)
    assert [choice.tokens for choice in choices] == [toy_output([1], 100)] * 8


@pytest.mark.parametrize(("num_choices", "accepted_before"), [(1, True), (3, False)])
def test_a_reservation_is_not_revoked_twice_nor_for_a_request_with_many_choices(
    world, num_choices, accepted_before
):
    prefill, decode = Side(world, "prefill"), Side(world, "decode", num_pages=45)
    for _ in range(num_choices):
        Job(None, decode, [1], 150, group=1)
    reserved = Job(prefill, decode, [2] * 60, 1, accepted_before=accepted_before)
    world.step(prefill, decode)
    world.run_until(lambda: decode.scheduler.totals.retractions or reserved.ended, decode)
    world.run_until_clean()
    assert (reserved.error, reserved.tokens) == (None, toy_output([2] * 60, 1))


def test_a_job_that_is_accepted_late_does_not_run_in_the_step_that_accepts_it(world):
    """Reports leave between steps, and a hang counts only against jobs known to be accepted."""
    decode, compiled, reports = Side(world, "decode"), Future(), []
    grammars = mock.Mock(**{"start.return_value": compiled})
    decode.role._grammars = GrammarPoller(grammars, lambda: 0)
    job = toy_job([1], 1, 0, None)
    job.sampling_params.grammar = "any"
    decode.role.submit(JobCall(job, reports.append))
    compiled.set_result(None)
    assert decode.role.step()
    assert (len(reports), decode.engine.runner.batches) == (1, [])
    world.run_until_clean()


def test_a_stream_that_is_handed_back_as_its_grammar_ends_is_ended_once(world):
    decode, compiled, reports = Side(world, "decode"), Future(), []
    matcher = mock.Mock(recent_cost_s=0, last_cost_s=0, is_complete=True, joins_batches=False)
    compiled.set_result(matcher)
    decode.role._grammars = GrammarPoller(mock.Mock(**{"start.return_value": compiled}), lambda: 0)
    job = toy_job([1], 9, 0, None)
    job.sampling_params.grammar = "any"
    decode.role.submit(JobCall(job, reports.append))
    with mock.patch("kvrelay.decode.role.update_masks", return_value=[]):  # As if out of time.
        world.run_until(lambda: any(request.awaits_mask for request in decode.scheduler.started))
    decode.scheduler._hand_back(decode.scheduler.started[0], "the host pool is full")
    world.run_until_clean()
    assert [type(report) for report in reports[1:]] == [HandedBackError]


def test_a_traceback_that_shows_a_request_shows_neither_its_tokens_nor_its_salt():
    request = Request("the-id", [31337], 1, None, "secret")
    request.table.cache_salt = request.cache_salt
    shown = str(KeyError(request))
    assert [word in shown for word in ("the-id", "31337", "secret")] == [True, False, False]


def test_a_request_times_out_only_while_no_matcher_of_its_grammar_is_made(world):
    futures = [Future() for _ in range(5)]
    poller = GrammarPoller(mock.Mock(**{"start.side_effect": futures}), lambda: world.now_s)
    waiting = []
    for number, grammar in enumerate(["stuck", *["batch"] * 4]):
        request = Request(str(number), [1], 1, None)
        pending = poller.start(request, grammar)
        waiting.append(DecodeRecord(None, request, None, pending_matcher=pending))

    def outcomes_after(seconds):
        world.now_s += seconds
        outcomes = dict(poller.poll(waiting))
        waiting[:] = [record for record in waiting if record not in outcomes]
        return {record.request.id: type(outcome) for record, outcome in outcomes.items()}

    futures[2].set_result("a matcher")
    assert outcomes_after(TIMEOUT_S) == {"0": OverloadedError, "2": str}
    assert outcomes_after(TIMEOUT_S - 1) == {}
    futures[1].set_result("a matcher")
    assert outcomes_after(TIMEOUT_S - 1) == {"1": str}
    assert outcomes_after(TIMEOUT_S) == {"3": OverloadedError, "4": OverloadedError}
