"""What the workers have done lately, from a sample of their polled states each second.

A request with a handoff is in the queues of two workers at once, so the length of a queue does not
say which role the request waits for. A prefill worker that has a queue but computes nothing is
waiting for pages or a slot on a decode worker.
"""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import islice, pairwise

from kvrelay.common.worker_state import OWN_ENGINE, WorkerState
from kvrelay.router.observability.recent_requests import WINDOW_S

SAMPLE_INTERVAL_S = 1
# Queues and busy shares are taken over this many samples, so that one step does not decide them.
_NUM_LIVE_SAMPLES = 5
# A prefill worker with a queue that is less busy than this is taken to wait for a decode worker.
_COMPUTING_SHARE = 0.5

WorkerStates = Mapping[str, WorkerState]  # Of the workers that are up, by id.


@dataclass(frozen=True)
class RoleQueue:
    """The requests that wait for the workers of one role."""

    waiting: int
    fewest_waiting: int  # The lowest value of `waiting` in the last few seconds.


@dataclass(frozen=True)
class ActivitySummary:
    """The workers' recent queues and load, for `GET /cluster` and `judge_cluster`."""

    queues: dict[str, RoleQueue]  # By role.
    busy: dict[str, float]  # Each worker's share of the last few seconds in steps, by id.
    preempted: int  # The requests that workers retracted in the last minute.


@dataclass(frozen=True)
class _WorkerSample:
    role: str
    incarnation: str
    running: int
    waiting: int
    busy_s: float
    retractions: int


@dataclass(frozen=True)
class _Sample:
    time_s: float
    workers: dict[str, _WorkerSample]
    new_retractions: int  # Since the sample before.

    def find(self, worker_id: str, later: _WorkerSample) -> _WorkerSample | None:
        """The worker's figures, unless it has restarted or changed its role since this sample."""
        then = self.workers.get(worker_id)
        is_same = then and (then.incarnation, then.role) == (later.incarnation, later.role)
        return then if is_same else None

    def count_waiting(self, role: str) -> int:
        return sum(worker.waiting for worker in self.workers.values() if worker.role == role)


class WorkerActivity:
    """A minute of samples. `ClusterReport` adds the samples, and reads the summary."""

    def __init__(self) -> None:
        self._samples: deque[_Sample] = deque(maxlen=WINDOW_S // SAMPLE_INTERVAL_S)  # Newest first.

    def add_sample(self, states: WorkerStates, now_s: float) -> None:
        self._samples.appendleft(self._sample(states, now_s))

    def summarize(self, states: WorkerStates, now_s: float) -> ActivitySummary:
        now = self._sample(states, now_s)
        live = [now, *islice(self._samples, _NUM_LIVE_SAMPLES)]
        blocked_ids = {
            worker_id
            for worker_id, worker in now.workers.items()
            if worker.role == "prefill" and worker.waiting and not _is_computing(worker_id, live)
        }
        counts = [_count_waiting(sample, blocked_ids) for sample in live]
        return ActivitySummary(
            queues={
                role: RoleQueue(waiting, min(each[role] for each in counts))
                for role, waiting in counts[0].items()
            },
            busy={  # Other engines' servers do not report their time in steps.
                worker_id: _busy_share(worker_id, live)
                for worker_id, state in states.items()
                if state.engine == OWN_ENGINE
            },
            preempted=sum(
                sample.new_retractions
                for sample in (now, *self._samples)
                if now_s - sample.time_s < WINDOW_S
            ),
        )

    def _sample(self, states: WorkerStates, now_s: float) -> _Sample:
        workers = {
            worker_id: _WorkerSample(
                s.role, s.incarnation, s.running, s.waiting, s.totals.busy_s, s.totals.retractions
            )
            for worker_id, s in states.items()
        }
        new_retractions = 0
        for worker_id, worker in workers.items():
            if self._samples and (then := self._samples[0].find(worker_id, worker)):
                new_retractions += worker.retractions - then.retractions
        return _Sample(now_s, workers, new_retractions)


def _count_waiting(sample: _Sample, blocked_ids: set[str]) -> dict[str, int]:
    """Count each waiting request once, under the role that it waits for.

    `blocked_ids` has the ids of the prefill workers that are waiting for a decode worker.
    """
    on_prefill, on_decode = sample.count_waiting("prefill"), sample.count_waiting("decode")
    for_prefill = sum(
        worker.waiting
        for worker_id, worker in sample.workers.items()
        if worker.role == "prefill" and worker_id not in blocked_ids
    )
    return {"prefill": for_prefill, "decode": max(on_prefill, on_decode) - for_prefill}


def _is_computing(worker_id: str, samples: list[_Sample]) -> bool:
    """Whether a prefill worker has mostly computed since its queue formed. Newest sample first."""
    now = samples[0].workers[worker_id]
    computing_s = total_s = 0.0
    for later, earlier in pairwise(samples):
        after, before = later.workers[worker_id], earlier.find(worker_id, now)
        if not (before and before.waiting):
            break
        total_s += (interval_s := later.time_s - earlier.time_s)
        # `busy_s` grows only when a step ends, so it misses a step that spans both samples.
        is_in_step = before.running and after.running and before.busy_s == after.busy_s
        computing_s += interval_s if is_in_step else after.busy_s - before.busy_s
    if total_s < SAMPLE_INTERVAL_S:  # The queue is new.
        return now.running > 0
    return computing_s >= _COMPUTING_SHARE * total_s


def _busy_share(worker_id: str, samples: list[_Sample]) -> float:
    now = samples[0].workers[worker_id]
    for sample in reversed(samples):
        if (then := sample.find(worker_id, now)) and sample.time_s < samples[0].time_s:
            return min((now.busy_s - then.busy_s) / (samples[0].time_s - sample.time_s), 1.0)
    return 0.0
