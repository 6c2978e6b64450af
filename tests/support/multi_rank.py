"""Toy workers of any shape, in one process: real roles, transfer managers, lanes and backends.

The test decides when each rank runs, so followers lag behind rank 0 as far as it likes.
A token's KV is a hash of its prefix, layer and head, and every step reads back what it needs.
"""

import time
from array import array
from collections import deque
from dataclasses import replace
from itertools import count, product

import msgspec

from kvrelay.cache.allocator import PageAllocator
from kvrelay.cache.aux_groups import AuxGroupCache
from kvrelay.cache.events import KVCacheEventRecorder
from kvrelay.cache.layout import NO_PAGE
from kvrelay.cache.radix import RadixCache
from kvrelay.common.config.settings import EngineSettings
from kvrelay.common.errors import KvrelayError
from kvrelay.common.model.hisparse import HiSparseConfig
from kvrelay.common.model.registry import read_model_config
from kvrelay.common.model.sharding import shard_for_rank
from kvrelay.engine.engine import Engine, EngineInfo
from kvrelay.engine.hisparse.coordinator import HiSparseCoordinator
from kvrelay.engine.memory.pool import HostPool
from kvrelay.engine.scheduler.batch import ForwardMode
from kvrelay.engine.scheduler.kv_cache_manager import KVCacheManager
from kvrelay.engine.scheduler.policy.pacer import Pacer
from kvrelay.engine.scheduler.scheduler import Scheduler
from kvrelay.proto.worker_pb2 import Handoff, Job, JobSamplingParams
from kvrelay.transfer.backends.registry import plan_backends
from kvrelay.transfer.backends.tcp import TcpKVReceiver
from kvrelay.transfer.manager import KVTransferManager
from kvrelay.transfer.ranks.page_lists import source_pages
from kvrelay.transfer.ranks.rank_transfers import RankTransfers
from kvrelay.worker.ranks.group import RemoteRank
from kvrelay.worker.ranks.link import LinkMessage, TransferReport
from kvrelay.worker.role import JobCall
from tests.support.pair import make_handoffs, make_role
from tests.support.toy import GROUP, PAGE, VOCAB_SIZE, CheckedStates, output_of, prefix_hashes

_SIZES = {"num_hidden_layers": 3, "num_attention_heads": 4, "num_key_value_heads": 2}
_SIZES |= {"hidden_size": 64, "intermediate_size": 64, "vocab_size": VOCAB_SIZE}
CONFIG = read_model_config({"model_type": "llama", **_SIZES})
SHAPES = list(product((1, 2, 3), (1, 2, 4)))
# Models, as the group of each layer. With PP, some ranks lack a group.
PLAIN = ("full", "full", "full")
WINDOWED = ("window", "full", "window")
WINDOW_ONLY = ("window", "window", "window")
HYBRID = ("recurrent", "full", "recurrent")
MIXED = ("recurrent", "window", "full")
_GROUPS = (
    replace(GROUP, num_kv_heads=2),
    replace(GROUP, name="window", num_kv_heads=2, window=2 * PAGE - 1),
    replace(GROUP, name="recurrent", dtype="float32"),  # One hash for each page.
)
QUEST = HiSparseConfig("quest", 3 * PAGE, 5 * PAGE, PAGE, PAGE, PAGE * PAGE)


def shares_of(layers, pp=1, tp=1, rank=0):
    """A rank's part of each group of which it has layers."""
    share, shares = shard_for_rank(CONFIG, EngineSettings(pp_size=pp, tp_size=tp), rank), []
    for group in _GROUPS:
        heads = range(1) if group.name == "recurrent" else share.kv_heads
        if num_layers := layers[share.layers.start : share.layers.stop].count(group.name):
            first_layer = layers[: share.layers.start].count(group.name)
            part = replace(group, first_layer=first_layer, num_layers=num_layers)
            shares.append(replace(part, first_head=heads.start, num_kv_heads=len(heads)))
    return tuple(shares)


def check_and_write(pool, pages, start, kv):
    """Reads back all that the pool's layers would, and writes the tokens from `start` on."""
    group, slots = pool.group, pool.group.block_bytes // 8
    read = range(max(start - group.window + 1, 0) if group.window else 0, start)
    written = range(start, len(kv))
    if group.name == "recurrent":
        read, written = read[-1:], written[-1:]
    heads = range(group.first_head, group.first_head + group.num_kv_heads)
    layers = range(group.first_layer, group.first_layer + group.num_layers)
    salts = [1000 * len(group.name) + 100 * head + layer for head in heads for layer in layers]
    memory = [page.cast("q") for page in pool.export(pages)]  # [page][head][layer][token]
    for at in (*read, *written):
        assert pages[at // PAGE] != NO_PAGE, f"a {group.name} page is missing"
        blocks = memory[at // PAGE][at % slots :: slots]
        right = array("q", [kv[at] ^ salt for salt in salts])
        if at >= start:
            blocks[:] = right
        assert blocks == right, "wrong KV"


def cache_of(groups, pages, aux_pages, chunk, pp=1):
    aux_groups = [
        AuxGroupCache(g, aux_pages, g.peak_pages(chunk, pp)) for g in groups if g.lookback_pages
    ]
    main, recorder = None if groups[0].lookback_pages else "full", KVCacheEventRecorder(False, PAGE)
    return RadixCache(PageAllocator(pages), PAGE, recorder, aux_groups=aux_groups, group=main)


class ToyRank:
    def __init__(self, world, role, shares, groups, num_pages):
        plan = plan_backends(world.backend, on_gpu=False, on_loopback=True, has_rdma=False)
        shared = plan.needs_shared_pool(role)
        self.pools = [HostPool(share, num_pages[share.name], shared=shared) for share in shares]
        self.lane_registry = make_handoffs(world, role, plan, self.pools, groups)
        self.heartbeats, self.faults = (
            self.lane_registry.context.heartbeats,
            self.lane_registry.context.control.faults,
        )
        self.rank_transfers, self.inbox, self.remote = (
            RankTransfers(self.lane_registry),
            deque(),
            RemoteRank(0, 0, self),
        )
        self.steps_done = self._commands_done = 0
        world.workers.append(self)

    def send(self, command):
        self.inbox.append(msgspec.msgpack.decode(msgspec.msgpack.encode(command), type=LinkMessage))

    def follow(self, most=None):
        for _ in range(len(self.inbox))[:most]:
            if isinstance(message := self.inbox.popleft(), list):
                self.compute(message)
            else:
                self.rank_transfers.execute(message)
                self._commands_done += 1
        self.rank_transfers.advance_fences()
        self.remote.report = TransferReport(
            self._commands_done, self.rank_transfers.votes(), self.rank_transfers.hazards()
        )

    def compute(self, step):
        for pool, (pages, start, kv) in product(self.pools, step):
            check_and_write(pool, pages[pool.group.name], start, kv)
        self.steps_done += 1


class ToyWorker:
    def __init__(
        self,
        world,
        role,
        pp=1,
        tp=1,
        *,
        layers=PLAIN,
        pages=64,
        aux_pages=32,
        hot_pages=0,
        chunk=8,
        max_local=0,
    ):
        self.groups = groups = shares_of(layers)
        sizes = {group.name: aux_pages if group.lookback_pages else pages for group in groups}
        self.ranks = [
            ToyRank(world, role, shares_of(layers, pp, tp, rank), groups, sizes)
            for rank in range(pp * tp)
        ]
        first, *self.followers = self.ranks
        self.transfer_manager = KVTransferManager(
            first.rank_transfers, [(r.remote, r.lane_registry.me) for r in self.followers]
        )
        self.coordinator = HiSparseCoordinator(QUEST, hot_pages, 8) if hot_pages else None
        cache = cache_of(groups, pages, aux_pages, chunk, pp)
        self.scheduler = Scheduler(KVCacheManager(cache, self.coordinator), Pacer(chunk), 8, pp)
        self._states = CheckedStates(self.scheduler)
        info = EngineInfo("toy", "1", VOCAB_SIZE, 4096, "cpu", "float16", "toy", groups)
        engine = Engine(self.scheduler, self, first.pools[0], info)
        self.role = make_role(role, engine, self.transfer_manager, max_local, lambda: world.now_s)
        self.modes, self._sampled = set(), deque()

    def launch(self, scheduled):
        rows, step, sampled = self._states.update(scheduled), [], []
        for entry, _, _ in rows:
            request, hashes = entry.request, prefix_hashes(entry.request.tokens[: entry.stop])
            sampled += [hashes[-1] % VOCAB_SIZE] * entry.samples
            exact = request.prefill_length if request.replays_outputs else entry.stop
            assert not request.replays_outputs or (entry.mode is ForwardMode.PREFILL) == (
                entry.stop <= exact
            )
            kv = hashes[:exact] + [~value for value in hashes[exact:]]
            step.append((source_pages(request.table, self.groups), entry.start, kv))
            self.modes.add(entry.mode)
        self.ranks[0].compute(step)
        for rank in self.followers:
            rank.inbox.append(step)
        self._sampled.append((self.ranks[0].steps_done, output_of(rows, sampled)))

    def release(self, slots):
        self._states.release(slots)

    def collect(self):
        done = all(rank.steps_done >= self._sampled[0][0] for rank in self.ranks)
        return self._sampled.popleft()[1] if done else None

    def step(self):
        self.role.step()
        for counts in self.scheduler.kv_cache.cache.counts_by_group().values():
            counts.check()
        if coordinator := self.coordinator:
            held = [page for pages in coordinator._pages.values() for page in pages]
            assert (
                len(set(held)) == coordinator.allocator.num_pages - coordinator.allocator.num_free
            )
            assert set(coordinator._pages) <= set(self.scheduler.started)

    @property
    def is_clean(self):
        pools = self.scheduler.kv_cache.cache.counts_by_group().values()
        holds = any(counts.held or counts.quarantined for counts in pools)
        busy = any(
            r.inbox or len(r.rank_transfers) or r.lane_registry.lanes or r.heartbeats._watched
            for r in self.ranks
        )
        return not (busy or holds or len(self.role) or self.transfer_manager.open_transfers)


class RetryingClient:
    """Does the router's part, failover included. Call `pump` between steps."""

    rooms = count(1)

    def __init__(self, prefill, decode, prompt, length, earlier=()):
        self.prefill, self.decode, self.prompt, self.length = prefill, decode, list(prompt), length
        self.tokens, self.errors, self.calls, self.ended = list(earlier), [], {}, False
        self._attempt()

    def pump(self):
        while self._reports and not self.ended:
            if isinstance(report := self._reports.popleft(), KvrelayError):
                self.errors.append(report)
                self.hang_up()
                self._attempt()
            elif report.accepted.awaits_handoff:
                self._call(
                    self.prefill,
                    self.decode,
                    [] if report.accepted.replays_outputs else self.tokens,
                )
            else:
                self.tokens += report.tokens.token_ids
                self.ended = len(self.tokens) == self.length

    def hang_up(self):
        while self.calls:
            worker, call = self.calls.popitem()
            worker.role.cancel(call)

    def _attempt(self):
        self._room, self._reports = next(self.rooms), deque()
        self._call(self.decode, self.prefill, self.tokens)

    def _call(self, worker, peer, output):
        handoff = Handoff(room=self._room, peer=peer.transfer_manager.me) if peer else None
        params = JobSamplingParams(max_new_tokens=self.length, top_p=1)
        job = Job(
            prompt_ids=self.prompt, output_ids=output, sampling_params=params, handoff=handoff
        )
        self.calls[worker] = JobCall(job, self._reports.append)
        worker.role.submit(self.calls[worker])


def _let_bytes_land(world):
    """On `tcp` a thread lands them, and its pace must not decide what a test sees."""
    deadline_s = time.monotonic() + 20
    for lane in (lane for side in world.workers for lane in side.lane_registry.lanes.values()):
        while isinstance(lane, TcpKVReceiver) and lane.room.is_open and lane._chunks:
            if max(lane._chunks) < lane._target.next_page:
                break
            assert time.monotonic() < deadline_s, "an announced chunk never landed"
            time.sleep(1e-4)


def run_until(world, workers, clients, condition, dice=None, held_back=()):
    """With `dice`, ranks run in a random order, and some fall behind."""
    for _ in range(20_000):
        if condition():
            return
        for worker in workers:
            world.deliver()
            _let_bytes_land(world)
            if not dice or dice.random() < 0.6:
                worker.step()
            for rank in worker.followers:
                if rank not in held_back and (not dice or dice.random() < 0.5):
                    rank.follow(dice and dice.randint(0, 4))
        for client in clients:
            client.pump()
    raise AssertionError("the workers are stuck")


def run_to_the_end(world, workers, clients, dice=None):
    def is_over():
        return all(client.ended for client in clients) and all(
            worker.is_clean for worker in workers
        )

    run_until(world, workers, clients, is_over, dice)
