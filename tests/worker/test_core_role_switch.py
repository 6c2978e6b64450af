"""The moment of a role switch on a worker's loop: jobs, steps in flight and quarantined pages."""

import random
from collections import Counter
from dataclasses import replace
from itertools import count
from types import SimpleNamespace

import pytest

from kvrelay.common.config.settings import LOOPBACK, WorkerSettings
from kvrelay.common.errors import HandedBackError
from kvrelay.proto.worker_pb2 import Handoff, State
from kvrelay.transfer.backend import BackendContext
from kvrelay.transfer.backends.registry import plan_backends
from kvrelay.transfer.safety.pending_fences import DRAIN_WAIT_S
from kvrelay.worker.core import WorkerCore
from kvrelay.worker.role import JobCall, WorkerResources, role_class_named
from kvrelay.worker.state import StateReporter
from tests.support import pair
from tests.support.toy import toy_engine, toy_output

RUNS_AT_ONCE = SimpleNamespace(
    enqueue=lambda run: run() or True, enqueue_even_if_full=lambda run: run()
)


@pytest.fixture(autouse=True)
def shared_pools(monkeypatch):
    monkeypatch.setattr(pair, "toy_engine", lambda shared: toy_engine(shared=True))


class Worker:
    """A toy engine under a real `WorkerCore`, with the backends of both roles."""

    def __init__(self, world, role, *, overlapped=False):
        self.world, self.side = world, (side := pair.Side(world, role))
        other = "decode" if role == "prefill" else "prefill"
        plan = plan_backends(world.backend, on_gpu=False, on_loopback=True, has_rdma=False)
        settings = WorkerSettings(max_local_prefill_tokens=0)
        backends = plan.start(
            BackendContext(other, side.memory, LOOPBACK, LOOPBACK, settings, lambda: None)
        )
        for backend in backends:
            world.callback(backend.close)
        peer = side.lane_registry.add_role(other, {side.memory.group: backends})
        self.peers = {role: side.lane_registry.me, other: peer}
        engine = replace(side.engine, overlapped=overlapped)
        self.resources = WorkerResources(
            engine, side.transfer_manager, settings, lambda: world.now_s
        )
        reporter = StateReporter(State(), self.resources, side.faults, [])
        self.core = WorkerCore(self.resources, self._role(role), reporter, None, RUNS_AT_ONCE)

    def _role(self, name):
        self.side.transfer_manager.set_peers([self.peers[name]])
        return role_class_named(name)(self.resources)

    def switch(self, role):
        return self.core.switch_role(lambda: self._role(role), "")

    def step(self):
        self.world.deliver()
        self.core.step()


class Stream:
    """Does the router's part for one request, and sends it again after an error."""

    rooms = count(1)

    def __init__(self, prompt, length):
        self.prompt, self.length = list(prompt), length
        self.tokens, self.errors, self.calls = [], [], {}

    def send(self, prefill, decode):
        def submit(worker, role, peer):
            job = pair.toy_job(self.prompt, self.length, room, None, self.tokens)
            job.role = role
            if peer:
                job.handoff.CopyFrom(Handoff(room=room, peer=peer))
            self.calls[worker] = JobCall(
                job, lambda report: worker.core.defer(lambda: on_report(report))
            )
            worker.core.submit(self.calls[worker])

        def on_report(report):
            if calls is not self.calls:
                return
            if isinstance(report, Exception):
                self.errors.append(report)
                self.hang_up()
            elif report.accepted.awaits_handoff:
                submit(prefill, "prefill", decode.peers["decode"])
            else:
                self.tokens += report.tokens.token_ids

        room, calls = next(self.rooms), self.calls
        submit(decode, "decode", prefill and prefill.peers["prefill"])

    def hang_up(self):
        calls, self.calls = self.calls, {}
        for worker, call in calls.items():
            worker.core.cancel(call)


def run_until(condition, *workers):
    for _ in range(200_000):  # Bytes move on other threads.
        if condition():
            return
        for worker in workers:
            worker.step()
    raise AssertionError("the workers are stuck")


def test_a_switch_waits_for_the_step_in_flight_and_takes_no_job_of_the_old_role():
    with pair.World("tcp") as world:
        worker, stream = Worker(world, "decode", overlapped=True), Stream(range(9), 50)
        stream.send(None, worker)
        run_until(lambda: worker.side.scheduler.in_flight, worker)
        switched = worker.switch("prefill")
        assert worker.core.state().role == "decode"
        (during := Stream([1], 1)).send(None, worker)
        run_until(switched.done, worker)
        assert (worker.core.state().role, worker.side.held) == ("prefill", 0)
        assert not worker.side.scheduler.in_flight
        (after := Stream([1], 1)).send(None, worker)
        worker.step()
        for each in (stream, during, after):
            assert [type(error) for error in each.errors] == [HandedBackError]
        assert "is now a prefill worker" in str(after.errors[0])


@pytest.mark.parametrize("backend", pair.ONE_SIDED)
def test_pages_of_an_interrupted_handoff_stay_quarantined_in_the_new_role_until_fenced(backend):
    with pair.World(backend) as world:
        prefill, decode = Worker(world, "prefill"), Worker(world, "decode")
        Stream(range(33), 3).send(prefill, decode)
        run_until(lambda: world.sent("chunk"), prefill, decode)
        world.workers.remove(prefill.side)  # The sender is paused, and confirms nothing.
        run_until(decode.switch("prefill").done, decode)
        assert decode.side.quarantined == 9
        world.now_s += DRAIN_WAIT_S
        decode.step()
        assert (decode.side.quarantined, decode.side.held) == (0, 0)


@pytest.mark.parametrize("backend", ["shm", "tcp", pytest.param("nixl", marks=pytest.mark.slow)])
def test_random_switches_change_no_token_and_leak_no_page(backend):
    seen = Counter()
    for seed in range(3):
        dice = random.Random(seed)
        with pair.World(backend) as world:
            workers = [Worker(world, role) for role in ("prefill", "decode", "decode")]
            streams = [Stream(range(n % 2, dice.randint(3, 40)), 12) for n in range(12)]

            def in_role(role, workers=workers):
                return [worker for worker in workers if worker.core.role_name == role]

            for turn in range(200_000):
                if not (unfinished := [s for s in streams if len(s.tokens) < s.length]):
                    break
                if turn < 300 and dice.random() < 0.1:
                    worker = dice.choice(workers)
                    if in_role("decode") != [worker]:
                        seen["handoffs cut"] += len(worker.side.transfer_manager.open_transfers)
                        worker.switch("decode" if worker in in_role("prefill") else "prefill")
                if not (stream := dice.choice(unfinished)).calls:
                    prefill = dice.choice(in_role("prefill") or [None])
                    stream.send(prefill, dice.choice(in_role("decode")))
                dice.choice(workers).step()
            for stream in streams:
                assert stream.tokens == toy_output(stream.prompt, stream.length)
                stream.hang_up()
                seen["retries"] += len(stream.errors)
            sides = [worker.side for worker in workers]
            run_until(lambda sides=sides: not any(s.held + s.quarantined for s in sides), *workers)
            assert not any(side.lane_registry.lanes for side in sides)
            seen["received"] += sum(s.transfer_manager.received_tokens.total() for s in sides)
    assert min(seen.values()) > 0, seen
