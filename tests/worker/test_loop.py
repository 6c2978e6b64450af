"""The worker's loop shares its time between commands and steps."""

from unittest import mock

import pytest

from kvrelay.worker.loop import COMMAND_BUDGET_S, WorkerLoop


@pytest.mark.parametrize(
    ("step_cost", "expected"), [(0, [3, 6, 9, 12]), (8.8, [3, 9, 12])], ids=["quick", "slow"]
)
def test_steps_go_on_during_a_burst_of_commands_which_all_run_in_order(step_cost, expected):
    done, done_by_step = [], []

    def clock():
        return (0.4 * len(done) + step_cost * len(done_by_step)) * COMMAND_BUDGET_S

    def step():
        done_by_step.append(len(done))
        if len(done) == 12:
            loop.stop()

    loop = WorkerLoop(mock.Mock(), clock=clock)
    for number in range(12):
        loop.enqueue(lambda number=number: done.append(number))
    loop.start(step)
    loop.ended.result(10)
    assert (done, done_by_step) == (list(range(12)), expected)
