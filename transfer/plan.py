"""Which byte ranges move between two workers whose TP and PP sizes may differ.

A *lane* joins one prefill rank to one decode rank that needs part of its KV, for one cache group.
Each lane has its own *room* id, which identifies the lane in control messages. Everything here is a
pure function of the two layouts, so both workers compute the same plan without talking.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kvrelay.cache.layout import Extent, KVCacheSpec
from kvrelay.proto.handoff_pb2 import Peer, Pool, Shard

# A large odd number. Its multiples spread the ids of a room's lanes over all 64 bits.
_ODD_64 = 0x9E3779B97F4A7C15


class CopyRange(NamedTuple):
    """One contiguous range of bytes to copy."""

    source: int  # Addresses in memory; in a `CopyPlan`, offsets within a page.
    destination: int
    num_bytes: int


class LaneEnd(NamedTuple):
    """One pool of one rank, from or to which a lane can run."""

    rank: int
    peer: Peer  # Describes only that pool, as if it were a whole worker.


@dataclass(frozen=True)
class CopyPlan:
    """The byte ranges that a lane copies from each source page to its destination page."""

    pieces: list[CopyRange]
    source_page_bytes: int
    destination_page_bytes: int

    @property
    def sources(self) -> list[Extent]:
        return [(piece.source, piece.num_bytes) for piece in self.pieces]

    @property
    def destinations(self) -> list[Extent]:
        return [(piece.destination, piece.num_bytes) for piece in self.pieces]


def shard_of(group: KVCacheSpec) -> Shard:
    """The layers and KV heads that a rank's part of a cache group covers, as a message."""
    return Shard(
        group=group.name,
        first_layer=group.first_layer,
        num_layers=group.num_layers,
        first_head=group.first_head,
        num_heads=group.num_kv_heads,
    )


def lane_ends_of(worker: Peer) -> list[LaneEnd]:
    """Every pool of every rank of a worker, in the order of the ranks."""
    ends = []
    for number, rank in enumerate([worker, *worker.followers]):
        pools: list[Peer | Pool] = [rank, *rank.other_pools]
        for pool in pools:
            peer = Peer(
                id=f"{worker.id} (rank {number})" if worker.followers else worker.id,
                incarnation=rank.incarnation,
                address=rank.address,
                spec=rank.spec,
                offers=pool.offers,
                shard=pool.shard,
            )
            ends.append(LaneEnd(number, peer))
    return ends


def plan_lanes(
    sources: Sequence[LaneEnd], destinations: Sequence[LaneEnd]
) -> list[tuple[LaneEnd, LaneEnd]]:
    """Pair each destination with the sources whose layers and heads overlap its own.

    When several sources hold the same KV, as with replicated KV heads, the destination's rank picks
    one of them, which spreads the load.
    """
    holders: dict[tuple[str, range, range], list[LaneEnd]] = {}
    for source in sources:
        held = source.peer.shard
        holders.setdefault((held.group, _layers(held), _heads(held)), []).append(source)
    return [
        (ends[destination.rank % len(ends)], destination)
        for destination in destinations
        for (group, layers, heads), ends in holders.items()
        if group == (wanted := destination.peer.shard).group
        and _overlap(layers, _layers(wanted))
        and _overlap(heads, _heads(wanted))
    ]


def lane_room_id(room: int, lane: int) -> int:
    """The room id of a handoff's lane. Lane 0 uses the handoff's own id."""
    return (room + lane * _ODD_64) % 2**64


def plan_page_copy(source: Shard, destination: Shard, block_bytes: int) -> CopyPlan:
    """Plan the copy of the heads and layers that two shards have in common.

    A page is ordered by head and then by layer, in blocks of `block_bytes`. A *block* is the part
    of a page that belongs to one KV head of one layer.
    """
    layers = _overlap(_layers(source), _layers(destination))

    def offset(shard: Shard, head: int) -> int:
        blocks = (head - shard.first_head) * shard.num_layers + layers.start - shard.first_layer
        return blocks * block_bytes

    pieces: list[CopyRange] = []
    for head in _overlap(_heads(source), _heads(destination)):
        piece = CopyRange(
            offset(source, head), offset(destination, head), len(layers) * block_bytes
        )
        _append_merged(pieces, piece)
    return CopyPlan(
        pieces, *(s.num_heads * s.num_layers * block_bytes for s in (source, destination))
    )


def plan_copies(
    sources: Sequence[int], destinations: Sequence[int], pools: tuple[int, int], copy_plan: CopyPlan
) -> list[CopyRange]:
    """The fewest address ranges that move these pages from one pool to another.

    `pools` has the base addresses of the source pool and the destination pool.
    """
    copies: list[CopyRange] = []
    for source_page, destination_page in zip(sources, destinations, strict=True):
        for piece in copy_plan.pieces:
            source = pools[0] + source_page * copy_plan.source_page_bytes + piece.source
            destination = pools[1] + destination_page * copy_plan.destination_page_bytes
            _append_merged(
                copies, CopyRange(source, destination + piece.destination, piece.num_bytes)
            )
    return copies


def _append_merged(copies: list[CopyRange], new: CopyRange) -> None:
    """Append `new`, or extend the last copy if `new` continues it in source and destination."""
    if copies:
        source, destination, num_bytes = copies[-1]
        if new.source - source == num_bytes == new.destination - destination:
            new = copies.pop()._replace(num_bytes=num_bytes + new.num_bytes)
    copies.append(new)


def _layers(shard: Shard) -> range:
    return range(shard.first_layer, shard.first_layer + shard.num_layers)


def _heads(shard: Shard) -> range:
    return range(shard.first_head, shard.first_head + shard.num_heads)


def _overlap(one: range, other: range) -> range:
    return range(max(one.start, other.start), min(one.stop, other.stop))
