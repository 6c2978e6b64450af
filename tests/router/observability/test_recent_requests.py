"""The record of the last minute, against a plain list of all requests."""

import math
import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvrelay.common.config.settings import LatencyTargets
from kvrelay.router.observability.recent_requests import RecentRequests
from kvrelay.router.observability.request_trace import RequestTrace

TARGETS = LatencyTargets(ttft_target_s=1, itl_target_s=0.1)


class Recorder:
    def __init__(self, targets=TARGETS):
        self.now_s, self.targets = 1000.0, targets
        self.recent = RecentRequests(self.get_targets, self.clock)

    def get_targets(self):
        return self.targets

    def clock(self):
        return self.now_s

    def end(self, ttft_s=0.5, gap_s=0.05, status=200, age_s=0, priority=0, stages_s=None):
        trace = RequestTrace()
        trace.start_s, trace.priority = self.now_s - age_s, priority
        trace.ttft_s, trace.longest_gap_s = ttft_s, gap_s
        self.recent.record(trace, status, 3, {"decode": 2} if stages_s is None else stages_s)


latencies = st.floats(1e-3, 1e4)


@given(st.lists(st.tuples(st.sampled_from([0, 0.5, 1.5, 19, 59, 4000]), latencies, latencies)))
def test_the_summary_is_that_of_the_requests_in_its_window(requests):
    recorder, ended = Recorder(), []
    for pause_s, ttft_s, gap_s in requests:
        recorder.now_s += pause_s
        recorder.end(ttft_s, gap_s)
        ended.append((recorder.now_s, ttft_s, gap_s))
        summary = recorder.recent.summarize()
        assert min(recorder.now_s - 1000, 58) <= summary.window_s <= 60
        kept = [each[1:] for each in ended if each[0] >= recorder.now_s - summary.window_s]
        assert summary.requests == summary.judged == len(kept)
        assert summary.output_tokens == 3 * len(kept)
        assert summary.mean_stage_s["decode"] == 2
        assert summary.good == sum(ttft_s <= 1 and gap_s <= 0.1 for ttft_s, gap_s in kept)
        for column, shown in enumerate((summary.ttft_s, summary.longest_gap_s)):
            exact = sorted(each[column] for each in kept)
            assert shown.max == exact[-1] == max(filter(None, shown.max_by_slot))
            for percent, value in ((50, shown.p50), (90, shown.p90), (99, shown.p99)):
                ratio = value / exact[math.ceil(percent * len(exact) / 100) - 1]
                assert 0.9999 <= ratio <= 1.0401


def test_an_idle_minute_empties_the_record():
    (recorder := Recorder()).end()
    recorder.now_s += 60
    summary = recorder.recent.summarize()
    assert (summary.requests, summary.judged, summary.ttft_s) == (0, 0, None)


def test_memory_does_not_grow_with_the_number_of_requests():
    recorder, sizes = Recorder(), []
    for count in (3000, 30000):
        for number in range(count):
            recorder.now_s += 60 / count
            recorder.end(ttft_s=1 + number % 20)
        sizes.append(len(pickle.dumps(recorder)))
    assert sizes[1] < 1.1 * sizes[0]


NO_TOKEN = {"ttft_s": None, "gap_s": 0}


@pytest.mark.parametrize(
    ("request_", "judged_good_ttft_gap"),
    [
        ({}, (1, 1, 0, 0)),
        ({"gap_s": 6}, (1, 0, 0, 1)),
        ({"ttft_s": 2}, (1, 0, 1, 0)),
        ({"status": 503}, (1, 0, 0, 0)),
        ({"status": 503, "stages_s": {}, **NO_TOKEN}, (1, 0, 0, 0)),
        ({"status": 499, "age_s": 5, **NO_TOKEN}, (1, 0, 1, 0)),
        ({"status": 499, "age_s": 0.5, **NO_TOKEN}, (0, 0, 0, 0)),
        ({"status": 400, "age_s": 5, "stages_s": {}, **NO_TOKEN}, (0, 0, 0, 0)),
        ({"status": 429, "age_s": 5, **NO_TOKEN}, (0, 0, 0, 0)),
        ({"priority": 1, "ttft_s": 50}, (0, 0, 0, 0)),
    ],
)
def test_which_requests_are_judged_and_which_are_good(request_, judged_good_ttft_gap):
    (recorder := Recorder()).end(**request_)
    s = recorder.recent.summarize()
    assert (s.judged, s.good, s.missed_ttft, s.missed_gap) == judged_good_ttft_gap
    assert (s.refused, s.failed) == (request_.get("status") == 429, request_.get("status") == 503)


def test_without_targets_no_request_counts_as_good():
    (recorder := Recorder(LatencyTargets())).end()
    summary = recorder.recent.summarize()
    assert (summary.requests, summary.judged, summary.good) == (1, 0, 0)
