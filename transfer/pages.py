"""Lists of pages as ranges: for messages, and for the libraries that copy them."""

from collections.abc import Sequence

from kvrelay.proto.handoff_pb2 import GroupPages
from kvrelay.transfer.lanes import Copy, Cut, append_merged


def encode_pages(pages: Sequence[int], checksums: bytes = b"") -> list[GroupPages]:
    """Today's models have one cache group."""
    ranges: list[int] = []
    for page in pages:
        if ranges and page == ranges[-2] + ranges[-1]:
            ranges[-1] += 1
        else:
            ranges += page, 1
    return [GroupPages(group=0, ranges=ranges, checksums=checksums)]


def count_pages(groups: Sequence[GroupPages]) -> int:
    return sum(sum(group.ranges[1::2]) for group in groups)


def decode_pages(groups: Sequence[GroupPages]) -> list[int]:
    runs = (run for g in groups for run in zip(g.ranges[::2], g.ranges[1::2], strict=False))
    return [page for first, count in runs for page in range(first, first + count)]


def plan_copies(
    sources: Sequence[int], destinations: Sequence[int], pools: tuple[int, int], cut: Cut
) -> list[Copy]:
    """The fewest ranges that move these pages between two pools, given by their addresses."""
    copies: list[Copy] = []
    for source_page, destination_page in zip(sources, destinations, strict=True):
        for piece in cut.pieces:
            source = pools[0] + source_page * cut.source_page_bytes + piece.source
            destination = pools[1] + destination_page * cut.destination_page_bytes
            append_merged(copies, Copy(source, destination + piece.destination, piece.num_bytes))
    return copies
