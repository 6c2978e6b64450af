"""A router whose DNS names also list workers of another release or model, as in an upgrade."""

import asyncio
import contextlib
from unittest import mock

import grpc
import pytest

from kvrelay.common.errors import UnavailableError
from kvrelay.common.net.rpc import SERVER_OPTIONS, add_server_port
from kvrelay.proto.handoff_pb2 import BackendOffer, KVSpec, Peer
from kvrelay.proto.worker_pb2 import State
from kvrelay.proto.worker_pb2_grpc import WorkerServicer, add_WorkerServicer_to_server
from kvrelay.router.workers import discovery
from kvrelay.router.workers.registry import WorkerRegistry
from kvrelay.transfer.pairing import PROTOCOL_VERSION

SECRET = "the secret of these tests"


class Worker(WorkerServicer):
    def __init__(self, role, changes):
        spec = {"protocol_version": PROTOCOL_VERSION, "model": "toy", "page_size": 4, **changes}
        peer = Peer(
            incarnation=str(id(self)), spec=KVSpec(**spec), offers=[BackendOffer(name="tcp")]
        )
        self._state = State(role=role, peer=peer)

    async def GetState(self, request, context):
        return self._state


class Router(contextlib.AsyncExitStack):
    """A registry that follows one DNS name for each role. `names` holds the names' addresses."""

    def __init__(self):
        super().__init__()
        self.names = {"prefill": [], "decode": []}
        self.registry = WorkerRegistry("toy", 30, 0, SECRET)
        self._discovery = discovery.WorkerDiscovery(self.registry)

    async def __aenter__(self):
        resolve = mock.AsyncMock(side_effect=lambda target: list(self.names[target.host]))
        self.enter_context(mock.patch.object(discovery, "_resolve", resolve))
        self.enter_context(mock.patch.object(discovery, "_LOOKUP_INTERVAL_S", 0.01))
        await self.enter_async_context(asyncio.timeout(60))
        self.push_async_callback(self.registry.close)
        await self._discovery.start([(role, (role, 9000)) for role in self.names])
        for loop in (self._discovery.watch(), self.registry.watch()):
            self.callback(asyncio.create_task(loop).cancel)
        return self

    async def publish(self, role, **changes):
        """Start a worker and list it. Returns its handle, once the router has heard from it."""
        server = grpc.aio.server(options=SERVER_OPTIONS)
        add_WorkerServicer_to_server(Worker(role, changes), server)
        address = f"127.0.0.1:{add_server_port(server, '127.0.0.1:0', SECRET)}"
        await server.start()
        self.push_async_callback(server.stop, 0)
        self.names[role].append(address)
        while not any(
            w.address == address and (w.is_up or w.last_error) for w in self.registry.workers
        ):
            await asyncio.sleep(0.01)
        return self.registry.find(address)


@pytest.mark.parametrize(
    ("difference", "reason"),
    [
        ({"protocol_version": PROTOCOL_VERSION - 1}, "protocol version"),
        ({"model": "old"}, "model old"),
    ],
)
def test_a_new_router_is_ready_with_its_first_own_decode_worker(difference, reason, caplog):
    async def scenario():
        async with Router() as router:
            old = await router.publish("decode", **difference)
            with pytest.raises(UnavailableError):
                router.registry.check_ready()
            new = await router.publish("decode")
            router.registry.check_ready()  # The only prefill pod is still loading its weights.
            await router.registry.refresh()
            assert router.registry.pairing.decodes == [new]
            assert (old.status, reason in old.last_error) == ("unreachable", True)

    asyncio.run(scenario())
    assert [r.levelname for r in caplog.records if reason in r.getMessage()] == ["WARNING"]


def test_a_running_router_stays_ready_beside_a_worker_of_a_newer_release():
    async def scenario():
        async with Router() as router:
            await router.publish("prefill")
            old = await router.publish("decode")
            await router.publish("decode", protocol_version=PROTOCOL_VERSION + 1)
            router.registry.check_ready()
            assert router.registry.pairing.decodes == [old]

    asyncio.run(scenario())


def test_outside_an_upgrade_a_router_waits_for_every_role():
    async def scenario():
        async with Router() as router:
            await router.publish("decode")
            with pytest.raises(UnavailableError, match="waiting for prefill to have an address"):
                router.registry.check_ready()

    asyncio.run(scenario())
