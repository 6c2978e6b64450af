"""Handoffs of window and recurrent groups, through the real roles, caches and backends."""

import random
from collections import Counter

import pytest

from kvrelay.common.errors import HandedBackError, KVTransferError, UnavailableError
from kvrelay.common.faults import Fault
from kvrelay.transfer.control.page_ranges import count_pages
from kvrelay.transfer.safety.pending_fences import DRAIN_WAIT_S
from tests.support.multi_rank import (
    HYBRID,
    MIXED,
    SHAPES,
    WINDOW_ONLY,
    WINDOWED,
    RetryingClient,
    ToyWorker,
    run_to_the_end,
    run_until,
)
from tests.support.pair import BACKENDS, World
from tests.support.toy import PAGE, toy_output

PROMPT = range(10 * PAGE + 3)  # Prefill computes ten pages and a half. The window reaches two.


class Pair:
    def __init__(self, world, layers=MIXED, prefill=(), decode=(), **sizes):
        self.world = world
        self.prefill = ToyWorker(world, "prefill", *prefill, layers=layers, **sizes)
        self.decode = ToyWorker(world, "decode", *decode, layers=layers, **sizes)
        self.teams = self.prefill, self.decode

    def ask(self, prompt=PROMPT):
        return RetryingClient(self.prefill, self.decode, prompt, 3 * PAGE)

    def finish(self, *clients):
        """Returns the pages that decode has received since the last call."""
        run_to_the_end(self.world, self.teams, clients)
        assert [c.tokens for c in clients] == [toy_output(c.prompt, c.length) for c in clients]
        received = +self.decode.transfer_manager.received_pages
        self.decode.transfer_manager.received_pages.clear()
        return received

    def decode_counts(self, kind):
        pools = self.decode.scheduler.kv_cache.cache.counts_by_group()
        return {name: getattr(counts, kind) for name, counts in pools.items()}


@pytest.fixture
def world():
    with World("tcp") as world:
        yield world


@pytest.mark.parametrize("backend", BACKENDS)
def test_only_the_window_and_the_last_states_move(backend):
    with World(backend) as world:
        pair = Pair(world)
        client = pair.ask()
        assert (pair.finish(client), client.errors) == (
            {"full": 11, "window": 3, "recurrent": 2},
            [],
        )
        assert sum(count_pages(chunk.pages) for chunk in world.sent("chunk")) == 16
        assert pair.decode.transfer_manager.received_tokens == {backend: len(PROMPT) - 1}
        assert pair.decode.scheduler.totals.prefill_tokens == 0


def test_a_model_that_has_only_a_window_sends_nothing_else(world):
    pair = Pair(world, WINDOW_ONLY)
    assert pair.finish(pair.ask()) == {"window": 3}


def test_what_decode_has_of_a_window_or_a_state_stays_where_it_is(world):
    pair = Pair(world)
    pair.finish(pair.ask(range(9 * PAGE + 1)))
    assert pair.finish(pair.ask(range(10 * PAGE + 3))) == {"full": 2, "window": 2, "recurrent": 2}
    assert pair.finish(pair.ask(range(10 * PAGE + 2))) == {"full": 1, "window": 1, "recurrent": 1}


def test_a_room_ends_if_decode_has_come_to_have_every_page(world):
    pair, prompt = Pair(world), range(10 * PAGE + 1)
    late = pair.ask(prompt)  # Its room is open, but prefill has yet to be called.
    first = pair.ask(prompt)
    run_until(world, pair.teams, [first], lambda: first.ended)
    assert pair.finish(late) == {"full": 10, "window": 2, "recurrent": 1}, "only the first's"
    assert (late.errors, len(world.sent("done"))) == ([], 6)


def test_prefill_sends_aux_pages_from_its_cache(world):
    pair, prompt = Pair(world), range(10 * PAGE + 1)
    first = pair.finish(pair.ask(prompt))
    pair.decode.scheduler.kv_cache.cache.flush()
    assert pair.finish(pair.ask(prompt)) == first
    assert pair.prefill.scheduler.totals.prefill_tokens == 10 * PAGE


@pytest.mark.parametrize("group", ["window", "recurrent"])
def test_a_corrupted_aux_page_fails_its_checksum_and_is_not_cached(world, group):
    pair = Pair(world, decode=[3])  # A group on each rank.
    pair.decode.ranks[MIXED.index(group)].faults.arm("land", Fault("corrupt"), 1)
    client = pair.ask()
    run_until(world, pair.teams, [client], lambda: client.errors)
    assert not any(pair.decode_counts("cached").values())
    pair.finish(client)
    [error] = client.errors
    assert (type(error), "checksums" in str(error)) == (KVTransferError, True)


def test_a_cancel_at_any_step_leaves_every_pool_clean(world):
    pair, moments = Pair(world), set()
    for steps in range(1, 14):
        world.delivered.clear()
        client, turns = pair.ask([steps, *PROMPT[1:]]), iter(range(steps, -1, -1))
        run_until(world, pair.teams, [client], lambda: not next(turns))  # noqa: B023
        moments.add((all(pair.decode_counts("held").values()), bool(world.sent("chunk"))))
        client.hang_up()
        pair.finish()
    assert moments >= {(False, False), (True, False), (True, True)}
    pair.finish(pair.ask())


def test_a_failed_write_quarantines_every_groups_pages_until_its_pool_is_fenced():
    with World("nixl") as world:
        pair = Pair(world, HYBRID, prefill=[3])
        pair.prefill.ranks[2].faults.arm("write", Fault("fail"), 1)  # It has states alone.
        client = pair.ask()
        run_until(world, pair.teams, [], lambda: not client.pump() and client.errors)
        client.hang_up()
        run_until(world, pair.teams, [], lambda: pair.prefill.is_clean and not world.control)
        pair.decode.step()
        assert pair.decode_counts("quarantined") == {"full": 11, "recurrent": 2}
        world.now_s += DRAIN_WAIT_S
        pair.finish()
        pair.finish(pair.ask())


def test_prefill_hands_a_request_back_when_an_aux_pool_runs_dry(world):
    pair = Pair(world, WINDOWED)
    client, cache = pair.ask(), pair.prefill.scheduler.kv_cache.cache
    run_until(world, pair.teams, [client], lambda: world.sent("chunk"))
    hoard = cache.acquire([], None)
    while cache.allocate_aux_for_step(
        hoard, start := len(hoard.aux_groups["window"]) * PAGE, start + PAGE
    ):
        pass
    run_until(world, pair.teams, [client], lambda: client.errors)
    assert (type(client.errors[0]), "is full" in str(client.errors[0])) == (HandedBackError, True)
    cache.release(hoard)
    pair.finish(client)
    assert [team.transfer_manager.failed_transfers for team in pair.teams] == [0, 0]


def test_workers_with_no_group_in_common_are_refused_by_name(world):
    prefill, decode = ToyWorker(world, "prefill"), ToyWorker(world, "decode", layers=WINDOW_ONLY)
    with pytest.raises(UnavailableError, match="the cache groups"):
        RetryingClient(prefill, decode, PROMPT, 1)
    assert decode.is_clean


def test_random_traffic_between_random_shapes_ends_right_and_clean():
    seen = Counter()
    for seed in range(16):
        dice, layers = random.Random(seed), [WINDOWED, WINDOW_ONLY, HYBRID, MIXED][seed % 4]
        with World("shm") as world:
            sizes = {"chunk": dice.randint(1, 12), "aux_pages": dice.choice([20, 40])}
            pair, clients = Pair(world, layers, *dice.choices(SHAPES, k=2), **sizes), []
            for _ in range(8):
                clients.append(pair.ask(dice.choices([1] * 20 + [2], k=dice.randint(1, 40))))
                dice.choice(pair.decode.ranks).faults.arm(
                    "land", Fault("corrupt"), dice.random() < 0.3
                )
                turns = iter(range(dice.randint(0, 25), -1, -1))
                run_until(world, pair.teams, clients, lambda: not next(turns), dice)  # noqa: B023
                if dice.random() < 0.2:
                    clients.pop(dice.randrange(len(clients))).hang_up()
            run_to_the_end(world, pair.teams, clients, dice)
            seen.update(pair.finish(*clients), failed=pair.decode.transfer_manager.failed_transfers)
            seen.update(hits=pair.decode.scheduler.totals.hit_tokens)
    assert all(seen[event] for event in ("full", "window", "recurrent", "failed", "hits")), seen
