"""The prefill role on a toy engine, with a real decode role and real transfers."""

from unittest import mock

import pytest

from kvrelay.common.faults import Fault
from kvrelay.engine.scheduler.batch import ForwardMode
from kvrelay.transfer.control.page_ranges import count_pages
from tests.support.pair import Client, Side, World
from tests.support.toy import PAGE, toy_output


@pytest.fixture
def world():
    with World("tcp") as world:
        yield world


def test_each_chunk_is_sent_before_the_next_is_computed(world):
    prefill, decode = Side(world, "prefill", chunk=2 * PAGE), Side(world, "decode")
    client = Client(prefill, decode, range(6 * PAGE + 2), 3)
    for num_chunks in (1, 2, 3):
        world.run_until(lambda n=num_chunks: len(world.sent("chunk")) == n)
        assert prefill.scheduler.totals.prefill_tokens == num_chunks * 2 * PAGE
    world.run_until_clean()
    assert client.tokens == toy_output(range(6 * PAGE + 2), 3)
    assert {e.mode for batch in prefill.engine.runner.batches for e in batch} == {
        ForwardMode.PREFILL
    }
    assert decode.scheduler.totals.prefill_tokens == 0


def test_only_the_pages_that_decode_lacks_are_sent(world):
    prefill, decode = Side(world, "prefill"), Side(world, "decode")
    Client(None, decode, range(3 * PAGE + 1), 1)
    world.run_until_clean()
    client = Client(prefill, decode, range(5 * PAGE + 1), 2)
    world.run_until_clean()
    assert client.tokens == toy_output(range(5 * PAGE + 1), 2)
    assert sum(count_pages(chunk.pages) for chunk in world.sent("chunk")) == 2
    assert decode.transfer_manager.received_tokens == {"tcp": 2 * PAGE}
    assert client.reports[-1].tokens.cached_tokens == 0, "prefill had to compute all of it"


def test_a_prefix_that_prefill_has_cached_is_sent_without_computing(world):
    prefill, first, second = Side(world, "prefill"), Side(world, "decode"), Side(world, "decode")
    for decode, cached_tokens in ((first, 0), (second, 4 * PAGE)):
        client = Client(prefill, decode, range(4 * PAGE + 1), 2)
        world.run_until_clean()
        assert client.tokens == toy_output(range(4 * PAGE + 1), 2)
        assert client.reports[-1].tokens.cached_tokens == cached_tokens
    assert prefill.scheduler.totals.prefill_tokens == 4 * PAGE


def test_a_room_without_destinations_takes_no_pages_and_blocks_no_other_worker(world):
    prefill, stalled, lively = Side(world, "prefill"), Side(world, "decode"), Side(world, "decode")
    waiting = [Client(prefill, stalled, [seed] * 40, 1) for seed in range(3)]
    client = Client(prefill, lively, range(20), 1)
    world.run_until(lambda: client.ended and len(prefill.role) == 3, prefill, lively)
    assert prefill.held == 0
    world.run_until_clean()
    assert all(client.tokens for client in waiting)


def test_decode_reserves_nothing_for_rooms_far_back_in_the_queue(world):
    prefill, decode = Side(world, "prefill", chunk=8), Side(world, "decode")
    for seed in range(4):
        Client(prefill, decode, [seed] * 10 * PAGE, 1)
    world.run_until(lambda: world.sent("chunk"))
    assert decode.held == 10
    world.run_until_clean()


def test_destinations_that_precede_the_invitation_schedule_the_request_once(world):
    prefill, decode = Side(world, "prefill", chunk=PAGE // 2), Side(world, "decode")
    client = Client(prefill, decode, range(PAGE), 2)
    world.run_until(lambda: any(message.HasField("destinations") for message in world.control))
    # The job is sent again with the same room, and decode never hears that the first one ended.
    destinations, call = list(world.control), client.calls[prefill]
    prefill.role.cancel(call)
    world.control.clear()
    prefill.role.submit(call)
    world.control.extend(destinations)
    with mock.patch.object(prefill.scheduler, "add", wraps=prefill.scheduler.add) as add:
        world.run_until_clean()
    assert add.call_count == 1
    assert client.tokens == toy_output(range(PAGE), 2)


def test_a_failed_transfer_is_counted_though_the_cancel_comes_before_the_next_step(world):
    prefill, decode = Side(world, "prefill"), Side(world, "decode")
    prefill.faults.arm("write", Fault("fail"), 1)
    client = Client(prefill, decode, range(2 * PAGE), 2)
    world.run_until(prefill.faults.fired)
    assert (len(prefill.role), prefill.transfer_manager.failed_transfers) == (1, 0)
    client.cancel()
    world.run_until_clean()
    assert prefill.transfer_manager.failed_transfers == 1


def test_an_urgent_prompt_is_invited_and_computed_ahead_of_background_prompts(world):
    prefill, decode = Side(world, "prefill", chunk=8), Side(world, "decode")
    background = [Client(prefill, decode, [seed] * 15 * PAGE, 1, priority=1) for seed in range(3)]
    world.run_until(lambda: world.sent("chunk"))
    chat = Client(prefill, decode, [9] * 3 * PAGE, 1)
    world.run_until_clean()
    entries = [entry for batch in prefill.engine.runner.batches for entry in batch]
    finished = [e.request.priority for e in entries if e.stop == e.request.prefill_length]
    assert finished == [0, 1, 1, 1]
    assert all(client.tokens for client in [chat, *background])
    assert not prefill.scheduler.policy.ranking


def test_decode_computes_a_prompt_itself_if_the_router_asks_it_to(world):
    prefill, decode = Side(world, "prefill"), Side(world, "decode")
    client = Client(prefill, decode, range(60), 2, local_prefill_tokens=60)
    world.run_until_clean()
    assert client.tokens == toy_output(range(60), 2)
    assert [side.scheduler.totals.prefill_tokens for side in (prefill, decode)] == [0, 59]
