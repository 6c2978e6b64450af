"""A seeded simulation of the handoff: real roles, schedulers, senders, receivers and quarantine.

The network, the transfer library, the clock and the router are simulated, and do their worst.

    python -m tests.transfer.simulation 100000      # seeds 0 to 99,999
    python -m tests.transfer.simulation --replay 7  # one seed, printing each action
"""

import argparse
import logging
import multiprocessing
import random
import sys
from collections import Counter, defaultdict, deque
from functools import partial
from itertools import count

from kvrelay.cache.layout import NO_PAGE
from kvrelay.common.errors import UnavailableError
from kvrelay.engine.engine import Engine, EngineInfo
from kvrelay.engine.memory.pool import HostPool
from kvrelay.engine.scheduler.kv_cache_manager import KVCacheManager
from kvrelay.engine.scheduler.policy.pacer import Pacer
from kvrelay.engine.scheduler.scheduler import Scheduler
from kvrelay.transfer import KVPoll, OneSidedBackend
from kvrelay.transfer.backends.shm import ShmBackend
from kvrelay.transfer.control.heartbeats import HEARTBEAT_INTERVAL_S
from kvrelay.transfer.manager import KVTransferManager
from kvrelay.transfer.plan import lane_room_id
from kvrelay.transfer.ranks.page_lists import source_pages
from kvrelay.transfer.ranks.rank_transfers import RankTransfers
from kvrelay.transfer.safety.pending_fences import WriteHazard
from kvrelay.worker.core import quarantine_restart_reason
from kvrelay.worker.role import JobCall
from tests.support.multi_rank import (
    HYBRID,
    PLAIN,
    WINDOW_ONLY,
    WINDOWED,
    cache_of,
    check_and_write,
    shares_of,
)
from tests.support.pair import assemble, make_role, toy_job
from tests.support.toy import PAGE, VOCAB_SIZE, CheckedStates, output_of, prefix_hashes, toy_output

NUM_PAGES = 9  # Of each pool.
MODELS = [shares_of(layers) for layers in (*[PLAIN] * 9, WINDOWED, WINDOW_ONLY, HYBRID)]
SPAN = 1 << 20  # Of each mapping in the simulated address space.


class Library:
    """Like Mooncake and NIXL: a write that fails may land later, whatever the sender does."""

    def __init__(self, world, node, memory):
        self.world, self.node, self.memory = world, node, memory

    def map(self):
        return next(self.world.ids) * SPAN

    def register(self, address):
        self.node.mapped.add(address)

    def unregister(self, address):
        """A write that has begun goes on."""

    def blank(self, address):
        self.node.mapped.remove(address)
        self.world.seen["fences"] += 1

    def endpoint(self):
        return b"%d" % next(self.world.ids)

    def write(self, endpoint, copies):
        world, size, memory = self.world, self.memory.group.page_bytes, self.memory
        for _ in range(world.rng.choice([0, 0, 0, 4]) if world.chaos else 0):
            world.act()  # The thread is held up while the rest of the world goes on.
        target, window, epochs = world.targets[endpoint]
        fails = world.chaos and world.rng.random() < 0.15
        fails = fails or target.paused or not target.alive or not self.node.alive
        for copy in copies:
            for at in range(0, copy.num_bytes, size):
                [data] = memory.export([(copy.source + at - memory.address) // size])
                page = memory.group.name, (copy.destination + at - window) // size
                piece = (target, window, page, epochs[page], bytes(data))
                world.in_buffers.append(piece) if fails else world.land(piece)
        if fails:
            raise OSError("timed out")


class Node:
    """One incarnation of a worker."""

    def __init__(self, world, role):
        self.world, self.kind, self.name = world, role, f"{role}-{next(world.ids)}"
        groups, chunk = world.groups, world.rng.randint(2, 10)
        self.pools = {g.name: HostPool(g, NUM_PAGES, shared=world.mode == "shm") for g in groups}
        self.cache = cache = cache_of(groups, NUM_PAGES, NUM_PAGES, chunk)
        info = EngineInfo("toy", "1", VOCAB_SIZE, 4096, "cpu", "float16", "toy", groups)
        scheduler = Scheduler(KVCacheManager(cache), Pacer(chunk), 3)
        self.states = CheckedStates(scheduler)
        self.engine = Engine(scheduler, self, self.pools[groups[0].name], info)
        self.alive, self.paused = True, False
        self.commands, self.tasks, self.writing = deque(), defaultdict(deque), set()
        self.mapped, self.lanes, self.epochs = set(), {}, Counter()
        self.lane_registry = assemble(
            self.name,
            role,
            self.pools.values(),
            self.start_backends,
            partial(world.post, self),
            lambda peer, task: self.tasks[peer.incarnation].append(task),
            lambda: world.now_s,
            groups,
        )
        self.transfer_manager = KVTransferManager(RankTransfers(self.lane_registry))
        max_local = world.rng.choice([0, 0, 4])
        self.role = make_role(
            role, self.engine, self.transfer_manager, max_local, lambda: world.now_s
        )
        self.heartbeats = self.lane_registry.context.heartbeats
        for group, part in (
            (cache.group, cache),
            *((side.name, side) for side in cache.aux_groups),
        ):
            self.count_frees(group, part._allocator)
        world.by_name[self.name] = self

    def __repr__(self):
        return self.name

    def count_frees(self, group, allocator):
        """A page's epoch counts the times that it has been freed."""
        free = allocator.free
        allocator.free = lambda pages: (self.epochs.update((group, p) for p in pages), free(pages))

    def launch(self, scheduled):
        rows, sampled = self.states.update(scheduled), []
        for entry, _, _ in rows:
            assert entry.request.table.num_shared * PAGE <= entry.start < entry.stop
            kv = prefix_hashes(entry.request.tokens[: entry.stop])
            for group, pages in source_pages(entry.request.table, self.world.groups).items():
                check_and_write(self.pools[group], pages, entry.start, kv)
            sampled += [kv[-1] % VOCAB_SIZE] * entry.samples
        self.output = output_of(rows, sampled)

    def release(self, slots):
        self.states.release(slots)

    def collect(self):
        return self.output

    def start_backends(self, context):
        if self.world.mode == "shm":
            return [ShmBackend(context)]
        library = Library(self.world, self, context.memory)
        make_mapper = (lambda _: library) if self.world.mode == "fenced" else None
        return [OneSidedBackend("simulated", library, context, make_mapper)]

    def step(self):
        while self.commands:
            self.commands.popleft()()
            self.check_rooms()
        busy = self.role.step()
        self.check_rooms()
        self.check_pages()
        if quarantine_restart_reason(self.engine.scheduler, self.transfer_manager.quarantine):
            self.world.seen["restarts for pages"] += 1
            self.world.restart(self)
        return busy

    def write(self, peer):
        self.writing.add(peer)
        self.tasks[peer].popleft()()
        self.writing.remove(peer)

    def ready_writers(self):
        return [peer for peer, tasks in self.tasks.items() if tasks and peer not in self.writing]

    def check_rooms(self):
        """Invariant 3."""
        rooms = self.lane_registry.lanes
        for room_id, side in rooms.items():
            self.lanes.setdefault(room_id, [side, side.room.status, False])
        for room_id, known in self.lanes.items():
            side, before, cleared = known
            now = side.room.status
            if now is not before:
                assert before not in (KVPoll.Failed, KVPoll.Success), f"{before.name} was not final"
                assert now > before or now is KVPoll.Failed, "a status went back"
            assert not (cleared and room_id in rooms), "a cleared room came back"
            known[1:] = now, room_id not in rooms

    def check_pages(self):
        """Invariants 4 and 10."""
        tables = [source_pages(r.table, self.world.groups) for r in self.engine.scheduler.started]
        quarantined = [
            p for entry in self.transfer_manager.quarantine._held.values() for p in entry.pages
        ]
        for group, counts in self.cache.counts_by_group().items():
            counts.check()
            held = {page for table in tables for page in table[group]} - {NO_PAGE}
            first = (
                0 if group == "full" else NUM_PAGES
            )  # No model here has two auxiliary cache groups.
            barred = [page - first for page in quarantined if 0 <= page - first < NUM_PAGES]
            assert (counts.held, counts.quarantined) == (len(held), len(barred))
            assert held.isdisjoint(barred)
        self.world.seen["steps with pages in quarantine"] += bool(quarantined)
        for piece in self.world.in_buffers:
            if piece[0] is self:
                self.world.can_land(piece)


class Client:
    """The router's part: up to three attempts, with each call and cancel arriving late."""

    def __init__(self, world):
        rng = world.rng
        self.world, self.tokens, self.calls, self.attempts, self.ended = world, [], {}, 0, False
        self.prompt, self.length = rng.choices([1, 1, 2], k=rng.randint(2, 22)), rng.randint(1, 8)
        self.attempt()

    def attempt(self):
        self.hang_up()
        self.attempts += 1
        self.room = next(self.world.ids)
        self.prefill, self.decode = (self.world.pick(kind) for kind in ("prefill", "decode"))
        self.call(self.decode, self.prefill if self.attempts < 3 else None)

    def call(self, node, peer):
        job = toy_job(self.prompt, self.length, self.room, peer, self.tokens)
        call = self.calls[node] = JobCall(job, lambda report: self.on_report(node, call, report))
        node.commands.append(partial(node.role.submit, call))

    def on_report(self, node, call, report):
        if self.calls.get(node) is not call:
            return
        if isinstance(report, Exception):
            self.world.seen["retries"] += 1
            self.attempt()
        elif report.accepted.awaits_handoff:
            self.call(self.prefill, self.decode) if self.prefill.alive else self.attempt()
        elif node is self.decode:
            self.tokens += report.tokens.token_ids
            if report.tokens.finish_reason:
                assert self.tokens == toy_output(self.prompt, self.length)
                self.world.seen["finished"] += 1
                self.leave()

    def hang_up(self):
        for node, call in self.calls.items():
            node.commands.append(partial(node.role.cancel, call))
        self.calls = {}

    def leave(self):
        self.hang_up()
        self.ended = True


class World:
    def __init__(self, seed, log=None):
        self.rng, self.log, self.ids = random.Random(seed), log, count(1)
        self.mode = self.rng.choice(["fenced", "fenced", "unfenced", "shm"])
        self.groups = MODELS[seed % len(MODELS)]
        if sys.platform != "linux" and self.mode == "shm":
            self.mode = "fenced"
        self.now_s, self.chaos, self.seen = 0.0, True, Counter()
        self.by_name, self.targets = {}, {}
        self.control, self.in_buffers, self.clients = [], [], []
        self.nodes = [Node(self, kind) for kind in ("prefill", "decode") * 2]

    def pick(self, kind):
        return self.rng.choice([node for node in self.nodes if node.kind == kind])

    def post(self, sender, address, message):
        if message.HasField("destinations"):
            wanted = message.destinations
            self.targets.setdefault(
                wanted.endpoint, (sender, wanted.pool_address, sender.epochs.copy())
            )
        if not sender.alive or (self.chaos and self.rng.random() < 0.07):
            return
        if not message.HasField("heartbeat"):
            self.control.append((self.by_name[address], message))
        elif not self.by_name[address].paused:
            self.deliver(self.by_name[address], message)

    def deliver(self, node, message):
        if node.alive and node.heartbeats.on_message(message):
            node.commands.append(partial(node.lane_registry.dispatch, message))

    def can_land(self, piece):
        """Invariant 4: if it can, its page must not have been freed since decode named it."""
        node, window, page, epoch, _ = piece
        if not node.alive or window not in node.mapped:
            return False
        assert node.epochs[page] == epoch, f"{node} freed page {page} while a write could land"
        return True

    def land(self, piece):
        if self.can_land(piece):
            node, _, (group, page), _, data = piece
            node.pools[group].export([page])[0][:] = data
        elif piece[0].alive:
            self.seen["writes stopped by a fence"] += 1

    def restart(self, node):
        node.alive = False
        self.count_received(node)
        self.nodes[self.nodes.index(node)] = Node(self, node.kind)
        for client in self.clients:
            if node in client.calls:
                client.on_report(node, client.calls[node], UnavailableError())

    def pass_time(self, beats):
        for _ in range(beats):
            self.now_s += HEARTBEAT_INTERVAL_S
            for node in self.nodes:
                if not node.paused:
                    node.heartbeats.beat()

    def act(self):
        """One action, drawn from all that can happen now."""
        rng, awake = self.rng, [node for node in self.nodes if not node.paused]
        node, choices = rng.choice(self.nodes), []
        choices += [(8 if n.commands else 1.5, "step", n.step) for n in awake]
        choices += [(5, "write", partial(n.write, p)) for n in awake for p in n.ready_writers()]
        if self.control:
            choices.append((10, "deliver", self.deliver_any))
        if self.in_buffers:
            choices.append((0.3, "land late", lambda: self.land(self.in_buffers.pop(0))))
        if running := [client for client in self.clients if not client.ended]:
            choices.append((0.3, "abort", rng.choice(running).leave))
        if len(running) < 4:
            choices.append((2, "request", lambda: self.clients.append(Client(self))))
        choices += [
            (1.5, "time", lambda: self.pass_time(rng.choice([1, 2, 2, 10]))),
            (
                0.6,
                "pause or resume",
                lambda: setattr(node, "paused", not node.paused and len(awake) > 3),
            ),
            (0.1, "restart", partial(self.restart, node)),
        ]
        [(_, name, action)] = rng.choices(choices, [weight for weight, _, _ in choices])
        if self.log:
            self.log(f"{self.now_s:6.2f} {name} {getattr(action, '__self__', node)!r:.12}")
        action()

    def deliver_any(self):
        index = self.rng.randrange(len(self.control))
        doubled = self.rng.random() < 0.1
        self.deliver(*(self.control[index] if doubled else self.control.pop(index)))

    def settle(self):
        """With the faults over, every request must end and every page come back."""
        self.chaos = False
        for node in self.nodes:
            node.paused = False
        for _ in range(400):
            busy = False
            for node in list(self.nodes):
                while self.control:
                    self.deliver(*self.control.pop(0))
                if node.commands or len(node.role) or node.transfer_manager.quarantine:
                    busy |= node.step()
                while node.alive and (peers := node.ready_writers()):
                    node.write(peers[0])
            if busy or self.control or any(node.commands for node in self.nodes):
                continue
            if all(map(self.is_clean, self.nodes)) and all(c.ended for c in self.clients):
                break
            self.pass_time(2)
        else:
            raise AssertionError("a request, a room or a page never ended")
        for piece in self.in_buffers:
            self.land(piece)
        for node in self.nodes:
            self.count_received(node)

    def count_received(self, node):
        self.seen["tokens received"] += node.transfer_manager.received_tokens.total()
        self.seen.update({f"{g} pages": n for g, n in node.transfer_manager.received_pages.items()})

    def is_clean(self, node):
        pools, lane_registry = node.cache.counts_by_group().values(), node.lane_registry
        # Without a fence, the pages of a dead sender or a failed write may be too few to restart.
        lost = {
            room
            for room, held in lane_registry.pending_fences._held.items()
            if held.hazard is WriteHazard.STRANDED and self.mode == "unfenced"
            if held.receiver.write_failed or not self.by_name[held.receiver.room.peer.id].alive
        }
        stranded = sum(
            len(entry.pages)
            for room, entry in node.transfer_manager.quarantine._held.items()
            if lost & {lane_room_id(room, lane) for lane in range(len(self.groups))}
        )
        held = any(counts.held for counts in pools)
        idle = not (len(node.role) or lane_registry.lanes or node.heartbeats._watched or held)
        return idle and sum(counts.quarantined for counts in pools) == stranded


def simulate(seed, log=None):
    """Raises at the first violation. Returns how often the interesting things happened."""
    logging.disable(logging.WARNING)
    try:
        world = World(seed, log)
        for _ in range(130):
            world.act()
        world.settle()
    except Exception as error:
        error.add_note(f"To replay: python -m tests.transfer.simulation --replay {seed}")
        raise
    finally:
        logging.disable(logging.NOTSET)
    return world.seen


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("schedules", type=int, nargs="?", default=100_000)
    parser.add_argument("--replay", type=int, metavar="SEED")
    args = parser.parse_args()
    if args.replay is not None:
        print(dict(simulate(args.replay, print)))
    else:
        with multiprocessing.Pool() as pool:
            seen = sum(pool.imap_unordered(simulate, range(args.schedules), 50), Counter())
        print(f"{args.schedules} schedules, no violation: {dict(seen)}")
