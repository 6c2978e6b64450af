"""A worker sizes its steps, and limits its streams, so that gaps stay within --itl-target."""

from types import SimpleNamespace

import pytest

from kvrelay.common.config.settings import LatencyTargets
from kvrelay.engine.scheduler.policy.pacer import Pacer
from kvrelay.engine.scheduler.step_timer import StepTimer
from tests.support.timed_toy import COSTS, TimedWorker


def stream_beside_a_long_prompt(worker):
    stream = worker.add(8, 600)
    worker.run_for(0.1)
    worker.finish(worker.add(6000), stream)
    return stream


def test_chunks_shrink_as_the_context_grows_and_the_gaps_stay_near_the_target():
    worker = TimedWorker(ttft=100, itl=0.1).warm_up()
    assert 0.045 < worker.longest_gap_s(stream_beside_a_long_prompt(worker)) <= 0.1
    sizes = [size for streams, _, size in worker.chunks if streams]
    assert sizes[1] > 2.5 * sizes[-2]


def test_a_worker_that_has_measured_nothing_keeps_the_target_too():
    worker = TimedWorker(ttft=100, itl=0.1)
    assert worker.longest_gap_s(stream_beside_a_long_prompt(worker)) <= 0.1


def test_without_streams_or_with_a_fixed_size_chunks_are_whole():
    alone, fixed = TimedWorker(itl=0.1).warm_up(), TimedWorker(itl=0.1, fixed=True).warm_up()
    alone.finish(alone.add(1025))
    stream_beside_a_long_prompt(fixed)
    assert [size for _, _, size in alone.chunks] == [256] * 4
    assert {size for _, _, size in fixed.chunks[1:-1]} == {256}


def test_chunks_follow_a_machine_that_has_become_slower():
    worker = TimedWorker(ttft=100, itl=0.1).warm_up()
    worker.slowdown = 2
    worker.finish(worker.add(8, 20))
    assert worker.longest_gap_s(stream_beside_a_long_prompt(worker)) <= 0.1


def test_a_pause_that_comes_once_in_a_hundred_steps_spoils_no_stream():
    worker = TimedWorker(ttft=1000, itl=0.1).warm_up()
    stream = worker.add(8, 1500)
    for number in range(1500):
        if number % 20 == 0:
            worker.add(1000)
        worker.now_s += 0.04 * (number % 100 == 99)
        worker.step()
    assert worker.longest_gap_s(stream) <= 0.1


def test_steps_grow_once_they_have_shown_that_they_vary_little():
    worker = TimedWorker(ttft=100, itl=0.1).warm_up()
    gaps_s = [worker.longest_gap_s(stream_beside_a_long_prompt(worker)) for _ in range(4)]
    assert gaps_s[0] < 0.06 < gaps_s[-1] <= 0.1


def run_60_streams(worker):
    streams = [worker.add(8, 50) for _ in range(60)]
    worker.finish(*streams)
    return max(map(worker.longest_gap_s, streams))


def test_requests_wait_while_one_more_stream_would_break_the_target():
    assert run_60_streams(TimedWorker(ttft=100, itl=0.05).warm_up()) <= 0.05


def test_neither_a_default_target_nor_an_impossible_one_holds_streams_back():
    for itl in (None, 0.005):
        worker = TimedWorker(itl=itl).warm_up()
        run_60_streams(worker)
        assert max(streams for streams, _, _ in worker.chunks) > 40


def test_a_workers_own_targets_go_before_its_routers_and_those_before_the_defaults():
    pacer = Pacer(256, targets=LatencyTargets(itl_target_s=0.3), costs=COSTS)
    assert pacer.pacing.ttft_target_s == 4 * COSTS.prefill_s(0, 2048)
    pacer.follow_router(LatencyTargets(2, 0.2))
    assert (pacer.pacing.ttft_target_s, pacer.pacing.itl_target_s) == (2, 0.3)


def test_a_pipeline_has_room_for_the_streams_of_all_its_stages():
    def max_streams(num_stages):
        targets, costs = LatencyTargets(5, 0.1), COSTS.times(1 / num_stages)
        pacer = Pacer(256, targets=targets, num_stages=num_stages, costs=costs)
        return max(n for n in range(1, 500) if pacer.has_room_for(n, n * 450, is_late=False))

    assert max_streams(4) // 4 == max_streams(1) > 10


def test_a_lone_step_through_a_pipeline_counts_as_one_step_of_each_stage():
    pacer, times_s = Pacer(256, num_stages=4), iter([0, 0.4])
    timer = StepTimer(pacer, lambda: next(times_s))
    timer.note_launch()
    timer.note_completion([SimpleNamespace(start=0, stop=1, samples=True)])
    assert pacer.pacing.costs.decode_step_s(1, 0) == pytest.approx(0.1, rel=0.01)
