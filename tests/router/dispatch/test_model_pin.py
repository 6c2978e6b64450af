"""A request stays on one model, and a cluster that has started outlives a mismatch."""

import asyncio
import time

import pytest

from kvrelay.common.config.settings import RouterSettings
from kvrelay.common.errors import UnavailableError
from kvrelay.proto.handoff_pb2 import BackendOffer, GroupSpec, KVSpec, Peer
from kvrelay.proto.worker_pb2 import HiSparseState, State
from kvrelay.router.dispatch.failover import FailoverState, GaveUpError
from kvrelay.router.dispatch.route import RoutingHints
from kvrelay.router.dispatch.worker_selector import WorkerSelector
from kvrelay.router.routing.prompt import HashedPrompt
from kvrelay.router.workers.job import Job
from kvrelay.router.workers.model_pin import ModelPin
from kvrelay.router.workers.registry import WorkerRegistry
from kvrelay.worker.state_message import state_from_message


def quest(top_k, **more):
    return HiSparseState(selector="quest", top_k=top_k, **more)


class Fleet:
    """A registry whose workers' states are given, and the routing of one request over them."""

    def __init__(self, *roles):
        self.registry = WorkerRegistry("m", 3, 3)
        self.workers = [self.registry.add(role) for role in roles]
        self._selector = WorkerSelector(self.registry, RouterSettings(failover_timeout_s=0.01))
        self.pin = ModelPin()

    def start(self, name, weights="old", dtype="bfloat16", kv="float16", page_size=16, **state):
        spec = KVSpec(model="m", weights_revision=weights, dtype=dtype, page_size=page_size)
        spec.groups.append(GroupSpec(name="full", dtype=kv))
        worker = self.registry.find(name)
        peer = Peer(id=name, spec=spec, offers=[BackendOffer(name="shm")])
        worker.state = state_from_message(State(role=worker.role, peer=peer, **state))
        worker.set_status("ready", None)

    def kill(self, name):
        self.registry.find(name).set_status("dead", "killed")

    def route(self, choice="r", output_ids=(), pin=None):
        """The ids of the workers that are picked, prefill's first."""
        job = Job(request_id=choice, prompt_ids=[1, 2], output_ids=output_ids)
        hints = RoutingHints(HashedPrompt.of([1, 2], ""), pin=pin or self.pin)
        failover = FailoverState(time.monotonic)
        failover.accepted_before = bool(output_ids)
        route = asyncio.run(self._selector.route(job, failover, hints))
        return [pick.worker.id for pick in route.picks]


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ({}, {"weights": "new"}, "uses weights revision old but decode-1 uses new"),
        ({}, {"dtype": "float16"}, "uses --dtype bfloat16 but decode-1 uses float16"),
        ({}, {"kv": "bfloat16"}, "uses the KV dtype float16 but decode-1 uses bfloat16"),
        ({}, {"hisparse": quest(64)}, "uses HiSparse off but decode-1 uses quest"),
        ({"hisparse": quest(64)}, {"hisparse": quest(96)}, "uses quest with top k 96"),
        ({"hisparse": quest(64)}, {"hisparse": quest(64), "page_size": 8}, "pages of 8"),
    ],
)
def test_a_stream_moves_only_to_a_worker_with_its_model(first, second, message, caplog):
    fleet = Fleet("decode", "decode", "decode")
    fleet.start("decode-0", **first)
    assert fleet.route() == ["decode-0"]
    fleet.start("decode-1", **second)
    assert message in fleet.workers[1].mismatch
    assert message in caplog.text
    fleet.kill("decode-0")
    with pytest.raises(GaveUpError, match=message):
        fleet.route(output_ids=[5])
    fleet.start("decode-2", **first)
    assert {fleet.route(output_ids=[5])[0] for _ in range(8)} == {"decode-2"}


def test_settings_that_change_no_token_do_not_keep_a_stream_from_moving():
    fleet = Fleet("decode", "decode")
    fleet.start("decode-0", hisparse=quest(64, buffer_tokens=128), tp_size=1)
    fleet.route()
    fleet.start("decode-1", hisparse=quest(64, buffer_tokens=256), tp_size=2)
    fleet.kill("decode-0")
    assert fleet.route(output_ids=[5]) == ["decode-1"]


def test_all_choices_share_one_model_which_may_change_until_a_token_is_made():
    fleet = Fleet("decode", "decode")
    fleet.start("decode-0")
    fleet.route()
    fleet.start("decode-1", weights="new")
    fleet.kill("decode-0")
    assert fleet.route() == ["decode-1"]
    fleet.start("decode-0")
    assert {fleet.route(f"r#{choice}")[0] for choice in range(1, 9)} == {"decode-1"}


@pytest.mark.parametrize("restarted", ["prefill-0", "decode-0"])
def test_a_worker_that_comes_back_with_other_weights_does_not_stop_the_cluster(restarted):
    fleet = Fleet("prefill", "decode")
    fleet.start("prefill-0")
    fleet.start("decode-0")
    assert fleet.route() == ["prefill-0", "decode-0"]
    fleet.kill(restarted)
    fleet.start(restarted, weights="new")
    fleet.registry.check_ready()
    assert fleet.route() == ["decode-0"]
    assert all("weights revision" in worker.mismatch for worker in fleet.workers)


def test_an_unpaired_worker_takes_no_new_request_beside_a_pair_but_continues_its_models_stream():
    fleet = Fleet("prefill", "decode", "decode")
    fleet.start("decode-1", weights="new")
    fleet.route()
    fleet.start("prefill-0")
    fleet.start("decode-0")
    assert {fleet.route(pin=ModelPin())[-1] for _ in range(8)} == {"decode-0"}
    assert fleet.route(output_ids=[5]) == ["decode-1"]


def test_workers_that_differ_from_the_first_start_are_an_error():
    fleet = Fleet("prefill", "decode")
    fleet.start("decode-0", weights="new")
    fleet.start("prefill-0")
    with pytest.raises(UnavailableError, match="prefill-0 uses weights revision old but decode-0"):
        fleet.route()
