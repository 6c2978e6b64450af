"""Run-length encoding of page ids in messages: a first page and a count for each run."""

from collections.abc import Sequence

from kvrelay.proto.handoff_pb2 import PageRanges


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
