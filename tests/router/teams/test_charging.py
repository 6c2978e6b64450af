"""A team is charged only for requests whose output could reach its client."""

import asyncio
from types import SimpleNamespace
from unittest import mock

import pytest

from kvrelay.common.errors import OverloadedError
from kvrelay.router.dispatch.choice_runner import ChoiceRunner
from kvrelay.router.dispatch.route import JobPlacement
from kvrelay.router.observability.counters import DispatchCounters
from kvrelay.router.observability.request_trace import RequestTrace
from kvrelay.router.teams.admission import Admission
from kvrelay.router.teams.team import DEFAULT_TEAM
from kvrelay.router.workers.job import Job, TokenUpdate


def test_a_batch_that_is_refused_after_one_prompt_got_a_token_costs_no_tokens():
    async def run_job(job, trace, hints):
        if job.request_id == "refused":
            await asyncio.sleep(0)
            raise OverloadedError("the queue is full")
        yield JobPlacement("decode-0", None, "")
        yield TokenUpdate(token_ids=[1])

    jobs = [Job(name, [1] * 9) for name in ("accepted", "refused")]
    prompts = [
        SimpleNamespace(hashed=None, echo=None, choices=[SimpleNamespace(index=at, job=job)])
        for at, job in enumerate(jobs)
    ]
    parsed = SimpleNamespace(prompts=prompts, num_choices=2, team=DEFAULT_TEAM)
    admission, dispatcher = Admission(2, DispatchCounters()), mock.Mock(run=run_job)
    runner = ChoiceRunner(parsed, admission, dispatcher, mock.Mock(), RequestTrace(), ())
    with pytest.raises(OverloadedError):
        asyncio.run(runner.run(mock.AsyncMock(), mock.AsyncMock()))
    assert runner.counted_tokens() == {}
