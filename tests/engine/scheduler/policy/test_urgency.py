"""Prompts go by priority, team and deadline. Under overload most meet the target, and all end."""

import random
from itertools import combinations
from types import SimpleNamespace

from kvrelay.common.config.settings import LatencyTargets
from kvrelay.engine.sampling.params import SamplingParams
from kvrelay.engine.scheduler.policy.pacer import Pacer
from kvrelay.engine.scheduler.policy.urgency import UrgencyRanking
from kvrelay.engine.scheduler.request import Request
from tests.support.timed_toy import COSTS, TimedWorker


def order_of_first_tokens(worker, requests):
    worker.finish(*requests)
    return sorted(requests, key=lambda request: worker.token_times[request][0])


def test_a_lower_priority_goes_first_even_in_the_middle_of_another_prompt():
    worker = TimedWorker(ttft=100).warm_up()
    background = worker.add(2000, priority=1)
    worker.run_for(0.3)
    default, urgent = worker.add(600), worker.add(600, priority=-5)
    requests = [urgent, default, background]
    assert order_of_first_tokens(worker, requests) == requests


def test_prompts_that_all_meet_the_target_go_in_order_of_arrival():
    worker = TimedWorker(ttft=100).warm_up()
    requests = [worker.add(length) for length in (2000, 300, 900, 300)]
    assert order_of_first_tokens(worker, requests) == requests


def test_one_long_prompt_is_postponed_so_that_several_short_ones_meet_the_target():
    worker = TimedWorker(ttft=3).warm_up()
    long = worker.add(1800)
    worker.run_for(0.2)
    short = [worker.add(400) for _ in range(4)]
    worker.finish(long, *short)
    assert all(worker.ttft_s(request) <= 3 for request in short)


def test_the_fewest_possible_requests_are_marked_late():
    pacer = Pacer(256, targets=LatencyTargets(3, 0.01), costs=COSTS)
    pacing = pacer.pacing

    def all_meet_deadlines(requests):
        finish_s = pacing.first_token_step_s
        return all(
            (finish_s := finish_s + pacing.prompt_s(*request.prompt_left)) <= request.arrival_s + 3
            for request in requests
        )

    for seed in range(100):
        rng, ranking = random.Random(seed), UrgencyRanking(pacer, lambda: 0.0)
        requests = [
            Request("r", [0] * (n := rng.randint(2, 1500)), n, SamplingParams(1), arrival_s=at_s)
            for at_s in sorted(rng.uniform(-3.5, 0) for _ in range(7))
        ]
        for request in rng.sample(requests, len(requests)):
            ranking.add(request)
        ranking.refresh()
        on_time = [request for request in requests if not ranking.urgency(request).is_late]
        assert all_meet_deadlines(on_time), seed
        assert not any(map(all_meet_deadlines, combinations(requests, len(on_time) + 1))), seed


def test_under_endless_overload_most_of_the_capacity_is_on_time_and_nothing_starves():
    worker = TimedWorker(ttft=2).warm_up()
    passed_over = SimpleNamespace(long=worker.add(2500), background=worker.add(300, priority=9))
    flood = []
    for _ in range(200):  # Requests arrive about twice as fast as the worker computes them.
        flood.append(worker.add(300))
        worker.run_for(flood[0].arrival_s + 0.16 * len(flood) - worker.now_s)
    assert passed_over.long.finish_reason
    assert passed_over.background.finish_reason
    served = [request for request in flood if request.finish_reason]
    assert sum(worker.ttft_s(request) <= 2 for request in served) > 0.7 * len(served) > 40


def test_a_quiet_team_goes_ahead_of_a_flood_whatever_the_floods_priority():
    worker = TimedWorker(ttft=100).warm_up()
    worker.finish(alone := worker.add(500, team="quiet"))
    for _ in range(50):
        worker.add(500, team="flood", priority=-100)
    worker.run_for(2)
    worker.finish(beside := worker.add(500, team="quiet"))
    assert worker.ttft_s(beside) < 1.6 * worker.ttft_s(alone)


def test_background_streams_and_those_of_a_team_over_its_share_give_up_their_slots():
    for fields in ({"priority": 1}, {"team": "flood"}):
        worker = TimedWorker(max_running=4)
        streams = [worker.add(8, 500, **fields) for _ in range(4)]
        worker.run_for(0.5)
        worker.finish(chat := worker.add(8, 5))
        assert worker.ttft_s(chat) < 0.1
        worker.finish(*streams)
        assert worker.scheduler.totals.retractions == 1


def test_a_late_request_does_not_starve_while_timely_ones_fill_the_gap_target():
    worker = TimedWorker(ttft=2, itl=0.04).warm_up()
    for number in range(400):
        worker.add(10, 60)
        worker.run_for(0.1)
        if number == 40:
            late = worker.add(30, 5, arrival_s=worker.now_s - 3)
    assert late.finish_reason


def test_an_aged_choice_starts_although_a_preempted_choice_of_its_request_is_ahead_of_it():
    worker = TimedWorker(ttft=2, max_running=1).warm_up()
    choices = [worker.add(10, 30, priority=1, group="background") for _ in range(2)]
    worker.run_for(0.1)
    for _ in range(300):
        worker.add(10, 12)
        worker.run_for(0.1)
    assert all(choice.finish_reason for choice in choices)


def test_a_flood_that_has_just_begun_gets_no_credit_for_having_been_idle():
    worker = TimedWorker(ttft=100).warm_up()
    for _ in range(20):
        worker.finish(alone := worker.add(300, team="steady"))
        worker.run_for(1)
    for _ in range(50):
        worker.add(500, team="flood")
    worker.run_for(1)
    worker.finish(beside := worker.add(300, team="steady"))
    assert worker.ttft_s(beside) < 2 * worker.ttft_s(alone)


def test_a_floods_aged_requests_do_not_go_ahead_of_a_quiet_team():
    worker = TimedWorker(ttft=2).warm_up()
    worker.finish(alone := worker.add(300, team="quiet"))
    quiet = []
    for number in range(150):
        worker.add(600, team="flood")
        if number % 8 == 7:
            quiet.append(worker.add(300, team="quiet"))
        worker.run_for(0.2)
    worker.finish(*quiet)
    assert max(map(worker.ttft_s, quiet)) < 2 * worker.ttft_s(alone)
