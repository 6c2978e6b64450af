"""Ranks agree: a request is released when all succeeded, and fails on all when one failed."""

import random
from collections import Counter

import pytest

from kvrelay.common.errors import KVTransferError
from kvrelay.common.faults import Fault
from kvrelay.engine.scheduler.request import Phase
from tests.support.marks import slow
from tests.support.multi_rank import SHAPES, RetryingClient, ToyWorker, run_to_the_end, run_until
from tests.support.pair import BACKENDS, ONE_SIDED, World
from tests.support.toy import toy_output


def test_nothing_is_released_until_the_last_rank_has_its_kv():
    with World("shm") as world:
        workers = prefill, decode = ToyWorker(world, "prefill", 2), ToyWorker(world, "decode", 3)
        clients, late = [RetryingClient(prefill, decode, range(30), 3)], decode.ranks[2]
        run_until(world, workers, clients, lambda: prefill.scheduler.started)
        turns = iter(range(100, -1, -1))
        run_until(world, workers, clients, lambda: not next(turns), held_back=[late])
        assert (len(world.sent("done")), decode.scheduler.started[0].phase) == (2, Phase.RECEIVING)
        run_to_the_end(world, workers, clients)
        assert (clients[0].tokens, clients[0].errors) == (toy_output(range(30), 3), [])


@pytest.mark.parametrize("backend", BACKENDS)
def test_one_ranks_failure_fails_the_request_on_all_and_leaks_on_none(backend):
    with World(backend) as world:
        workers = prefill, decode = ToyWorker(world, "prefill", 3), ToyWorker(world, "decode", 2, 2)
        for number, rank in enumerate(decode.ranks):
            rank.faults.arm("land", Fault("corrupt"), 1, skip=1)
            prompt = [number] * 30
            clients = [client := RetryingClient(prefill, decode, prompt, 3)]
            run_until(world, workers, clients, lambda: client.errors)
            assert decode.scheduler.kv_cache.cache.cached_length(prompt, None) == 0
            run_to_the_end(world, workers, clients)
            [error] = client.errors
            assert (type(error), "checksums" in str(error)) == (KVTransferError, True)
            assert client.tokens == toy_output(prompt, 3)
        assert decode.transfer_manager.failed_transfers == 4


@pytest.mark.parametrize("backend", ONE_SIDED)
def test_pages_stay_quarantined_while_one_rank_could_still_be_written(backend):
    with World(backend) as world:
        workers = prefill, decode = ToyWorker(world, "prefill", 2), ToyWorker(world, "decode", 2)
        clients = [RetryingClient(prefill, decode, range(33), 3)]
        run_until(world, workers, clients, lambda: world.sent("chunk"))
        clients.pop().hang_up()
        for laggard in (decode, prefill):  # First it has not heard, and then it has no ack.
            turns = iter(range(20, -1, -1))
            held_back = [laggard.ranks[1], prefill.ranks[1]]
            run_until(world, workers, [], lambda: not next(turns), held_back=held_back)  # noqa: B023
            assert decode.scheduler.kv_cache.cache.counts().quarantined == 9
        assert not decode.ranks[0].rank_transfers.hazards()
        run_to_the_end(world, workers, [])


@pytest.mark.parametrize(
    ("backend", "seeds"),
    [("shm", range(3)), slow("shm", range(25)), *((name, range(2)) for name in BACKENDS[1:])],
)
def test_random_traffic_between_random_shapes_ends_right_and_clean(backend, seeds):
    seen = Counter()
    for seed in seeds:
        dice = random.Random(seed)
        with World(backend) as world:
            shapes = SHAPES if backend == "shm" else SHAPES[1:5]
            prefill = ToyWorker(
                world, "prefill", *dice.choice(shapes), pages=24, chunk=dice.randint(1, 12)
            )
            sizes = {"pages": dice.choice([20, 60]), "hot_pages": dice.choice([0, 14, 20])}
            decode = ToyWorker(
                world, "decode", *dice.choice(shapes), max_local=dice.choice([0, 9]), **sizes
            )
            workers, clients = [prefill, decode], []
            for _ in range(10):
                prompt = dice.choices([1, 1, 1, 1, 2], k=dice.choice([2, 5, dice.randint(1, 30)]))
                if clients and dice.random() < 0.3:  # A chat's next turn.
                    prompt = (clients[-1].prompt + clients[-1].tokens)[:30]
                clients.append(RetryingClient(prefill, decode, prompt, dice.randint(1, 50)))
                dice.choice(decode.ranks).faults.arm("land", Fault("corrupt"), dice.random() < 0.3)
                turns = iter(range(dice.randint(0, 25), -1, -1))
                run_until(world, workers, clients, lambda: not next(turns), dice)  # noqa: B023
                if dice.random() < 0.2:
                    clients.pop(dice.randrange(len(clients))).hang_up()
            run_to_the_end(world, workers, clients, dice)
            assert [c.tokens for c in clients] == [toy_output(c.prompt, c.length) for c in clients]
            seen.update(
                vars(decode.scheduler.totals), failed=decode.transfer_manager.failed_transfers
            )
            seen.update(received=decode.transfer_manager.received_tokens[backend])
            seen.update(mode.name for mode in decode.modes)
    events = ["retractions", "handed_back", "failed", "REPLAY", "PREFILL"] if len(seeds) > 3 else []
    assert all(seen[event] for event in ["received", *events]), seen
