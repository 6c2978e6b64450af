"""Lists of pages as ranges: for messages, and for the libraries that copy them."""

from collections.abc import Sequence

from kvrelay.proto.handoff_pb2 import PageRanges
from kvrelay.transfer.plan import CopyPlan, CopyRange, append_merged


def encode_pages(pages: Sequence[int]) -> PageRanges:
    ranges: list[int] = []
    for page in pages:
        if ranges and page == ranges[-2] + ranges[-1]:
            ranges[-1] += 1
        else:
            ranges += page, 1
    return PageRanges(ranges=ranges)


def count_pages(pages: PageRanges) -> int:
    return sum(pages.ranges[1::2])


def decode_pages(pages: PageRanges) -> list[int]:
    runs = zip(pages.ranges[::2], pages.ranges[1::2], strict=False)
    return [page for first, count in runs for page in range(first, first + count)]


def plan_copies(
    sources: Sequence[int], destinations: Sequence[int], pools: tuple[int, int], cut: CopyPlan
) -> list[CopyRange]:
    """The fewest ranges that move these pages between two pools, given by their addresses."""
    copies: list[CopyRange] = []
    for source_page, destination_page in zip(sources, destinations, strict=True):
        for piece in cut.pieces:
            source = pools[0] + source_page * cut.source_page_bytes + piece.source
            destination = pools[1] + destination_page * cut.destination_page_bytes
            append_merged(
                copies, CopyRange(source, destination + piece.destination, piece.num_bytes)
            )
    return copies
