"""A web page cannot read a worker's metrics port by pointing its own name at loopback."""

import asyncio

import httpx
import pytest

from kvrelay.common.config.settings import AccessSettings, ModelSettings, WorkerPlan
from kvrelay.common.net.addresses import listen
from kvrelay.proto.worker_pb2 import State
from kvrelay.worker.calls import OpenCalls
from kvrelay.worker.probes import ProbeServer


@pytest.mark.parametrize(
    ("host", "key", "status"),
    [
        *((own, None, 200) for own in ("localhost:9090", "127.0.0.1", "[::1]:1", "worker.test")),
        ("foreign.test", None, 403),
        ("foreign.test", "key", 200),
    ],
)
def test_a_foreign_host_is_refused_unless_the_worker_has_a_metrics_key(host, key, status):
    async def ask():
        plan = WorkerPlan("decode", ModelSettings("m"), access=AccessSettings(metrics_key=key))
        probes = ProbeServer(plan, "worker.test:9002", lambda: State(role="decode"), OpenCalls())
        with listen("127.0.0.1") as listener:
            probes.start(listener)
            async with httpx.AsyncClient(
                base_url=f"http://127.0.0.1:{listener.getsockname()[1]}",
                headers={"host": host, "authorization": "Bearer key"},
                trust_env=False,
                timeout=60,
            ) as http:
                replies = [await http.get(path) for path in ("/health", "/ready", "/metrics")]
            await probes.stop()
        return [reply.status_code for reply in replies]

    assert asyncio.run(ask()) == [status] * 3
