"""One request cannot take a worker from the others, and a blocked one holds nobody back."""

import random
import time
from collections import Counter

import pytest

from kvrelay.engine.sampling.params import SamplingParams
from kvrelay.engine.scheduler.policy.fair_share import MAX_OVERTAKES
from kvrelay.engine.scheduler.request import Phase, Request
from tests.support.engines import make_engine
from tests.support.toy import PAGE, toy_engine, toy_output


def add(engine, prompt, length, **fields):
    request = Request("r", list(prompt), len(prompt), SamplingParams(length), **fields)
    request.replays_outputs = engine.scheduler.kv_cache.residency.is_lossy
    engine.scheduler.add(request)
    return request


def add_choices(engine, n, prompt, length, **fields):
    group = object()
    return [add(engine, prompt, length, group=group, **fields) for _ in range(n)]


def step(engine, times=1):
    for _ in range(times):
        engine.scheduler.start_queued_requests()
        engine.run_batch()


def steps_until(engine, condition, limit=5000):
    for number in range(limit):
        if condition():
            return number
        step(engine)
    raise AssertionError(f"not within {limit} steps")


def finish(engine, requests):
    steps_until(engine, lambda: all(request.finish_reason for request in requests))
    for request in requests:
        prompt = request.tokens[: request.num_prompt_tokens]
        assert request.output_ids == toy_output(prompt, request.sampling_params.max_new_tokens)
    assert engine.scheduler.kv_cache.cache.counts().held == 0


@pytest.mark.parametrize(
    ("num_pages", "max_running"), [(4096, 128), (200, 1000)], ids=["slots", "pages"]
)
def test_a_request_beside_128_choices_gets_its_first_token_within_five_steps(
    num_pages, max_running
):
    engine = toy_engine(num_pages, chunk=256, max_running=max_running)
    choices = add_choices(engine, 128, range(10), 40)
    step(engine, 8)
    assert len(engine.scheduler.started) == 128 or engine.scheduler.waiting
    small = add(engine, range(100, 160), 4)
    assert steps_until(engine, lambda: small.output_ids) <= 5
    finish(engine, [small, *choices])
    assert small.epoch == 1, "it was never retracted"


@pytest.mark.parametrize("settings", [{}, {"overlap_schedule": "on"}], ids=["plain", "overlapped"])
def test_a_preempted_choice_goes_on_with_the_models_own_tokens(tiny, settings):
    model = tiny()
    engine = make_engine(model, max_running_requests=3, **settings)
    choices = add_choices(engine, 3, range(20), 30)
    step(engine, 8)
    small = add(engine, range(50, 60), 4)
    assert steps_until(engine, lambda: small.output_ids) <= 5
    steps_until(engine, lambda: all(request.finish_reason for request in choices))
    assert engine.scheduler.totals.retractions == 1
    for request in choices:
        model.assert_greedy(list(range(20)), request.output_ids, 30)


@pytest.mark.parametrize("full", ["slots", "hot buffers"])
def test_under_hisparse_a_request_gets_a_place_from_many_choices(tiny, full):
    sparse = {"enable_hisparse": True, "hisparse_top_k": 48, "hisparse_host_tokens": 8192}
    room = {"max_running_requests": 4} if full == "slots" else {"max_total_tokens": 320}
    engine = make_engine(tiny(), **sparse, **room)
    choices = add_choices(engine, 8, range(50), 40)
    step(engine, 10)
    assert engine.scheduler.waiting
    small = add(engine, range(50, 150), 4)
    assert steps_until(engine, lambda: small.output_ids) <= 5
    steps_until(engine, lambda: all(request.finish_reason for request in choices))
    assert engine.scheduler.totals.retractions > 0
    assert len({tuple(request.output_ids) for request in choices}) == 1


def test_requests_with_many_choices_split_the_slots_evenly_and_then_stop_preempting():
    engine = toy_engine(1024, chunk=64, max_running=12)
    groups = []
    for first_token in range(3):
        groups.append(add_choices(engine, 12, [first_token], 60))
        step(engine, 3)
    assert list(Counter(r.group for r in engine.scheduler.started).values()) == [4, 4, 4]
    retractions = engine.scheduler.totals.retractions
    step(engine, 30)
    assert engine.scheduler.totals.retractions == retractions
    finish(engine, [request for group in groups for request in group])


def test_a_request_does_not_wait_for_a_whole_batch_of_prompts():
    engine = toy_engine(max_running=1)
    batch = [add(engine, [token], 1, group="batch") for token in range(50)]
    single = add(engine, [99], 1)
    assert steps_until(engine, lambda: single.output_ids) <= 2
    finish(engine, batch)


def test_when_pages_run_out_the_request_with_most_choices_gives_way_and_not_the_youngest():
    engine = toy_engine(60)
    choices = add_choices(engine, 4, [1], 100)
    step(engine)
    single = add(engine, [2], 100)
    finish(engine, [single, *choices])
    assert (single.epoch, engine.scheduler.totals.retractions > 0) == (1, True)


def test_requests_that_fit_overtake_those_that_wait_for_an_older_streams_pages():
    engine = toy_engine(200, chunk=1000)
    stream = add(engine, range(100 * PAGE), 300)
    large = [add(engine, [token] * 120 * PAGE, 1) for token in range(40)]
    for token in range(3 * MAX_OVERTAKES):
        small = add(engine, [token, token], 2)
        assert steps_until(engine, lambda small=small: small.finish_reason) <= 4
    assert {request.phase for request in large} == {Phase.WAITING}
    finish(engine, [stream, *large])


def retract_a_large_stream():
    engine = toy_engine(200, chunk=1000)
    older = add(engine, range(60 * PAGE), 300)
    step(engine)
    retracted = add(engine, [3] * 100 * PAGE, 300)
    steps_until(engine, lambda: engine.scheduler.totals.retractions)
    return engine, older, retracted


def test_a_retracted_stream_that_waits_for_an_older_streams_pages_holds_nobody_back():
    engine, older, retracted = retract_a_large_stream()
    small = add(engine, [1, 2], 2)
    assert steps_until(engine, lambda: small.finish_reason) <= 4
    finish(engine, [older, retracted, small])


def test_once_the_older_stream_ends_no_newcomer_starts_ahead_of_a_retracted_stream():
    engine, older, retracted = retract_a_large_stream()
    overtaker = add(engine, [4] * 80 * PAGE, 30)
    steps_until(engine, lambda: overtaker.output_ids, limit=4)
    engine.scheduler.remove(older)
    small = add(engine, [1, 2], 2)
    steps_until(engine, lambda: small.phase is not Phase.WAITING)
    assert overtaker.finish_reason
    assert engine.scheduler.started[0] is retracted
    finish(engine, [retracted, overtaker, small])


def test_a_request_whose_prefix_is_held_overtakes_shorter_ones_that_are_blocked():
    engine = toy_engine(200, chunk=1000)
    stream = add(engine, range(120 * PAGE), 100)
    step(engine, 2)
    blocked = [add(engine, [token] * 100 * PAGE, 1) for token in range(20)]
    sharing = add(engine, [*range(120 * PAGE), 5], 1)
    assert steps_until(engine, lambda: sharing.finish_reason) <= 2
    finish(engine, [stream, *blocked, sharing])


def test_blocked_requests_whose_prefix_is_cached_but_not_held_hold_nobody_back():
    engine = toy_engine(200, chunk=1000)
    finish(engine, [add(engine, [7] * 90 * PAGE, 1)])
    stream = add(engine, range(100 * PAGE), 100)
    step(engine, 2)
    blocked = [add(engine, [7] * 90 * PAGE + [token] * 5 * PAGE, 1) for token in range(20)]
    small = add(engine, [8] * 10 * PAGE, 1)
    assert steps_until(engine, lambda: small.finish_reason) <= 2
    assert {request.phase for request in blocked} == {Phase.WAITING}
    finish(engine, [stream, *blocked, small])


def test_endless_small_requests_do_not_starve_a_large_one():
    engine = toy_engine(60, chunk=1000)
    add(engine, [0], 20)
    step(engine)
    large = add(engine, range(58 * PAGE), 1)
    overtakers = []
    while not large.finish_reason:
        overtakers.append(add(engine, [len(overtakers)], 6))
        step(engine)
        assert len(overtakers) < 60
    assert sum(bool(request.output_ids) for request in overtakers) >= MAX_OVERTAKES
    finish(engine, overtakers)


def test_a_request_that_cannot_fit_anyway_does_not_keep_preempting():
    engine = toy_engine(200, chunk=1000, max_running=5)
    stream = add(engine, range(100 * PAGE), 100)
    choices = add_choices(engine, 4, [1], 60)
    step(engine, 3)
    large = add(engine, [2] * 120 * PAGE, 1)
    step(engine, 70)
    assert all(request.finish_reason for request in choices)
    assert engine.scheduler.totals.retractions <= 3
    finish(engine, [stream, large, *choices])


def test_under_random_groups_kv_is_right_every_request_ends_and_the_policy_forgets_them():
    retractions = 0
    for seed in range(100):
        rng = random.Random(seed)
        num_pages, max_running = rng.randint(4, 60), rng.randint(1, 8)
        engine = toy_engine(num_pages, rng.randint(1, 20), max_running)
        scheduler, requests = engine.scheduler, []
        for _ in range(40):
            if rng.random() < 0.25:
                prompt = rng.choices([1, 1, 2], k=rng.randint(1, min(num_pages * PAGE - 1, 60)))
                length = rng.randint(1, min(num_pages * PAGE - len(prompt), 30))
                fields = {
                    "team": rng.choice("ab"),
                    "priority": rng.choice([0, 0, -1, 1]),
                    "arrival_s": time.monotonic() - rng.choice([0, 1e4]),  # On time, or late.
                }
                n = rng.choice([1, 1, 2, 6])
                requests += add_choices(engine, n, prompt, length, **(fields if seed % 2 else {}))
            if requests and rng.random() < 0.05:
                scheduler.remove(requests.pop(rng.randrange(len(requests))))
            step(engine)
            scheduler.kv_cache.cache.counts().check()
            assert len(scheduler.started) <= max_running, seed
        finish(engine, requests)
        policy = scheduler.policy
        assert not any([policy.waiting.groups, policy._waits, policy._num_running]), seed
        assert not any([policy.ranking, policy._protected, policy._num_running_by_team]), seed
        retractions += scheduler.totals.retractions
    assert retractions > 100
