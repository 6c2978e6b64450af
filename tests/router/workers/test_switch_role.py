"""Which role switches a router refuses, and which reported roles it follows."""

import asyncio
from dataclasses import replace
from itertools import count

import pytest

from kvrelay.common.errors import InvalidRequestError, UnavailableError
from kvrelay.common.worker_state import HiSparseUsage, WorkerState
from kvrelay.proto.handoff_pb2 import BackendOffer, Peer
from kvrelay.router.workers.base import NoAnswerError
from kvrelay.router.workers.registry import WorkerRegistry
from kvrelay.router.workers.role_switch import switch_role

PEER = Peer(offers=[BackendOffer(name="tcp")]).SerializeToString()


class StandIn:
    """The polls and the switches of one worker, which several routers may share."""

    incarnations = count()

    def __init__(self, role, **fields):
        self.switches = []
        self.is_down = False
        self.restart(role, **fields)

    def restart(self, role, **fields):
        identity = {"incarnation": str(next(self.incarnations)), "model_fingerprint": "model"}
        self.state = WorkerState(role, role, handoff_peer=PEER, **identity, **fields)

    def become(self, role):
        self.state = replace(self.state, role=role)

    async def get_state(self, timeout_s):
        if self.is_down:
            raise NoAnswerError("connection refused")
        return self.state

    async def switch_role(self, role, **_):
        await asyncio.sleep(0.01)  # Lets another router's switch overlap this one.
        self.switches.append(role)
        self.become(role)


async def router_of(workers, roles=None, ids=None):
    registry = WorkerRegistry("model", 3, 3)
    for number, worker in enumerate(workers):
        handle = registry.add(roles[number] if roles else worker.state.role, ids and ids[number])
        handle._connection, handle.address = worker, "there"
    await registry.refresh()
    return registry


def in_event_loop(test):
    return lambda: asyncio.run(test())


@in_event_loop
async def test_a_router_pairs_and_weighs_a_worker_in_the_role_that_another_router_gave_it():
    workers = [StandIn("decode"), StandIn("decode")]
    first, second = await router_of(workers), await router_of(workers)
    index = second.workers[0].load.index
    await switch_role(first, first.workers[0], "prefill")
    await second.refresh()
    for registry in (first, second):
        prefill, decode = registry.workers
        assert registry.pairing.decodes == [decode]
        assert registry.pairing.prefills_for(decode) == [prefill]
        assert (prefill.id, prefill.load.role) == ("decode-0", "prefill")
    assert second.workers[0].load.index is index


@in_event_loop
async def test_only_a_role_that_a_worker_has_never_had_is_a_wrong_flag():
    worker = StandIn("prefill")
    [mistaken] = (await router_of([worker], ["decode"])).workers
    assert mistaken.rejection == "there is a prefill worker"
    worker.become("decode")
    routers = [await router_of([worker], [role]) for role in ("prefill", "decode")]
    assert [(r.workers[0].role, r.workers[0].status) for r in routers] == [("decode", "ready")] * 2
    worker.restart("prefill")
    for router in routers:
        await router.refresh()
    assert [(r.workers[0].role, r.workers[0].status) for r in routers] == [("prefill", "ready")] * 2


@in_event_loop
async def test_the_controller_may_restart_a_worker_in_a_role_that_the_router_never_saw():
    router = await router_of([worker := StandIn("prefill")], ids=["prefill-0"])
    worker.restart("decode")
    await router.refresh()
    assert router.pairing.decodes == router.workers


@in_event_loop
async def test_a_poll_from_before_a_switch_does_not_undo_it():
    async def answer_late(_):
        state = worker.state
        del worker.get_state
        await switched.wait()
        return state

    router, switched = await router_of([worker := StandIn("prefill")]), asyncio.Event()
    worker.get_state = answer_late
    late = router.workers[0].refresh()
    await switch_role(router, router.workers[0], "decode")
    switched.set()
    await late
    assert router.workers[0].role == "decode"


@pytest.mark.parametrize(
    ("role", "other", "reason"),
    [
        ("decode", {"draining": True}, "last decode worker"),
        ("decode", {"weights_revision": "new"}, "no other decode worker could continue"),
        ("prefill", {"hisparse": HiSparseUsage("quest", 64)}, "use HiSparse"),
    ],
)
def test_a_switch_that_would_strand_requests_is_refused(role, other, reason):
    async def ask():
        router = await router_of([worker, StandIn("decode", **other)])
        await switch_role(router, router.workers[0], "prefill" if role == "decode" else "decode")

    worker = StandIn(role)
    with pytest.raises(InvalidRequestError, match=reason):
        asyncio.run(ask())
    assert not worker.switches


@in_event_loop
async def test_a_drained_worker_may_switch_once_it_has_no_streams_and_stays_drained():
    worker = StandIn("decode", draining=True, running=1)
    router = await router_of([worker, StandIn("decode", weights_revision="new")])
    with pytest.raises(InvalidRequestError, match="could continue its streams"):
        await switch_role(router, router.workers[0], "prefill")
    worker.state = replace(worker.state, running=0)
    await switch_role(router, router.workers[0], "prefill")
    assert (router.workers[0].role, router.workers[0].status) == ("prefill", "draining")


@in_event_loop
async def test_a_worker_that_is_down_is_not_asked():
    router = await router_of([worker := StandIn("prefill")])
    worker.is_down = True
    with pytest.raises(UnavailableError, match=r"is unreachable .*connection refused"):
        await switch_role(router, router.workers[0], "decode")


@pytest.mark.parametrize("num_routers", [1, 2])
def test_two_switches_at_once_leave_a_decode_worker(num_routers):
    async def race():
        routers = [await router_of(workers) for _ in range(num_routers)]
        switches = [switch_role(routers[-n], routers[-n].workers[n], "prefill") for n in (0, 1)]
        return await asyncio.gather(*switches, return_exceptions=True)

    workers = [StandIn("decode"), StandIn("decode")]
    outcomes = asyncio.run(race())
    assert "decode" in [worker.state.role for worker in workers]
    for worker, outcome in zip(workers, outcomes, strict=True):
        assert isinstance(outcome, InvalidRequestError) == (worker.state.role == "decode")
    if num_routers == 1:
        assert [worker.switches for worker in workers] == [["prefill"], []]
