"""Every way into decoding passes through `Scheduler.admit`, which also admits to HiSparse."""

import pytest

from kvrelay.common.errors import HandedBackError, InvalidRequestError, NeedsPrefillError
from kvrelay.engine.hisparse.coordinator import HiSparseCoordinator
from kvrelay.engine.scheduler.batch import ForwardMode
from kvrelay.engine.scheduler.request import Phase
from tests.support.multi_rank import RetryingClient, ToyWorker, run_to_the_end, run_until
from tests.support.pair import World
from tests.support.toy import toy_output

# Decode's stages, whether there is a prefill worker, the earlier outputs, and the admitted phase.
WAYS = {
    "plain release": (1, True, 0, Phase.RECEIVING),
    "PP release": (3, True, 0, Phase.RECEIVING),
    "resume": (1, True, 0, Phase.RETRACTED),
    "resume under PP": (2, True, 0, Phase.RETRACTED),
    "local prefill": (1, False, 0, Phase.PREFILLING),
    "failover": (2, True, 9, Phase.RECEIVING),
    "failover without prefill": (1, False, 9, Phase.PREFILLING),
}


@pytest.fixture
def world():
    with World("tcp") as world:
        yield world


def serve(world, prompts, length, *, split=True, earlier=0, stages=1, **sizes):
    workers = [
        ToyWorker(world, "prefill", 2),
        decode := ToyWorker(world, "decode", stages, **sizes),
    ]
    clients = [
        RetryingClient(workers[0] if split else None, decode, p, length, toy_output(p, earlier))
        for p in prompts
    ]
    run_to_the_end(world, workers, clients)
    assert [client.tokens for client in clients] == [toy_output(p, length) for p in prompts]
    assert decode.coordinator.allocator.num_free == sizes["hot_pages"]
    return decode, [error for client in clients for error in client.errors]


def take(world, way):
    stages, split, earlier, _ = WAYS[way]
    options = {"split": split, "earlier": earlier, "stages": stages}
    return serve(world, [[1] * 6, [2] * 6], 100, hot_pages=20, **options)


@pytest.mark.parametrize("way", WAYS)
def test_each_way_in_decodes(world, way):
    decode, errors = take(world, way)
    assert (decode.scheduler.totals.retractions > 0, errors) == (True, [])
    assert (ForwardMode.REPLAY in decode.modes) == way.startswith("failover")
    # A stream that resumes has kept its KV.
    assert decode.scheduler.totals.prefill_tokens == (0 if WAYS[way][1] else 10)


@pytest.mark.parametrize("way", WAYS)
def test_each_way_in_raises_without_its_admission(world, monkeypatch, way):
    admit = HiSparseCoordinator.admit_request_direct
    monkeypatch.setattr(
        HiSparseCoordinator,
        "admit_request_direct",
        lambda self, request: request.phase is WAYS[way][3] or admit(self, request),
    )
    with pytest.raises(RuntimeError, match="was not admitted to HiSparse"):
        take(world, way)


def test_a_full_host_pool_sends_the_youngest_back_for_a_fresh_prefill(world):
    decode, errors = serve(world, [[1] * 6, [2] * 6], 100, pages=30, hot_pages=40)
    assert [(type(error), str(error)) for error in errors] == [
        (HandedBackError, "the host pool is full")
    ]
    assert (ForwardMode.REPLAY in decode.modes, decode.scheduler.totals.retractions) == (True, 0)


def test_a_prompt_longer_than_the_device_pool_takes_a_prefill_worker(world):
    decode, _ = serve(world, [range(101)], 9, hot_pages=13, max_local=500)
    assert decode.transfer_manager.received_tokens == {"tcp": 100}
    with pytest.raises(NeedsPrefillError, match="need a prefill worker"):
        RetryingClient(None, decode, range(1, 102), 9)
    with pytest.raises(InvalidRequestError, match="under --max-total-tokens is 128"):
        RetryingClient(None, decode, range(101), 28)


def test_a_long_prompt_whose_cached_pages_go_while_it_waits_is_handed_back(world):
    decode, _ = serve(world, [range(101)], 9, hot_pages=13)
    prefill = ToyWorker(world, "prefill")
    client = RetryingClient(prefill, decode, range(101), 9)
    decode.scheduler.kv_cache.cache.flush()
    run_to_the_end(world, [prefill, decode], [client])
    assert ["too long to prefill" in str(error) for error in client.errors] == [True]
    assert client.tokens == toy_output(range(101), 9)


def test_streams_take_turns_even_when_later_stages_answer_at_once(world):
    decode = ToyWorker(world, "decode", 2)
    clients = [RetryingClient(None, decode, [token], 20) for token in range(3)]
    run_until(world, [decode], clients, lambda: clients[0].ended)
    assert min(len(client.tokens) for client in clients) >= 19


def test_a_burst_of_long_cached_prompts_does_not_queue_for_the_device(world):
    decode, _ = serve(world, [range(101)], 1, hot_pages=45, pages=200, max_local=9)
    workers = [prefill := ToyWorker(world, "prefill"), decode]
    clients = [RetryingClient(prefill, decode, [*range(101), n], 30) for n in range(3)]
    run_until(world, workers, clients, lambda: any(client.ended for client in clients))
    assert all(client.tokens for client in clients)
    assert decode.scheduler.totals.prefill_tokens == 1
