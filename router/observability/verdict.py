"""Says in a sentence what the cluster lacks. `kvrelay status` and the status page both show it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from kvrelay.router.observability.recent_requests import RecentSummary
from kvrelay.router.observability.worker_activity import ActivitySummary

# A role needs more workers if it has `_LONG_QUEUE` waiting requests per ready worker now, or has
# had at least `_LASTING_QUEUE` per ready worker throughout the last few seconds.
_LONG_QUEUE = 4
_LASTING_QUEUE = 0.5
# A stage's mean wait is reported only if it exceeds both this share of the TTFT and `_NOTABLE_S`.
_NOTABLE_SHARE = 0.25
_NOTABLE_S = 0.05
_NOTABLE_MISSES = 0.1  # Misses of a latency target are reported above this share of requests.
_WAITS_FOR = {"prefill": "prefill", "decode": "pages or a slot on decode"}


@dataclass(frozen=True)
class Verdict:
    """The most urgent finding about a cluster. `GET /cluster` has this under "verdict"."""

    level: Literal["ok", "warning", "error"]
    text: str
    short_role: str | None = None  # The role that needs more workers.


def judge_cluster(
    num_ready: Mapping[str, int],
    down: Sequence[str],
    activity: ActivitySummary,
    recent: RecentSummary,
) -> Verdict:
    """Report the most urgent finding: an outage, then the live queues, then the last minute.

    `num_ready` counts the workers that take requests, for each role that the cluster should have.
    `down` has the ids of the workers that are dead or unreachable, which the text names first.
    """
    verdict = (
        _find_outage(num_ready)
        or _find_long_queue(num_ready, activity)
        or _find_recent_trouble(activity, recent)
        or Verdict("ok", "No role is short.")
    )
    if not down:
        return verdict
    subject = f"{down[0]} is" if len(down) == 1 else f"{len(down)} workers are"
    level = "warning" if verdict.level == "ok" else verdict.level
    return replace(verdict, level=level, text=f"{subject} down. {verdict.text}")


def _find_outage(num_ready: Mapping[str, int]) -> Verdict | None:
    if not num_ready["decode"]:
        return Verdict("error", "No decode worker can take requests.", "decode")
    if num_ready.get("prefill") == 0:
        text = "No prefill worker is ready, so decode workers compute every prompt."
        return Verdict("warning", text, "prefill")
    return None


def _find_long_queue(num_ready: Mapping[str, int], activity: ActivitySummary) -> Verdict | None:
    waiting = {
        role: queue.waiting
        for role, queue in activity.queues.items()
        if (count := num_ready.get(role))
        and (queue.waiting >= _LONG_QUEUE * count or queue.fewest_waiting >= _LASTING_QUEUE * count)
    }
    if not waiting:
        return None
    role = max(waiting, key=waiting.__getitem__)
    subject = "1 request is" if waiting[role] == 1 else f"{waiting[role]} requests are"
    return _short_of(role, f"{subject} waiting for {_WAITS_FOR[role]}")


def _find_recent_trouble(activity: ActivitySummary, recent: RecentSummary) -> Verdict | None:
    if recent.failed:
        text = f"{_requests(recent.failed)} failed in the last minute: see the router's log."
        return Verdict("error", text)
    mean_s = recent.mean_stage_s
    waits_s = {stage: mean_s[stage] for stage in ("prefill_queue", "decode_queue", "transfer")}
    worst = max(waits_s, key=waits_s.__getitem__)
    notable_s = max(_NOTABLE_SHARE * (sum(waits_s.values()) + mean_s["prefill"]), _NOTABLE_S)
    if waits_s[worst] > notable_s:
        if worst == "transfer":
            text = "KV transfers are slow: check the transfer backend, and decode's step time."
            return Verdict("warning", text)
        role = worst.removesuffix("_queue")
        return _short_of(role, f"Requests wait for {_WAITS_FOR[role]}")
    if activity.preempted:
        return _short_of("decode", "Streams were retracted for lack of pages or slots")
    if recent.missed_gap > _NOTABLE_MISSES * recent.judged:
        return _short_of("decode", f"{_requests(recent.missed_gap)} missed the gap target")
    if recent.missed_ttft > _NOTABLE_MISSES * recent.judged:
        cause = "without queueing: only faster workers or more cache hits help"
        return Verdict(
            "warning", f"{_requests(recent.missed_ttft)} missed the TTFT target {cause}."
        )
    if recent.refused:
        cause = "a team was over its limits, or a queue was full"
        return Verdict("warning", f"{_requests(recent.refused)} got status 429: {cause}.")
    return None


def _short_of(role: str, finding: str) -> Verdict:
    return Verdict("warning", f"{finding}: add {role} workers.", role)


def _requests(count: int) -> str:
    return "1 request" if count == 1 else f"{count} requests"
