"""The copy plan between two workers of any shapes: pure functions of their layouts.

A *lane* joins a prefill rank to a decode rank that needs part of what it holds of one cache group.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kvrelay.cache.layout import Extent, KVCacheSpec
from kvrelay.proto.handoff_pb2 import Peer, Pool, Shard

_ODD_64 = 0x9E3779B97F4A7C15


class CopyRange(NamedTuple):
    source: int  # Addresses, or offsets within a page.
    destination: int
    num_bytes: int


class LaneEnd(NamedTuple):
    """One pool of one rank."""

    rank: int
    peer: Peer  # As if that pool were all of a worker.


@dataclass(frozen=True)
class CopyPlan:
    """What a lane moves of each page."""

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
    return Shard(
        group=group.name,
        first_layer=group.first_layer,
        num_layers=group.num_layers,
        first_head=group.first_head,
        num_heads=group.num_kv_heads,
    )


def lane_ends_of(worker: Peer) -> list[LaneEnd]:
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
    """Pairs of a source and a destination. Ranks that hold the same KV take turns."""
    twins: dict[tuple[str, range, range], list[LaneEnd]] = {}
    for source in sources:
        held = source.peer.shard
        twins.setdefault((held.group, _layers(held), _heads(held)), []).append(source)
    return [
        (ends[destination.rank % len(ends)], destination)
        for destination in destinations
        for (group, layers, heads), ends in twins.items()
        if group == (wanted := destination.peer.shard).group
        and _common(layers, _layers(wanted))
        and _common(heads, _heads(wanted))
    ]


def lane_room_id(room: int, lane: int) -> int:
    """The id of a lane's own room. The first lane's is that of the whole."""
    return (room + lane * _ODD_64) % 2**64


def plan_page_copy(source: Shard, destination: Shard, block_bytes: int) -> CopyPlan:
    layers = _common(_layers(source), _layers(destination))

    def offset(shard: Shard, head: int) -> int:
        blocks = (head - shard.first_head) * shard.num_layers + layers.start - shard.first_layer
        return blocks * block_bytes

    pieces: list[CopyRange] = []
    for head in _common(_heads(source), _heads(destination)):
        piece = CopyRange(
            offset(source, head), offset(destination, head), len(layers) * block_bytes
        )
        append_merged(pieces, piece)
    return CopyPlan(
        pieces, *(s.num_heads * s.num_layers * block_bytes for s in (source, destination))
    )


def append_merged(copies: list[CopyRange], new: CopyRange) -> None:
    """Extends the last copy instead, if `new` continues it on both sides."""
    if copies:
        source, destination, num_bytes = copies[-1]
        if new.source - source == num_bytes == new.destination - destination:
            new = copies.pop()._replace(num_bytes=num_bytes + new.num_bytes)
    copies.append(new)


def _layers(shard: Shard) -> range:
    return range(shard.first_layer, shard.first_layer + shard.num_layers)


def _heads(shard: Shard) -> range:
    return range(shard.first_head, shard.first_head + shard.num_heads)


def _common(one: range, other: range) -> range:
    return range(max(one.start, other.start), min(one.stop, other.stop))
