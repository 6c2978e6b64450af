"""Which role the verdict blames, given the workers' states over time and the last minute."""

from dataclasses import replace

import pytest

from kvrelay.common.config.settings import LatencyTargets
from kvrelay.common.worker_state import WorkerState, WorkerTotals
from kvrelay.router.observability.recent_requests import RecentRequests
from kvrelay.router.observability.verdict import judge_cluster
from kvrelay.router.observability.worker_activity import WorkerActivity

NO_REQUESTS = RecentRequests(LatencyTargets).summarize()


def worker(role, waiting=0, running=0, incarnation="first", **totals):
    totals = WorkerTotals(**totals)
    return WorkerState(
        role, incarnation=incarnation, running=running, waiting=waiting, totals=totals
    )


def pair(prefill=None, decode=None):
    return {"p": worker("prefill", **prefill or {}), "d": worker("decode", **decode or {})}


def activity_of(states_by_second):
    activity = WorkerActivity()
    for second, states in enumerate(states_by_second[:-1]):
        activity.add_sample(states, second)
    return activity.summarize(states_by_second[-1], len(states_by_second) - 1)


def judge(states_by_second, num_ready=None, down=(), **recent):
    recent["mean_stage_s"] = NO_REQUESTS.mean_stage_s | recent.get("mean_stage_s", {})
    num_ready = num_ready or {"prefill": 1, "decode": 1}
    return judge_cluster(
        num_ready, down, activity_of(states_by_second), replace(NO_REQUESTS, **recent)
    )


@pytest.mark.parametrize(
    ("running", "busy_share", "role"),
    [
        (lambda second: 0, 0, "decode"),
        (lambda second: second % 3 == 0, 0.1, "decode"),  # A prompt whenever decode frees a slot.
        (lambda second: 1, 0.95, "prefill"),
        (lambda second: 0, 0.95, "prefill"),  # Every poll falls between two prompts.
        (lambda second: 1, 0, "prefill"),  # One long step.
    ],
)
def test_requests_in_both_queues_wait_for_prefill_only_if_it_computes(running, busy_share, role):
    seconds = [
        pair({"waiting": 187, "running": running(s), "busy_s": busy_share * s}, {"waiting": 187})
        for s in range(10)
    ]
    verdict = judge(seconds)
    assert verdict.short_role == role
    assert verdict.text.startswith("187 requests are waiting for ")
    assert sum(queue.waiting for queue in activity_of(seconds).queues.values()) == 187


def test_idle_time_before_a_burst_does_not_excuse_prefill():
    burst = [pair({"waiting": 30, "running": 1, "busy_s": s}, {"waiting": 30}) for s in range(2)]
    assert judge([pair()] * 10 + burst).short_role == "prefill"


def test_a_short_queue_counts_only_once_it_lasts():
    idle, queued = [pair()] * 10, [pair(decode={"waiting": 1})]
    assert judge(idle + queued * 2).level == "ok"
    assert judge(idle + queued * 6).text.startswith("1 request is waiting for pages or a slot")
    assert judge(idle + queued * 6, {"prefill": 16, "decode": 48}).level == "ok"
    assert judge(queued * 10 + idle[:1]).level == "ok"


def test_a_live_queue_outweighs_the_last_minute():
    slow_prefill = {"mean_stage_s": {"prefill_queue": 9}}
    assert judge([pair()], **slow_prefill).short_role == "prefill"
    assert judge([pair(decode={"waiting": 187})], **slow_prefill).short_role == "decode"


def test_retractions_count_for_a_minute():
    before, after = pair(decode={"retractions": 7}), pair(decode={"retractions": 8})
    assert judge([before] * 3).level == "ok"
    assert "for lack of pages or slots" in judge([before] + [after] * 50).text
    assert judge([before] + [after] * 62).level == "ok"


def test_a_restart_resets_a_workers_counters():
    before = pair(decode={"retractions": 7, "busy_s": 100})
    after = [pair(decode={"incarnation": "second", "busy_s": s / 4}) for s in range(3)]
    activity = activity_of([before] * 5 + after)
    assert (activity.preempted, activity.busy) == (0, {"p": 0, "d": 0.25})


@pytest.mark.parametrize(
    ("facts", "level", "words"),
    [
        ({}, "ok", "No role is short."),
        ({"num_ready": {"decode": 2}}, "ok", "No role is short."),
        ({"num_ready": {"prefill": 1, "decode": 0}}, "error", "No decode worker"),
        ({"num_ready": {"prefill": 0, "decode": 1}}, "warning", "No prefill worker"),
        ({"down": ["decode-3"]}, "warning", "decode-3 is down."),
        ({"down": ["a", "b"], "failed": 1}, "error", "2 workers are down. 1 request failed"),
        ({"mean_stage_s": {"transfer": 1}}, "warning", "check the transfer backend"),
        ({"mean_stage_s": {"decode_queue": 1, "prefill": 9}}, "ok", "No role is short."),
        ({"judged": 10, "missed_gap": 2}, "warning", "missed the gap target: add decode"),
        ({"judged": 10, "missed_gap": 1}, "ok", "No role is short."),
        ({"judged": 10, "missed_ttft": 2}, "warning", "missed the TTFT target"),
        ({"refused": 3}, "warning", "3 requests got status 429"),
    ],
)
def test_the_verdict_on_a_cluster_with_empty_queues(facts, level, words):
    verdict = judge([pair()], **facts)
    assert (verdict.level, words in verdict.text) == (level, True), verdict
