"""How `kvrelay bench` judges requests."""

from itertools import accumulate

import pytest

from kvrelay.cli.commands import bench
from kvrelay.common.config.flags import FlagParser
from kvrelay.drills.load.goodput import Targets
from kvrelay.drills.load.synthetic import RequestTiming, summarize


def timing(ttft_s, *gaps_s):
    return RequestTiming(0, list(accumulate([ttft_s, *gaps_s])), input_tokens=8)


def test_one_stall_among_many_short_gaps_makes_a_request_not_good():
    report = summarize([timing(1, 6, *[0.02] * 126)], Targets(8, 0.1))
    assert report["inter_token_latency_s"]["p99"] < 0.1
    assert (report["good_requests"], report["longest_gap_s"]["max"]) == (0, 6)


def test_attainment_counts_every_request_and_says_which_target_was_missed():
    failed = RequestTiming(0, error="refused")
    timings = [timing(8), timing(1, 0.05), timing(10), timing(1, 0.2), failed]
    report = summarize(timings, Targets(8, 0.1))
    assert (report["attainment"], report["goodput_per_s"]) == (2 / 5, 2 / 10)
    assert (report["missed_ttft_target"], report["missed_itl_target"], report["failed"]) == (
        1,
        1,
        1,
    )


@pytest.mark.parametrize(
    "flags", ["--ttft-target 2 --itl-target 1", "--ttft-limit 2 --gap-limit 1"]
)
def test_the_targets_have_two_names(flags):
    bench.add_arguments(parser := FlagParser())
    args = parser.parse_args(flags.split())
    assert (args.ttft_target, args.itl_target) == (2, 1)
