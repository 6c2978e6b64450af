"""Only the decode worker without which no request could be served needs `force` to leave."""

import asyncio
from unittest import mock

import httpx
import pytest
from fastapi import FastAPI

from kvrelay.common.errors import InvalidRequestError
from kvrelay.router.api.admin import AdminRoutes
from kvrelay.router.workers.registry import WorkerRegistry


def send_to_admin(route, statuses):
    """`statuses` are those of the decode workers. Only the first has a prefill partner."""

    async def send():
        registry = WorkerRegistry("model", 3, 3)
        registry.refresh = mock.AsyncMock()
        for status in statuses:
            worker = registry.add("decode")
            worker.status = status
            worker._connection = mock.AsyncMock(**{"drain.return_value": 1})
        registry.pairing.decodes = registry.workers[:1]
        (app := FastAPI()).include_router(
            AdminRoutes(registry, None, None, None, None, None, None).routes()
        )
        async with httpx.AsyncClient(
            transport=httpx.ASGITransport(app), base_url="http://localhost"
        ) as http:
            return (await http.request(*route.split())).status_code

    return asyncio.run(send())


@pytest.mark.parametrize("route", ["POST /workers/decode-0/drain", "DELETE /workers/decode-0"])
def test_a_decode_worker_may_leave_if_another_is_ready_even_unpaired(route):
    assert send_to_admin(route, ["ready", "ready"]) == 200
    with pytest.raises(InvalidRequestError, match="the last decode worker that is ready"):
        send_to_admin(route, ["ready", "draining"])


def test_the_last_decode_worker_is_removed_by_force_or_when_it_is_down():
    assert send_to_admin("DELETE /workers/decode-0?force=true", ["ready"]) == 200
    assert send_to_admin("DELETE /workers/decode-0", ["unreachable"]) == 200
