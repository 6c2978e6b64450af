"""Measures a 2,048-token KV transfer between two processes, on each transfer backend.

One table compares the bandwidth with that of the backend's library used directly. The other
compares the wait after prefill when KV is sent chunk by chunk, and when it is all sent at the end.
A *room* is the id of one transfer.
"""

import argparse
import multiprocessing
import random
import secrets
import time
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor
from functools import partial
from statistics import median
from typing import Any
from unittest import mock

from benchmarks.bare import BLOCK, TLS, BareEndpoint
from benchmarks.harness import MODEL, print_table
from kvrelay.common.config.settings import LOOPBACK, EngineSettings, ModelSettings, WorkerSettings
from kvrelay.common.model.source import open_model
from kvrelay.decode.role import DecodeRole
from kvrelay.engine.factory import load_engine
from kvrelay.prefill.role import PrefillRole
from kvrelay.proto.handoff_pb2 import Peer
from kvrelay.proto.worker_pb2 import Handoff, Job, JobSamplingParams
from kvrelay.transfer import BackendContext, KVPoll
from kvrelay.transfer.assembly import RankTransport
from kvrelay.transfer.backends.registry import plan_backends
from kvrelay.transfer.manager import KVTransferManager
from kvrelay.transfer.ranks.rank_transfers import RankTransfers, failure_of
from kvrelay.worker.loop import WorkerLoop
from kvrelay.worker.role import JobCall, WorkerResources, is_last_update

TOKENS, PAGES, POOL_PAGES = 2048, 128, 768


class HandoffWorker:
    """A real prefill or decode worker without its gRPC server: one end of the transfer.

    Times are from `time.monotonic`, which all processes share.
    """

    def __init__(self, role: str, name: str, secret: str) -> None:
        backend = "tcp" if name == TLS else name
        plan = plan_backends(backend, on_gpu=False, on_loopback=True, has_rdma=False)
        engine: Any = load_engine(
            open_model(ModelSettings(MODEL)),
            EngineSettings(device="cpu", threads=1, max_total_tokens=POOL_PAGES * 16),
            prefill_only=role == "prefill",
            shared_pool=plan.needs_shared_pool(role),
        )
        self.engine, self.backend = engine, backend
        memory, settings = engine.memory, WorkerSettings()
        memory.prepare(POOL_PAGES - 1)
        # Make the pool as it is after a while of serving: all touched, and its free pages shuffled.
        memory.tensor.fill_(1)
        allocator = self.engine.scheduler.kv_cache.cache._allocator
        allocator.free(random.sample(allocator.allocate(POOL_PAGES), POOL_PAGES))
        self.checksums, self.checksums_enabled = memory.checksums, False
        memory.checksums = lambda *pages: self.checksums(*pages) if self.checksums_enabled else b""
        self.loop = WorkerLoop(engine.watchdog)
        context = BackendContext(role, memory, LOOPBACK, LOOPBACK, settings, self.loop.wake, secret)
        # The tcp backend encrypts only beyond loopback, where a benchmark should not listen.
        with mock.patch("kvrelay.transfer.backends.tcp.is_loopback", return_value=name != TLS):
            self.lane_registry = RankTransport(
                plan, [context], engine.info.identity, self.loop.enqueue
            ).lane_registry
        self.transfer_manager = KVTransferManager(RankTransfers(self.lane_registry))
        self.role = (PrefillRole if role == "prefill" else DecodeRole)(
            WorkerResources(self.engine, self.transfer_manager, settings)
        )
        self.bare = BareEndpoint(name, context)
        self.step: Callable[[], bool] = lambda: False
        self.loop.start(lambda: 0 if self.step() else 0.5)

    def identify(self) -> tuple[bytes, Any, int]:
        return (
            self.lane_registry.me.SerializeToString(),
            self.bare.endpoint,
            self.engine.memory.group.page_bytes,
        )

    def call_bare(self, method: str, *arguments: Any) -> Any:
        return getattr(self.bare, method)(*arguments)

    def time_checksums(self) -> float:
        started_s = time.monotonic()
        self.checksums(scattered(PAGES, POOL_PAGES), [(0, self.engine.memory.group.page_bytes)])
        return time.monotonic() - started_s

    def open_receiver(self, room: int, peer: bytes) -> None:
        """Start to receive a transfer. `result` then gives the time at which it succeeded."""
        self.checksums_enabled, self.outcome = False, Future[float]()
        receiver, pages = (
            self.lane_registry.open_receiver(room, Peer.FromString(peer), self.backend),
            scattered(PAGES, POOL_PAGES),
        )

        def step() -> bool:
            receiver.send_destinations(0, pages)
            return self._end_if_over(receiver, time.monotonic)

        self.step = step

    def open_sender(self, room: int, peer: bytes) -> None:
        """Start to send a transfer. `result` then gives the time at which the pages were sent."""
        self.checksums_enabled, self.outcome = False, Future[float]()
        sender, pages = (
            self.lane_registry.open_sender(room, Peer.FromString(peer), self.backend, TOKENS),
            scattered(PAGES, POOL_PAGES),
        )
        sent_s = 0.0

        def step() -> bool:
            nonlocal sent_s
            if sender.room.status is KVPoll.WaitingForInput:
                sent_s = time.monotonic()
                sender.send(pages, TOKENS)
            return self._end_if_over(sender, lambda: sent_s)

        self.step = step
        sender.invite()

    def submit(self, room: int, peer: bytes, prompt: list[int], all_at_the_end: bool) -> None:
        """Run a whole request through the worker's role.

        `result` then gives the time at which prefill computed its last chunk, or at which decode
        admitted the request.
        """
        self.checksums_enabled, self.outcome, self.step = True, Future[float](), self.role.step
        is_prefill = isinstance(self.role, PrefillRole)
        owner, name = (
            (self.engine.runner, "launch") if is_prefill else (self.engine.scheduler, "admit")
        )
        original, times_s = partial(getattr(type(owner), name), owner), []

        def timed(argument: Any) -> Any:
            result = original(argument)
            times_s.append(time.monotonic())
            return result

        def report(update: Any) -> None:
            if isinstance(update, Exception):
                self.outcome.set_exception(update)
            elif is_last_update(update):
                self.outcome.set_result(times_s[-1])

        def submit() -> None:
            handoff = Handoff(room=room, peer=Peer.FromString(peer))
            params = JobSamplingParams(max_new_tokens=1, top_p=1)
            self.role.submit(
                JobCall(Job(prompt_ids=prompt, sampling_params=params, handoff=handoff), report)
            )
            if is_prefill and all_at_the_end:
                sender: Any = self.transfer_manager.open_transfers[room]
                send = sender.send
                sender.send = lambda table, n, cached: n == TOKENS and send(table, n, cached)

        setattr(owner, name, timed)
        self.loop.enqueue(submit)

    def result(self) -> float:
        return self.outcome.result(timeout=300)

    def _end_if_over(self, side: Any, when: Callable[[], float]) -> bool:
        if (status := side.poll()) in (KVPoll.Success, KVPoll.Failed):
            self.step, outcome = lambda: False, when()
            side.clear()
            if status is KVPoll.Failed:
                self.outcome.set_exception(failure_of(side))
            else:
                self.outcome.set_result(outcome)
        return False


def scattered(count: int, among: int) -> list[int]:
    """Choose `count` random numbers below `among`, of which no two are adjacent."""
    return random.sample(range(0, among, 2), count)


_workers: list[HandoffWorker] = []  # In a child process: its one worker.


def _start(role: str, backend: str, secret: str) -> None:
    _workers.append(HandoffWorker(role, backend, secret))


def _call(method: str, *arguments: Any) -> Any:
    return getattr(_workers[0], method)(*arguments)


class HandoffProcess(ProcessPoolExecutor):
    """A child process with one `HandoffWorker`. Calling this object calls a method there."""

    def __init__(self, role: str, backend: str, secret: str) -> None:
        super().__init__(1, multiprocessing.get_context("spawn"), _start, (role, backend, secret))

    def __call__(self, method: str, *arguments: Any) -> Any:
        return self.submit(_call, method, *arguments).result()


def measure(
    backend: str, prefill: HandoffProcess, decode: HandoffProcess, rounds: int
) -> tuple[list[str], list[str]]:
    (sender, _, page_bytes), (receiver, endpoint, _) = prefill("identify"), decode("identify")
    prefill("call_bare", "connect", endpoint)
    decode("call_bare", "accept")
    rooms, num_bytes = iter(range(1, 1 << 30)), PAGES * page_bytes

    def bare_s() -> float:
        blocks, pool = num_bytes // BLOCK, POOL_PAGES * page_bytes // BLOCK
        sources, destinations = ([BLOCK * i for i in scattered(blocks, pool)] for _ in range(2))
        decode.submit(_call, "call_bare", "receive", destinations)
        return float(prefill("call_bare", "send", sources, destinations))

    def ours_s() -> float:
        decode("open_receiver", room := next(rooms), sender)
        prefill("open_sender", room, receiver)
        return float(decode("result") - prefill("result"))

    def wait_s(all_at_the_end: bool) -> float:
        room, prompt = next(rooms), random.choices(range(40000), k=TOKENS + 1)
        decode("submit", room, sender, prompt, all_at_the_end)
        prefill("submit", room, receiver, prompt, all_at_the_end)
        return float(decode("result") - prefill("result"))

    times = [(bare_s(), ours_s(), prefill("time_checksums")) for _ in range(15 + 15 * rounds)][15:]
    bare, ours, checksums = (
        num_bytes / median(column) / 1e9 for column in zip(*times, strict=True)
    )
    chunked, at_the_end = map(
        median, zip(*[(wait_s(False), wait_s(True)) for _ in range(rounds)], strict=True)
    )
    return (
        [backend, f"{ours:.2f}", f"{bare:.2f}", f"{ours / bare:.0%}", f"{checksums:.1f}"],
        [backend, f"{chunked * 1e3:.1f}", f"{at_the_end * 1e3:.1f}", f"{chunked / at_the_end:.2f}"],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backends", nargs="*", default=["shm", "tcp", TLS, "mooncake", "nixl"])
    parser.add_argument("--rounds", type=int, default=3, help="the median round is reported")
    args = parser.parse_args()
    rows, secret = [], secrets.token_hex(16)
    for backend in args.backends:
        with (
            HandoffProcess("prefill", backend, secret) as prefill,
            HandoffProcess("decode", backend, secret) as decode,
        ):
            rows.append(measure(backend, prefill, decode, args.rounds))
    speeds, waits = map(list, zip(*rows, strict=True))
    print_table(
        ["GB/s", "kvrelay", "Bare library", "Ratio (target 80%)", "Checksums, each side"], speeds
    )
    print_table(
        ["ms to admission", "Chunk by chunk", "All at the end", "Ratio (target 0.5)"], waits
    )


if __name__ == "__main__":
    main()
