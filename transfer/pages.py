"""Lists of pages as ranges: for messages, and for the libraries that copy them."""

from collections.abc import Sequence
from typing import NamedTuple

from kvrelay.proto.handoff_pb2 import GroupPages


def encode_pages(pages: Sequence[int], checksums: bytes = b"") -> list[GroupPages]:
    """Today's models have one cache group, and today's workers one rank."""
    ranges: list[int] = []
    for page in pages:
        if ranges and page == ranges[-2] + ranges[-1]:
            ranges[-1] += 1
        else:
            ranges += page, 1
    return [GroupPages(group=0, rank=0, ranges=ranges, checksums=checksums)]


def count_pages(groups: Sequence[GroupPages]) -> int:
    return sum(sum(group.ranges[1::2]) for group in groups)


def decode_pages(groups: Sequence[GroupPages]) -> list[int]:
    runs = (run for g in groups for run in zip(g.ranges[::2], g.ranges[1::2], strict=False))
    return [page for first, count in runs for page in range(first, first + count)]


class Copy(NamedTuple):
    source: int  # Addresses.
    destination: int
    num_bytes: int


def plan_copies(
    sources: Sequence[int], destinations: Sequence[int], pools: tuple[int, int], page_bytes: int
) -> list[Copy]:
    """The fewest ranges that move these pages between two pools, given by their addresses."""
    copies: list[Copy] = []
    for pages in zip(sources, destinations, strict=True):
        source, destination = pools[0] + pages[0] * page_bytes, pools[1] + pages[1] * page_bytes
        if (
            copies
            and source - copies[-1].source
            == copies[-1].num_bytes
            == destination - copies[-1].destination
        ):
            copies[-1] = copies[-1]._replace(num_bytes=copies[-1].num_bytes + page_bytes)
        else:
            copies.append(Copy(source, destination, page_bytes))
    return copies
