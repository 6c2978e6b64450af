"""Routing policies weigh cache hits against load, and claims keep that load right."""

import random
from collections import Counter

import pytest

from kvrelay.cache.events import BlockRemoved, BlockStored, Medium
from kvrelay.common.config.settings import POLICY_NAMES
from kvrelay.router.routing.load import LoadClaim, WorkerLoad
from kvrelay.router.routing.policies import POLICIES
from kvrelay.router.routing.prompt import HashedPrompt, PageHashing

DICE = random.Random(0)


def views(count, role="prefill", capacity_tokens=10**6):
    return [WorkerLoad(str(n), role, capacity_tokens=capacity_tokens) for n in range(count)]


def prompt(*parts, salt=None):
    """Each part is a name and a length."""
    tokens = [t for name, n in parts for t in random.Random(name).choices(range(999), k=n)]
    return HashedPrompt.of([*tokens, 0], salt)


def store(worker, cached, medium=Medium.GPU):
    worker.index.apply([BlockStored(list(cached.hashes(PageHashing())), None, [], 16, medium)])


def route(workers, wanted, policy="kv_aware"):
    return LoadClaim(POLICIES[policy](workers, wanted, DICE), wanted, workers)


def end(claim):
    claim.release()
    claim.stop_expecting_pages()


def test_the_flag_names_every_policy():
    assert tuple(POLICIES) == POLICY_NAMES


@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_a_cache_hit_is_worth_a_queue_but_not_any_queue(role):
    cold, warm = workers = views(2, role)
    store(warm, prompt(("a", 1600)))
    wanted = prompt(("a", 1600), ("b", 160))
    picks = []
    for warm.other_tokens in (0, 3000, 30_000):
        picks.append(POLICIES["kv_aware"](workers, wanted, DICE))
    assert picks == [warm, warm, cold]


def test_another_salt_gets_no_credit():
    [worker] = views(1)
    store(worker, prompt(("a", 160), salt="one"))
    missing = [
        worker.missing_tokens(prompt(("a", 160), salt=salt)) for salt in ("one", "two", None)
    ]
    assert missing == [0, 160, 160]


def test_a_page_that_moves_down_a_tier_keeps_the_credit_of_that_tier():
    [worker], wanted = views(1), prompt(("a", 160))
    hashes = list(wanted.hashes(PageHashing()))
    store(worker, wanted)
    worker.index.apply(
        [
            BlockStored(hashes[2:6], None, [], 16, Medium.CPU_PINNED),
            BlockStored(hashes[5:8], None, [], 16, Medium.DISK),
            BlockRemoved(hashes[3:]),
        ]
    )
    assert worker.index.overlap(hashes) == {Medium.GPU: 3, Medium.CPU_PINNED: 3, Medium.DISK: 2}
    assert worker.missing_tokens(wanted) == 160 - int(16 * (3 + 3 * 0.95 + 2 * 0.85))


def test_a_burst_with_one_prefix_stays_together_and_distinct_prompts_spread():
    workers = views(4)
    burst = [route(workers, prompt(("shared", 1600), (n, 32))) for n in range(16)]
    assert len({claim.worker for claim in burst}) == 1
    assert burst[0].worker.load_tokens == 1600 + 16 * 32
    for claim in burst:
        end(claim)
    distinct = [route(workers, prompt((f"own {n}", 1600))) for n in range(16)]
    assert set(Counter(claim.worker for claim in distinct).values()) == {4}


def test_a_shared_system_prompt_does_not_draw_light_traffic_to_one_cache():
    workers, homes = views(2, capacity_tokens=4000), Counter()
    for chat in range(8):
        claim = route(workers, wanted := prompt(("system", 160), (chat, 640)))
        store(claim.worker, wanted)
        end(claim)
        homes[claim.worker] += 1
    assert sorted(homes.values()) == [4, 4]


def test_without_a_hit_a_clearly_shorter_queue_wins_however_much_that_worker_has_had():
    slow, fast = workers = views(2)
    slow.turnover, slow.other_tokens, fast.turnover = 0, 3 * 1600, 100
    assert route(workers, prompt(("new", 1600))).worker is fast


def test_the_policies_that_ignore_the_cache_spread_requests():
    workers, wanted = views(3), prompt(("a", 32))
    assert [route(workers, wanted, "round_robin").worker.id for _ in range(6)] == list("012012")
    assert {route(workers, wanted, "random").worker for _ in range(50)} == set(workers)
    workers[0].other_tokens = 10**9
    assert workers[0] not in {route(workers, wanted, "power_of_two").worker for _ in range(50)}
    assert route(workers[:1], wanted, "power_of_two").worker is workers[0]


@pytest.mark.parametrize("seed", range(20))
def test_load_returns_to_zero_whatever_is_done_to_the_claims(seed):
    dice, workers, claims = random.Random(seed), views(2) + views(2, "decode"), []
    for _ in range(100):
        wanted = prompt((dice.randrange(3), dice.randrange(100)), (dice.random(), 20))
        claims.append(route(workers, wanted, dice.choice(POLICY_NAMES)))
        claim = dice.choice(claims)
        dice.choice([claim.release, claim.withdraw, claim.stop_expecting_pages, lambda: None])()
        dice.choice(claims).resize(dice.randrange(1000))
        assert min(min(w.own_tokens, w.num_requests) for w in workers) >= 0
    for claim in claims:
        end(claim)
    assert {(w.own_tokens, w.num_requests, w.index.num_expected) for w in workers} == {(0, 0, 0)}
