"""Workers in one process, on toy engines and real backends. The test moves messages and time."""

import contextlib
import sys
from collections import deque
from importlib.util import find_spec
from itertools import count

import pytest

from kvrelay.common.config.settings import LOOPBACK, WorkerSettings
from kvrelay.common.faults import FaultPoints
from kvrelay.decode.role import DecodeRole
from kvrelay.prefill.role import PrefillRole
from kvrelay.proto.worker_pb2 import Handoff, Job, JobSamplingParams, Update
from kvrelay.transfer.backend import BackendContext
from kvrelay.transfer.backends.registry import plan_backends
from kvrelay.transfer.control.heartbeats import Heartbeats
from kvrelay.transfer.control.sender import ControlSender
from kvrelay.transfer.manager import KVTransferManager
from kvrelay.transfer.pairing import describe_kv
from kvrelay.transfer.ranks.lane_registry import LaneRegistry
from kvrelay.transfer.ranks.rank_transfers import RankTransfers
from kvrelay.transfer.room import RoomContext
from kvrelay.worker.role import JobCall, WorkerResources
from tests.support.needs import need_module
from tests.support.stand_ins import STAND_INS, stand_ins
from tests.support.toy import toy_engine

TIMEOUT_S = 10
BACKENDS = ["shm", "tcp", "mooncake", "nixl"]
ONE_SIDED = BACKENDS[2:]


def need_backend(name):
    if name == "shm" and sys.platform != "linux":
        pytest.skip("needs the shm backend: run the tests on Linux")
    if name in ONE_SIDED and not (name == "nixl" and find_spec("nixl_cu12")):
        need_module({"nixl": "nixl_cu13"}.get(name, name), name)


def assemble(name, role, pools, start_backends, post, in_background, clock, groups):
    """The real handoffs of one rank, on the test's own I/O and clock."""
    settings = WorkerSettings(handoff_timeout_s=TIMEOUT_S, transfer_timeout_s=TIMEOUT_S)
    backends = {
        pool.group: start_backends(
            BackendContext(role, pool, LOOPBACK, LOOPBACK, settings, lambda: None)
        )
        for pool in pools
    }
    control = ControlSender(name, name, post, FaultPoints(enabled=True))
    heartbeats = Heartbeats(control, lambda: None)
    rooms = RoomContext(control, heartbeats, clock, in_background, settings)
    lane_registry = LaneRegistry(
        describe_kv("toy", "1", None, "float16", groups, "xxh3"), groups, backends, rooms
    )
    lane_registry.me.id = name
    return lane_registry


def make_handoffs(world, role, plan, pools, groups):
    def start_backends(context):
        backends = plan.start(context)
        for backend in backends:
            world.callback(backend.close)
        return backends

    return assemble(
        f"{role}-{len(world.workers)}",
        role,
        pools,
        start_backends,
        lambda _, message: world.control.append(message),
        lambda _, task: world.in_background(task),
        lambda: world.now_s,
        groups,
    )


def make_role(role, engine, transfer_manager, max_local, clock):
    settings = WorkerSettings(max_local_prefill_tokens=max_local)
    resources = WorkerResources(engine, transfer_manager, settings, clock)
    return (PrefillRole if role == "prefill" else DecodeRole)(resources)


def toy_job(prompt, length, room, peer, output=()):
    handoff = Handoff(room=room, peer=peer.lane_registry.me) if peer else None
    params = JobSamplingParams(max_new_tokens=length, top_p=1)
    return Job(prompt_ids=prompt, output_ids=output, sampling_params=params, handoff=handoff)


class Side:
    def __init__(self, world, role, max_local=0, **engine):
        plan = plan_backends(world.backend, on_gpu=False, on_loopback=True, has_rdma=False)
        self.engine = toy_engine(shared=plan.needs_shared_pool(role), **engine)
        self.scheduler, self.memory = self.engine.scheduler, self.engine.memory
        self.lane_registry = make_handoffs(
            world, role, plan, [self.memory], self.engine.info.groups
        )
        self.transfer_manager = KVTransferManager(RankTransfers(self.lane_registry))
        self.role = make_role(
            role, self.engine, self.transfer_manager, max_local, lambda: world.now_s
        )
        self.heartbeats = self.lane_registry.context.heartbeats
        self.faults = self.lane_registry.context.control.faults
        world.workers.append(self)

    @property
    def quarantined(self):
        return self.scheduler.kv_cache.cache.counts().quarantined

    @property
    def held(self):
        return self.scheduler.kv_cache.cache.counts().held


class Client:
    """Does the router's part for one request."""

    rooms = count(1)

    def __init__(self, prefill, decode, prompt, length, **fields):
        self.reports = []
        room = next(self.rooms)

        def job(peer):
            job = toy_job(prompt, length, room, peer)
            job.MergeFrom(type(job)(**fields))
            return job

        self.calls = {decode: JobCall(job(prefill), self.reports.append)}
        decode.role.submit(self.calls[decode])
        if self.reports[0].accepted.awaits_handoff:
            self.calls[prefill] = JobCall(job(decode), lambda _: None)
            prefill.role.submit(self.calls[prefill])

    @property
    def tokens(self):
        return [
            t
            for report in self.reports
            if isinstance(report, Update)
            for t in report.tokens.token_ids
        ]

    @property
    def error(self):
        return next((report for report in self.reports if isinstance(report, Exception)), None)

    @property
    def ended(self):
        return bool(self.error or self.reports[-1].tokens.finish_reason)

    def cancel(self):
        for side, call in self.calls.items():
            side.role.cancel(call)


class World(contextlib.ExitStack):
    def __init__(self, backend):
        super().__init__()
        need_backend(backend)
        if backend in STAND_INS:
            self.network = self.enter_context(stand_ins())
        self.backend = backend
        self.now_s = 0.0
        self.control = deque()
        self.delivered = []
        self.workers = []
        self.in_background = lambda task: task()

    def deliver(self):
        while self.control:
            self.delivered.append(message := self.control.popleft())
            for side in self.workers:
                if side.heartbeats.on_message(message):
                    side.lane_registry.dispatch(message)

    def step(self, *workers):
        for side in workers or self.workers:
            self.deliver()
            side.role.step()
            side.scheduler.kv_cache.cache.counts().check()

    def run_until(self, condition, *workers):
        for _ in range(200_000):  # Bytes move on other threads.
            if condition():
                return
            self.step(*workers)
        raise AssertionError("the workers are stuck")

    def run_until_clean(self):
        self.run_until(lambda: not any(len(side.role) or side.quarantined for side in self.workers))
        assert [(side.held, side.lane_registry.lanes) for side in self.workers] == [(0, {})] * len(
            self.workers
        )

    def sent(self, kind):
        return [getattr(message, kind) for message in self.delivered if message.HasField(kind)]
