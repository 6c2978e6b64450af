from hypothesis import given
from hypothesis import strategies as st

from kvrelay.transfer.control.page_ranges import (
    count_pages,
    decode_pages,
    encode_pages,
)
from kvrelay.transfer.plan import CopyPlan, CopyRange, plan_copies

PAGES = st.lists(st.integers(0, 12), unique=True)


def whole(size):
    return CopyPlan([CopyRange(0, 0, size)], size, size)


@given(PAGES)
def test_ranges_decode_to_the_same_pages(pages):
    assert (decode_pages(encode_pages(pages)), count_pages(encode_pages(pages))) == (
        pages,
        len(pages),
    )


@given(PAGES, PAGES)
def test_the_copies_move_exactly_these_pages(sources, destinations):
    pairs = list(zip(sources, destinations, strict=False))
    copies = plan_copies(sources[: len(pairs)], destinations[: len(pairs)], (1000, 5000), whole(10))
    moved = [
        (c.source + at, c.destination + at) for c in copies for at in range(0, c.num_bytes, 10)
    ]
    assert moved == [(1000 + 10 * source, 5000 + 10 * destination) for source, destination in pairs]


def test_pages_merge_only_where_both_sides_are_adjacent():
    copies = plan_copies([1, 2, 3, 7], [4, 5, 9, 10], (0, 0), whole(1))
    assert copies == [(1, 4, 2), (3, 9, 1), (7, 10, 1)]
