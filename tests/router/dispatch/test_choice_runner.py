"""A request with many choices leaves the router's event loop to other requests too."""

import asyncio
from collections import Counter
from types import SimpleNamespace
from unittest import mock

import pytest

from kvrelay.router.dispatch.choice_runner import MAX_STARTS_PER_TURN, ChoiceRunner
from kvrelay.router.dispatch.route import JobPlacement
from kvrelay.router.observability.counters import DispatchCounters
from kvrelay.router.observability.request_trace import RequestTrace
from kvrelay.router.output.delta import Delta
from kvrelay.router.teams.admission import Admission
from kvrelay.router.teams.team import DEFAULT_TEAM
from kvrelay.router.workers.job import Job, TokenUpdate


@pytest.mark.parametrize(("num_prompts", "n"), [(256, 1), (2, 128), (128, 2)])
def test_only_a_few_jobs_start_in_each_turn_of_the_event_loop(num_prompts, n):
    turn, starts_by_turn, deliver = 0, Counter(), mock.AsyncMock()

    async def run_job(job, trace, hints, accepted_before=False):
        starts_by_turn[turn] += 1
        if not accepted_before:
            yield JobPlacement("decode-0", None, "")
        yield TokenUpdate(token_ids=[1], finish_reason="length")

    output = SimpleNamespace(add=lambda update: Delta("", finish_reason=update.finish_reason))
    choices = [SimpleNamespace(index=at, job=Job(), output=output) for at in range(256)]
    prompts = [
        SimpleNamespace(hashed=None, echo=None, choices=choices[at * n : (at + 1) * n])
        for at in range(num_prompts)
    ]

    async def main():
        nonlocal turn
        parsed = SimpleNamespace(prompts=prompts, num_choices=256, team=DEFAULT_TEAM)
        admission, dispatcher = Admission(256, DispatchCounters()), mock.Mock(run=run_job)
        request = ChoiceRunner(parsed, admission, dispatcher, mock.Mock(), RequestTrace(), ())
        running = asyncio.create_task(request.run(mock.AsyncMock(), deliver))
        while not running.done():
            turn += 1
            await asyncio.sleep(0)
        await running

    asyncio.run(main())
    assert sorted(call.args[0] for call in deliver.call_args_list) == list(range(256))
    assert max(starts_by_turn.values()) <= MAX_STARTS_PER_TURN
