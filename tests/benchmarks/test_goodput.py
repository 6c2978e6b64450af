"""The goodput benchmark's arrivals, verdicts, search and report."""

import asyncio
import math
from itertools import accumulate

import pytest

from benchmarks import goodput_report
from benchmarks.goodput_client import GoodputClient
from benchmarks.goodput_report import GoodputResults, SettingResult, Trial, gap_ratio, goodput_ratio
from benchmarks.goodput_rules import (
    ReplyTiming,
    Workload,
    grid,
    has_failed,
    highest_rate,
    is_good,
    pauses_s,
)

WORK = Workload(2048, 128, 8.0, 0.1, streams=2, stream_input_tokens=32)


def timing(ttft_s=1.0, stalls=0, gap_s=0.02):
    gaps_s = [1.0] * stalls + [gap_s] * (127 - stalls)
    return ReplyTiming(list(accumulate([ttft_s, *gaps_s])), 128)


def result(family, chunk, ttft_s, gap_s, trials):
    trials = [Trial(rate, held, [timing()]) for rate, held in trials.items()]
    return SettingResult(
        family, chunk, timing(ttft_s), timing(ttft_s), [timing(gap_s=gap_s)], trials
    )


def test_one_sequence_of_arrivals_is_scaled_for_every_rate():
    slow, fast = pauses_s(2001, 0.5, seed=3), pauses_s(2001, 2, seed=3)
    assert slow.pop() == fast.pop() == math.inf
    assert slow == pytest.approx([4 * pause_s for pause_s in fast])
    assert sum(slow) == pytest.approx(4000)
    assert sum(pause_s > 2 for pause_s in slow) / 2000 == pytest.approx(1 / math.e, abs=0.03)


def test_a_good_request_is_whole_and_meets_both_limits():
    assert is_good(timing(ttft_s=8), WORK)
    assert is_good(timing(stalls=1), WORK)  # The 99th percentile of 127 gaps omits the longest.
    assert not is_good(timing(stalls=2), WORK)
    assert not is_good(timing(ttft_s=8.01), WORK)
    assert not is_good(ReplyTiming(timing().arrivals_s[:50]), WORK)


def test_a_running_request_has_failed_only_when_nothing_can_save_it():
    assert not has_failed(ReplyTiming(), 7.9, WORK)
    assert has_failed(ReplyTiming(), 8.1, WORK)
    assert not has_failed(ReplyTiming([1.0, 2.0]), 60, WORK)
    assert has_failed(ReplyTiming([1.0, 2.0, 3.0]), 3, WORK)


@pytest.mark.parametrize(("most", "found"), [(0.5, 0), (1.5, 1), (5, 4), (33, 32), (99, 64)])
def test_bisection_finds_the_highest_rate_in_its_steps(most, found):
    asked = []

    async def holds(rate):
        asked.append(rate)
        return rate <= most

    assert asyncio.run(highest_rate(grid(1, 64, 3), holds)) == pytest.approx(found)
    assert len(asked) == 3


class Scripted(GoodputClient):
    """Its replies come at once. Those with the `late` numbers have missed the TTFT limit."""

    def __init__(self, late):
        super().__init__(None, "", WORK, [], 0)
        self.late, self.sent = late, 0

    async def send(self, into, input_tokens, output_tokens):
        self.sent += 1
        into.arrivals_s, into.tokens = timing(9 if self.sent in self.late else 1).arrivals_s, 128

    def run(self, pauses, lone=None):
        return asyncio.run(asyncio.wait_for(self.poisson([*pauses, math.inf], lone), 60))


@pytest.mark.parametrize(("late", "held", "sent"), [({1, 20}, True, 20), ({2, 3, 5}, False, 5)])
def test_idle_hours_are_skipped_and_a_rate_stops_once_over_a_tenth_fail(late, held, sent):
    client = Scripted(late)
    assert (client.run([3600] * 19)[0], client.sent) == (held, sent)


def test_only_requests_that_would_be_alone_are_assumed():
    held, timings = Scripted(set()).run([3600, 2, 1, 3600], lone=timing())
    assert held
    assert [each.assumed for each in timings[:3]] == [True, False, False]


def test_ratios_are_against_the_best_eligible_setting_or_undefined():
    ours = result("split", None, 4, 0.03, {0.1: True, 0.2: False})
    late = result("llama", 32, 9, 0.01, {})
    failing = result("llama", 64, 7, 0.3, {0.01: False})
    best = result("llama", 128, 6, 0.6, {0.01: True, 0.04: True, 0.08: False})
    assert goodput_ratio(ours, [late, failing, best], WORK).startswith("2.50x")
    assert gap_ratio(ours, [late, failing, best], WORK).startswith("10.00x")
    assert goodput_ratio(ours, [late, failing], WORK).startswith("undefined")
    assert goodput_ratio(ours, [late], WORK).startswith("undefined")
    assert gap_ratio(ours, [late], WORK).startswith("undefined")


def test_results_come_back_from_their_file_as_a_table_and_a_plot(tmp_path, capsys):
    settings = {
        "split": result("split", None, 4, 0.03, {0.1: True}),
        "llama-32": result("llama", 32, 9, 0.2, {}),
    }
    goodput_report.save(saved := GoodputResults("a machine", WORK, settings), tmp_path / "all.json")
    loaded = goodput_report.load(tmp_path / "all.json")
    assert loaded == saved
    goodput_report.report(loaded)
    assert "| kvrelay, split | 0.1 or more | 4.00 s |" in capsys.readouterr().out
    goodput_report.plot(loaded, tmp_path / "all.png")
    assert (tmp_path / "all.png").read_bytes().startswith(b"\x89PNG")
