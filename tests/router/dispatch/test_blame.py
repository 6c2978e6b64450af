"""Who is blamed for a failed attempt. The real dispatcher calls scripted workers over gRPC."""

import asyncio
import contextlib
from itertools import count

import grpc
import pytest

from kvrelay.common.config.settings import RouterSettings
from kvrelay.common.errors import KVTransferError, OverloadedError, UnavailableError
from kvrelay.common.net.rpc import SERVER_OPTIONS, add_server_port, grpc_status_for
from kvrelay.proto.handoff_pb2 import BackendOffer, KVSpec, Peer
from kvrelay.proto.worker_pb2 import Accepted, State, Tokens, Update
from kvrelay.proto.worker_pb2_grpc import WorkerServicer, add_WorkerServicer_to_server
from kvrelay.router.dispatch.dispatcher import Dispatcher
from kvrelay.router.dispatch.failover import WorkerKillerError
from kvrelay.router.dispatch.route import RoutingHints
from kvrelay.router.dispatch.worker_selector import WorkerSelector
from kvrelay.router.observability.request_trace import RequestTrace
from kvrelay.router.routing.prompt import HashedPrompt
from kvrelay.router.workers.job import Job, TokenUpdate
from kvrelay.router.workers.registry import WorkerRegistry
from kvrelay.transfer.pairing import PROTOCOL_VERSION

SECRET = "the secret of these tests"
ACCEPTED = Update(accepted=Accepted())
TOKEN = Update(tokens=Tokens(token_ids=[7], finish_reason="length"))


class Worker(WorkerServicer):
    """`script(worker, job)` yields a job's updates, or raises its error."""

    def __init__(self, role, name, script):
        spec = KVSpec(protocol_version=PROTOCOL_VERSION, model="toy", page_size=4)
        offers = [BackendOffer(name="tcp")]
        self.state = State(role=role, peer=Peer(incarnation=name, spec=spec, offers=offers))
        self.state.pages.total = 100
        self.script, self.jobs = script, []
        self.answers_polls = asyncio.Event()
        self.answers_polls.set()

    async def GetState(self, request, context):
        await self.answers_polls.wait()
        return self.state

    async def Run(self, request, context):
        self.jobs.append(request)
        try:
            async for update in self.script(self, request):
                yield update
        except (KVTransferError, OverloadedError, UnavailableError) as error:
            await context.abort(grpc_status_for(error), str(error))


@contextlib.asynccontextmanager
async def cluster(scripts, hang_timeout_s=30, **settings):
    """`scripts` has a (role, script) pair for each worker."""
    registry = WorkerRegistry("toy", hang_timeout_s, 0, SECRET)
    async with contextlib.AsyncExitStack() as stack:
        workers = []
        for number, (role, script) in enumerate(scripts):
            workers.append(worker := Worker(role, str(number), script))
            worker.server = grpc.aio.server(options=SERVER_OPTIONS)
            add_WorkerServicer_to_server(worker, worker.server)
            port = add_server_port(worker.server, "127.0.0.1:0", SECRET)
            await worker.server.start()
            stack.push_async_callback(worker.server.stop, 0)
            worker.client = registry.add(role)
            worker.client.connect(f"127.0.0.1:{port}")
        stack.push_async_callback(registry.close)
        stack.callback(asyncio.create_task(registry.watch()).cancel)
        async with asyncio.timeout(120):
            await until(lambda: all(worker.client.is_up for worker in workers))
            routing = WorkerSelector(registry, RouterSettings(**settings))
            yield Dispatcher(registry, routing), workers


async def until(condition):
    while not condition():
        await asyncio.sleep(0.01)


async def tokens_of(dispatcher, **options):
    events = dispatcher.run(
        Job(prompt_ids=[1]), RequestTrace(), RoutingHints(HashedPrompt.of([1], "")), **options
    )
    return [t async for event in events if isinstance(event, TokenUpdate) for t in event.token_ids]


async def serve(worker, job):
    yield ACCEPTED
    yield TOKEN


async def accept_and_wait(worker, job):
    yield ACCEPTED
    await asyncio.Event().wait()


@pytest.mark.parametrize("news", ["dead", "restarted"])
def test_a_death_counts_even_if_the_router_hears_of_it_before_the_jobs_acceptance(news):
    async def die(worker, job):
        if news == "dead":  # As the controller reports it.
            worker.client.set_status("dead", "its actor has died")
            await worker.client.disconnect("is dead")
        else:
            worker.state.peer.incarnation += " again"
            await worker.client.refresh()
        await asyncio.Event().wait()
        yield ACCEPTED

    async def main():
        async with cluster([("decode", die)] * 4, failover_timeout_s=1) as (dispatcher, workers):
            with pytest.raises(WorkerKillerError):
                await tokens_of(dispatcher)
            assert sum(len(worker.jobs) for worker in workers) == 3

    asyncio.run(main())


def test_the_last_worker_that_a_request_killed_is_known_to_be_dead_when_it_is_given_up():
    """Otherwise the next isolated request would be sent there, and be taken for a killer too."""
    stops = []

    async def die(worker, job):
        yield ACCEPTED
        stops.append(asyncio.create_task(worker.server.stop(0)))
        await asyncio.Event().wait()

    async def main():
        async with cluster([("decode", die)] * 3) as (dispatcher, workers):
            with pytest.raises(WorkerKillerError):
                await tokens_of(dispatcher)
            assert [worker.client.is_up for worker in workers] == [False] * 3

    asyncio.run(main())


@pytest.mark.parametrize("recovers", [True, False])
def test_workers_that_hang_in_turn_count_against_a_request_only_while_they_stay_hung(recovers):
    attempts = count(1)

    async def hang(worker, job):
        yield ACCEPTED
        if next(attempts) > 5:
            yield TOKEN
        await until(lambda: worker.client._liveness.accepted_job_s)
        worker.state.overdue_s = 100
        try:
            await worker.client.refresh()
            await asyncio.Event().wait()
        finally:
            if recovers:
                worker.state.overdue_s = 0

    async def main():
        async with cluster([("decode", hang)] * (2 if recovers else 4)) as (dispatcher, _):
            assert await tokens_of(dispatcher) == [7]

    with contextlib.nullcontext() if recovers else pytest.raises(WorkerKillerError):
        asyncio.run(main())


def test_calls_that_break_on_a_healthy_worker_do_not_make_a_request_a_killer():
    async def drop_five_calls(worker, job):
        yield ACCEPTED
        if len(worker.jobs) <= 5:
            raise UnavailableError("a proxy has reset the stream")
        yield TOKEN

    async def main():
        async with cluster([("decode", drop_five_calls)]) as (dispatcher, _):
            assert await tokens_of(dispatcher) == [7]

    asyncio.run(main())


@pytest.mark.slow
def test_a_burst_of_4000_jobs_causes_no_failover():
    async def main():
        async with cluster([("decode", serve)]) as (dispatcher, _):
            outputs = await asyncio.gather(*(tokens_of(dispatcher) for _ in range(4000)))
            assert (outputs, dispatcher.counters.failovers) == ([[7]] * 4000, 0)

    asyncio.run(main())


def test_a_worker_that_keeps_accepting_jobs_is_not_silent_though_a_poll_times_out():
    async def main():
        async with cluster([("decode", serve)], hang_timeout_s=2) as (dispatcher, [worker]):
            worker.answers_polls.clear()
            poll = worker.client.refresh()
            while not poll.done():
                await tokens_of(dispatcher)
            assert (worker.client.status, dispatcher.counters.failovers) == ("ready", 0)

    asyncio.run(main())


@pytest.mark.parametrize("revoked", [True, False])
def test_a_revoked_reservation_counts_against_neither_prefill_nor_the_pair(revoked):
    async def end_five_handoffs(worker, job):
        yield Update(accepted=Accepted(awaits_handoff=job.HasField("handoff")))
        if job.HasField("handoff") and len(worker.jobs) <= 5:
            raise KVTransferError("the handoff has ended", cancelled=revoked)
        yield TOKEN

    async def main():
        scripts = [("decode", end_five_handoffs), ("prefill", accept_and_wait)]
        async with cluster(scripts) as (dispatcher, [decode, _]):
            assert await tokens_of(dispatcher) == [7]
            offers = [job.HasField("handoff") for job in decode.jobs]
            assert offers == ([True] * 6 if revoked else [True, True, False])

    asyncio.run(main())


def test_accepted_work_waits_for_a_busy_worker_past_the_failover_timeout():
    async def refuse_three(worker, job):
        if len(worker.jobs) <= 3:
            raise OverloadedError("the worker's command queue is full")
        yield ACCEPTED
        yield TOKEN

    async def main():
        async with cluster([("decode", refuse_three)], failover_timeout_s=0.1) as (dispatcher, [w]):
            assert await tokens_of(dispatcher, accepted_before=True) == [7]
            assert all(job.accepted_before for job in w.jobs)

    asyncio.run(main())
