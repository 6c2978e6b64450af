"""Applies `--max-queued-requests` to a worker's API requests, fairly among teams.

A *job* is one choice of an API request. An API request is *waiting* while none of its jobs runs,
and it counts once, however many jobs it has.
"""

from collections import Counter
from collections.abc import Hashable

from kvrelay.common.errors import OverloadedError
from kvrelay.engine.scheduler.scheduler import Scheduler
from kvrelay.worker.role import JobCall


class QueueLimit:
    """Refuses new API requests while the queue is full, except those of a team under its share.

    Such teams can at most double the queue.
    """

    def __init__(self, max_waiting: int, scheduler: Scheduler) -> None:
        self._max_waiting = max_waiting
        self._scheduler = scheduler
        # The jobs of each API request. A job stays here until the router's gRPC call has ended.
        self._calls_by_group: dict[Hashable, set[JobCall]] = {}
        self._num_groups: Counter[str] = Counter()  # By team.

    def check(self, call: JobCall, num_waiting_jobs: int) -> None:
        """Raises `OverloadedError` if the job must be refused.

        A retried job is never refused, nor a further job of an API request that has one here.
        """
        if num_waiting_jobs < self._max_waiting:
            return
        if call.job.accepted_before or _group_of(call) in self._calls_by_group:
            return
        running = {request.group: request.team for request in self._scheduler.started}
        waiting = self._num_groups - Counter(running.values())
        share = self._max_waiting / len({call.job.team, *waiting})
        limit = self._max_waiting * (2 if waiting[call.job.team] < share else 1)
        if waiting.total() >= limit:
            raise OverloadedError(f"{waiting.total()} requests are waiting (--max-queued-requests)")

    def add(self, call: JobCall) -> None:
        calls = self._calls_by_group.setdefault(_group_of(call), set())
        self._num_groups[call.job.team] += not calls
        calls.add(call)

    def remove(self, call: JobCall) -> None:
        """Forgets a job, if it was added."""
        if calls := self._calls_by_group.get(group := _group_of(call)):
            calls.discard(call)
            if not calls:
                del self._calls_by_group[group]
                self._num_groups -= Counter([call.job.team])


def _group_of(call: JobCall) -> Hashable:
    """A key that all the jobs of one API request share."""
    return call.job.group or call
