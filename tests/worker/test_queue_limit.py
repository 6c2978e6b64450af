"""--max-queued-requests counts API requests, and never refuses work that was accepted."""

from types import SimpleNamespace

import pytest

from kvrelay.common.config.settings import WorkerSettings
from kvrelay.common.errors import OverloadedError
from kvrelay.proto.worker_pb2 import State
from kvrelay.worker.core import WorkerCore
from kvrelay.worker.role import JobCall, WorkerResources
from kvrelay.worker.state import StateReporter
from tests.support.pair import Side, World, toy_job


class Worker:
    """One request may run on it, and two may wait. Commands run at once."""

    def __init__(self, world):
        side = Side(world, "decode", max_running=1)
        settings = WorkerSettings(max_queued_requests=2)
        resources = WorkerResources(side.engine, side.transfer_manager, settings)
        reporter = StateReporter(State(), resources, side.faults, [])
        loop = SimpleNamespace(
            enqueue=lambda run: run() or True, enqueue_even_if_full=lambda run: run()
        )
        self.core = WorkerCore(resources, side.role, reporter, None, loop)
        self.calls = []

    def takes(self, **fields):
        job, reports = toy_job([1], 200, 0, None), []
        job.MergeFrom(type(job)(**fields))
        self.calls.append(JobCall(job, reports.append))
        self.core.submit(self.calls[-1])
        self.core.step()
        return not isinstance(reports[0], OverloadedError)


@pytest.fixture
def worker():
    with World("tcp") as world:
        yield Worker(world)


def test_the_choices_of_one_request_neither_overflow_the_queue_nor_fill_it_for_others(worker):
    assert all(worker.takes(group=1) for _ in range(64))
    assert [worker.takes(group=group) for group in (2, 3, 4, 3)] == [True, True, False, True]


def test_a_full_queue_takes_accepted_work_and_has_room_again_once_requests_leave(worker):
    assert [worker.takes() for _ in range(4)] == [True, True, True, False]
    assert worker.takes(accepted_before=True)
    for call in worker.calls[2:]:
        worker.core.cancel(call)
    assert [worker.takes() for _ in range(2)] == [True, False]


def test_a_queue_that_one_team_has_filled_takes_another_teams_share(worker):
    assert [worker.takes(team="flood") for _ in range(4)] == [True, True, True, False]
    assert [worker.takes(team="quiet") for _ in range(2)] == [True, False]
    assert [worker.takes(team=team) for team in "ab"] == [True, False], "at most twice the limit"
