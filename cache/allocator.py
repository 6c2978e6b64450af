"""The free list of a pool's pages."""

from collections.abc import Sequence


class PageAllocator:
    """Hands out the page ids of one pool, and raises on a double free."""

    def __init__(self, num_pages: int) -> None:
        self.num_pages = num_pages
        # A stack, so that pages whose memory has already been touched are reused first.
        self._free = list(reversed(range(num_pages)))
        self._in_use = bytearray(num_pages)

    @property
    def num_free(self) -> int:
        return len(self._free)

    def allocate(self, count: int) -> list[int]:
        if count > len(self._free):
            raise RuntimeError(f"{count} pages were asked for, but {len(self._free)} are free")
        pages = [self._free.pop() for _ in range(count)]
        for page in pages:
            self._in_use[page] = True
        return pages

    def free(self, pages: Sequence[int]) -> None:
        for page in reversed(pages):
            if not self._in_use[page]:
                raise RuntimeError(f"page {page} was freed twice")
            self._in_use[page] = False
            self._free.append(page)
