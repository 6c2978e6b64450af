"""The decode role on a toy engine, with a real prefill role and real transfers."""

import random

import pytest

from kvrelay.common.errors import InvalidRequestError, KVTransferError
from kvrelay.engine.sampling.params import NO_TOKEN
from kvrelay.engine.scheduler.request import Phase
from kvrelay.engine.scheduler.scheduler import Scheduler
from tests.support.pair import BACKENDS, Client, Side, World
from tests.support.toy import PAGE, toy_output


@pytest.fixture
def world():
    with World("tcp") as world:
        yield world


def test_up_to_the_limit_missing_tokens_are_computed_locally(world):
    prefill, decode = Side(world, "prefill"), Side(world, "decode", max_local=PAGE)
    for length, is_split in ((PAGE + 1, False), (2 * PAGE + 1, False), (3 * PAGE + 2, True)):
        client = Client(prefill, decode, range(length), 1)
        world.run_until_clean()
        assert client.reports[0].accepted.awaits_handoff == is_split
        assert client.tokens == toy_output(range(length), 1)


def test_transfer_local_prefill_and_resume_all_pass_through_admit(world, monkeypatch):
    admitted, admit = [], Scheduler.admit

    def watched(scheduler, request):
        admitted.append((request.phase, bool(request.output_ids)))
        admit(scheduler, request)

    monkeypatch.setattr(Scheduler, "admit", watched)
    prefill, decode = Side(world, "prefill"), Side(world, "decode", num_pages=30)
    clients = [Client(prefill, decode, [1] * 6, 100)]
    world.run_until(lambda: admitted)
    clients.append(Client(None, decode, [2] * 6, 100))
    world.run_until_clean()
    assert [client.tokens for client in clients] == [toy_output([n] * 6, 100) for n in (1, 2)]
    assert decode.scheduler.totals.retractions == 1
    assert admitted == [
        (Phase.RECEIVING, False),
        (Phase.PREFILLING, False),
        (Phase.PREFILLING, True),
    ]


def test_an_unstarted_reservation_is_revoked_before_a_stream_is_retracted(world):
    prefill, decode = Side(world, "prefill"), Side(world, "decode", num_pages=30)
    stream, reserved = Client(None, decode, [1], 100), Client(prefill, decode, [2] * 60, 1)
    world.step(prefill, decode)
    assert decode.held == 16
    world.run_until(lambda: stream.ended, decode)
    assert isinstance(reserved.error, KVTransferError)
    assert (decode.scheduler.totals.retractions, decode.transfer_manager.failed_transfers) == (0, 0)
    world.run_until_clean()


def test_a_failed_transfer_is_counted_and_leaves_nothing_in_the_cache(world):
    prefill, decode = Side(world, "prefill"), Side(world, "decode")
    client = Client(prefill, decode, range(40), 1)
    world.run_until(lambda: len(world.sent("chunk")) == 2)
    next(iter(prefill.lane_registry.lanes.values())).abort("a broken wire")
    world.run_until_clean()
    assert (str(client.error), client.tokens) == ("a broken wire", [])
    assert decode.transfer_manager.failed_transfers == 1
    assert decode.scheduler.kv_cache.cache.counts().cached == 0


def test_a_stream_that_is_cancelled_has_had_a_prefix_of_its_tokens(world):
    prefill, decode = Side(world, "prefill"), Side(world, "decode")
    client = Client(prefill, decode, range(40), 50)
    world.run_until(lambda: len(client.tokens) >= 5)
    client.cancel()
    world.run_until_clean()
    assert 5 <= len(client.tokens) < 50
    assert client.tokens == toy_output(range(40), 50)[: len(client.tokens)]


def test_a_model_that_gives_no_token_fails_the_request(world):
    decode = Side(world, "decode")
    decode.engine.runner.forward = lambda batch: [NO_TOKEN]
    client = Client(None, decode, [1], 5)
    world.run_until_clean()
    assert (client.tokens, "NaN or infinite" in str(client.error)) == ([], True)


@pytest.mark.parametrize(
    ("prompt", "length", "message"),
    [([], 1, "empty"), ([1000], 1, "token id 1000"), ([1] * 250, 7, "--max-total-tokens is 256")],
)
def test_a_job_that_can_never_run_is_refused(world, prompt, length, message):
    decode = Side(world, "decode")
    with pytest.raises(InvalidRequestError, match=message):
        Client(None, decode, prompt, length)
    assert len(decode.role) == 0


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("seed", range(3))
def test_random_traffic_on_small_pools_ends_right_and_clean(backend, seed):
    rng = random.Random(seed)
    with World(backend) as world:
        prefills = [
            Side(world, "prefill", num_pages=12, chunk=rng.randint(1, 12)) for _ in range(2)
        ]
        decodes = [Side(world, "decode", rng.randint(0, 6), num_pages=24) for _ in range(2)]
        wanted, cancelled = {}, {}
        for _ in range(40):
            prompt, length = rng.choices([1, 1, 1, 1, 2], k=rng.randint(1, 45)), rng.randint(1, 50)
            client = Client(rng.choice(prefills), rng.choice(decodes), prompt, length)
            wanted[client] = toy_output(prompt, length)
            world.step(*rng.choices(world.workers, k=rng.randint(1, 20)))
            if rng.random() < 0.2:
                victim = rng.choice(list(wanted))
                cancelled[victim] = wanted.pop(victim)
                victim.cancel()
        world.run_until_clean()
        for client, tokens in (wanted | cancelled).items():
            assert client.tokens == tokens[: len(client.tokens)]
        for client, tokens in wanted.items():
            assert client.tokens == tokens or client.error.cancelled
        assert all(decode.transfer_manager.received_tokens[backend] for decode in decodes)
        assert not any(side.transfer_manager.failed_transfers for side in world.workers)
